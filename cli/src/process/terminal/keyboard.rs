//! Reads the keyboard. Every byte is for the process, except the key that detaches.

use std::pin::pin;
use std::str::FromStr;

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::mpsc;

use super::Parting;
use crate::{console, signals};

/// The byte that a control key sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DetachKey(Option<u8>);

impl DetachKey {
    pub const NONE: Self = Self(None);
}

impl FromStr for DetachKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_uppercase().as_bytes() {
            b"NONE" => Ok(Self::NONE),
            // Not Ctrl-[, with which every arrow key starts.
            [b'C', b'T', b'R', b'L', b'-' | b'+', key @ (b'@'..=b'Z' | b'\\'..=b'_')] => {
                Ok(Self(Some(key - b'@')))
            }
            _ => Err("expected a key such as ctrl-] or ctrl-q, or `none`"),
        }
    }
}

pub async fn read(DetachKey(key): DetachKey, typed: mpsc::Sender<Bytes>) -> Parting {
    let mut input = pin!(console::read_stdin());
    while let Some(Ok(bytes)) = input.next().await {
        if key.is_some_and(|key| bytes.contains(&key)) {
            return Parting::Detached;
        }
        let _ = typed.send(bytes).await;
    }
    // In raw mode, input ends only when the terminal has gone.
    Parting::Signal(signals::HUP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys() {
        for (text, byte) in [("ctrl-]", Some(0x1d)), (" Ctrl+q", Some(0x11)), ("none", None)] {
            assert_eq!(text.parse(), Ok(DetachKey(byte)));
        }
        for text in ["", "q", "ctrl-[", "ctrl-1", "ctrl-pq"] {
            assert!(text.parse::<DetachKey>().is_err(), "{text}");
        }
    }
}
