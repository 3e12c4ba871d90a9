//! Turns a run's events into lines. Each is whole, harmless, and starts with whose it is, so that
//! no output can pass for another step's or for this program's own words.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use blastwall_protocol::rest::{Run, RunEvent, RunSpeaker, SpeakerKind, StreamName};
use indicatif::HumanBytes;
use rustix::{stdio, termios};

use super::{inert, summary};
use crate::console::{self, say};

/// A longer line is shown as several.
const MAX_LINE: usize = 16 << 10;

pub struct Transcript {
    /// Leave stdout to the caller.
    all_to_stderr: bool,
    cells: BTreeMap<u32, String>,
    /// By process, and whether it is stderr.
    streams: BTreeMap<(String, bool), Stream>,
}

struct Stream {
    cell: Option<u32>,
    fd: BorrowedFd<'static>,
    lines: Splitter,
}

impl Transcript {
    pub fn new(all_to_stderr: bool) -> Self {
        Self { all_to_stderr, cells: BTreeMap::new(), streams: BTreeMap::new() }
    }

    pub fn lacks_cell_of(&self, event: &RunEvent) -> bool {
        let cell = match event {
            RunEvent::Note { cell, .. } | RunEvent::StepStarted { cell, .. } => *cell,
            RunEvent::StepEnded { step } => step.cell,
            _ => None,
        };
        cell.is_some_and(|cell| !self.cells.contains_key(&cell))
    }

    pub fn name_cells(&mut self, run: &Run) {
        self.cells = summary::cell_names(run);
    }

    pub async fn show(&mut self, event: RunEvent) -> Result<()> {
        match event {
            RunEvent::Output { from, stream, chunk } => {
                let stream = self.stream(&from, stream);
                let lines = stream.lines.feed(&chunk.data);
                stream.write(lines).await?;
            }
            RunEvent::Gap { from, stream, bytes } => {
                self.stream(&from, stream).flush().await?;
                let (title, bytes) = (self.title(&from.name, from.cell), HumanBytes(bytes));
                say(format!("==> {title}: the log is full, so {bytes} of output are left out"));
            }
            RunEvent::Note { cell: None, text } => say(format!("==> {text}")),
            RunEvent::Note { cell, text } => say(format!("==> {}: {text}", self.title("", cell))),
            RunEvent::StepStarted { name, cell } => say(format!("==> {}", self.title(&name, cell))),
            RunEvent::StepEnded { step } => {
                for stream in self.streams.values_mut().filter(|stream| stream.cell == step.cell) {
                    stream.flush().await?;
                }
                self.streams.retain(|_, stream| stream.cell != step.cell);
                say(format!(
                    "==> {}: {}",
                    self.title(&step.name, step.cell),
                    summary::ending(&step)
                ));
            }
            RunEvent::Ended { .. } | RunEvent::Keepalive | RunEvent::Unknown => {}
        }
        Ok(())
    }

    /// Shows the lines that have not ended.
    pub async fn flush(&mut self) -> Result<()> {
        for stream in self.streams.values_mut() {
            stream.flush().await?;
        }
        Ok(())
    }

    fn title(&self, name: &str, cell: Option<u32>) -> String {
        summary::title(name, cell, &self.cells)
    }

    fn stream(&mut self, from: &RunSpeaker, name: StreamName) -> &mut Stream {
        let is_stderr = name == StreamName::Stderr;
        let fd = if is_stderr || self.all_to_stderr { stdio::stderr() } else { stdio::stdout() };
        self.streams.entry((from.process_id.clone(), is_stderr)).or_insert_with(|| {
            let kind = if from.kind == SpeakerKind::Service { "service " } else { "" };
            let title = format!("[{kind}{}]", summary::title(&from.name, from.cell, &self.cells));
            Stream { cell: from.cell, fd, lines: Splitter::new(&title, takes_colours(fd)) }
        })
    }
}

fn takes_colours(fd: BorrowedFd<'_>) -> bool {
    termios::isatty(fd) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

impl Stream {
    async fn flush(&mut self) -> Result<()> {
        let line = self.lines.flush();
        self.write(line).await
    }

    async fn write(&self, text: String) -> Result<()> {
        if text.is_empty() { Ok(()) } else { console::write_raw(self.fd, text.into()).await }
    }
}

/// A carriage return ends a line too, as it does for a CI service.
struct Splitter {
    prefix: String,
    colours: bool,
    unfinished: Vec<u8>,
    /// The line was shown before its line feed came.
    shown: bool,
}

impl Splitter {
    fn new(title: &str, colours: bool) -> Self {
        let prefix = inert::defuse(&console::escape(title));
        Self { prefix, colours, unfinished: Vec::new(), shown: false }
    }

    fn feed(&mut self, bytes: &[u8]) -> String {
        let mut text = String::new();
        for &byte in bytes {
            match byte {
                b'\n' => {
                    if !(self.shown && self.unfinished.is_empty()) {
                        text += &self.line();
                    }
                    self.shown = false;
                }
                b'\r' => text += &self.flush(),
                _ => {
                    // A character, which has at most four bytes, is not cut.
                    let slack = if byte & 0xc0 == 0x80 { 3 } else { 0 };
                    if self.unfinished.len() >= MAX_LINE + slack {
                        text += &self.flush();
                    }
                    self.unfinished.push(byte);
                }
            }
        }
        text
    }

    fn flush(&mut self) -> String {
        if self.unfinished.is_empty() {
            return String::new();
        }
        self.shown = true;
        self.line()
    }

    fn line(&mut self) -> String {
        let line = inert::output(&std::mem::take(&mut self.unfinished), self.colours);
        format!("{} {line}\n", self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_are_the_same_wherever_a_chunk_ends() {
        let bytes = "é\r\n\n1%\r::error::a\n#\x1b[1m#[b]".as_bytes();
        for size in 1..=bytes.len() {
            let mut lines = Splitter::new("[t]", false);
            let text: String = bytes.chunks(size).map(|chunk| lines.feed(chunk)).collect();
            let expected = "[t] é\n[t] \n[t] 1%\n[t] :\\:error::a\n[t] ##\\[b]\n";
            assert_eq!(text + &lines.flush(), expected);
        }
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let mut lines = Splitter::new("[t]", false);
        let text = lines.feed("€".repeat(MAX_LINE).as_bytes()) + &lines.flush();
        assert_eq!((text.lines().count(), text.matches('€').count()), (3, MAX_LINE));
    }
}
