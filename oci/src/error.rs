//! Why an image could not be had, by who can put it right.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is a sentence for the user. Untrusted text in it is escaped and cut short.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    BadReference(String),
    #[error("{0}")]
    NotFound(String),
    /// Wrong or missing credentials.
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    WrongDigest(String),
    /// The registry was unreachable, silent, overloaded or cut off, also after retries.
    #[error("{0}")]
    Interrupted(String),
    #[error("{0}")]
    RefusedAddress(String),
    /// The registry's answer does not follow the protocol.
    #[error("{0}")]
    Registry(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    BadImage(String),
    #[error("the work on the image was cancelled")]
    Cancelled,
    /// The host's fault, never the image's.
    #[error("cannot read or write the image's files on the host: {0}")]
    Io(#[from] io::Error),
}

impl Error {
    /// Our own readers pass an `Error` through the decoders. Any other failure is a decoder's.
    pub(crate) fn from_stream(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => ours,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::cut_short(),
            Err(error) => Self::BadImage(format!("cannot decompress the data: {error}")),
        }
    }

    pub(crate) fn cut_short() -> Self {
        Self::BadImage("the data is cut short".into())
    }

    /// Says in which part of the image the fault lies.
    pub(crate) fn within(self, part: &str) -> Self {
        match self {
            Self::BadImage(why) => Self::BadImage(format!("{part}: {why}")),
            Self::TooLarge(why) => Self::TooLarge(format!("{part}: {why}")),
            other => other,
        }
    }
}

pub(crate) fn stop_if(cancel: &AtomicBool) -> Result<()> {
    if cancel.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
}

/// Untrusted text made fit for a terminal or a log line.
pub(crate) fn printable(text: impl AsRef<[u8]>) -> String {
    const SHOWN: usize = 300;
    let text = text.as_ref();
    let mut shown = String::new();
    for character in String::from_utf8_lossy(&text[..text.len().min(SHOWN)]).chars() {
        match character {
            '"' | '\'' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    if text.len() > SHOWN {
        shown.push('…');
    }
    shown
}

pub(crate) fn quote(text: impl AsRef<[u8]>) -> String {
    format!("`{}`", printable(text))
}
