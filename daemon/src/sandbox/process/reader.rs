//! Reads a process's output from any offset to its exit.

use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::rest::{self, Chunk, OutputEvent, StreamName};
use futures::{Stream, StreamExt, stream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::log::Piece;
use super::{Process, State};
use crate::id::Id;
use crate::sandbox::{Error, Hold, Result, view};

const CHUNK_BYTES: u64 = 128 * 1024;

pub struct Reader {
    pub(super) process: Arc<Process>,
    changes: watch::Receiver<State>,
    key: u64,
    offsets: [u64; 2],
    /// The streams take turns, so a busy one does not hide the other.
    first: usize,
    stop_at: Option<[u64; 2]>,
    /// Set for a client that is waiting for the result, and so keeps the sandbox awake.
    pub(super) hold: Option<Hold>,
    /// Cancelled when its sandbox has moved, and the logs here go.
    left: CancellationToken,
}

impl Reader {
    pub(super) fn new(process: Arc<Process>, offsets: [u64; 2], left: CancellationToken) -> Self {
        let mut key = 0;
        process.state.send_if_modified(|state| {
            state.next_reader += 1;
            key = state.next_reader;
            state.readers.insert(key, offsets);
            false
        });
        Self {
            changes: process.state.subscribe(),
            process,
            key,
            offsets,
            first: 0,
            stop_at: None,
            hold: None,
            left,
        }
    }

    pub fn process_id(&self) -> Id {
        self.process.state.borrow().record.id
    }

    /// Waits until the process has started, or failed to.
    pub async fn started(&self) -> rest::Process {
        self.process.started().await;
        view::process(self.process.record())
    }

    /// Makes `into_events` end once it has given what a running process has written so far.
    pub fn stop_at_present_end(&mut self) {
        let record = &self.process.state.borrow().record;
        self.stop_at = record.exit.is_none().then_some(record.output_bytes);
    }

    /// `Start`, the output, and `Exit`.
    pub fn into_events(self) -> impl Stream<Item = Result<OutputEvent>> {
        let start = OutputEvent::Start { process_id: self.process_id().into() };
        let rest = stream::try_unfold(Some(self), async |reader: Option<Self>| {
            let reached =
                |reader: &Self, ends: [u64; 2]| (0..2).all(|at| reader.offsets[at] >= ends[at]);
            let unfinished =
                |reader: &Self| !reader.stop_at.is_some_and(|ends| reached(reader, ends));
            let Some(mut reader) = reader.filter(unfinished) else { return Ok(None) };
            let event = reader.next().await?;
            let more = !matches!(event, OutputEvent::Exit(_));
            Ok(Some((event, more.then_some(reader))))
        });
        stream::iter([Ok(start)]).chain(rest)
    }

    /// Output or a gap, and at last the exit. Safe to cancel.
    pub async fn next(&mut self) -> Result<OutputEvent> {
        let (stream, piece) = loop {
            {
                let state = self.changes.borrow_and_update();
                let find = |stream: usize| {
                    let piece = state.logs[stream]
                        .find(self.offsets[stream], state.record.output_bytes[stream]);
                    Some((stream, piece?))
                };
                if let Some(found) = find(self.first).or_else(|| find(1 - self.first)) {
                    break found;
                }
                if let Some(exit) = &state.record.exit {
                    return Ok(OutputEvent::Exit(exit.clone()));
                }
            }
            self.left.run_until_cancelled(self.changes.changed()).await.ok_or(Error::Moved)?.ok();
        };
        let offset = self.offsets[stream];
        let gap = |to| {
            let stream = [StreamName::Stdout, StreamName::Stderr][stream];
            (OutputEvent::Gap { stream, from: offset, to }, to)
        };
        let (event, next) = match piece {
            Piece::GapUntil(to) => gap(to),
            Piece::Bytes(spot, held) => {
                let count = held.min(CHUNK_BYTES);
                let data = tokio::task::spawn_blocking(move || spot.read(count as usize)).await;
                match data.map_err(anyhow::Error::from)? {
                    Err(_) if self.left.is_cancelled() => return Err(Error::Moved),
                    // It has just made way for newer output.
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                        gap(offset + held)
                    }
                    data => {
                        let chunk =
                            Chunk { offset, data: data.context("cannot read the output log")? };
                        ([OutputEvent::Stdout, OutputEvent::Stderr][stream](chunk), offset + count)
                    }
                }
            }
        };
        (self.offsets[stream], self.first) = (next, 1 - stream);
        self.report(Some(self.offsets));
        Ok(event)
    }

    fn report(&self, offsets: Option<[u64; 2]>) {
        self.process.state.send_if_modified(|state| {
            match offsets {
                Some(offsets) => state.readers.insert(self.key, offsets),
                None => state.readers.remove(&self.key),
            };
            false
        });
        self.process.read.notify_one();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.report(None);
    }
}
