//! Writes a planned image by position. What is never written stays a hole, and reads as zeros.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;

use super::plan::{Place, Plan};
use super::{BLOCK, BLOCK_BITS, MAGIC, SLOT, inode, put, superblock, type_codes, xattr};
use crate::Result;
use crate::error::stop_if;
use crate::tree::{Kind, Node, NodeId, ROOT};

/// Declares that an extended inode's time is its modification time.
const FEATURE_MTIME: u32 = 2;

pub(crate) struct Writer<'a> {
    output: &'a File,
    plan: &'a Plan<'a>,
}

impl<'a> Writer<'a> {
    /// Writes everything but the contents of regular files into the empty `output`.
    pub(crate) fn begin(output: &'a File, plan: &'a Plan<'a>, cancel: &AtomicBool) -> Result<Self> {
        output.set_len(plan.size)?;
        output.write_all_at(&encode_superblock(plan), superblock::START)?;
        let writer = Self { output, plan };
        for (serial, &id) in (1..).zip(&plan.order) {
            stop_if(cancel)?;
            let (node, place) = (plan.tree.node(id), &plan.places[id]);
            output.write_all_at(&encode_inode(node, place, serial), place.inode)?;
            match &node.kind {
                Kind::Directory(children) => {
                    writer.fill(id, 0, &plan.directory_bytes(id, children))?
                }
                Kind::Symlink(target) => writer.fill(id, 0, target)?,
                _ => {}
            }
        }
        Ok(writer)
    }

    /// Writes part of a node's data, which must lie within its size.
    pub(crate) fn fill(&self, id: NodeId, offset: u64, bytes: &[u8]) -> Result<()> {
        let place = &self.plan.places[id];
        assert!(offset + bytes.len() as u64 <= place.size, "data outside its file");
        let in_blocks = place.in_blocks.saturating_sub(offset).min(bytes.len() as u64);
        let (body, tail) = bytes.split_at(in_blocks as usize);
        self.output.write_all_at(body, place.blocks + offset)?;
        self.output.write_all_at(tail, place.tail + offset.saturating_sub(place.in_blocks))?;
        Ok(())
    }
}

fn encode_superblock(plan: &Plan<'_>) -> Vec<u8> {
    let mut record = vec![0; superblock::BYTES as usize];
    let root_nid = (plan.places[ROOT].inode / SLOT) as u16;
    put(&mut record, superblock::MAGIC, MAGIC.to_le_bytes());
    put(&mut record, superblock::COMPATIBLE_FEATURES, FEATURE_MTIME.to_le_bytes());
    put(&mut record, superblock::BLOCK_BITS, [BLOCK_BITS]);
    put(&mut record, superblock::ROOT_NID, root_nid.to_le_bytes());
    put(&mut record, superblock::INODES, (plan.order.len() as u64).to_le_bytes());
    put(&mut record, superblock::BLOCKS, ((plan.size / BLOCK) as u32).to_le_bytes());
    record
}

/// Always the extended form, since only that has a time of its own.
fn encode_inode(node: &Node, place: &Place, serial: u32) -> Vec<u8> {
    let attributes = &node.attributes;
    let xattrs = xattr::encode(&attributes.xattrs);
    let layout = if place.in_blocks < place.size { inode::FLAT_INLINE } else { inode::FLAT_PLAIN };
    let (file_type, _) = type_codes(&node.kind);
    let data = match node.kind {
        Kind::CharDevice(number) | Kind::BlockDevice(number) => number,
        _ => (place.blocks / BLOCK) as u32,
    };
    let mut record = vec![0; inode::EXTENDED_BYTES as usize];
    put(&mut record, inode::FORMAT, ((layout << 1) | 1).to_le_bytes());
    put(&mut record, inode::XATTR_COUNT, xattr::count_field(xattrs.len()).to_le_bytes());
    put(&mut record, inode::MODE, ((file_type << 12) | attributes.permissions).to_le_bytes());
    put(&mut record, inode::SIZE, place.size.to_le_bytes());
    put(&mut record, inode::DATA, data.to_le_bytes());
    put(&mut record, inode::SERIAL, serial.to_le_bytes());
    put(&mut record, inode::UID, attributes.uid.to_le_bytes());
    put(&mut record, inode::GID, attributes.gid.to_le_bytes());
    put(&mut record, inode::MTIME, attributes.mtime.seconds.to_le_bytes());
    put(&mut record, inode::MTIME_NANOSECONDS, attributes.mtime.nanoseconds.to_le_bytes());
    put(&mut record, inode::LINKS, place.links.to_le_bytes());
    record.extend(xattrs);
    record
}
