//! How servers may read a normalised path.
//!
//! They differ on encoded slashes, `;` parameters, letter case and endings. So a rule that allows
//! gets the narrow reading, in which no wildcard spans what they differ on, and a rule that denies
//! or asks gets the wide one, which is all of theirs at once.

use super::automaton::{EMPTY, Reach, SLASH, Symbol, Text};
use super::path::{DELIMITERS, Path, decode};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Width {
    #[default]
    Narrow,
    Wide,
}

pub const SEGMENT_END: Symbol = Symbol { token: SLASH, reach: Reach::Deep };
/// Ends a segment for some servers, and is part of one for others.
const ENCODED_SLASH: Symbol = Symbol { token: SLASH, reach: Reach::Star };

pub fn narrow<'a>(segments: impl Iterator<Item = &'a str>) -> Text {
    let mut text = Text::default();
    for segment in segments {
        if segment.is_empty() {
            text.symbols.push(Symbol { token: EMPTY, reach: Reach::Deep });
        }
        text.symbols.extend(percent_encoding::percent_decode_str(segment).map(narrow_symbol));
        text.symbols.push(SEGMENT_END);
    }
    text
}

pub fn narrow_symbol(byte: u8) -> Symbol {
    let reach = match byte {
        b'/' | b'\\' => Reach::Deep,
        // The path may end here, so nothing that a pattern asks for afterwards is certain.
        _ if byte == b'%' || DELIMITERS.contains(&byte.into()) => Reach::Rest,
        _ => Reach::Star,
    };
    Symbol { token: byte.into(), reach }
}

/// One text for each number of times that the path can be decoded.
pub fn wide(path: &Path) -> Vec<Text> {
    let mut segments: Vec<_> = path.segments().filter(|s| !s.is_empty()).map(decode).collect();
    let mut texts = vec![wide_text(&segments)];
    while segments.iter().any(|segment| segment.contains('%') && decode(segment) != *segment) {
        segments = segments.iter().map(|segment| decode(segment)).collect();
        texts.push(wide_text(&segments));
    }
    texts
}

/// Goes through upper case, since servers that compare that way take `ſ` for `s`.
pub fn fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

fn wide_text(segments: &[String]) -> Text {
    let (mut symbols, mut bytes) = (Vec::new(), Vec::new());
    for segment in segments {
        for byte in fold(segment).replace('\\', "/").bytes() {
            let plain = Symbol { token: byte.into(), reach: Reach::Star };
            symbols.push(if byte == b'/' { ENCODED_SLASH } else { plain });
            bytes.push(byte);
        }
        symbols.push(SEGMENT_END);
        bytes.push(b'/');
    }
    Text { optional: ignorable(&bytes, &symbols), symbols, merges_slashes: true }
}

/// The parts that some server ignores. `bytes` ends in a slash.
fn ignorable(bytes: &[u8], symbols: &[Symbol]) -> Vec<(usize, usize)> {
    let mut ranges = Vec::new();
    let last = bytes.len().saturating_sub(1);
    // Each is the nearest such place to the right. A name ends at a slash or a delimiter.
    let (mut segment_end, mut slash, mut name_end, mut not_space) = (last, last, last, last);
    let (mut only_padding, mut may_be_last) = (true, true);
    for (at, &byte) in bytes.iter().enumerate().rev() {
        let starts_name = at == 0 || bytes[at - 1] == b'/';
        if byte != b' ' {
            not_space = at;
        } else if starts_name {
            // Some routers trim each segment.
            ranges.push((at, not_space));
        }
        if byte == b'/' {
            may_be_last &= only_padding;
            (slash, name_end, only_padding) = (at, at, true);
            if symbols[at].reach == Reach::Deep {
                segment_end = at;
            }
        } else if DELIMITERS.contains(&byte.into()) {
            ranges.extend([(at, slash), (at, segment_end), (at, last)]);
            (name_end, only_padding, may_be_last) = (at, true, true);
        } else {
            // Windows drops dots and spaces from the end of a name, Rails and others take what
            // follows a dot for a format, and git servers serve `name.git` as `name`.
            only_padding &= byte == b'.' || byte == b' ';
            let is_format = byte == b'.' && may_be_last && !starts_name;
            let is_git = &bytes[at..name_end] == b".git" && !starts_name;
            if only_padding || is_format || is_git {
                ranges.push((at, name_end));
            }
        }
    }
    ranges.reverse();
    ranges
}
