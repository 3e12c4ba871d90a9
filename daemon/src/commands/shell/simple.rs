//! A simple command: its assignments, its redirections and its words.

use brush_parser::ast::{
    self, Assignment, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item,
    IoFileRedirectKind as Direction, IoFileRedirectTarget as Target, IoRedirect, SimpleCommand,
};

use super::expansion::Kind;
use super::pieces::{self, Piece};
use super::tokens::AMBIGUOUS;
use super::walk::{expand, subshell};
use crate::commands::pattern::WRITE;
use crate::commands::programs::{self, DECLARATIONS};
use crate::commands::reading::{Reading, Run};
use crate::commands::word::Word;
use crate::commands::{Doubt, quote};

const NOT_FILES: [&str; 3] = ["/dev/null", "/dev/stdout", "/dev/stderr"];

pub fn command(reading: &mut Reading, command: &SimpleCommand) -> Result<(), Doubt> {
    let name = command.word_or_name.as_ref();
    let declares = name.is_some_and(|name| DECLARATIONS.contains(&name.value.as_str()));
    let prefix = command.prefix.iter().flat_map(|prefix| &prefix.0).map(|item| (item, true));
    let suffix = command.suffix.iter().flat_map(|suffix| &suffix.0).map(|item| (item, false));
    let mut words: Vec<Word> = name.iter().map(|name| word(reading, name).0).collect();
    // To `sh`, `a &>f b` is `a &` and `>f b`.
    let mut words_before_split = None;
    for (item, is_prefix) in prefix.chain(suffix) {
        match item {
            Item::IoRedirect(it) => {
                if matches!(it, IoRedirect::OutputAndError(..)) && !is_prefix {
                    words_before_split.get_or_insert(words.len());
                }
                redirect(reading, it)?;
            }
            Item::ProcessSubstitution(_, inner) => {
                subshell(reading, inner)?;
                words.push(Word::starting_with("/dev/fd/", "<(…)", false));
            }
            Item::AssignmentWord(it, _) if is_prefix => assignment(reading, it)?,
            Item::AssignmentWord(it, _) if matches!(it.value, AssignmentValue::Array(_)) => {
                assignment(reading, it)?;
                words.push(Word::Known(format!("{}=", it.name)));
            }
            Item::AssignmentWord(_, text) if declares => {
                let pieces = expand(reading, &text.value, Kind::Word);
                // Braces make bash treat it as any other word.
                words.push(match pieces.contains(&Piece::Bare('{')) {
                    true => pieces::word(&pieces, &text.value)?,
                    false => pieces::unsplit(&pieces, &text.value),
                });
            }
            Item::AssignmentWord(_, text) | Item::Word(text) => words.push(word(reading, text).0),
        }
    }
    if words_before_split.is_some_and(|count| count < words.len()) {
        reading.doubt("`&>`", "`sh` reads the words after it as another command".into());
    }
    programs::run(reading, words, None);
    Ok(())
}

pub fn word(reading: &mut Reading, ast::Word { value, .. }: &ast::Word) -> (Word, Vec<Piece>) {
    let pieces = expand(reading, value, Kind::Word);
    let word = pieces::word(&pieces, value).unwrap_or_else(|doubt| {
        reading.doubt(&quote(value), doubt);
        Word::anything(value, true)
    });
    (word, pieces)
}

fn assignment(reading: &mut Reading, assignment: &Assignment) -> Result<(), Doubt> {
    let has_subscript = matches!(assignment.name, AssignmentName::ArrayElementName(..));
    if reading.for_sh && (assignment.append || has_subscript) {
        reading.doubt(&quote(&assignment.to_string()), "`sh` may take it for a program".into());
    }
    let name = match &assignment.name {
        AssignmentName::VariableName(name) => name,
        AssignmentName::ArrayElementName(name, subscript) => {
            expand(reading, subscript, Kind::Arithmetic);
            name
        }
    };
    match &assignment.value {
        AssignmentValue::Scalar(text) => {
            let pieces = expand(reading, &text.value, Kind::Word);
            let value = pieces::unsplit(&pieces, &text.value);
            let whole = value.known().filter(|_| !assignment.append);
            reading.assign(name, whole, pieces::is_number(&pieces));
        }
        AssignmentValue::Array(elements) => {
            let mut is_number = true;
            for (subscript, text) in elements {
                if let Some(subscript) = subscript {
                    expand(reading, &subscript.value, Kind::Arithmetic);
                } else if text.value.starts_with('[') {
                    // Bash reads on to the `]` across blanks.
                    return Err(AMBIGUOUS.into());
                }
                is_number &= pieces::is_number(&word(reading, text).1);
            }
            reading.assign(name, None, is_number);
        }
    }
    Ok(())
}

pub fn redirect(reading: &mut Reading, redirect: &IoRedirect) -> Result<(), Doubt> {
    let written = match redirect {
        IoRedirect::HereDocument(_, document) => {
            if document.requires_expansion {
                expand(reading, &document.doc.value, Kind::Document);
            } else {
                reading.note_text(&document.doc.value);
            }
            None
        }
        IoRedirect::HereString(_, text)
        | IoRedirect::File(_, Direction::Read, Target::Filename(text)) => {
            word(reading, text);
            None
        }
        IoRedirect::OutputAndError(path, _) | IoRedirect::File(_, _, Target::Filename(path)) => {
            Some(word(reading, path).0)
        }
        IoRedirect::File(_, _, Target::Fd(_)) => None,
        IoRedirect::File(_, _, Target::ProcessSubstitution(_, inner)) => {
            return subshell(reading, inner);
        }
        IoRedirect::File(_, _, Target::Duplicate(target)) => duplicate(reading, target),
    };
    if let Some(path) = written.filter(|path| !NOT_FILES.iter().any(|name| path.is(name))) {
        reading.runs.push(Run { words: vec![WRITE.into(), path], needs_rule: true, within: None });
    }
    Ok(())
}

/// The file that `>&target` writes, if it names one.
fn duplicate(reading: &mut Reading, target: &ast::Word) -> Option<Word> {
    let (word, _) = word(reading, target);
    let text = word.known().unwrap_or("$");
    if text.strip_suffix('-').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    // Bash expands such a name twice, and reads `>&-a` as `>&- a`.
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if !is_plain || text.starts_with('-') {
        reading.doubt(&quote(&format!(">&{}", target.value)), AMBIGUOUS.into());
    }
    Some(word)
}
