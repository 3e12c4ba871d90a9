//! One stream of a process's output, as files named after the offset of their first byte.
//!
//! Offsets come from the guest. They may skip ahead, which leaves a gap, but never go back.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::id::Id;

/// At least this much of the newest output is kept, while its sandbox has room for that.
pub const KEPT_BYTES: u64 = 64 << 20;
pub const SEGMENT_BYTES: u64 = 8 << 20;
/// Twice what an honest guest can need. It bounds the files of one that skips all the time.
const MAX_SEGMENTS: usize = 24;

pub struct Log {
    /// A segment's path is this with the offset as its extension.
    stem: PathBuf,
    segments: VecDeque<Range<u64>>,
}

/// A place in one segment's file.
pub struct Spot {
    path: PathBuf,
    segment: u64,
    position: u64,
}

pub enum Piece {
    Bytes(Spot, u64),
    /// Nothing is held from the offset asked for up to this one.
    GapUntil(u64),
}

pub fn root(sandbox_dir: &Path) -> PathBuf {
    // The `1` is this layout's version.
    sandbox_dir.join("output.1")
}

pub fn directory(sandbox_dir: &Path, process: Id) -> PathBuf {
    root(sandbox_dir).join(process.to_string())
}

impl Log {
    pub fn empty(dir: &Path, name: &str) -> Self {
        Self { stem: dir.join(name), segments: VecDeque::new() }
    }

    pub fn open(dir: &Path, name: &str) -> io::Result<Self> {
        let mut segments = Vec::new();
        let entries = match fs::read_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self::empty(dir, name));
            }
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let start = entry
                .file_name()
                .to_str()
                .and_then(|file| file.strip_prefix(name)?.strip_prefix('.')?.parse::<u64>().ok());
            if let Some(start) = start {
                segments.push(start..start.saturating_add(entry.metadata()?.len()));
            }
        }
        segments.sort_by_key(|segment| segment.start);
        Ok(Self { stem: dir.join(name), segments: segments.into() })
    }

    pub fn end(&self) -> u64 {
        self.segments.back().map_or(0, |segment| segment.end)
    }

    pub fn held_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end - segment.start).sum()
    }

    fn spot(&self, segment: u64, offset: u64) -> Spot {
        Spot {
            path: self.stem.with_extension(segment.to_string()),
            segment,
            position: offset - segment,
        }
    }

    /// Where to write the bytes at `offset`, which is not before the end.
    pub fn place(&self, offset: u64) -> Spot {
        let open = self
            .segments
            .back()
            .filter(|last| last.end == offset && offset - last.start < SEGMENT_BYTES);
        self.spot(open.map_or(offset, |last| last.start), offset)
    }

    /// Records that `count` bytes were written at `spot`. Gives the files that can now be deleted,
    /// none of which is within `kept` of the end, or needed by the reader at `slowest`.
    pub fn extend(&mut self, spot: &Spot, count: u64, kept: u64, slowest: u64) -> Vec<PathBuf> {
        let end = spot.segment + spot.position + count;
        match self.segments.back_mut() {
            Some(last) if last.start == spot.segment => last.end = end,
            _ => self.segments.push_back(spot.segment..end),
        }
        let needed_from = end.saturating_sub(kept).min(slowest);
        let mut spent = Vec::new();
        while let Some(first) = self.segments.front().cloned()
            && (first.end <= needed_from || self.segments.len() > MAX_SEGMENTS)
        {
            spent.push(self.spot(first.start, first.start).path);
            self.segments.pop_front();
        }
        spent
    }

    /// What there is at `offset` of a stream that has carried `end` bytes.
    pub fn find(&self, offset: u64, end: u64) -> Option<Piece> {
        match self.segments.iter().find(|segment| segment.end > offset) {
            Some(segment) if segment.start > offset => Some(Piece::GapUntil(segment.start)),
            Some(segment) => {
                Some(Piece::Bytes(self.spot(segment.start, offset), segment.end - offset))
            }
            None => (offset < end).then_some(Piece::GapUntil(end)),
        }
    }
}

impl Spot {
    pub fn write(&self, data: &[u8]) -> io::Result<()> {
        if let (0, Some(dir)) = (self.position, self.path.parent()) {
            fs::create_dir_all(dir)?;
        }
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.path)?
            .write_all_at(data, self.position)
    }

    pub fn read(&self, count: usize) -> io::Result<Vec<u8>> {
        let mut data = vec![0; count];
        File::open(&self.path)?.read_exact_at(&mut data, self.position)?;
        Ok(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(log: &mut Log, offset: u64, count: u64, slowest: u64) -> usize {
        let spot = log.place(offset);
        log.extend(&spot, count, KEPT_BYTES, slowest).len()
    }

    #[test]
    fn old_output_goes_only_when_no_reader_needs_it() {
        let mut log = Log::empty(Path::new("unused"), "stdout");
        for mib in 0..100 {
            assert_eq!(append(&mut log, mib << 20, 1 << 20, 0), 0);
        }
        assert_eq!(append(&mut log, 100 << 20, 1, u64::MAX), 4);
        let Some(Piece::GapUntil(first)) = log.find(0, log.end()) else { panic!("no gap") };
        assert!(first == 32 << 20 && log.end() - first >= KEPT_BYTES);
    }

    #[test]
    fn a_guest_that_skips_leaves_gaps_and_few_files() {
        let mut log = Log::empty(Path::new("unused"), "stdout");
        for step in 0..1000 {
            append(&mut log, step * 2, 1, 0);
        }
        assert_eq!(log.segments.len(), MAX_SEGMENTS);
        assert!(matches!(log.find(1997, log.end()), Some(Piece::GapUntil(1998))));
    }

    #[test]
    fn a_reopened_log_carries_on() {
        let dir = tempfile::tempdir().unwrap();
        for (offset, data) in [(5, b"ab"), (7, b"cd")] {
            Log::open(&dir.path().join("p"), "stdout").unwrap().place(offset).write(data).unwrap();
        }
        let log = Log::open(&dir.path().join("p"), "stdout").unwrap();
        let Some(Piece::Bytes(spot, 3)) = log.find(6, 9) else { panic!("not held") };
        assert_eq!(spot.read(3).unwrap(), b"bcd");
        assert!(log.find(9, 9).is_none() && matches!(log.find(9, 12), Some(Piece::GapUntil(12))));
    }
}
