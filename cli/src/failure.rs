//! Errors as people see them: an `error:` line with every cause, then a `hint:` line.

use crate::client::ApiError;
use crate::console;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Hinted {
    message: String,
    hint: String,
}

/// An error that knows its fix.
pub fn hinted(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Hinted { message: message.into(), hint: hint.into() }.into()
}

pub fn report(error: &anyhow::Error) {
    console::note("error", format!("{error:#}"));
    let hint = error.chain().find_map(|cause| match cause.downcast_ref::<Hinted>() {
        Some(hinted) => Some(hinted.hint.as_str()),
        None => cause.downcast_ref::<ApiError>()?.hint(),
    });
    if let Some(hint) = hint {
        console::note("hint", hint);
    }
}
