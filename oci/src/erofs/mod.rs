//! Uncompressed EROFS, as Linux defines it in `fs/erofs/erofs_fs.h`. Numbers are little-endian.
//!
//! A written image has the superblock, then all inodes with their attributes and inline tails, then
//! whole blocks of data. It uses no incompatible feature.

mod directory;
mod plan;
mod read;
mod write;
mod xattr;

pub(crate) use self::plan::Plan;
pub(crate) use self::read::Reader;
pub use self::read::read_file;
pub(crate) use self::write::Writer;
use crate::tree::Kind;
use crate::{Error, Result};

const MAGIC: u32 = 0xE0F5_E1E2;
const BLOCK_BITS: u8 = 12;
const BLOCK: u64 = 1 << BLOCK_BITS;
/// An inode's number (nid) is its position in these units.
const SLOT: u64 = 32;

/// Offsets of the superblock's fields.
mod superblock {
    pub const START: u64 = 1024;
    pub const BYTES: u64 = 128;
    pub const MAGIC: usize = 0;
    pub const COMPATIBLE_FEATURES: usize = 8;
    pub const BLOCK_BITS: usize = 12;
    pub const ROOT_NID: usize = 14;
    pub const INODES: usize = 16;
    pub const BUILD_TIME: usize = 24;
    pub const BUILD_NANOSECONDS: usize = 32;
    pub const BLOCKS: usize = 36;
    pub const INODE_AREA: usize = 40;
    pub const XATTR_AREA: usize = 44;
    pub const INCOMPATIBLE_FEATURES: usize = 80;
}

/// Offsets of an inode's fields. The compact form ends with a 16-bit uid and gid.
mod inode {
    pub const COMPACT_BYTES: u64 = 32;
    pub const EXTENDED_BYTES: u64 = 64;
    /// Bit 0 marks the extended form, and the bits above hold the layout.
    pub const FORMAT: usize = 0;
    pub const XATTR_COUNT: usize = 2;
    pub const MODE: usize = 4;
    pub const SIZE: usize = 8;
    /// The first block, the device number or the chunk format.
    pub const DATA: usize = 16;
    pub const SERIAL: usize = 20;
    pub const UID: usize = 24;
    pub const COMPACT_GID: usize = 26;
    pub const GID: usize = 28;
    pub const MTIME: usize = 32;
    pub const MTIME_NANOSECONDS: usize = 40;
    pub const LINKS: usize = 44;

    pub const FLAT_PLAIN: u16 = 0;
    pub const FLAT_INLINE: u16 = 2;
    pub const CHUNK_BASED: u16 = 4;
}

/// The file type in a mode's top four bits.
mod file_type {
    pub const FIFO: u16 = 1;
    pub const CHAR_DEVICE: u16 = 2;
    pub const DIRECTORY: u16 = 4;
    pub const BLOCK_DEVICE: u16 = 6;
    pub const FILE: u16 = 8;
    pub const SYMLINK: u16 = 10;
    pub const SOCKET: u16 = 12;
}

/// A node's type, as its mode and as its directory entries state it.
fn type_codes(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (file_type::FILE, 1),
        Kind::Directory(_) => (file_type::DIRECTORY, 2),
        Kind::CharDevice(_) => (file_type::CHAR_DEVICE, 3),
        Kind::BlockDevice(_) => (file_type::BLOCK_DEVICE, 4),
        Kind::Fifo => (file_type::FIFO, 5),
        Kind::Socket => (file_type::SOCKET, 6),
        Kind::Symlink(_) => (file_type::SYMLINK, 7),
    }
}

fn put<const WIDTH: usize>(record: &mut [u8], offset: usize, value: [u8; WIDTH]) {
    record[offset..offset + WIDTH].copy_from_slice(&value);
}

fn get(record: &[u8], offset: usize, width: usize) -> Result<u64> {
    let bytes =
        record.get(offset..offset + width).ok_or_else(|| damaged("a record is cut short"))?;
    Ok(bytes.iter().rev().fold(0, |value, byte| (value << 8) | u64::from(*byte)))
}

fn damaged(why: &str) -> Error {
    Error::BadImage(format!("the EROFS image is damaged: {why}"))
}
