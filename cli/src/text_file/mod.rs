//! Reads text that a person saved, in whichever way their editor or shell saves it.

pub mod env;

use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 20;

/// The file's text, without a byte order mark, and with `\n` between its lines.
pub fn read(path: &Path) -> Result<String> {
    read_from(std::fs::File::open(path)?)
}

pub fn read_from(source: impl Read) -> Result<String> {
    Ok(decode(read_bytes(source)?)?.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_bytes(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    Ok(bytes)
}

/// Takes UTF-8, and UTF-16 as PowerShell's `>` writes it. An error quotes none of the text.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map(without_mark).map_err(|error| {
                let line = LineStarts::of(error.as_bytes()).line(error.utf8_error().valid_up_to());
                anyhow!("line {line} is not UTF-8; save it as UTF-8")
            });
        }
    };
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    let text = text.ok().filter(|text| odd.is_empty() && !text.contains('\0'));
    text.map(without_mark).ok_or_else(|| anyhow!("it is not UTF-8 or UTF-16; save it as UTF-8"))
}

fn without_mark(text: String) -> String {
    text.trim_start_matches('\u{feff}').to_owned()
}

/// An error names the line but does not quote it, since it may hold a key.
pub fn toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = LineStarts::of(text).line(error.span().map_or(0, |span| span.start));
        anyhow!("{} at line {line}", error.message().trim())
    })
}

pub struct LineStarts(Vec<usize>);

impl LineStarts {
    pub fn of(text: impl AsRef<[u8]>) -> Self {
        let breaks = text.as_ref().iter().enumerate().filter(|(_, byte)| **byte == b'\n');
        Self(breaks.map(|(at, _)| at + 1).collect())
    }

    /// The line, counted from 1, that holds the byte.
    pub fn line(&self, offset: usize) -> usize {
        self.0.partition_point(|&start| start <= offset) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_encoding_gives_the_same_text() {
        for text in ["abé\n", "\u{feff}abé\n"] {
            let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.into(), little, big] {
                assert_eq!(decode(bytes).unwrap(), "abé\n");
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(decode(b"a\nb\ncaf\xe9".into()).unwrap_err().to_string().contains("line 3"));
        assert!(decode(b"\xff\xfe\0\0a\0\0\0".into()).is_err());
    }
}
