//! Gets a secret's value from a variable, a pipe or a prompt. No message here repeats one.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::pin::pin;

use anyhow::{Context, Result, bail, ensure};
use blastwall_protocol::rest::SecretValue;
use futures::StreamExt;
use rustix::stdio;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

use crate::failure::hinted;
use crate::signals::Signals;
use crate::{console, text_file};

pub type Environment = BTreeMap<OsString, OsString>;

/// Linux drops what is typed on a line beyond this.
const TERMINAL_LINE: usize = 4095;

pub fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn of_variable(name: &str, environment: &Environment) -> Result<SecretValue> {
    let Some(value) = environment.get(OsStr::new(name)) else {
        return Err(if !is_variable(name) || environment.values().any(|value| value == name) {
            hinted("that is not a variable's name", "give the name, without a `$`")
        } else {
            // Many tokens have the form of a name, but few that of a usual one.
            let usual = name.len() < 32 && !name.contains(|c: char| c.is_ascii_lowercase());
            let name = if usual { name } else { "that variable" };
            hinted(format!("{name} is not set here"), "export it first; sudo drops variables")
        });
    };
    tidy(value.as_encoded_bytes().to_vec()).with_context(|| format!("cannot use {name}"))
}

/// All of a pipe, or one line of a terminal.
pub async fn of_stdin() -> Result<SecretValue> {
    let stdin = std::io::stdin();
    let bytes = if stdin.is_terminal() { prompt().await } else { text_file::read_bytes(stdin) };
    bytes.and_then(tidy).context("cannot take the value from standard input")
}

fn tidy(bytes: Vec<u8>) -> Result<SecretValue> {
    let text = text_file::decode(bytes)?;
    let value = text.trim_end_matches(['\r', '\n']);
    ensure!(!value.trim().is_empty(), "it is empty");
    ensure!(!value.contains(['\r', '\n']), "it has several lines, and a header holds one");
    Ok(SecretValue(value.to_owned()))
}

async fn prompt() -> Result<Vec<u8>> {
    let mut signals = Signals::catch()?;
    let _hidden = Hidden::begin()?;
    console::write(stdio::stderr(), b"Value (not shown): ")?;
    let mut input = pin!(console::read_stdin());
    let Ok(line) = signals.race(input.next()).await else { bail!("it was interrupted") };
    let line = line.transpose()?.unwrap_or_default();
    ensure!(line.len() <= TERMINAL_LINE, "it is too long for a terminal; use a pipe");
    Ok(line.into())
}

/// Typing is not echoed for as long as this exists.
struct Hidden(Termios);

impl Hidden {
    fn begin() -> Result<Self> {
        let original = tcgetattr(stdio::stdin())?;
        let mut quiet = original.clone();
        quiet.local_modes.remove(LocalModes::ECHO);
        quiet.local_modes.insert(LocalModes::ICANON);
        tcsetattr(stdio::stdin(), OptionalActions::Flush, &quiet)?;
        Ok(Self(original))
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        // The flush keeps the rest of a paste from the shell.
        let _ = tcsetattr(stdio::stdin(), OptionalActions::Flush, &self.0);
        console::say("");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_editor_adds_is_dropped() {
        for text in ["a b", "a b\n", "a b\r\n", "\u{feff}a b\r\n\r\n"] {
            assert_eq!(tidy(text.into()).unwrap().0, "a b");
        }
        for text in ["", " \n", "a\nb"] {
            assert!(tidy(text.into()).is_err(), "{text:?}");
        }
    }
}
