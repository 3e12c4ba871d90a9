//! The builtins that take the name of a variable. They can set `PATH`, and they evaluate the
//! subscript in a name such as `a[$(…)]`.

use super::options::split;
use super::shells;
use crate::commands::reading::Reading;
use crate::commands::variables::is_name;
use crate::commands::word::{Word, show};
use crate::commands::{Doubt, shell};

pub const DECLARATIONS: [&str; 5] = ["export", "declare", "typeset", "local", "readonly"];

const NOT_A_NAME: &str = "the name of a variable in it is computed or has a subscript";

pub fn read(reading: &mut Reading, words: &[Word]) -> Result<(), Doubt> {
    let [Word::Known(name), arguments @ ..] = words else { return Ok(()) };
    let name = name.as_str();
    match name {
        _ if DECLARATIONS.contains(&name) => declare(reading, name, words),
        "read" => {
            let split = split("e r s a= d= i= n= N= p= t= u=", arguments)?;
            fill(reading, split.rest.iter().chain(split.values(&["a"])))
        }
        "mapfile" | "readarray" => fill(reading, split("t d= n= O= s= u=", arguments)?.rest),
        "getopts" => match split("", arguments)?.rest {
            [letters, name, ..] if !letters.is_many() => fill(reading, [name]),
            _ => Err(NOT_A_NAME.into()),
        },
        "printf" => printf(reading, words),
        "unset" => split("f v n", arguments)?.rest.iter().try_for_each(|word| {
            // Without a `PATH`, bash looks in the current directory.
            if plain_name(word)? == "PATH" {
                reading.assign("PATH", None, false);
            }
            Ok(())
        }),
        "let" => {
            for argument in arguments {
                match argument.known() {
                    Some(text) => shell::arithmetic_text(reading, text),
                    None => reading.evaluates(&show(words)),
                }
            }
            Ok(())
        }
        "test" | "[" => {
            let names = |pair: &[Word]| pair[0].may_be("-v") && may_have_subscript(&pair[1]);
            let splits = |word: &Word| word.is_many() && word.may_be("-v");
            if arguments.iter().any(splits) || arguments.windows(2).any(names) {
                reading.evaluates(&show(words));
            }
            Ok(())
        }
        "wait" if arguments.iter().any(|word| word.prefix().starts_with('-')) => {
            split("f n", arguments).map(drop)
        }
        "wait" => {
            let is_unsure =
                |word: &Word| word.may_be_option() && word.text().trim_matches('"') != "$!";
            if arguments.iter().any(is_unsure) {
                reading.evaluates(&show(words));
            }
            Ok(())
        }
        "set" => shells::options(arguments, "").map(drop),
        "shopt" => split("o p q s u", arguments)?.rest.iter().try_for_each(shells::check_name),
        // `hash -p` binds a name to any file, and `jobs -x` runs its arguments.
        "hash" => split("d l r t", arguments).map(drop),
        "jobs" => split("l n p r s", arguments).map(drop),
        _ => Ok(()),
    }
}

fn may_have_subscript(word: &Word) -> bool {
    word.known().is_none_or(|text| text.contains('['))
}

fn plain_name(word: &Word) -> Result<&str, Doubt> {
    word.known().filter(|name| is_name(name)).ok_or_else(|| NOT_A_NAME.into())
}

fn fill<'a>(reading: &mut Reading, names: impl IntoIterator<Item = &'a Word>) -> Result<(), Doubt> {
    for name in names {
        reading.assign(plain_name(name)?, None, false);
    }
    Ok(())
}

fn printf(reading: &mut Reading, words: &[Word]) -> Result<(), Doubt> {
    let mut rest = &words[1..];
    if rest.first().is_some_and(|it| it.is("--") || it.prefix().starts_with("-v")) {
        let split = split("v=", rest)?;
        fill(reading, split.values(&["v"]))?;
        rest = split.rest;
    }
    match rest {
        [Word::Known(format), _, ..] => {
            let is_modifier = |c: char| c.is_ascii_digit() || "#'-+ .*hjlLtz".contains(c);
            let format = format.replace("%%", "");
            let mut conversions = format.split('%').skip(1);
            if conversions.any(|it| it.trim_start_matches(is_modifier).starts_with('n')) {
                return Err("`%n` assigns to a variable".into());
            }
        }
        [format @ Word::Unknown(_), others @ ..] if format.is_many() || !others.is_empty() => {
            reading.evaluates(&show(words));
        }
        _ => {}
    }
    Ok(())
}

fn declare(reading: &mut Reading, builtin: &str, words: &[Word]) -> Result<(), Doubt> {
    let exports = builtin == "export";
    let split = split(if exports { "f n p" } else { "a A f F g i p r x" }, &words[1..])?;
    for word in split.rest {
        let (target, value) = match word.prefix().split_once('=') {
            Some((target, value)) => (target, word.known().map(|_| value)),
            None => (plain_name(word)?, None),
        };
        let name = target.strip_suffix('+').unwrap_or(target);
        if !is_name(name) {
            return Err(NOT_A_NAME.into());
        }
        if split.has(&["i"]) {
            reading.use_in_arithmetic(name);
        }
        let has_value = word.prefix().len() > target.len();
        // If the variable is an array, a value in parentheses is expanded again.
        if has_value && !exports && value.is_none_or(|value| value.starts_with('(')) {
            reading.evaluates(&show(words));
        }
        // `local PATH` unsets it, but `export PATH` changes nothing.
        if has_value || !exports && !split.has(&["p", "f", "F"]) {
            let is_number = !has_value || value.is_some_and(|it| it.parse::<i64>().is_ok());
            reading.assign(name, value.filter(|_| name == target), is_number);
        }
    }
    Ok(())
}
