//! Tells a credential that the guest brought from a placeholder and the words around it.

use hyper::HeaderMap;
use hyper::header::{COOKIE, HeaderName};

use super::placeholder;

/// A header is a credential if a word of its name ends in one of these.
const CREDENTIAL_WORDS: [&str; 11] = [
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "secret",
    "token",
];
/// As in `Idempotency-Key`, `Sec-WebSocket-Key` and `npm-auth-type`.
const HARMLESS_WORDS: [&str; 3] = ["idempotency", "websocket", "type"];
/// Some servers take a key from either half of a Basic pair. Keys are longer than this.
const MAX_NAME_BYTES: usize = 19;

pub fn has_foreign(headers: &HeaderMap, is_ours: impl Fn(&[u8]) -> bool) -> bool {
    headers.iter().filter(|(name, _)| is_credential(name)).any(|(name, value)| {
        let value = value.as_bytes().trim_ascii();
        let clean = if name == COOKIE {
            value.split(|byte| *byte == b';').all(|cookie| is_our_cookie(cookie, &is_ours))
        } else if let Some(pair) = placeholder::basic_pair(value) {
            is_our_pair(&pair, &is_ours)
        } else {
            value.is_empty() || is_our_token(value, &is_ours)
        };
        !clean
    })
}

pub fn is_credential(name: &HeaderName) -> bool {
    let words = || name.as_str().split(['-', '_', '.']);
    words().any(|word| CREDENTIAL_WORDS.iter().any(|ending| word.ends_with(ending)))
        && !words().any(|word| HARMLESS_WORDS.contains(&word))
}

fn is_our_cookie(cookie: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> bool {
    let value = cookie.splitn(2, |byte| *byte == b'=').last().unwrap_or_default().trim_ascii();
    let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
    cookie.trim_ascii().is_empty() || is_ours(unquoted.unwrap_or(value))
}

/// A placeholder, and beside it another, a short name or a mail address.
fn is_our_pair(pair: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> bool {
    let mut halves = pair.splitn(2, |byte| *byte == b':');
    let (user, password) = (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
    let is_name = |half: &[u8]| half.len() <= MAX_NAME_BYTES || is_ours(half);
    let is_mail = user.contains(&b'@') && !user.contains(&b' ');
    (is_ours(password) && (is_name(user) || is_mail)) || (is_ours(user) && is_name(password))
}

/// A placeholder after at most two words, as in `Bearer …` and `Token token="…"`.
fn is_our_token(value: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> bool {
    let is_word = |word: &&[u8]| {
        word.len() <= MAX_NAME_BYTES
            && word.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte))
    };
    let parts = value.split(|byte| b" =\"".contains(byte)).filter(|part| !part.is_empty());
    match parts.take(4).collect::<Vec<_>>().split_last() {
        Some((last, words)) => words.len() <= 2 && words.iter().all(is_word) && is_ours(last),
        None => false,
    }
}
