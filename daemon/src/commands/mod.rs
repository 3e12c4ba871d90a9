//! Judges the commands that are submitted through the API. `docs/command-rules.md` has the rules.
//!
//! A submission is read into every command that it could start, whichever way its conditions
//! fall. Each is judged alone, and the strictest answer stands. Whatever the reader is not sure
//! of is a doubt, and only an open policy allows a submission with a doubt.

mod budget;
mod index;
mod pattern;
mod programs;
mod reading;
mod rules;
mod shell;
mod spelling;
mod table;
#[cfg(test)]
mod tests;
mod variables;
mod warnings;
mod word;

pub use rules::Rules;
pub use warnings::warnings;

/// A rule that cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Mistake {
    /// Such as `commands.deny[0]`.
    pub field: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Submitted<'a> {
    Line(&'a str),
    Argv(&'a [String]),
}

/// Why something cannot be judged, worded to follow "cannot be judged: ".
#[derive(Clone, Debug, PartialEq)]
struct Doubt(String);

impl<T: Into<String>> From<T> for Doubt {
    fn from(cause: T) -> Self {
        Self(cause.into())
    }
}

/// A user's text for a message: short, on one line, and with nothing that a terminal acts on.
fn quote(text: &str) -> String {
    const MOST: usize = 120;
    let mut quoted = String::from("`");
    for c in text.chars().take(MOST) {
        match c {
            '\'' | '"' | '\\' => quoted.push(c),
            _ => quoted.extend(c.escape_debug()),
        }
    }
    quoted + if text.chars().nth(MOST).is_some() { "…`" } else { "`" }
}
