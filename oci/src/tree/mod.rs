//! The merged file system's metadata, in memory and bounded.
//!
//! Nodes are never freed: one that loses its last name is simply not reached when the image is
//! written. A directory has at most one name, so the tree has no cycles.

mod changes;
mod node;
mod path;

pub(crate) use self::changes::Changes;
pub(crate) use self::node::{
    Attributes, Children, Content, Kind, Node, NodeId, Piece, Source, Time, Xattr,
};
pub(crate) use self::path::normalise;
use crate::limits::METADATA_BYTES;
use crate::{Error, Limits, Result};

pub(crate) const ROOT: NodeId = 0;

pub(crate) struct Tree {
    nodes: Vec<Node>,
    entries: u64,
    max_entries: u64,
    memory: usize,
}

impl Tree {
    pub(crate) fn new(limits: &Limits) -> Self {
        let nodes = vec![Node::implied_directory()];
        Self { nodes, entries: 0, max_entries: limits.entries, memory: 0 }
    }

    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    /// One more than the highest id.
    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Adds a node that has no name yet.
    pub(crate) fn add(&mut self, node: Node) -> Result<NodeId> {
        self.charge(node.footprint())?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Counts a name against the limits, before it is stored.
    pub(crate) fn count_entry(&mut self, name_bytes: usize) -> Result<()> {
        const BOOKKEEPING: usize = 128;
        self.entries += 1;
        if self.entries > self.max_entries {
            return Err(Error::TooLarge(format!(
                "the image is over the limit of {} entries (files, directories and links)",
                self.max_entries
            )));
        }
        self.charge(name_bytes + BOOKKEEPING)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.memory += bytes;
        if self.memory > METADATA_BYTES {
            return Err(Error::TooLarge(format!(
                "the image's names, links and attributes are over the limit of {METADATA_BYTES} bytes"
            )));
        }
        Ok(())
    }

    pub(crate) fn set_attributes(&mut self, id: NodeId, attributes: Attributes) {
        self.nodes[id].attributes = attributes;
    }

    /// Gives `node` a name in `directory`, in place of whatever had it.
    pub(crate) fn link(&mut self, directory: NodeId, name: &[u8], node: NodeId) {
        self.edit(directory, |children| {
            children.insert(name.into(), node);
        });
    }

    fn edit(&mut self, directory: NodeId, change: impl FnOnce(&mut Children)) {
        if let Kind::Directory(children) = &mut self.nodes[directory].kind {
            change(children);
        }
    }

    fn child(&self, directory: NodeId, name: &[u8]) -> Option<NodeId> {
        match &self.nodes[directory].kind {
            Kind::Directory(children) => children.get(name).copied(),
            _ => None,
        }
    }
}
