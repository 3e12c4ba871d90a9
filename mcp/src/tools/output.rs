//! Reads a process's stream of events, keeping a bounded part of its output.

use std::fmt;

use blastwall_protocol::rest::{Exit, OutputEvent, StreamName};
use futures::TryStreamExt;
use serde::Deserialize;

use crate::bounded::Bounded;
use crate::limits::STREAM_BYTES;
use crate::rest::{Body, Failure, Result, parse};

const EVENT_BYTES: usize = 4 << 20;

/// A process, and how far its two streams have been read. The model carries it, so that the server
/// need remember nothing.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Handle {
    pub process: String,
    pub offsets: [u64; 2],
}

impl TryFrom<String> for Handle {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let wrong = "it is not one that `run` or `wait` gave";
        let parts: Vec<_> = text.trim().split('-').collect();
        let [process, stdout, stderr] = parts[..] else { return Err(wrong) };
        // It becomes part of a route.
        let is_id = process.len() == 32 && process.bytes().all(|byte| byte.is_ascii_hexdigit());
        match (is_id, stdout.parse(), stderr.parse()) {
            (true, Ok(out), Ok(err)) => Ok(Self { process: process.into(), offsets: [out, err] }),
            _ => Err(wrong),
        }
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}-{}", self.process, self.offsets[0], self.offsets[1])
    }
}

pub struct Output {
    pub handle: Handle,
    body: Body,
    unread: Vec<u8>,
    streams: [Bounded; 2],
}

impl Output {
    pub async fn open(body: Body, offsets: [u64; 2]) -> Result<Self> {
        let streams = [Bounded::new(STREAM_BYTES), Bounded::new(STREAM_BYTES)];
        let handle = Handle { process: String::new(), offsets };
        let mut output = Self { handle, body, unread: Vec::new(), streams };
        let OutputEvent::Start { process_id } = output.next().await? else {
            return Err(Failure::new("the daemon did not name the process"));
        };
        output.handle.process = process_id;
        Ok(output)
    }

    /// Safe to cancel: the handle always points just past what has been kept or counted.
    pub async fn read_to_exit(&mut self) -> Result<Exit> {
        loop {
            let (stream, chunk) = match self.next().await? {
                OutputEvent::Stdout(chunk) => (StreamName::Stdout as usize, chunk),
                OutputEvent::Stderr(chunk) => (StreamName::Stderr as usize, chunk),
                OutputEvent::Gap { stream, from, to } => {
                    self.streams[stream as usize].skip(to.saturating_sub(from));
                    self.handle.offsets[stream as usize] = to;
                    continue;
                }
                OutputEvent::Exit(exit) => return Ok(exit),
                _ => continue,
            };
            self.streams[stream].push(&chunk.data);
            self.handle.offsets[stream] = chunk.offset.saturating_add(chunk.data.len() as u64);
        }
    }

    /// Each stream that has anything, under its name.
    pub fn into_sections(self) -> Vec<String> {
        let texts = ["stdout", "stderr"].into_iter().zip(self.streams.map(Bounded::into_text));
        let section = |(name, text): (&str, String)| {
            format!("<{name}>\n{}\n</{name}>", text.strip_suffix('\n').unwrap_or(&text))
        };
        texts.filter(|(_, text)| !text.is_empty()).map(section).collect()
    }

    async fn next(&mut self) -> Result<OutputEvent> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                let event = parse(&self.unread[..searched + at]);
                self.unread.drain(..=searched + at);
                return event;
            }
            searched = self.unread.len();
            if searched > EVENT_BYTES {
                return Err(Failure::new("the daemon sent an event that is too large"));
            }
            let chunk = self.body.try_next().await?;
            let chunk = chunk.ok_or_else(|| Failure::new("the output stopped before the exit"))?;
            self.unread.extend_from_slice(&chunk);
        }
    }
}
