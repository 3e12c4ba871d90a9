//! Programs whose last words are another command.

use super::options::{Split, UNSURE, split};
use super::{Role, run};
use crate::commands::Doubt;
use crate::commands::reading::{Reading, Within};
use crate::commands::word::Word;

pub struct Wrapper {
    name: &'static str,
    options: &'static str,
    /// How many words stand between the options and the command.
    operands: usize,
}

const fn wrapper(name: &'static str, operands: usize, options: &'static str) -> Wrapper {
    Wrapper { name, options, operands }
}

const WRAPPERS: [Wrapper; 19] = [
    wrapper("builtin", 0, ""),
    wrapper("busybox", 0, ""),
    wrapper("chroot", 1, "userspec= groups= skip-chdir"),
    wrapper("chrt", 1, "b f i o r batch fifo idle other rr"),
    wrapper("command", 0, "p v V"),
    wrapper("doas", 0, "n u="),
    wrapper("env", 0, "i 0 v u= C= ignore-environment null unset= chdir="),
    wrapper("exec", 0, "c l"),
    wrapper("flock", 1, "s x e n o u F w= E= shared exclusive nonblock close timeout= wait="),
    wrapper("ionice", 0, "t c= n= class= classdata= ignore"),
    wrapper("nice", 0, "0 1 2 3 4 5 6 7 8 9 n= adjustment="),
    wrapper("nohup", 0, ""),
    wrapper("setsid", 0, "c f w ctty fork wait"),
    wrapper("stdbuf", 0, "i= o= e= input= output= error="),
    wrapper(
        "sudo",
        0,
        "b E H k n P S u= g= p= D= background preserve-env set-home non-interactive stdin user= \
         group= prompt= chdir=",
    ),
    wrapper("taskset", 1, "a c all-tasks cpu-list"),
    wrapper("time", 0, "p v q f= portability verbose quiet format="),
    wrapper("timeout", 1, "v k= s= foreground preserve-status verbose kill-after= signal="),
    wrapper(
        "xargs",
        0,
        "0 r t x a= d= E= I= L= n= P= s= null no-run-if-empty verbose exit arg-file= delimiter= \
         max-args= max-procs= max-chars=",
    ),
];

/// They change the user or the root, or make a file, so they need a rule of their own.
const ACTING: [&str; 4] = ["chroot", "doas", "flock", "sudo"];

pub fn named(name: &str) -> Option<&'static Wrapper> {
    WRAPPERS.iter().find(|wrapper| wrapper.name == name)
}

impl Wrapper {
    pub fn read(&self, reading: &mut Reading, words: &[Word], place: usize) -> Result<Role, Doubt> {
        if matches!(&words[1..], [only] if only.is("--version") || only.is("--help")) {
            return Ok(Role::Acts);
        }
        let split = split(self.options, &words[1..])?;
        if self.name == "command" && split.has(&["v", "V"]) {
            return Ok(Role::Acts);
        }
        let (operands, mut rest) = split.rest.split_at(self.operands.min(split.rest.len()));
        if operands.iter().any(Word::is_many) {
            return Err(UNSURE.into());
        }
        while let ("env" | "sudo", [first, others @ ..]) = (self.name, rest)
            && let Some((name, value)) = first.prefix().split_once('=')
            && !first.is_many()
        {
            let value = first.known().map(|_| value);
            reading.assign(name, value, value.is_some_and(|it| it.parse::<u64>().is_ok()));
            rest = others;
        }
        let command = match (self.name, rest) {
            ("chroot", []) => return Err("it starts a shell that reads its input".into()),
            (_, []) => return Ok(Role::Acts),
            ("xargs", _) => with_input(&split)?,
            _ => rest.to_vec(),
        };
        let within = Within { run: place, word: words.len() - rest.len() };
        run(reading, command, Some(within));
        Ok(if ACTING.contains(&self.name) { Role::Acts } else { Role::Passes })
    }
}

/// The command of `xargs`, with the words that it will read.
fn with_input(split: &Split) -> Result<Vec<Word>, Doubt> {
    let markers = split.values(&["I"]);
    let mut command = match markers[..] {
        [] => split.rest.to_vec(),
        [Word::Known(marker)] => split.rest.iter().map(|word| filled(word, marker)).collect(),
        _ => return Err(UNSURE.into()),
    };
    // A later `-L` or `-n` cancels `-I`.
    if markers.is_empty() || split.has(&["L", "n", "max-args"]) {
        command.push(Word::anything("…", true));
    }
    Ok(command)
}

/// `word`, once something unknown has replaced each `marker` in it.
pub fn filled(word: &Word, marker: &str) -> Word {
    match word {
        Word::Known(text) => match text.split_once(marker) {
            Some((before, _)) => Word::starting_with(before, text, false),
            None => word.clone(),
        },
        Word::Unknown(_) => Word::anything(word.text(), word.is_many()),
    }
}
