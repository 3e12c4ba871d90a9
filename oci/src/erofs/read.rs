//! Loads an uncompressed image, ours or one from `mkfs.erofs`, as a tree. Nothing in it is trusted.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use super::{MAGIC, SLOT, damaged, directory, file_type, get, inode, superblock, xattr};
use crate::error::{quote, stop_if};
use crate::layer::Slice;
use crate::limits::{METADATA_BYTES, PATH_BYTES};
use crate::tree::{Attributes, Children, Content, Kind, Node, Piece, ROOT, Source, Time, Tree};
use crate::{Error, Limits, Result};

/// Zero padding, which matters only for compressed files, and chunk-based files.
const KNOWN_FEATURES: u64 = 0x1 | 0x4;
const CHUNK_BITS: u64 = 0x1f;
const CHUNK_HAS_INDEXES: u64 = 0x20;
const HOLE: u64 = u32::MAX as u64;
const MOST_CHUNKS: u64 = 1 << 22;

/// A regular file of an EROFS image, found as the guest would find it. None if there is none.
pub fn read_file(image: &Path, path: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
    let reader = Reader::open(image)?;
    let limits = Limits { entries: u64::MAX, ..Limits::default() };
    let tree = reader.load(&limits, &AtomicBool::new(false))?;
    match tree.resolve(path.as_bytes())?.map(|id| &tree.node(id).kind) {
        Some(Kind::File(content)) => {
            reader.bytes(content, max_bytes).map(Some).map_err(|error| error.within(&quote(path)))
        }
        _ => Ok(None),
    }
}

pub(crate) struct Reader {
    pub image: Slice,
    block: u64,
    inode_area: u64,
    xattr_area: u64,
    root_nid: u64,
    /// The time of every compact inode.
    build_time: Time,
}

