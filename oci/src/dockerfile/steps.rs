//! Turns a stage's instructions into steps that need nothing more from the Dockerfile.

use std::collections::BTreeMap;

use serde::Serialize;

use super::expand::Expander;
use super::instruction::{Command, Copy, Instruction};
use super::pattern::components;
use super::plan::Statement;
use super::{Invalid, Plan};
use crate::error::quote;

/// Where a step's `script` must be put. It is outside the image.
pub const SCRIPT_PATH: &str = "/dev/blastwall-script";

/// What `$PATH` stands for in an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

type Outcome<T> = Result<T, String>;

/// An image's settings for commands.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
}

/// What a stage leaves to those that start from it.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub config: Config,
    args: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Step {
    pub line: usize,
    /// The instruction, fit for a log.
    pub text: String,
    pub action: Action,
}

/// Holds all that the step's result depends on, apart from files.
#[derive(Debug, PartialEq, Serialize)]
pub enum Action {
    Run(Run),
    Transfer(Transfer),
    MakeDirectory {
        path: String,
        owner: Option<String>,
    },
    /// Changes settings, and no file.
    Configure,
    /// Means nothing to a sandbox, as `EXPOSE` does.
    NoEffect,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    pub script: Option<String>,
    /// With the arguments.
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: String,
}

/// `COPY` or `ADD`.
#[derive(Debug, PartialEq, Serialize)]
pub struct Transfer {
    /// The stage that paths are in, in place of the context. Its index says nothing of its files.
    #[serde(skip)]
    pub from: Option<usize>,
    pub sources: Vec<Source>,
    /// Absolute. A final slash makes it a directory.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
    pub extracts_archives: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub enum Source {
    /// Relative to the top, without `.` or `..`, and perhaps with wildcards. The top itself is empty.
    Path(String),
    Inline {
        name: String,
        text: String,
    },
}

impl From<Config> for State {
    fn from(config: Config) -> Self {
        Self { config, args: BTreeMap::new() }
    }
}

impl Plan {
    /// Takes `state` from the stage's start to its end.
    pub fn steps(&self, stage: usize, state: &mut State) -> Result<Vec<Step>, Invalid> {
        let mut walk = Walk { plan: self, state, has_cmd: false };
        let steps = self.stages[stage].body.iter().map(|statement| {
            let Statement { line, text, .. } = statement;
            let action = walk.take(statement).map_err(|problem| Invalid::at(*line, problem))?;
            Ok(Step { line: *line, text: text.clone(), action })
        });
        steps.collect()
    }
}

struct Walk<'a> {
    plan: &'a Plan,
    state: &'a mut State,
    /// An `ENTRYPOINT` drops a `CMD` that was only inherited.
    has_cmd: bool,
}

