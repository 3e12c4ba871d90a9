//! A Dockerfile's stages, and which of them a target needs.

use std::collections::{BTreeMap, BTreeSet};

use super::Invalid;
use super::expand::{Budget, Expander};
use super::instruction::{self, Instruction};
use super::lines::{self, Line};
use crate::error::{printable, quote};

const MAX_STAGES: usize = 100;

/// The arguments that are declared before the first line.
const PLATFORM: [(&str, &str); 8] = [
    ("BUILDPLATFORM", "linux/amd64"),
    ("BUILDOS", "linux"),
    ("BUILDARCH", "amd64"),
    ("BUILDVARIANT", ""),
    ("TARGETPLATFORM", "linux/amd64"),
    ("TARGETOS", "linux"),
    ("TARGETARCH", "amd64"),
    ("TARGETVARIANT", ""),
];

#[derive(Debug)]
pub struct Plan {
    /// Each depends only on earlier ones. An image that `COPY --from` names is a stage too.
    pub stages: Vec<Stage>,
    /// The indices of the stages that the target needs, in order. The last is the target.
    pub needed: Vec<usize>,
    /// Arguments that were given, and that no `ARG` declares.
    pub unused_args: BTreeSet<String>,
    pub(super) escape: char,
    pub(super) given: BTreeMap<String, String>,
    pub(super) globals: BTreeMap<String, String>,
    pub(super) budget: Budget,
}

#[derive(Debug)]
pub struct Stage {
    pub line: usize,
    /// Its `FROM`, fit for a log.
    pub text: String,
    pub origin: Origin,
    name: Option<String>,
    /// What `--from` calls it when it has no name. An image has none.
    number: Option<usize>,
    platform: Option<String>,
    pub(super) body: Vec<Statement>,
}

#[derive(Debug, PartialEq)]
pub enum Origin {
    /// Also `scratch`.
    Image(String),
    Stage(usize),
}

#[derive(Debug)]
pub(super) struct Statement {
    pub line: usize,
    pub text: String,
    pub instruction: Instruction,
    /// The stage that `--from` names.
    pub from: Option<usize>,
}

impl Stage {
    /// It is an image that `COPY --from` names, and has no `FROM`.
    pub fn is_only_copied_from(&self) -> bool {
        self.number.is_none()
    }
}

impl Plan {
    /// Checks every line, also in stages that are not needed.
    pub fn read(
        text: &str,
        args: &BTreeMap<String, String>,
        target: Option<&str>,
    ) -> Result<Self, Invalid> {
        let text = lines::plain(text)?;
        let escape = lines::escape_of(&text)?;
        let mut plan = Self {
            stages: Vec::new(),
            needed: Vec::new(),
            unused_args: args.keys().cloned().collect(),
            escape,
            given: args.clone(),
            globals: PLATFORM.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            budget: Budget::new(),
        };
        let mut open = None;
        for line in lines::split(&text, escape)? {
            plan.add(&mut open, &line).map_err(|problem| Invalid::at(line.number, problem))?;
        }
        plan.stages.push(open.ok_or_else(|| Invalid::whole("it has no FROM"))?);
        plan.check_order()?;
        plan.choose(target)?;
        Ok(plan)
    }

    /// `open` is the stage being read, which joins the others after the images that it copies from.
    fn add(&mut self, open: &mut Option<Stage>, line: &Line) -> Result<(), String> {
        let instruction = instruction::parse(line, self.escape)?;
        if let Instruction::Arg(declared) = &instruction {
            for (name, _) in declared {
                self.unused_args.remove(name);
            }
        }
        match (instruction, open.as_mut()) {
            (Instruction::From { image, name, platform }, _) => {
                self.stages.extend(open.take());
                *open = Some(self.begin(line, &image, name, platform)?);
            }
            (instruction, Some(stage)) => {
                let from = match &instruction {
                    Instruction::Copy(copy) => copy.from.as_deref(),
                    _ => None,
                };
                let from = from.map(|from| self.source(line.number, from)).transpose()?;
                let (line, text) = (line.number, summary(line));
                stage.body.push(Statement { line, text, instruction, from });
            }
            (Instruction::Arg(declared), None) => {
                for (name, default) in declared {
                    let value = match self.given.get(&name) {
                        Some(given) => Some(given.clone()),
                        None => default.map(|default| self.expand(&default)).transpose()?,
                    };
                    self.globals.extend(value.map(|value| (name, value)));
                }
            }
            (_, None) => return Err(format!("{} comes before the first FROM", line.keyword())),
        }
        if self.stages.len() >= MAX_STAGES {
            return Err(format!("there are over {MAX_STAGES} stages and images"));
        }
        Ok(())
    }

