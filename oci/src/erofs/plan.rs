//! Where each inode and block of the image goes. Only what can be reached from the root gets a
//! place, so nothing of a deleted or replaced file is in the image.

use super::{BLOCK, SLOT, directory, inode, superblock, type_codes, xattr};
use crate::tree::{Children, Content, Kind, NodeId, ROOT, Tree};
use crate::{Limits, Result};

#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub(super) parent: NodeId,
    pub(super) links: u32,
    pub(super) size: u64,
    /// The byte positions of the inode, of its inline tail and of its first block.
    pub(super) inode: u64,
    pub(super) tail: u64,
    pub(super) blocks: u64,
    /// How much of the data lies in blocks. The rest is the tail.
    pub(super) in_blocks: u64,
}

pub(crate) struct Plan<'a> {
    pub(super) tree: &'a Tree,
    /// The root comes first, since the superblock has only 16 bits for its nid.
    pub(super) order: Vec<NodeId>,
    pub(super) places: Vec<Place>,
    /// The names in the image, without the root.
    pub entries: u64,
    pub size: u64,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(tree: &'a Tree, limits: &Limits) -> Result<Self> {
        let places = vec![Place::default(); tree.node_count()];
        let mut plan = Self { tree, order: vec![ROOT], places, entries: 0, size: 0 };
        plan.find_reachable();
        plan.place_inodes();
        // Block addresses have 32 bits.
        let most = limits.expanded_bytes.min(u64::from(u32::MAX) * BLOCK);
        plan.place_blocks(most).ok_or_else(|| limits.expanded_too_far())?;
        Ok(plan)
    }

    /// The regular files, in the order in which their sources hold them.
    pub(crate) fn files(&self) -> Vec<(NodeId, &'a Content)> {
        let tree = self.tree;
        let files = self.order.iter().filter_map(|id| match &tree.node(*id).kind {
            Kind::File(content) => Some((*id, content)),
            _ => None,
        });
        let mut files: Vec<_> = files.collect();
        files.sort_by_key(|(_, file)| (file.source, file.pieces.first().map(|piece| piece.from)));
        files
    }

    pub(super) fn directory_bytes(&self, id: NodeId, children: &Children) -> Vec<u8> {
        let dots = [(&b"."[..], id), (&b".."[..], self.places[id].parent)];
        let entries = visible(self.tree, children).chain(dots).map(|(name, id)| {
            let (_, file_type) = type_codes(&self.tree.node(id).kind);
            directory::Entry { name, nid: self.places[id].inode / SLOT, file_type }
        });
        directory::encode(entries.collect())
    }

    fn find_reachable(&mut self) {
        let tree = self.tree;
        self.places[ROOT].links = 1;
        let mut pending = vec![ROOT];
        while let Some(id) = pending.pop() {
            let Kind::Directory(children) = &tree.node(id).kind else { continue };
            // For its own `.`; each subdirectory's `..` adds another.
            self.places[id].links += 1;
            for (_, child) in visible(tree, children) {
                self.entries += 1;
                self.places[child].links += 1;
                if self.places[child].links == 1 {
                    self.order.push(child);
                }
                if tree.node(child).is_directory() {
                    self.places[child].parent = id;
                    self.places[id].links += 1;
                    pending.push(child);
                }
            }
        }
    }

    fn place_inodes(&mut self) {
        let mut next = superblock::START + superblock::BYTES;
        for &id in &self.order {
            let node = self.tree.node(id);
            let size = match &node.kind {
                Kind::Directory(children) => self.directory_bytes(id, children).len() as u64,
                Kind::File(content) => content.size,
                Kind::Symlink(target) => target.len() as u64,
                Kind::CharDevice(_) | Kind::BlockDevice(_) | Kind::Fifo | Kind::Socket => 0,
            };
            let head = inode::EXTENDED_BYTES + xattr::encode(&node.attributes.xattrs).len() as u64;
            // The kernel refuses a tail that crosses into the next block.
            let tail = if head + size % BLOCK <= BLOCK { size % BLOCK } else { 0 };
            if next % BLOCK + head + tail > BLOCK {
                next = next.next_multiple_of(BLOCK);
            }
            let place = &mut self.places[id];
            *place =
                Place { size, inode: next, tail: next + head, in_blocks: size - tail, ..*place };
            next = (next + head + tail).next_multiple_of(SLOT);
        }
        self.size = next.next_multiple_of(BLOCK);
    }

    /// None if the image would be larger than `most` bytes.
    fn place_blocks(&mut self, most: u64) -> Option<()> {
        let files = self.files().into_iter().map(|(id, _)| id);
        let tree = self.tree;
        let others = self.order.iter().filter(|id| !matches!(tree.node(**id).kind, Kind::File(_)));
        for id in others.copied().chain(files) {
            let place = &mut self.places[id];
            if place.in_blocks > 0 {
                place.blocks = self.size;
                self.size =
                    self.size.checked_add(place.in_blocks.checked_next_multiple_of(BLOCK)?)?;
            }
        }
        (self.size <= most).then_some(())
    }
}

/// Leaves out character devices 0:0, which the guest's overlay would take for whiteouts.
fn visible<'a>(tree: &'a Tree, children: &'a Children) -> impl Iterator<Item = (&'a [u8], NodeId)> {
    let named = children.iter().map(|(name, id)| (&name[..], *id));
    named.filter(|(_, id)| !matches!(tree.node(*id).kind, Kind::CharDevice(0)))
}
