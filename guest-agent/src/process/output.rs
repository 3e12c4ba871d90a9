//! The part of one output stream that the host has not yet acknowledged.

use std::collections::VecDeque;

/// Past this the agent stops reading, which blocks the writer.
const LIMIT: usize = 1 << 20;

#[derive(Default)]
pub struct Backlog {
    /// The stream offset of the first byte held.
    start: u64,
    bytes: VecDeque<u8>,
}

impl Backlog {
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn room(&self) -> usize {
        LIMIT.saturating_sub(self.bytes.len())
    }

    /// May pass the limit, so that what a process left in its pipe is kept when it exits.
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    /// Forgets what precedes `offset`, and returns the offset of the oldest byte still held.
    pub fn acknowledge(&mut self, offset: u64) -> u64 {
        let count = self.index(offset);
        self.bytes.drain(..count);
        self.start += count as u64;
        self.start
    }

    /// Up to `most` bytes from `offset`, or from the oldest byte held, and where they start.
    pub fn read(&self, offset: u64, most: usize) -> (u64, Vec<u8>) {
        let index = self.index(offset);
        let (front, back) = self.bytes.as_slices();
        let run = if index < front.len() { &front[index..] } else { &back[index - front.len()..] };
        (self.start + index as u64, run[..run.len().min(most)].to_vec())
    }

    fn index(&self, offset: u64) -> usize {
        (offset.clamp(self.start, self.end()) - self.start) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_come_out_once_and_in_order_as_the_ring_wraps() {
        let written: Vec<u8> = (0..=250).cycle().take(10_000).collect();
        let (mut backlog, mut read) = (Backlog::default(), Vec::new());
        let mut pieces = written.chunks(37);
        while read.len() < written.len() {
            backlog.push(pieces.next().unwrap_or_default());
            let (offset, bytes) = backlog.read(read.len() as u64, 31);
            assert_eq!(offset, read.len() as u64);
            backlog.acknowledge(offset);
            read.extend(bytes);
        }
        assert_eq!(read, written);
    }

    #[test]
    fn offsets_outside_the_backlog_are_clamped() {
        let mut backlog = Backlog::default();
        backlog.push(b"abcdef");
        assert_eq!([backlog.acknowledge(4), backlog.acknowledge(1)], [4, 4]);
        assert_eq!(backlog.read(0, 9), (4, b"ef".to_vec()));
        assert_eq!(backlog.acknowledge(u64::MAX), 6);
    }

    #[test]
    fn only_acknowledgement_makes_room() {
        let mut backlog = Backlog::default();
        backlog.push(&vec![0; LIMIT + 5]);
        assert_eq!(backlog.room(), 0);
        backlog.acknowledge(8);
        assert_eq!(backlog.room(), 3);
    }
}
