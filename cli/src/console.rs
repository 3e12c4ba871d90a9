//! Standard input, output and error.
//! Data goes to stdout and all else to stderr. Only a command's own output and copied files are
//! written raw: in any other text, the characters that steer a terminal are escaped. Messages, tables
//! and JSON also hold no command for a CI service.

use std::io;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use bytes::Bytes;
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use futures::Stream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio;
use rustix::termios::{OutputModes, isatty, tcgetattr};
use serde::Serialize;
use tokio::sync::RwLock;

use crate::ci::inert;

/// A command's input and output share the terminal. A prompt has it alone.
pub static TERMINAL: RwLock<()> = RwLock::const_new(());

/// One very long cell must not widen every other row.
const MAX_PADDING: usize = 200;

/// The reader has gone, as `head` does. That ends a command without a message.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct Closed;

fn steers_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers_terminal(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// One word of a POSIX shell line.
pub fn shell_quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/@=".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Writes `kind: text` to stderr.
pub fn note(kind: &str, text: impl AsRef<str>) {
    say(format!("{kind}: {}", text.as_ref()));
}

/// Writes a line to stderr. A failure to do so has nowhere to be reported.
pub fn say(text: impl AsRef<str>) {
    let modes = tcgetattr(stdio::stderr());
    let is_raw = modes.is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST));
    let end = if is_raw { "\r\n" } else { "\n" };
    let line = inert::defuse(&escape(text.as_ref())) + end;
    let _ = write(stdio::stderr(), line.as_bytes());
}

pub fn print_lines(text: &str) -> Result<()> {
    text.lines().try_for_each(print)
}

pub fn print(line: &str) -> Result<()> {
    write(stdio::stdout(), format!("{}\n", escape(line)).as_bytes())
}

/// For a line that people read, where `print` is for one that a program may.
pub fn print_inert(line: &str) -> Result<()> {
    print(&inert::defuse(&escape(line)))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    write(stdio::stdout(), json(&serde_json::to_string_pretty(value)?).as_bytes())
}

/// For one event of a stream.
pub fn print_json_line(value: &impl Serialize) -> Result<()> {
    write(stdio::stdout(), json(&serde_json::to_string(value)?).as_bytes())
}

/// JSON itself escapes only the ASCII controls.
pub fn json(serialized: &str) -> String {
    let mut text = String::new();
    for c in serialized.chars().chain(['\n']) {
        if c != '\n' && steers_terminal(c) {
            text.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            text.push(c);
        }
    }
    inert::json(&text)
}

/// Names and values, without the empty ones.
pub fn print_fields(fields: impl IntoIterator<Item = (&'static str, String)>) -> Result<()> {
    let known = fields.into_iter().filter(|(_, value)| !value.is_empty());
    print_table(&known.map(|(name, value)| [format!("{name}:"), value]).collect::<Vec<_>>())
}

pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    table(rows).iter().try_for_each(|line| print_inert(line))
}

pub fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| escape(&row[column]).chars().count()).max();
        widest.unwrap_or(0).min(MAX_PADDING)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{:width$}", escape(cell)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn time(at: DateTime<Utc>) -> String {
    at.to_rfc3339_opts(SecondsFormat::Secs, true)
}

pub fn roughly(span: TimeDelta) -> String {
    match span.num_seconds().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        _ if span.num_hours() < 2 => format!("{}m", span.num_minutes()),
        _ if span.num_days() < 2 => format!("{}h", span.num_hours()),
        _ => format!("{}d", span.num_days()),
    }
}

/// The name that the API gives to an enum's value.
pub fn wire_name(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => "unknown".to_owned(),
    }
}

/// Writes exact bytes on another thread, so that a slow reader does not delay signal handling.
pub async fn write_raw(fd: BorrowedFd<'static>, bytes: Bytes) -> Result<()> {
    let _shared = if isatty(fd) { Some(TERMINAL.read().await) } else { None };
    tokio::task::spawn_blocking(move || write(fd, &bytes)).await?
}

pub fn write(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match blocking(fd, PollFlags::OUT, || rustix::io::write(fd, bytes)) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::PIPE) => return Err(Closed.into()),
            Err(error) => return Err(error).context("cannot write the output"),
        }
    }
    Ok(())
}

/// Standard input, read a bounded distance ahead.
pub fn read_stdin() -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(16);
    tokio::task::spawn_blocking(move || {
        let (fd, mut buffer) = (stdio::stdin(), vec![0; 64 << 10]);
        let read = if isatty(fd) { read_keys } else { read_bytes };
        loop {
            let chunk = match blocking(fd, PollFlags::IN, || read(fd, &mut buffer)) {
                Ok(0) => return,
                Ok(length) => Ok(Bytes::copy_from_slice(&buffer[..length])),
                Err(error) => Err(io::Error::from(error)),
            };
            let failed = chunk.is_err();
            if sender.blocking_send(chunk).is_err() || failed {
                return;
            }
        }
    });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context))
}

fn read_bytes(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize, Errno> {
    rustix::io::read(fd, buffer)
}

/// Never waits within the read, where it would take the keys that answer a prompt.
fn read_keys(fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize, Errno> {
    let _shared = TERMINAL.blocking_read();
    match poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default()))? {
        0 => Err(Errno::AGAIN),
        _ => read_bytes(fd, buffer),
    }
}

/// Some parents, Node.js among them, hand down descriptors in non-blocking mode.
fn blocking(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => match poll(&mut [PollFd::new(&fd, ready)], None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            },
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_align_and_escape() {
        let rows = [["ID", "LABELS"], ["é\x1b", "a\nb\u{202e}"]].map(|row| row.map(String::from));
        assert_eq!(table(&rows), ["ID       LABELS", r"é\u{1b}  a\nb\u{202e}"]);
    }

    #[test]
    fn json_keeps_its_value_without_raw_controls() {
        let value = "a\x1b\u{9b}\x7f\n";
        let text = json(&serde_json::to_string(value).unwrap());
        assert_eq!(text, "\"a\\u001b\\u009b\\u007f\\n\"\n");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), value);
    }
}
