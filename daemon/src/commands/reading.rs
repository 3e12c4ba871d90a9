//! What a submission was found to do. No rule has a part in it.
//!
//! Order and conditions are ignored: a variable that is given text anywhere holds text everywhere.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::variables::{self, Effect};
use super::word::Word;
use super::{Doubt, Submitted, programs, quote, shell};

pub const MAX_DEPTH: usize = 64;

/// A command that could be started.
#[derive(Debug)]
pub struct Run {
    pub words: Vec<Word>,
    /// False for a wrapper that does nothing but start another command.
    pub needs_rule: bool,
    pub within: Option<Within>,
}

/// Where a command stands among the words of its wrapper.
#[derive(Clone, Copy, Debug)]
pub struct Within {
    /// The wrapper's place in [`Reading::runs`].
    pub run: usize,
    pub word: usize,
}

#[derive(Debug, Default)]
pub struct Reading {
    pub runs: Vec<Run>,
    /// The first part that cannot be judged, in a sentence.
    pub doubt: Option<String>,
    /// The first part where bash evaluates a value, and so runs the `$(…)` in one like `a[$(…)]`.
    pub evaluation: Option<String>,
    /// Quoted text or a variable's value looks like a command substitution.
    pub holds_code: bool,
    pub changed: BTreeMap<String, Effect>,
    pub budget: Budget,
    /// The text being read is for `sh`, which may not be bash.
    pub for_sh: bool,
    in_arithmetic: BTreeSet<String>,
    given_text: BTreeSet<String>,
    depth: usize,
}

impl Reading {
    pub fn of(submitted: Submitted, env: &BTreeMap<String, String>) -> Self {
        let mut reading = Self::default();
        reading.in_arithmetic.extend(variables::INTEGERS.map(String::from));
        for (name, value) in env {
            reading.note_text(value);
            reading.assign(name, Some(value), value.bytes().all(|byte| byte.is_ascii_digit()));
        }
        match submitted {
            Submitted::Line(line) => shell::read(&mut reading, line),
            Submitted::Argv(argv) => {
                argv.iter().for_each(|word| reading.note_text(word));
                programs::run(&mut reading, argv.iter().cloned().map(Word::Known).collect(), None);
            }
        }
        let holds_text = |name: &&String| {
            reading.given_text.contains(*name) || variables::is_filled_by_the_shell(name)
        };
        if let Some(name) = reading.in_arithmetic.iter().find(holds_text) {
            reading.evaluates(&quote(&format!("${name}")));
        }
        reading
    }

    /// `part` is quoted already.
    pub fn doubt(&mut self, part: &str, Doubt(cause): Doubt) {
        self.doubt.get_or_insert_with(|| format!("{part} cannot be judged: {cause}."));
    }

    pub fn evaluates(&mut self, part: &str) {
        self.evaluation.get_or_insert_with(|| {
            format!(
                "{part} cannot be judged: bash evaluates a value there, which can run commands."
            )
        });
    }

    pub fn note_text(&mut self, text: &str) {
        // Each further expansion would take backslashes away.
        let text = text.replace('\\', "");
        self.holds_code |=
            ["$(", "<(", ">(", "`"].iter().any(|it| text.contains(it)) || text.ends_with("[$");
    }

    pub fn assign(&mut self, name: &str, value: Option<&str>, is_number: bool) {
        if let Some(effect) = variables::effect(name, value) {
            self.changed.insert(name.into(), effect);
        }
        if !is_number {
            self.given_text.insert(name.into());
        }
    }

    pub fn use_in_arithmetic(&mut self, name: &str) {
        self.in_arithmetic.insert(name.into());
    }

    /// Every recursion of the reader goes through here.
    pub fn nested<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, Doubt>,
    ) -> Result<T, Doubt> {
        if self.depth == MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep").into());
        }
        self.budget.spend(1)?;
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}
