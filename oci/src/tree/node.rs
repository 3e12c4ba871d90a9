//! One inode of the merged tree. A file's bytes stay in their source until the image is written.

use std::collections::BTreeMap;

use crate::error::quote;
use crate::limits::{NAME_BYTES, XATTR_BYTES};
use crate::{Error, Result};

/// An index into the tree. Hard links are names that share one.
pub(crate) type NodeId = usize;
pub(crate) type Children = BTreeMap<Box<[u8]>, NodeId>;

pub(crate) struct Node {
    pub attributes: Attributes,
    pub kind: Kind,
}

pub(crate) enum Kind {
    Directory(Children),
    File(Content),
    Symlink(Box<[u8]>),
    /// Device numbers are in the kernel's 32-bit encoding.
    CharDevice(u32),
    BlockDevice(u32),
    Fifo,
    Socket,
}

#[derive(Default)]
pub(crate) struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
    pub xattrs: Box<[Xattr]>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

/// What no piece covers reads as zeros.
pub(crate) struct Content {
    pub source: Source,
    pub size: u64,
    pub pieces: Box<[Piece]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Bottom,
    Layer(usize),
}

/// `length` bytes at `from` in the decompressed source, which belong at `to` in the file.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

pub(crate) struct Xattr {
    pub name: Vec<u8>,
    pub value: Vec<u8>,
}

impl Xattr {
    /// The attributes that an image may carry, sorted. `trusted.*` would steer the guest's overlay,
    /// and an SELinux label belongs to the machine that built the image.
    pub(crate) fn keep(all: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> Result<Box<[Self]>> {
        let is_kept = |name: &[u8]| match name {
            b"system.posix_acl_access" | b"system.posix_acl_default" => true,
            b"security.selinux" | b"security." | b"user." => false,
            _ => {
                !name.contains(&0) && (name.starts_with(b"user.") || name.starts_with(b"security."))
            }
        };
        let kept: BTreeMap<_, _> = all.into_iter().filter(|(name, _)| is_kept(name)).collect();
        if let Some(name) = kept.keys().find(|name| name.len() > NAME_BYTES) {
            return Err(Error::TooLarge(format!(
                "the attribute name {} is over the limit of {NAME_BYTES} bytes",
                quote(name)
            )));
        }
        let kept: Box<[Self]> =
            kept.into_iter().map(|(name, value)| Self { name, value }).collect();
        if kept.iter().map(Self::bytes).sum::<usize>() > XATTR_BYTES {
            return Err(Error::TooLarge(format!(
                "the extended attributes are over the limit of {XATTR_BYTES} bytes"
            )));
        }
        Ok(kept)
    }

    fn bytes(&self) -> usize {
        self.name.len() + self.value.len()
    }
}

impl Node {
    /// A directory that no layer describes.
    pub(crate) fn implied_directory() -> Self {
        let attributes = Attributes { permissions: 0o755, ..Attributes::default() };
        Self { attributes, kind: Kind::Directory(Children::new()) }
    }

    pub(crate) fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory(_))
    }

    /// An estimate of the memory that it holds.
    pub(super) fn footprint(&self) -> usize {
        const FIRST_MAP_NODE: usize = 288;
        let xattrs =
            self.attributes.xattrs.iter().map(|xattr| 2 * size_of::<Xattr>() + xattr.bytes());
        let body = match &self.kind {
            Kind::Directory(_) => FIRST_MAP_NODE,
            Kind::File(content) => size_of_val(&*content.pieces),
            Kind::Symlink(target) => target.len(),
            Kind::CharDevice(_) | Kind::BlockDevice(_) | Kind::Fifo | Kind::Socket => 0,
        };
        size_of::<Self>() + xattrs.sum::<usize>() + body
    }
}