    /// With the arguments that are declared before the first `FROM`.
    fn expand(&self, word: &str) -> Result<String, String> {
        let lookup = |name: &str| self.globals.get(name).map(String::as_str);
        Expander { escape: self.escape, lookup: &lookup, budget: &self.budget }.word(word)
    }

    fn named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages.iter().position(|stage| stage.name == name)
    }

    fn begin(
        &self,
        line: &Line,
        image: &str,
        name: Option<String>,
        platform: Option<String>,
    ) -> Result<Stage, String> {
        if let Some(name) = &name {
            let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
            if !name.starts_with(char::is_alphabetic) || !name.chars().all(allowed) {
                return Err(format!("{} cannot name a stage", quote(name)));
            }
            if self.named(name).is_some() {
                return Err(format!("an earlier stage is named {} too", quote(name)));
            }
        }
        let image = self.expand(image)?;
        if image.is_empty() {
            return Err("FROM names no image; give its ARG a value".into());
        }
        Ok(Stage {
            line: line.number,
            text: summary(line),
            origin: self.named(&image).map_or(Origin::Image(image), Origin::Stage),
            name,
            number: Some(self.stages.iter().filter(|stage| stage.number.is_some()).count()),
            platform: platform.map(|platform| self.expand(&platform)).transpose()?,
            body: Vec::new(),
        })
    }

    fn source(&mut self, line: usize, from: &str) -> Result<usize, String> {
        if from.is_empty() || from.contains('$') {
            return Err("COPY --from takes a name without variables; give FROM the variable".into());
        }
        if let Ok(number) = from.parse() {
            let found = self.stages.iter().position(|stage| stage.number == Some(number));
            return found.ok_or_else(|| format!("no earlier stage has the number {number}"));
        }
        let origin = Origin::Image(from.into());
        let is_image = |stage: &Stage| stage.is_only_copied_from() && stage.origin == origin;
        if let Some(index) = self.named(from).or_else(|| self.stages.iter().position(is_image)) {
            return Ok(index);
        }
        let (text, body) = (format!("FROM {}", printable(from)), Vec::new());
        self.stages.push(Stage {
            line,
            text,
            origin,
            name: None,
            number: None,
            platform: None,
            body,
        });
        Ok(self.stages.len() - 1)
    }

    /// A later stage's name must not be taken for an image's, which anybody could publish.
    fn check_order(&self) -> Result<(), Invalid> {
        for (index, stage) in self.stages.iter().enumerate() {
            if let Origin::Image(image) = &stage.origin
                && self.named(image).is_some_and(|named| named > index)
                && stage.is_only_copied_from()
            {
                let problem =
                    format!("the stage {} must end before it is copied from", quote(image));
                return Err(Invalid::at(stage.line, problem));
            }
        }
        Ok(())
    }

    fn choose(&mut self, target: Option<&str>) -> Result<(), Invalid> {
        let last = match target {
            None => self.stages.len() - 1,
            Some(name) => self.named(name).ok_or_else(|| {
                let names = self.stages.iter().filter_map(|stage| stage.name.as_deref());
                let names = printable(names.collect::<Vec<_>>().join(", "));
                Invalid::whole(format!("no stage is named {}; it has: {names}", quote(name)))
            })?,
        };
        let mut needed = BTreeSet::from([last]);
        for (index, stage) in self.stages.iter().enumerate().rev() {
            if !needed.contains(&index) {
                continue;
            }
            if let Origin::Stage(parent) = stage.origin {
                needed.insert(parent);
            }
            needed.extend(stage.body.iter().filter_map(|statement| statement.from));
            let foreign = |platform: &&str| {
                !["", "amd64", "linux/amd64", "linux/x86_64"].contains(&&*platform.to_lowercase())
            };
            if let Some(platform) = stage.platform.as_deref().filter(foreign) {
                let problem = format!("guests run linux/amd64, not {}", quote(platform));
                return Err(Invalid::at(stage.line, format!("FROM --platform: {problem}")));
            }
        }
        self.needed = needed.into_iter().collect();
        Ok(())
    }
}

/// One short line, without control characters.
fn summary(line: &Line) -> String {
    const SHOWN: usize = 200;
    let words: Vec<_> = line.arguments().split_whitespace().collect();
    let whole = format!("{} {}", line.keyword(), words.join(" "));
    let shown: String = whole.chars().take(SHOWN).filter(|letter| !letter.is_control()).collect();
    if whole.chars().nth(SHOWN).is_some() { shown + "…" } else { shown }
}
