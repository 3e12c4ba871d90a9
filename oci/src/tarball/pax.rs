//! PAX extended headers: records of the form `LENGTH key=value\n`, whose values may be binary.

use super::{decimal, not_a_number};
use crate::tree::{Time, Xattr};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub(super) fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let (key, value, rest) = split_record(bytes)
                .ok_or_else(|| Error::BadImage("a PAX header is malformed".into()))?;
            records.push((key.to_vec(), value.to_vec()));
            bytes = rest;
        }
        Ok(Self(records))
    }

    pub(super) fn all(&self, key: &str) -> impl Iterator<Item = &[u8]> {
        let matching = self.0.iter().filter(move |(name, _)| name == key.as_bytes());
        matching.map(|(_, value)| value.as_slice())
    }

    /// The last record counts, and an empty one unsets the key.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(name, _)| name == key.as_bytes())?;
        (!value.is_empty()).then_some(value.as_slice())
    }

    pub(super) fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }

    pub(super) fn time(&self, key: &str) -> Result<Option<Time>> {
        self.get(key).map(|text| parse_time(text).ok_or_else(|| not_a_number(text))).transpose()
    }

    pub(super) fn xattrs(&self) -> Result<Box<[Xattr]>> {
        Xattr::keep(self.0.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
        }))
    }
}

fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = bytes.iter().position(|byte| *byte == b' ')?;
    let length = usize::try_from(decimal(&bytes[..space]).ok()?).ok()?;
    let (record, rest) = bytes.split_at_checked(length)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

fn parse_time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let mut digits = fraction.chars().chain(std::iter::repeat('0')).take(9);
    let nanoseconds = digits.try_fold(0, |sum, digit| Some(sum * 10 + digit.to_digit(10)?))?;
    Some(if whole.starts_with('-') && nanoseconds > 0 {
        Time { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds }
    } else {
        Time { seconds, nanoseconds }
    })
}
