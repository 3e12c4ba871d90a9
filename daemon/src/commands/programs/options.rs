//! Finds where a program's options end. An option that is not listed may take a value or run a
//! command, so it is a doubt.

use crate::commands::word::Word;
use crate::commands::{Doubt, quote};

pub const UNSURE: &str = "a word that is not known stands where an option or the program may be";

pub struct Split<'a> {
    /// Without dashes, and with their values.
    pub options: Vec<(&'a str, Option<Word>)>,
    pub rest: &'a [Word],
}

impl Split<'_> {
    pub fn has(&self, names: &[&str]) -> bool {
        self.options.iter().any(|(name, _)| names.contains(name))
    }

    pub fn values(&self, names: &[&str]) -> Vec<&Word> {
        let given = self.options.iter().filter(|(name, _)| names.contains(name));
        given.filter_map(|(_, value)| value.as_ref()).collect()
    }
}

/// `known` lists names between spaces, with `=` after those that take a value.
pub fn split<'a>(known: &str, mut rest: &'a [Word]) -> Result<Split<'a>, Doubt> {
    let takes_value = |name: &str| {
        let entry = known.split(' ').find(|entry| entry.trim_end_matches('=') == name);
        let unknown = || format!("its option {} is not understood", quote(name));
        entry.filter(|_| !name.is_empty()).map(|entry| entry.ends_with('=')).ok_or_else(unknown)
    };
    let mut options = Vec::new();
    while let Some(word) = rest.first().filter(|word| word.may_be_option() && !word.is("-")) {
        rest = &rest[1..];
        let text = word.known().ok_or(UNSURE)?;
        if text == "--" {
            break;
        }
        let mut value = |attached: Option<&str>| match attached {
            Some(text) => Ok(Word::from(text)),
            None => rest.split_off_first().filter(|it| !it.is_many()).cloned().ok_or(UNSURE),
        };
        if let Some(long) = text.strip_prefix("--") {
            let (name, attached) =
                long.split_once('=').map_or((long, None), |it| (it.0, Some(it.1)));
            if name.len() == 1 {
                return Err(format!("its option {} is not understood", quote(text)).into());
            }
            options.push((name, takes_value(name)?.then(|| value(attached)).transpose()?));
            continue;
        }
        for (at, letter) in text.char_indices().skip(1) {
            let (name, attached) = text[at..].split_at(letter.len_utf8());
            if takes_value(name)? {
                options.push((name, Some(value(Some(attached).filter(|it| !it.is_empty()))?)));
                break;
            }
            options.push((name, None));
        }
    }
    Ok(Split { options, rest })
}
