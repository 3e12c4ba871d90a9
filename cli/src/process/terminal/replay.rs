//! Shows a terminal's recent output again. Questions that were put to the earlier terminal are
//! left out: this one would answer them, and the process would take the answers for typing.

use anyhow::Result;
use blastwall_protocol::rest::{OutputEvent, Process};
use rustix::stdio;

use crate::client::{Client, Output};
use crate::console;

const REPLAYED: u64 = 256 << 10;
const ESC: u8 = 0x1b;
const BEL: u8 = 0x07;

/// Returns the offset at which the replay stopped.
pub async fn show(client: &Client, sandbox: &str, process: &Process) -> Result<u64> {
    let start = process.stdout_bytes.saturating_sub(REPLAYED);
    let mut output = Output::read(client, sandbox, &process.id, [start, 0], false);
    let (mut recent, mut end) = (Vec::new(), start);
    while end < process.stdout_bytes
        && let Some(event) = output.next().await?
    {
        if let OutputEvent::Stdout(chunk) = event {
            end = chunk.offset + chunk.data.len() as u64;
            recent.extend(chunk.data);
        }
    }
    // The cut may have fallen inside a character or a sequence.
    let whole = recent.iter().position(|&byte| start == 0 || byte == b'\n' || byte == ESC);
    let shown = without_questions(&recent[whole.unwrap_or(0)..]);
    console::write_raw(stdio::stdout(), shown.into()).await?;
    Ok(end)
}

fn without_questions(mut rest: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let (length, keep) = match rest {
            [ESC, b'[', tail @ ..] => {
                match tail.iter().position(|byte| matches!(byte, b'@'..=b'~')) {
                    Some(last) => (last + 3, !is_question(&tail[..=last])),
                    None => (rest.len(), true),
                }
            }
            // These strings draw nothing. They ask for colours and settings, or set the clipboard.
            [ESC, b']' | b'P' | b'_', tail @ ..] => {
                match tail.iter().position(|&byte| byte == BEL || byte == ESC) {
                    Some(end) if tail[end..].starts_with(b"\x1b\\") => (end + 4, false),
                    Some(end) => (end + 2 + usize::from(tail[end] == BEL), false),
                    None => (rest.len(), true),
                }
            }
            [BEL, ..] => (1, false),
            _ => (1, true),
        };
        if keep {
            kept.extend(&rest[..length]);
        }
        rest = &rest[length..];
    }
    kept
}

/// For what follows `ESC [`: requests for the status, the kind of terminal, the window, a mode,
/// the key encoding or the version.
fn is_question(sequence: &[u8]) -> bool {
    matches!(
        sequence,
        [.., b'n' | b'c' | b't'] | [.., b'$', b'p'] | [b'?', .., b'u' | b'm'] | [b'>', .., b'q']
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drawing_stays_and_questions_go() {
        for (output, expected) in [
            ("a\x1b[1;31mé\x1b[?1049h\x1b[2 q", "a\x1b[1;31mé\x1b[?1049h\x1b[2 q"),
            ("a\x1b[6nb\x1b[>cc\x1b[?12$pd\x07", "abcd"),
            ("a\x1b]11;?\x07b\x1bP+q436f\x1b\\c\x1b]0;cut\x1b[m", "abc\x1b[m"),
            ("a\x1b[1;", "a\x1b[1;"),
        ] {
            assert_eq!(without_questions(output.as_bytes()), expected.as_bytes(), "{output:?}");
        }
    }
}
