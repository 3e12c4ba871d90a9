//! A byte stream that outlives its transports. It does no I/O itself.
//!
//! Positions count the bytes of whole chunks, framing included. A chunk is kept until the peer
//! acknowledges it and is replayed unchanged, so a position always falls between two chunks.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::record::{self, CHUNK_HEADER};

/// Writers wait while this much is unacknowledged.
const WINDOW: usize = 512 * 1024;
const ACK_EVERY: u64 = 64 * 1024;
/// Chunks are acknowledged on arrival, not when read: yamux stops reading while it owes a pong
/// that it cannot write, and two peers in that state would wait for each other.
const MAX_UNREAD: usize = 4 * WINDOW;
/// Buffers return to this size once bulk traffic has stopped.
pub(super) const IDLE_CAPACITY: usize = 8 * 1024;

pub(super) struct Link {
    max_payload: usize,
    /// The chunk being filled, or nothing.
    filling: Vec<u8>,
    unacked: VecDeque<Vec<u8>>,
    unacked_bytes: usize,
    /// The position of the first of `unacked`.
    acked: u64,
    /// How many of `unacked` the current transport has taken, and how much of the next.
    sent_chunks: usize,
    sent_bytes: usize,
    unread: VecDeque<u8>,
    received: u64,
    announced: u64,
}

pub(super) fn violation(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("guest protocol violated: {what}"))
}

impl Link {
    pub fn new(max_payload: usize) -> Self {
        Self {
            max_payload,
            filling: Vec::new(),
            unacked: VecDeque::new(),
            unacked_bytes: 0,
            acked: 0,
            sent_chunks: 0,
            sent_bytes: 0,
            unread: VecDeque::new(),
            received: 0,
            announced: 0,
        }
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn can_write(&self) -> bool {
        self.unacked_bytes < WINDOW
    }

    pub fn can_receive(&self) -> bool {
        self.unread.len() < MAX_UNREAD
    }

    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.filling.resize(self.filling.len().max(CHUNK_HEADER), 0);
        let room = CHUNK_HEADER + self.max_payload - self.filling.len();
        let taken = room.min(bytes.len());
        // One more for the trailer, which would otherwise double a full chunk's allocation.
        self.filling.reserve(taken + 1);
        self.filling.extend_from_slice(&bytes[..taken]);
        if taken == room {
            self.seal();
        }
        taken
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.unread.read(buffer)
    }

    pub fn receive(&mut self, ack: u64, payload: &[u8]) -> io::Result<()> {
        self.forget_until(ack)?;
        if payload.len() < IDLE_CAPACITY / 8 && self.unread.is_empty() {
            self.unread.shrink_to(IDLE_CAPACITY);
        }
        self.unread.extend(payload);
        self.received += (CHUNK_HEADER + payload.len() + 1) as u64;
        if self.unacked_bytes > 2 * WINDOW {
            return Err(violation("the peer sends but never acknowledges"));
        }
        Ok(())
    }

    /// Starts on a new transport, from the position that the peer has reached.
    pub fn resume(&mut self, peer_received: u64) -> io::Result<()> {
        if peer_received < self.acked {
            return Err(violation("the peer has lost bytes that it acknowledged"));
        }
        self.sent_chunks = self.unacked.len();
        let outcome = self.forget_until(peer_received);
        (self.sent_chunks, self.sent_bytes) = (0, 0);
        self.announced = self.received;
        outcome
    }

    /// What the transport should carry next. A chunk is sealed as late as possible, so that it
    /// gathers all that was written meanwhile.
    pub fn outgoing(&mut self) -> Option<&[u8]> {
        let due = !self.filling.is_empty() || self.received - self.announced >= ACK_EVERY;
        if due && self.sent_chunks == self.unacked.len() {
            self.seal();
        }
        self.unacked.get(self.sent_chunks).map(|chunk| &chunk[self.sent_bytes..])
    }

    /// Records that the transport took `count` bytes of [`Self::outgoing`].
    pub fn sent(&mut self, count: usize) {
        self.sent_bytes += count;
        if self.unacked.get(self.sent_chunks).is_some_and(|chunk| chunk.len() == self.sent_bytes) {
            (self.sent_chunks, self.sent_bytes) = (self.sent_chunks + 1, 0);
        }
    }

    fn seal(&mut self) {
        let mut chunk = std::mem::take(&mut self.filling);
        chunk.resize(chunk.len().max(CHUNK_HEADER), 0);
        record::seal(&mut chunk, self.received);
        self.announced = self.received;
        self.unacked_bytes += chunk.len();
        self.unacked.push_back(chunk);
    }

    /// An old position is no error: replayed chunks carry them.
    fn forget_until(&mut self, position: u64) -> io::Result<()> {
        while self.acked < position {
            match self.unacked.front().map(Vec::len) {
                Some(length) if self.sent_chunks > 0 && self.acked + length as u64 <= position => {
                    self.unacked.pop_front();
                    self.sent_chunks -= 1;
                    self.unacked_bytes -= length;
                    self.acked += length as u64;
                }
                _ => return Err(violation("the peer acknowledged bytes that were not sent")),
            }
        }
        Ok(())
    }
}
