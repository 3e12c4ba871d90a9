//! Where in a header's value a placeholder can stand.

use std::ops::Range;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

/// A placeholder is this and 32 lower-case hex digits.
pub const PREFIX: &str = "bwsecret_";
const LENGTH: usize = PREFIX.len() + 32;

pub const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The first thing in `text` that has a placeholder's form.
pub fn find(text: &[u8]) -> Option<Range<usize>> {
    let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let start = text.windows(LENGTH).position(|window| {
        window.strip_prefix(PREFIX.as_bytes()).is_some_and(|digits| digits.iter().all(is_digit))
    })?;
    Some(start..start + LENGTH)
}

/// The decoded `user:password` of Basic authentication.
pub fn basic_pair(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.trim_ascii().split_at_checked("basic ".len())?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| BASE64.decode(encoded.trim_ascii()).ok())?
}
