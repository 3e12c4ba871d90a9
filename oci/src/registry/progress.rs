//! How far a layer's download has come.

use std::fmt;

use crate::Digest;

/// A layer reports `Cached` once; or `Downloading` at most once a second, and `Done` at the end.
#[derive(Clone, Debug)]
pub struct Progress {
    /// Counts from 1.
    pub layer: usize,
    pub layers: usize,
    pub digest: Digest,
    pub bytes: u64,
    pub size: u64,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Cached,
    Downloading,
    Retrying,
    Done,
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, size) = (amount(self.bytes), amount(self.size));
        write!(formatter, "layer {}/{} {}: ", self.layer, self.layers, &self.digest.hex()[..12])?;
        match self.stage {
            Stage::Cached => write!(formatter, "cached ({size})"),
            Stage::Downloading => write!(formatter, "downloading, {bytes} of {size}"),
            Stage::Retrying => write!(formatter, "interrupted at {bytes} of {size}, retrying"),
            Stage::Done => write!(formatter, "downloaded ({size})"),
        }
    }
}

fn amount(bytes: u64) -> String {
    match bytes {
        0..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    }
}
