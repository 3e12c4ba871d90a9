//! A layer's stored bytes, and the bounded stream of what they decompress to.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flate2::bufread::MultiGzDecoder;

use crate::digest::Hasher;
use crate::error::stop_if;
use crate::limits::ZSTD_WINDOW_LOG;
use crate::{Digest, Error, Limits, Result};

const BUFFER_BYTES: usize = 128 << 10;

/// A tar archive with OCI whiteouts: plain, gzip or zstd. It keeps its file open, so removing the
/// file does no harm.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(crate) stored: Slice,
    /// The digest of the decompressed bytes, which the merge verifies.
    pub(crate) diff_id: Option<Digest>,
}

impl Layer {
    /// The file is read by position, and must not change while the layer is in use.
    pub fn from_file(file: File) -> Result<Self> {
        Ok(Self { stored: Slice::whole(file)?, diff_id: None })
    }
}

/// A range of a file. Reading consumes it from the front; clones are independent.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    file: Arc<File>,
    start: u64,
    length: u64,
}

pub(crate) enum Packing {
    Plain,
    Gzip,
    Zstd,
}

impl Slice {
    pub(crate) fn whole(file: File) -> Result<Self> {
        Ok(Self { length: file.metadata()?.len(), start: 0, file: Arc::new(file) })
    }

    pub(crate) fn length(&self) -> u64 {
        self.length
    }

    pub(crate) fn part(&self, offset: u64, length: u64) -> Result<Self> {
        if offset.checked_add(length).is_none_or(|end| end > self.length) {
            return Err(Error::cut_short());
        }
        Ok(Self { file: Arc::clone(&self.file), start: self.start + offset, length })
    }

    /// What follows the first `offset` bytes, which may be nothing.
    pub(crate) fn after(&self, offset: u64) -> Self {
        let offset = offset.min(self.length);
        let file = Arc::clone(&self.file);
        Self { file, start: self.start + offset, length: self.length - offset }
    }

    /// The caller bounds `length`.
    pub(crate) fn bytes(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let part = self.part(offset, length)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, part.start)?;
        Ok(bytes)
    }

    /// Goes by magic numbers, since media types are often wrong.
    pub(crate) fn packing(&self) -> Result<Packing> {
        let unsupported = |name: &str| {
            Err(Error::BadImage(format!("{name} compression is not supported; use gzip or zstd")))
        };
        match self.bytes(0, self.length.min(10))?[..] {
            [0x1f, 0x8b, 8, ..] => Ok(Packing::Gzip),
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Packing::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unsupported("xz"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => unsupported("bzip2"),
            _ => Ok(Packing::Plain),
        }
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.length.min(buffer.len() as u64) as usize;
        let read = self.file.read_exact_at(&mut buffer[..wanted], self.start);
        read.map_err(|error| io::Error::other(Error::Io(error)))?;
        self.start += wanted as u64;
        self.length -= wanted as u64;
        Ok(wanted)
    }
}

/// Decompressed bytes, which end with an error at the limit or on cancellation.
pub(crate) struct Expansion<'a> {
    input: BufReader<Box<dyn Read>>,
    position: u64,
    /// What earlier layers have used of the limit.
    spent: u64,
    hasher: Option<Hasher>,
    limits: &'a Limits,
    cancel: &'a AtomicBool,
}

impl<'a> Expansion<'a> {
    pub(crate) fn new(stored: &Slice, limits: &'a Limits, cancel: &'a AtomicBool) -> Result<Self> {
        let buffered = || BufReader::with_capacity(BUFFER_BYTES, stored.clone());
        let decoded: Box<dyn Read> = match stored.packing()? {
            Packing::Plain => Box::new(stored.clone()),
            Packing::Gzip => Box::new(MultiGzDecoder::new(buffered())),
            Packing::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(buffered())?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        };
        let input = BufReader::with_capacity(BUFFER_BYTES, decoded);
        Ok(Self { input, position: 0, spent: 0, hasher: None, limits, cancel })
    }

    pub(crate) fn metered(self, spent: u64, hasher: Option<Hasher>) -> Self {
        Self { spent, hasher, ..self }
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Fails if `count` more bytes would pass the limit.
    pub(crate) fn admit(&self, count: u64) -> Result<()> {
        if (self.spent + self.position).saturating_add(count) > self.limits.expanded_bytes {
            return Err(self.limits.expanded_too_far());
        }
        Ok(())
    }

    /// Hands the next `count` bytes to `sink`, or all that are left, and says how many there were.
    pub(crate) fn pour(
        &mut self,
        count: u64,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        let mut left = count;
        while left > 0 {
            stop_if(self.cancel)?;
            let ready = self.input.fill_buf().map_err(Error::from_stream)?.len() as u64;
            let taken = ready.min(left);
            if taken == 0 {
                break;
            }
            self.admit(taken)?;
            let bytes = &self.input.buffer()[..taken as usize];
            if let Some(hasher) = &mut self.hasher {
                hasher.update(bytes);
            }
            sink(bytes)?;
            self.input.consume(taken as usize);
            self.position += taken;
            left -= taken;
        }
        Ok(count - left)
    }

    pub(crate) fn skip(&mut self, count: u64) -> Result<u64> {
        self.pour(count, |_| Ok(()))
    }

    pub(crate) fn into_digest(self) -> Option<Digest> {
        self.hasher.map(Hasher::finish)
    }
}

impl Read for Expansion<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        let poured = self.pour(buffer.len() as u64, |bytes| {
            buffer[filled..filled + bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
            Ok(())
        });
        poured.map(|count| count as usize).map_err(io::Error::other)
    }
}
