//! A word with its quotes removed, and what can be said of its value.

use std::ops::RangeInclusive;

use crate::commands::reading::Reading;
use crate::commands::variables::is_name;
use crate::commands::word::{Unknown, Word};
use crate::commands::{Doubt, quote};

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Bare(char),
    Quoted(char),
    Expanded { value: Value, splits: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number,
    Variable(String),
    Text,
}

impl Piece {
    pub fn character(&self) -> Option<char> {
        match self {
            Self::Bare(c) | Self::Quoted(c) => Some(*c),
            Self::Expanded { .. } => None,
        }
    }

    pub fn splits(&self) -> bool {
        matches!(self, Self::Expanded { splits: true, .. })
    }
}

pub fn literal(pieces: &[Piece]) -> String {
    pieces.iter().filter_map(Piece::character).collect()
}

/// Whether it holds only numbers, as `7`, `$((i + 1))` and `{1..9}` do.
pub fn is_number(pieces: &[Piece]) -> bool {
    pieces.iter().all(|piece| match piece {
        Piece::Bare(c) | Piece::Quoted(c) => c.is_ascii_digit() || "-{.,}".contains(*c),
        Piece::Expanded { value, .. } => *value == Value::Number,
    })
}

/// The value of an assignment, which is neither split nor matched against files.
pub fn unsplit(pieces: &[Piece], source: &str) -> Word {
    match pieces.iter().position(|piece| piece.character().is_none()) {
        Some(first) => Word::starting_with(&literal(&pieces[..first]), source, false),
        None => Word::Known(literal(pieces)),
    }
}

pub fn word(pieces: &[Piece], source: &str) -> Result<Word, Doubt> {
    let braces = braces(pieces)?;
    if pieces.iter().any(Piece::splits) {
        return Ok(Word::anything(source, true));
    }
    let places = |wanted: fn(&Piece) -> bool| {
        Some(pieces.iter().position(wanted)?..=pieces.iter().rposition(wanted)?)
    };
    let stars = places(|piece| matches!(piece, Piece::Bare('*' | '?')));
    let several = [stars, between(pieces, '[', ']'), braces];
    let many = several.iter().any(Option::is_some);
    let user = pieces.iter().take_while(|piece| **piece != Piece::Bare('/')).count();
    let tilde = (pieces.first() == Some(&Piece::Bare('~'))).then(|| 0..=user - 1);
    let expanded = places(|piece| piece.character().is_none());
    let open = several.into_iter().chain([tilde.clone(), expanded]).flatten();
    let open = open.map(RangeInclusive::into_inner).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let Some((first, last)) = open else { return Ok(Word::Known(literal(pieces))) };
    let prefix = if tilde == Some(0..=0) { "/".into() } else { literal(&pieces[..first]) };
    let suffix = literal(&pieces[last + 1..]);
    Ok(Word::Unknown(Unknown { source: source.into(), prefix, suffix, many }))
}

fn between(pieces: &[Piece], open: char, close: char) -> Option<RangeInclusive<usize>> {
    let first = pieces.iter().position(|piece| *piece == Piece::Bare(open))?;
    let last = pieces.iter().rposition(|piece| *piece == Piece::Bare(close))?;
    (first < last).then_some(first..=last)
}

fn braces(pieces: &[Piece]) -> Result<Option<RangeInclusive<usize>>, Doubt> {
    let Some(range) = between(pieces, '{', '}') else { return Ok(None) };
    let inside = literal(&pieces[range.clone()]);
    if !inside.contains(',') && !inside.contains("..") {
        return Ok(None);
    }
    // Braces expand first, so `{$,}{a}` makes `${a}`, and `{Z..a}` a backslash and a backquote.
    let spans_cases = inside.as_bytes().windows(5).any(|window| {
        matches!(window, [b'{', from, b'.', b'.', to] if from.is_ascii_alphabetic()
            && from.is_ascii_lowercase() != to.is_ascii_lowercase())
    });
    if spans_cases || pieces.contains(&Piece::Bare('$')) {
        return Err("its braces can expand to shell syntax".into());
    }
    Ok(Some(range))
}

/// Notes the variables that an arithmetic expression reads, and may assign.
pub fn arithmetic(reading: &mut Reading, pieces: &[Piece], source: &str) {
    const EXPANDED: char = '\0';
    let mut outline = String::new();
    let mut is_plain = true;
    for piece in pieces {
        match piece {
            Piece::Expanded { value: Value::Variable(name), .. } => reading.use_in_arithmetic(name),
            Piece::Expanded { value: Value::Text, .. } => is_plain = false,
            _ => {}
        }
        outline.push(piece.character().unwrap_or(EXPANDED));
    }
    let may_assign = ["=", "++", "--"].iter().any(|operator| outline.contains(operator));
    for term in outline.split(|c| " \t\n+-*/%<>=!~&|^?:,()[]".contains(c)) {
        if is_name(term) {
            reading.use_in_arithmetic(term);
            if may_assign {
                reading.assign(term, None, true);
            }
        } else if term.starts_with(|c: char| c.is_ascii_digit()) {
            is_plain &= term.chars().all(|c| c.is_ascii_alphanumeric() || "#\0".contains(c));
        } else {
            is_plain &= term.chars().all(|c| c.is_ascii_digit() || c == EXPANDED);
        }
    }
    if !is_plain {
        reading.evaluates(&quote(source));
    }
}

pub fn arithmetic_text(reading: &mut Reading, text: &str) {
    arithmetic(reading, &text.chars().map(Piece::Quoted).collect::<Vec<_>>(), text);
}
