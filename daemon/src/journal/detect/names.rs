//! What the look of a name says. Names arrive in lower case, so base64 has lost its capitals.

use std::net::IpAddr;

/// Longer than a container's id, and than the last group of a UUID.
const HEX_RUN: usize = 16;
/// Longer than the random part of a CDN's names.
const MIXED_RUN: usize = 20;
const ANY_RUN: usize = 40;
/// So long a name carries data, however short its labels are.
const LONG_NAME: usize = 150;
/// Resolvers ask for these by themselves.
const ROUTINE_SUFFIXES: [&str; 2] = [".cluster.local", ".arpa"];

/// The runs of letters and digits in a name that look like hex, base32 or base64. A search
/// domain that a resolver appends does not change it.
pub fn encoded_part(name: &str) -> String {
    if name.len() >= LONG_NAME {
        return name.into();
    }
    let labels = name.split('.').filter(|label| !label.starts_with("xn--"));
    labels.flat_map(|label| label.split(['-', '_'])).filter(|run| is_encoded(run)).collect()
}

fn is_encoded(run: &str) -> bool {
    let run = run.as_bytes();
    let count = |wanted: fn(&u8) -> bool| run.iter().filter(|byte| wanted(byte)).count();
    // Words have a vowel for every two or three letters, and their digits stand together.
    let unspeakable = || count(|byte| b"aeiou".contains(byte)) * 4 < count(u8::is_ascii_alphabetic);
    let switches = run.windows(2).filter(|two| two[0].is_ascii_digit() != two[1].is_ascii_digit());
    match run.len() {
        ANY_RUN.. => true,
        HEX_RUN.. if run.iter().all(u8::is_ascii_hexdigit) => true,
        MIXED_RUN.. => switches.count() >= 4 || unspeakable(),
        _ => false,
    }
}

/// What tells one destination from another: an address, or the first two labels of a name, which
/// are the same whichever search domain is appended.
pub fn as_meant(host: &str) -> Option<&str> {
    if host.parse::<IpAddr>().is_ok() {
        return Some(host);
    }
    let routine = ROUTINE_SUFFIXES.iter().any(|suffix| host.ends_with(suffix));
    (!routine).then(|| host.match_indices('.').nth(1).map_or(host, |(end, _)| &host[..end]))
}
