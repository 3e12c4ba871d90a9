//! What one image may cost. The operator sets [`Limits`]; the rest follows from Linux or memory.

use crate::{Error, Result};

/// An index, a manifest or a configuration.
pub(crate) const DOCUMENT_BYTES: u64 = 4 << 20;
pub(crate) const NAME_BYTES: usize = 255;
pub(crate) const PATH_BYTES: usize = 4095;
pub(crate) const DEPTH: usize = 512;
pub(crate) const SYMLINKS_FOLLOWED: usize = 40;
/// One PAX header or GNU long name.
pub(crate) const TAR_EXTENSION_BYTES: u64 = 1 << 20;
pub(crate) const SPARSE_PIECES: usize = 1 << 18;
/// All extended attributes of one file, as stored.
pub(crate) const XATTR_BYTES: usize = 65_535;
/// The memory for names, links and attributes of all layers together.
pub(crate) const METADATA_BYTES: usize = 512 << 20;
/// 128 MiB, the most that zstd itself decodes unasked.
pub(crate) const ZSTD_WINDOW_LOG: u32 = 27;
pub(crate) const ARCHIVE_MEMBERS: usize = 10_000;
pub(crate) const NESTED_INDEXES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// All layers together, as they are stored in the registry or the archive.
    pub download_bytes: u64,
    /// All layers together once decompressed, and also the merged image.
    pub expanded_bytes: u64,
    /// Files, directories, links and whiteouts of all layers together.
    pub entries: u64,
    pub layers: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { download_bytes: 10 << 30, expanded_bytes: 20 << 30, entries: 1_000_000, layers: 128 }
    }
}

impl Limits {
    pub(crate) fn admit_layer_count(&self, count: usize) -> Result<()> {
        if count > self.layers {
            let limit = self.layers;
            return Err(Error::TooLarge(format!(
                "the image has {count} layers, over the limit of {limit} layers"
            )));
        }
        Ok(())
    }

    pub(crate) fn admit_download(&self, sizes: impl Iterator<Item = u64>) -> Result<()> {
        let (total, limit) = (sizes.fold(0, u64::saturating_add), self.download_bytes);
        if total > limit {
            return Err(Error::TooLarge(format!(
                "the image's layers take {total} bytes, over the download limit of {limit} bytes"
            )));
        }
        Ok(())
    }

    pub(crate) fn expanded_too_far(&self) -> Error {
        let limit = self.expanded_bytes;
        Error::TooLarge(format!("the image expands past the limit of {limit} bytes"))
    }
}