impl Walk<'_> {
    fn take(&mut self, statement: &Statement) -> Outcome<Action> {
        match &statement.instruction {
            Instruction::Run(command) => return self.run(command, None),
            Instruction::Script(text) => {
                return self.run(&Command::Exec(vec![SCRIPT_PATH.into()]), Some(text.clone()));
            }
            Instruction::Copy(copy) => return self.transfer(copy, statement.from),
            Instruction::Workdir(path) => {
                let path = self.absolute(&self.required("WORKDIR", path)?)?;
                self.state.config.workdir = Some(path.clone());
                return Ok(Action::MakeDirectory { path, owner: self.state.config.user.clone() });
            }
            Instruction::NoEffect | Instruction::From { .. } => return Ok(Action::NoEffect),
            Instruction::Arg(declared) => {
                declared.iter().try_for_each(|(name, default)| self.declare(name, default))?;
            }
            Instruction::Env(pairs) => {
                // All values see the variables as they were before this line.
                let pair = |(name, value): &(String, String)| {
                    let name = self.required("ENV", name)?;
                    if name.contains('=') {
                        return Err(format!("{} cannot name a variable", quote(name)));
                    }
                    Ok((name, self.word(value)?))
                };
                let pairs = pairs.iter().map(pair).collect::<Outcome<Vec<_>>>()?;
                self.state.config.env.extend(pairs);
            }
            Instruction::User(user) => self.state.config.user = Some(self.required("USER", user)?),
            Instruction::Shell(shell) => self.state.config.shell = shell.clone(),
            Instruction::Cmd(command) => {
                (self.state.config.cmd, self.has_cmd) = (self.argv(command)?, true);
            }
            Instruction::Entrypoint(command) => {
                self.state.config.entrypoint = self.argv(command)?;
                if !self.has_cmd {
                    self.state.config.cmd.clear();
                }
            }
        }
        Ok(Action::Configure)
    }

    fn expand(&self, how: impl FnOnce(&Expander) -> Outcome<String>) -> Outcome<String> {
        let State { config, args } = &*self.state;
        let lookup = |name: &str| {
            let found = config.env.get(name).or_else(|| args.get(name)).map(String::as_str);
            found.or((name == "PATH").then_some(DEFAULT_PATH))
        };
        how(&Expander { escape: self.plan.escape, lookup: &lookup, budget: &self.plan.budget })
    }

    fn word(&self, text: &str) -> Outcome<String> {
        self.expand(|expander| expander.word(text))
    }

    fn required(&self, what: &str, text: &str) -> Outcome<String> {
        let word = Some(self.word(text)?).filter(|word| !word.is_empty());
        word.ok_or_else(|| format!("{what}: {} comes to nothing", quote(text)))
    }

    fn declare(&mut self, name: &str, default: &Option<String>) -> Outcome<()> {
        let value = match (self.plan.given.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(self.word(default)?),
            (None, None) => self.plan.globals.get(name).cloned(),
        };
        self.plan.budget.spend(value.as_ref().map_or(0, String::len))?;
        self.state.args.extend(value.map(|value| (name.to_owned(), value)));
        Ok(())
    }

    fn absolute(&self, path: &str) -> Outcome<String> {
        let base = self.state.config.workdir.as_deref().filter(|_| !path.starts_with('/'));
        let joined = format!("{}/{path}", base.unwrap_or_default());
        self.plan.budget.spend(joined.len())?;
        Ok(format!("/{}", components(&joined).join("/")))
    }

    fn argv(&self, command: &Command) -> Outcome<Vec<String>> {
        let shell = &self.state.config.shell;
        self.plan.budget.spend(shell.iter().map(|word| word.len() + 32).sum())?;
        Ok(match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(line) if shell.is_empty() => {
                vec!["/bin/sh".into(), "-c".into(), line.clone()]
            }
            Command::Shell(line) => shell.iter().chain([line]).cloned().collect(),
        })
    }

    fn run(&self, command: &Command, script: Option<String>) -> Outcome<Action> {
        let State { config, args } = &*self.state;
        let env: BTreeMap<_, _> = args.clone().into_iter().chain(config.env.clone()).collect();
        let bytes = env.iter().map(|(name, value)| name.len() + value.len() + 64).sum::<usize>();
        self.plan.budget.spend(bytes + config.user.as_ref().map_or(0, String::len))?;
        let (argv, user, workdir) = (self.argv(command)?, config.user.clone(), self.absolute(".")?);
        Ok(Action::Run(Run { argv, script, env, user, workdir }))
    }

    fn transfer(&self, copy: &Copy, from: Option<usize>) -> Outcome<Action> {
        let mut sources = Vec::new();
        for path in &copy.paths {
            let path = self.required("the source", path)?;
            if path.contains("://") || copy.is_add && path.starts_with("git@") {
                return Err("a URL or a Git repository cannot be added; fetch it with RUN".into());
            }
            sources.push(Source::Path(components(&path).join("/")));
        }
        for document in &copy.documents {
            let text = match document.expands {
                true => self.expand(|expander| expander.document(&document.body))?,
                false => document.body.clone(),
            };
            sources.push(Source::Inline { name: document.name.clone(), text });
        }
        let given = self.required("the destination", &copy.destination)?;
        let mut destination = self.absolute(&given)?;
        if destination != "/" && matches!(given.rsplit('/').next(), Some("" | "." | "..")) {
            destination.push('/');
        }
        let owner = copy.owner.as_deref().map(|owner| self.required("--chown", owner));
        let mode = copy.mode.as_deref().map(|mode| octal(&self.word(mode)?));
        let (owner, mode, extracts_archives) = (owner.transpose()?, mode.transpose()?, copy.is_add);
        Ok(Action::Transfer(Transfer {
            from,
            sources,
            destination,
            owner,
            mode,
            extracts_archives,
        }))
    }
}

fn octal(text: &str) -> Outcome<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| format!("--chmod takes an octal mode such as 755, not {}", quote(text)))
}
