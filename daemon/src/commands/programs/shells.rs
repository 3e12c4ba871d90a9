//! A shell that a command starts, and the options that change how a shell reads.

use super::Role;
use super::options::UNSURE;
use crate::commands::reading::Reading;
use crate::commands::word::Word;
use crate::commands::{Doubt, quote, shell};

/// Not `-k`, which makes assignments of arguments, nor `-H`, which expands history.
const LETTERS: &str = "abefhmnuvxCEPT";

const NAMES: &str = "allexport errexit errtrace functrace monitor noclobber noexec noglob notify \
    nounset physical pipefail verbose xtrace dotglob extglob failglob globstar inherit_errexit \
    lastpipe nocasematch nullglob";

const READS_INPUT: &str = "the shell reads its commands from its input";

pub fn read(reading: &mut Reading, name: &str, mut arguments: &[Word]) -> Result<Role, Doubt> {
    while let Some(long) = arguments.first().and_then(Word::known) {
        match long {
            "--version" | "--help" if name == "bash" => return Ok(Role::Acts),
            "--login" | "--noprofile" | "--norc" => arguments = &arguments[1..],
            _ => break,
        }
    }
    let (letters, rest) = options(arguments, "cl")?;
    let first = rest.first().ok_or(READS_INPUT)?;
    if !letters.contains('c') {
        // A script is a program like any other, unless it is a descriptor.
        let file = first.base_name().ok_or("the script's name is computed")?;
        let is_input = file.starts_with("std") && !file.contains('.')
            || ["tty", "environ", "cmdline"].contains(&file)
            || file.bytes().all(|byte| byte.is_ascii_digit());
        return if is_input { Err(READS_INPUT.into()) } else { Ok(Role::Acts) };
    }
    let script = first.known().ok_or("the shell's commands are computed")?;
    let outside = std::mem::replace(&mut reading.for_sh, !name.ends_with("bash"));
    shell::read(reading, script);
    reading.for_sh = outside;
    Ok(Role::Passes)
}

/// Gives the letters among the options of a shell or of `set`, and the words after them.
pub fn options<'a>(mut rest: &'a [Word], extra: &str) -> Result<(String, &'a [Word]), Doubt> {
    let mut letters = String::new();
    let is_option = |word: &&Word| word.may_be_option() || word.prefix().starts_with('+');
    while let Some(word) = rest.first().filter(is_option) {
        rest = &rest[1..];
        let text = word.known().ok_or(UNSURE)?;
        if text == "--" || text == "-" {
            break;
        }
        for letter in text.chars().skip(1) {
            match letter {
                'o' | 'O' => rest.split_off_first().map_or(Ok(()), check_name)?,
                's' | 'i' => return Err(READS_INPUT.into()),
                _ if LETTERS.contains(letter) || extra.contains(letter) => letters.push(letter),
                _ => return Err(format!("its option {} is not understood", quote(text)).into()),
            }
        }
    }
    Ok((letters, rest))
}

pub fn check_name(option: &Word) -> Result<(), Doubt> {
    if NAMES.split(' ').any(|name| option.is(name)) {
        return Ok(());
    }
    Err(format!("the option {} may change how the shell reads", quote(option.text())).into())
}
