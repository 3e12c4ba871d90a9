//! Puts secrets in the place of their placeholders, and takes them out of what comes back.
//!
//! A value goes only into a request's header, over TLS, within its scope. No error and no `Debug`
//! output here holds one.

mod added;
mod credential;
mod forms;
mod framing;
mod keyring;
mod mask;
mod placeholder;
mod range;
mod redact;
#[cfg(test)]
mod tests;

pub use added::Added;
pub use keyring::{Granted, Keyring, Misplaced, Used};
pub use mask::Masker;
pub use placeholder::PREFIX;
pub use redact::{Redacted, Redactor, Unreadable};

/// A shorter value would turn up in answers by chance, and be masked there.
pub const MIN_VALUE_BYTES: usize = 8;
/// Servers commonly refuse a longer header line.
pub const MAX_VALUE_BYTES: usize = 8192;

/// Whether `value` may be stored. The error does not quote it.
pub fn check_value(value: &str) -> Result<(), String> {
    let fault = if value.len() > MAX_VALUE_BYTES {
        &format!("is longer than {MAX_VALUE_BYTES} bytes")
    } else if value.contains(['\r', '\n']) {
        "has a line break, which a header cannot carry"
    } else if value.starts_with('\u{feff}') {
        "starts with a byte order mark"
    } else if !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        "has a character that is not printable ASCII, which a header cannot carry"
    } else if value.trim_ascii() != value {
        "starts or ends with a space, which a header would lose"
    } else if value.len() < MIN_VALUE_BYTES {
        &format!("is shorter than {MIN_VALUE_BYTES} characters, too short to find in answers")
    } else if placeholder::find(value.as_bytes()).is_some() {
        "holds a placeholder, not the secret behind it"
    } else {
        return Ok(());
    };
    Err(format!("the value {fault}"))
}
