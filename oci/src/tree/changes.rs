//! One layer's effect on the tree.
//!
//! Whiteouts hide only what lower layers hold, wherever they stand in the archive. So a layer is
//! read whole, its whiteouts are applied, and then its other entries in their order.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;

use super::path::{admit_name, normalise, split};
use super::{Children, Content, Kind, Node, NodeId, Piece, Source, Tree};
use crate::error::{quote, stop_if};
use crate::tarball::{Entry, EntryKind};
use crate::{Error, Result};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Where layers made on AUFS keep the targets of hard links.
const AUFS_LINKS: &[u8] = b".wh..wh.plnk";

#[derive(Default)]
pub(crate) struct Changes {
    whiteouts: Vec<Vec<u8>>,
    additions: Vec<(Vec<u8>, Addition)>,
}

enum Addition {
    Node(NodeId),
    /// `lower` is what the target was before this layer, which may also delete it.
    HardLink {
        target: Vec<u8>,
        lower: Option<NodeId>,
    },
}

impl Changes {
    /// Notes an entry whose data starts at `offset` in `source`.
    pub(crate) fn note(
        &mut self,
        tree: &mut Tree,
        entry: Entry,
        source: Source,
        offset: u64,
    ) -> Result<()> {
        let path = normalise(&entry.name)?;
        tree.count_entry(path.len())?;
        let (_, name) = split(&path);
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                let why = Error::BadImage("the whiteout names no file inside its directory".into());
                return Err(at(&path)(why));
            }
            self.whiteouts.push(path);
            return Ok(());
        }
        // Docker ignores the root's own entry, which is often a temporary directory's 0700.
        if path.is_empty() && matches!(entry.kind, EntryKind::Directory) {
            return Ok(());
        }
        let addition = admit_name(name).and_then(|()| Addition::new(tree, entry, source, offset));
        let addition = addition.map_err(at(&path))?;
        self.additions.push((path, addition));
        Ok(())
    }

    pub(crate) fn apply(self, tree: &mut Tree, cancel: &AtomicBool) -> Result<()> {
        self.apply_whiteouts(tree, cancel)?;
        for (path, addition) in &self.additions {
            stop_if(cancel)?;
            addition.apply(tree, path).map_err(at(path))?;
        }
        tree.edit(super::ROOT, |children| {
            children.remove(AUFS_LINKS);
        });
        Ok(())
    }

    fn apply_whiteouts(&self, tree: &mut Tree, cancel: &AtomicBool) -> Result<()> {
        if self.whiteouts.is_empty() {
            return Ok(());
        }
        let listed: HashSet<&[u8]> = self.additions.iter().map(|(path, _)| &path[..]).collect();
        let mut found = Vec::new();
        for path in &self.whiteouts {
            stop_if(cancel)?;
            let (directory, name) = split(path);
            // A link that this layer replaces must not lead the whiteout to some other directory.
            if !tree.first_non_directory(directory).is_some_and(|start| listed.contains(start)) {
                found.extend(tree.find_directory(directory).map_err(at(path))?.zip(Some(name)));
            }
        }
        for (directory, name) in found {
            tree.edit(directory, |children| {
                if name == OPAQUE {
                    children.clear();
                } else {
                    children.remove(&name[WHITEOUT.len()..]);
                }
            });
        }
        Ok(())
    }
}

impl Addition {
    fn new(tree: &mut Tree, entry: Entry, source: Source, offset: u64) -> Result<Self> {
        let mut attributes = entry.attributes;
        let kind = match entry.kind {
            EntryKind::HardLink(target) => {
                let target = normalise(&target)?;
                tree.charge(target.len())?;
                // A fault in the path shows when the link is applied, if it still matters then.
                return Ok(Self::HardLink { lower: tree.find(&target).ok().flatten(), target });
            }
            EntryKind::File { size, pieces } => {
                let placed = |piece: Piece| Piece { from: offset + piece.from, ..piece };
                let pieces = pieces.into_iter().map(placed).collect();
                Kind::File(Content { source, size, pieces })
            }
            EntryKind::Symlink(target) if target.is_empty() => {
                return Err(Error::BadImage("the symbolic link has no target".into()));
            }
            EntryKind::Symlink(target) => {
                attributes.permissions = 0o777;
                Kind::Symlink(target.into())
            }
            EntryKind::Directory => Kind::Directory(Children::new()),
            EntryKind::CharDevice { major, minor } => Kind::CharDevice(device(major, minor)?),
            EntryKind::BlockDevice { major, minor } => Kind::BlockDevice(device(major, minor)?),
            EntryKind::Fifo => Kind::Fifo,
        };
        tree.add(Node { attributes, kind }).map(Self::Node)
    }

    fn apply(&self, tree: &mut Tree, path: &[u8]) -> Result<()> {
        if path.is_empty() {
            return Err(Error::BadImage("the image's root must be a directory".into()));
        }
        let node = match self {
            Self::Node(node) => *node,
            Self::HardLink { target, lower } => {
                let node = tree.find(target)?.or(*lower);
                node.filter(|node| !tree.node(*node).is_directory()).ok_or_else(|| {
                    Error::BadImage(format!(
                        "the hard link's target {} is missing or is a directory",
                        quote(target)
                    ))
                })?
            }
        };
        let (directory, name) = split(path);
        let directory = tree.make_directory(directory)?;
        match tree.child(directory, name) {
            Some(old) if tree.node(old).is_directory() && tree.node(node).is_directory() => {
                let attributes = std::mem::take(&mut tree.nodes[node].attributes);
                tree.set_attributes(old, attributes);
            }
            _ => tree.link(directory, name, node),
        }
        Ok(())
    }
}

fn device(major: u64, minor: u64) -> Result<u32> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(Error::BadImage(format!("Linux has no device number {major}:{minor}")));
    }
    Ok(((minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)) as u32)
}

fn at(path: &[u8]) -> impl Fn(Error) -> Error {
    move |error| error.within(&format!("entry {}", quote(path)))
}
