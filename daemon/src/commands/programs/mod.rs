//! What is known of particular programs: those that start another, and those that set variables.

mod builtins;
mod find;
mod options;
mod shells;
mod wrappers;

pub use builtins::DECLARATIONS;

use super::Doubt;
use super::reading::{Reading, Run, Within};
use super::word::{Word, show};

/// They run commands that they find in text, in a file or behind options that are not read here.
const OPAQUE_PROGRAMS: &str = "su runuser sg newgrp pkexec watch script parallel strace ltrace \
    nsenter unshare setpriv setarch prlimit systemd-run start-stop-daemon at batch zsh fish ksh \
    mksh csh tcsh";

const OPAQUE_BUILTINS: &str = "eval source . trap alias enable fc bind complete compgen";

/// What a program was found to do beside running.
enum Role {
    /// It does something of its own, which a rule must allow.
    Acts,
    /// It only starts the commands that were noted.
    Passes,
}

pub fn is_opaque(program: &Word) -> bool {
    OPAQUE_BUILTINS.split(' ').any(|name| program.is(name))
        || OPAQUE_PROGRAMS.split(' ').any(|name| program.base_name() == Some(name))
}

/// Notes a command, and those that it starts.
pub fn run(reading: &mut Reading, words: Vec<Word>, within: Option<Within>) {
    if words.is_empty() {
        return;
    }
    let size = words.iter().map(|word| 8 + word.text().len() / 8).sum();
    if let Err(doubt) = reading.budget.spend(size) {
        return reading.doubt("The command", doubt);
    }
    let place = reading.runs.len();
    reading.runs.push(Run { words: words.clone(), needs_rule: true, within });
    match reading.nested(|reading| look_into(reading, &words, place)) {
        // `./env` could be anything.
        Ok(Role::Passes) => reading.runs[place].needs_rule = !is_system_program(&words[0]),
        Ok(Role::Acts) => {}
        Err(doubt) => reading.doubt(&show(&words), doubt),
    }
}

fn is_system_program(program: &Word) -> bool {
    program.known().is_some_and(|path| {
        path.rsplit_once('/').is_none_or(|(directory, _)| ["/bin", "/usr/bin"].contains(&directory))
    })
}

fn look_into(reading: &mut Reading, words: &[Word], place: usize) -> Result<Role, Doubt> {
    let name = words[0].base_name().ok_or("the program's name is computed")?;
    let arguments = &words[1..];
    // After `time`, bash takes these for syntax and the parser for a program.
    let start = words[0].prefix();
    if ["!", "{", "[[", "coproc"].contains(&name) || start.starts_with('-') || start.contains('=') {
        return Err("it is not clear which word is the program".into());
    }
    match name {
        _ if is_opaque(&words[0]) => Err("it runs commands from text or a file".into()),
        "sh" | "bash" | "dash" | "ash" | "rbash" => shells::read(reading, name, arguments),
        "find" => find::read(reading, words, place).map(|()| Role::Acts),
        "git" if defines_alias(arguments) => Err("it defines an alias".into()),
        _ => match wrappers::named(name) {
            Some(wrapper) => wrapper.read(reading, words, place),
            None => builtins::read(reading, words).map(|()| Role::Acts),
        },
    }
}

fn defines_alias(arguments: &[Word]) -> bool {
    arguments
        .windows(2)
        .any(|pair| pair[0].is("-c") && pair[1].prefix().to_ascii_lowercase().starts_with("alias."))
}