impl Reader {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let image = Slice::whole(File::open(path)?)?;
        let record = image.bytes(superblock::START, superblock::BYTES)?;
        let field = |offset, width| get(&record, offset, width);
        let block_bits = field(superblock::BLOCK_BITS, 1)?;
        if field(superblock::MAGIC, 4)? != u64::from(MAGIC) || !(9..=16).contains(&block_bits) {
            return Err(Error::BadImage("this is not an EROFS image".into()));
        }
        if field(superblock::INCOMPATIBLE_FEATURES, 4)? & !KNOWN_FEATURES != 0 {
            return Err(unsupported());
        }
        Ok(Self {
            image,
            block: 1 << block_bits,
            inode_area: field(superblock::INODE_AREA, 4)? << block_bits,
            xattr_area: field(superblock::XATTR_AREA, 4)? << block_bits,
            root_nid: field(superblock::ROOT_NID, 2)?,
            build_time: Time {
                seconds: field(superblock::BUILD_TIME, 8)? as i64,
                nanoseconds: field(superblock::BUILD_NANOSECONDS, 4)? as u32,
            },
        })
    }

    pub(crate) fn load(&self, limits: &Limits, cancel: &AtomicBool) -> Result<Tree> {
        let mut tree = Tree::new(limits);
        let (root, Some(listing)) = self.node(self.root_nid)? else {
            return Err(damaged("its root is not a directory"));
        };
        tree.set_attributes(ROOT, root.attributes);
        let mut seen = HashMap::from([(self.root_nid, ROOT)]);
        let mut pending = vec![(ROOT, listing)];
        while let Some((parent, listing)) = pending.pop() {
            let listing = self.bytes(&listing, self.image.length().min(METADATA_BYTES as u64))?;
            for block in listing.chunks(self.block as usize) {
                stop_if(cancel)?;
                for (name, nid) in directory::decode(block)? {
                    tree.count_entry(name.len())?;
                    let id = match seen.get(&nid) {
                        Some(id) if tree.node(*id).is_directory() => {
                            return Err(damaged("a directory has two names"));
                        }
                        Some(id) => *id,
                        None => {
                            let (node, listing) = self.node(nid)?;
                            let id = tree.add(node)?;
                            pending.extend(listing.map(|listing| (id, listing)));
                            seen.insert(nid, id);
                            id
                        }
                    };
                    tree.link(parent, name, id);
                }
            }
        }
        Ok(tree)
    }

    /// A directory comes empty, with the place of its entries.
    fn node(&self, nid: u64) -> Result<(Node, Option<Content>)> {
        let start = nid.saturating_mul(SLOT).saturating_add(self.inode_area);
        let mut record = self.image.bytes(start, inode::COMPACT_BYTES)?;
        let format = get(&record, inode::FORMAT, 2)? as u16;
        let extended = format & 1 == 1;
        if extended {
            record = self.image.bytes(start, inode::EXTENDED_BYTES)?;
        }
        let field = |offset, width| get(&record, offset, width);
        let (size, uid, gid, mtime) = if extended {
            let seconds = field(inode::MTIME, 8)? as i64;
            let mtime = Time { seconds, nanoseconds: field(inode::MTIME_NANOSECONDS, 4)? as u32 };
            (field(inode::SIZE, 8)?, field(inode::UID, 4)?, field(inode::GID, 4)?, mtime)
        } else {
            let gid = field(inode::COMPACT_GID, 2)?;
            (field(inode::SIZE, 4)?, field(inode::UID, 2)?, gid, self.build_time)
        };
        let xattr_start = start + record.len() as u64;
        let area =
            self.image.bytes(xattr_start, xattr::area_bytes(field(inode::XATTR_COUNT, 2)?))?;
        let xattrs = xattr::decode(&area, |id| self.shared_xattr(id))?;

        let (mode, data) = (field(inode::MODE, 2)? as u16, field(inode::DATA, 4)?);
        let content = || self.content(format >> 1, size, data, xattr_start + area.len() as u64);
        let mut listing = None;
        let kind = match mode >> 12 {
            file_type::DIRECTORY if format >> 1 == inode::CHUNK_BASED => return Err(unsupported()),
            file_type::DIRECTORY => {
                listing = Some(content()?);
                Kind::Directory(Children::new())
            }
            file_type::FILE => Kind::File(content()?),
            file_type::SYMLINK if size == 0 => return Err(damaged("a link has no target")),
            file_type::SYMLINK => Kind::Symlink(self.bytes(&content()?, PATH_BYTES as u64)?.into()),
            file_type::CHAR_DEVICE => Kind::CharDevice(data as u32),
            file_type::BLOCK_DEVICE => Kind::BlockDevice(data as u32),
            file_type::FIFO => Kind::Fifo,
            file_type::SOCKET => Kind::Socket,
            _ => return Err(damaged("an inode has an unknown type")),
        };
        let (uid, gid) = (uid as u32, gid as u32);
        let attributes = Attributes { permissions: mode & 0o7777, uid, gid, mtime, xattrs };
        Ok((Node { attributes, kind }, listing))
    }

    fn shared_xattr(&self, id: u64) -> Result<Vec<u8>> {
        let start = self.xattr_area + id * xattr::WORD as u64;
        let length = xattr::entry_bytes(&self.image.bytes(start, xattr::WORD as u64)?)?;
        self.image.bytes(start, length as u64)
    }

    /// `behind` is where the inode and its attributes end.
    fn content(&self, layout: u16, size: u64, data: u64, behind: u64) -> Result<Content> {
        let blocks = |length| Piece { from: data * self.block, to: 0, length };
        let mut pieces = match layout {
            inode::FLAT_PLAIN => vec![blocks(size)],
            inode::FLAT_INLINE => {
                let to = size.saturating_sub(1) / self.block * self.block;
                vec![blocks(to), Piece { from: behind, to, length: size - to }]
            }
            inode::CHUNK_BASED => self.chunks(size, data, behind)?,
            _ => return Err(unsupported()),
        };
        pieces.retain(|piece| piece.length > 0);
        for piece in &pieces {
            self.image.part(piece.from, piece.length)?;
        }
        Ok(Content { source: Source::Bottom, size, pieces: pieces.into() })
    }

    fn chunks(&self, size: u64, format: u64, behind: u64) -> Result<Vec<Piece>> {
        let chunk = self.block << (format & CHUNK_BITS);
        // Each slot ends with the chunk's first block.
        let slot: u64 = if format & CHUNK_HAS_INDEXES == 0 { 4 } else { 8 };
        let count = size.div_ceil(chunk);
        if count > MOST_CHUNKS {
            return Err(Error::TooLarge(format!(
                "a file is over the limit of {MOST_CHUNKS} chunks"
            )));
        }
        let table = self.image.bytes(behind.next_multiple_of(slot), count * slot)?;
        let mut pieces = Vec::new();
        for index in 0..count {
            let block = get(&table, ((index + 1) * slot - 4) as usize, 4)?;
            let to = index * chunk;
            if block != HOLE {
                pieces.push(Piece { from: block * self.block, to, length: chunk.min(size - to) });
            }
        }
        Ok(pieces)
    }

    fn bytes(&self, content: &Content, most: u64) -> Result<Vec<u8>> {
        if content.size > most {
            return Err(Error::TooLarge(format!("a file is over the limit of {most} bytes")));
        }
        let mut bytes = vec![0; content.size as usize];
        for piece in &content.pieces {
            let part = self.image.bytes(piece.from, piece.length)?;
            bytes[piece.to as usize..][..part.len()].copy_from_slice(&part);
        }
        Ok(bytes)
    }
}

fn unsupported() -> Error {
    Error::BadImage("the EROFS image uses compression or another unsupported feature".into())
}
