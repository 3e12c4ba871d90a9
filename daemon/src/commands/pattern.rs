//! The text of a rule: words, in which `*` stands for any characters.

use std::mem::take;

use super::quote;
use super::variables::is_name;
use super::word::{Unknown, Word};

const MAX_BYTES: usize = 1024;

/// The first word of a rule about writing to a file, and of the command that stands for the write.
pub const WRITE: &str = ">";

/// One word of a rule: the literal runs that its stars separate. There is always one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Glob(Vec<String>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// Never empty.
    Command(Vec<Glob>),
    /// `NAME=*`
    Variable(String),
}

impl Glob {
    pub fn literal(text: &str) -> Self {
        Self(vec![text.into()])
    }

    pub fn as_literal(&self) -> Option<&str> {
        (self.0.len() == 1).then(|| self.head())
    }

    pub fn is_star(&self) -> bool {
        self.0.len() > 1 && self.0.iter().all(String::is_empty)
    }

    /// What comes before the first star.
    pub fn head(&self) -> &str {
        &self.0[0]
    }

    pub fn with_stars_as(&self, filler: &str) -> String {
        self.0.join(filler)
    }

    pub fn after(&self, start: &str) -> Self {
        let mut runs = self.0.clone();
        runs[0].insert_str(0, start);
        Self(runs)
    }

    pub fn base_name(&self) -> Self {
        let from = self.0.iter().rposition(|run| run.contains('/')).unwrap_or(0);
        let mut runs = self.0[from..].to_vec();
        runs[0] = runs[0].rsplit('/').next().unwrap_or_default().to_owned();
        Self(runs)
    }

    pub fn matches(&self, text: &str) -> bool {
        let [head, middle @ .., tail] = self.0.as_slice() else { return self.head() == text };
        let between = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(tail));
        let after = |rest, run: &String| str::split_once(rest, run.as_str()).map(|(_, rest)| rest);
        between.and_then(|between| middle.iter().try_fold(between, after)).is_some()
    }

    pub fn may_match(&self, word: &Word) -> bool {
        match (word, self.0.as_slice()) {
            (Word::Known(text), _) => self.matches(text),
            (Word::Unknown(Unknown { prefix, suffix, .. }), [head, .., tail]) => {
                (head.starts_with(prefix) || prefix.starts_with(head))
                    && (tail.ends_with(suffix) || suffix.ends_with(tail))
            }
            (Word::Unknown(_), _) => word.may_be(self.head()),
        }
    }
}

impl Pattern {
    pub fn parse(rule: &str) -> Result<Self, String> {
        if rule.len() > MAX_BYTES {
            return Err(format!("a rule has at most {MAX_BYTES} bytes"));
        }
        let rule = tidy(rule);
        let refuse = |cause: &str| format!("{} {cause}", quote(rule));
        if let Some(name) = rule.strip_suffix("=*").filter(|name| is_name(name)) {
            return Ok(Self::Variable(name.into()));
        }
        let mut words = split(rule.strip_prefix(WRITE).unwrap_or(rule)).map_err(refuse)?;
        if rule.starts_with(WRITE) {
            if words.len() != 1 {
                return Err(refuse("must name one path, as in `> /tmp/*`"));
            }
            words.insert(0, Glob::literal(WRITE));
        }
        let program = words.first().ok_or("the rule is empty")?;
        if program.head().split_once('=').is_some_and(|(name, _)| is_name(name)) {
            return Err(refuse("starts with an assignment; a variable's rule is `NAME=*`, alone"));
        }
        if program.base_name().as_literal() == Some("") {
            return Err(refuse("names no program"));
        }
        if program.head().ends_with(':') && program.as_literal().is_none() {
            return Err(refuse("has `:*` after the program; write a space and `*`"));
        }
        Ok(Self::Command(words))
    }
}

pub fn tidy(rule: &str) -> &str {
    rule.trim_start_matches('\u{feff}').trim()
}

/// Refuses what a shell would act on, since such a rule would quietly never match.
fn split(rule: &str) -> Result<Vec<Glob>, &'static str> {
    let mut words = Vec::new();
    let (mut runs, mut run, mut started, mut within) = (Vec::new(), String::new(), false, None);
    let mut chars = rule.chars().chain([' ']);
    while let Some(c) = chars.next() {
        match (within, c) {
            _ if c.is_control() && c != '\t' => {
                return Err("has a line break or control character");
            }
            (Some(quote), _) if c == quote => within = None,
            (Some(_), _) => run.push(c),
            (None, _) if c.is_whitespace() => {
                if take(&mut started) {
                    runs.push(take(&mut run));
                    words.push(Glob(take(&mut runs)));
                }
                continue;
            }
            (None, '\'' | '"') => within = Some(c),
            (None, '\\') => run.extend(chars.next()),
            (None, '*') => runs.push(take(&mut run)),
            (None, '|' | '&' | ';' | '<' | '>' | '(' | ')') => {
                return Err("has a shell operator; a rule names one command, so write one for \
                            each, or quote the character");
            }
            (None, '$' | '`') => return Err("has an expansion; write `*`, or quote the character"),
            (None, '~') if !started => return Err("has `~`; write the path in full"),
            (None, _) => run.push(c),
        }
        started = true;
    }
    if started { Err("ends inside a quote or after a backslash") } else { Ok(words) }
}
