//! A run's log. Once it is full, each process still gets the end of its output in, after a gap,
//! since that is where a failure shows.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use blastwall_protocol::rest::{Chunk, Exit, OutputEvent, RunEvent, RunSpeaker, StreamName};
use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;

use super::failure::printable;
use crate::logbook::Logbook;
use crate::sandbox::Result;
use crate::sandbox::process::Reader;

const TAIL_BYTES: usize = 64 * 1024;
const NOTE_CHARS: usize = 1000;

pub struct Log {
    /// `None` once the run has ended.
    book: Mutex<Option<Logbook>>,
    /// Output is logged as it comes up to this size, and tails up to twice this size.
    full_at: u64,
    /// How far an earlier daemon had come with each process's streams.
    earlier: HashMap<String, [u64; 2]>,
}

impl Log {
    pub async fn open(path: PathBuf, full_at: u64) -> io::Result<Self> {
        let book = Logbook::open(path.clone())?;
        let mut earlier = HashMap::<_, [u64; 2]>::new();
        let mut events = pin!(Logbook::read::<RunEvent>(path, 0));
        while let Ok(Some(event)) = events.try_next().await {
            let (from, stream, bytes) = match event {
                RunEvent::Output { from, stream, chunk } => (from, stream, chunk.data.len() as u64),
                RunEvent::Gap { from, stream, bytes } => (from, stream, bytes),
                _ => continue,
            };
            earlier.entry(from.process_id).or_default()[stream as usize] += bytes;
        }
        Ok(Self { book: Mutex::new(Some(book)), full_at, earlier })
    }

    pub fn bytes(&self) -> u64 {
        self.book.lock().as_ref().map_or(0, Logbook::bytes)
    }

    /// A run goes on without its log, as when the disk is full.
    pub fn write(&self, event: &RunEvent) -> bool {
        self.book.lock().as_ref().is_some_and(|book| book.append(event).is_ok())
    }

    pub fn note(&self, cell: Option<u32>, text: impl AsRef<str>) {
        self.write(&RunEvent::Note { cell, text: printable(text.as_ref(), NOTE_CHARS) });
    }

    pub fn follow(&self, skip: u64) -> Option<impl Stream<Item = io::Result<RunEvent>> + use<>> {
        self.book.lock().as_ref().map(|book| book.follow(skip))
    }

    /// Ends its followers.
    pub fn close(&self) {
        self.book.lock().take();
    }

    /// Logs what the process has written and the log lacks, up to its exit.
    pub async fn relay(self: Arc<Self>, from: RunSpeaker, mut reader: Reader) -> Result<Exit> {
        let mut feeds = [StreamName::Stdout, StreamName::Stderr].map(|it| self.feed(&from, it));
        loop {
            match reader.next().await? {
                OutputEvent::Stdout(chunk) => feeds[0].push(chunk.offset, &chunk.data),
                OutputEvent::Stderr(chunk) => feeds[1].push(chunk.offset, &chunk.data),
                OutputEvent::Gap { stream, to, .. } => feeds[stream as usize].push(to, &[]),
                OutputEvent::Exit(exit) => return Ok(exit),
                _ => {}
            }
        }
    }

    fn feed<'a>(&'a self, from: &'a RunSpeaker, stream: StreamName) -> Feed<'a> {
        let logged = self.earlier.get(&from.process_id).map_or(0, |ends| ends[stream as usize]);
        Feed { log: self, from, stream, logged, seen: logged, tail: VecDeque::new() }
    }
}

/// One stream on its way into the log.
struct Feed<'a> {
    log: &'a Log,
    from: &'a RunSpeaker,
    stream: StreamName,
    /// The log accounts for every byte before this offset, as output or in a gap.
    logged: u64,
    seen: u64,
    /// The bytes just before `seen` that are not logged.
    tail: VecDeque<u8>,
}

impl Feed<'_> {
    fn push(&mut self, offset: u64, data: &[u8]) {
        if offset > self.seen {
            self.tail.clear();
            self.seen = offset;
        }
        let new = data.get((self.seen - offset) as usize..).unwrap_or_default();
        self.tail.extend(new);
        self.seen = self.seen.saturating_add(new.len() as u64);
        if self.log.bytes() < self.log.full_at {
            self.flush();
        }
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    fn flush(&mut self) {
        let (offset, stream) = (self.seen - self.tail.len() as u64, self.stream);
        if offset > self.logged {
            let bytes = offset - self.logged;
            if !self.log.write(&RunEvent::Gap { from: self.from.clone(), stream, bytes }) {
                return;
            }
            self.logged = offset;
        }
        let chunk = Chunk { offset, data: self.tail.make_contiguous().to_vec() };
        let output = RunEvent::Output { from: self.from.clone(), stream, chunk };
        if !self.tail.is_empty() && self.log.write(&output) {
            self.tail.clear();
            self.logged = self.seen;
        }
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        if self.log.bytes() >= 2 * self.log.full_at {
            self.tail.clear();
        }
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::SpeakerKind;

    use super::*;

    #[tokio::test]
    async fn every_byte_is_logged_once_or_counted_in_a_gap_across_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let (path, kind) = (dir.path().join("log"), SpeakerKind::Step);
        let from = RunSpeaker { kind, name: "a".into(), cell: None, process_id: "p".into() };
        let bytes: Vec<u8> = (0..1_000_000u32).map(|n| (n % 251) as u8).collect();
        for (end, size) in [(25_000, 1000), (bytes.len(), 7777)] {
            let log = Log::open(path.clone(), 200_000).await.unwrap();
            let mut feed = log.feed(&from, StreamName::Stderr);
            for (index, chunk) in bytes[..end].chunks(size).enumerate() {
                feed.push((index * size) as u64, chunk);
            }
        }
        let events: Vec<RunEvent> = Logbook::read(path, 0).try_collect().await.unwrap();
        let (mut at, mut gaps) = (0, Vec::new());
        for event in events {
            match event {
                RunEvent::Output { chunk, .. } => {
                    assert!(chunk.offset == at as u64 && bytes[at..].starts_with(&chunk.data));
                    at += chunk.data.len();
                }
                RunEvent::Gap { bytes, .. } => {
                    at += bytes as usize;
                    gaps.push(at);
                }
                other => panic!("{other:?}"),
            }
        }
        assert_eq!((at, gaps), (bytes.len(), vec![bytes.len() - TAIL_BYTES]));
    }
}
