//! Paths inside the tree. Symbolic links resolve against the image's root, as in a chroot.

use super::{Kind, Node, NodeId, ROOT, Tree};
use crate::error::quote;
use crate::limits::{DEPTH, NAME_BYTES, SYMLINKS_FOLLOWED};
use crate::{Error, Result};

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

/// The path without `.`, `..` and spare slashes, relative to the root, which itself is empty.
pub(crate) fn normalise(path: &[u8]) -> Result<Vec<u8>> {
    let mut parts = Vec::new();
    for part in components(path) {
        if part != b".." {
            parts.push(part);
        } else if parts.pop().is_none() {
            return Err(Error::BadImage(format!(
                "the path {} points outside the image's root",
                quote(path)
            )));
        }
    }
    Ok(parts.join(&b'/'))
}

/// The directory and the last name of a normalised path.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub(super) fn admit_name(name: &[u8]) -> Result<()> {
    if name.len() > NAME_BYTES {
        return Err(Error::TooLarge(format!("a name is over the limit of {NAME_BYTES} bytes")));
    }
    Ok(())
}

/// Where a path leads: as far as nodes exist, and the names that are left.
struct Trail<'a> {
    nodes: Vec<NodeId>,
    missing: Vec<&'a [u8]>,
    /// Whether a `..` tried to leave the root, and stayed there.
    climbed: bool,
}

impl Trail<'_> {
    fn end(&self) -> NodeId {
        self.nodes.last().copied().unwrap_or(ROOT)
    }
}

impl Tree {
    /// With `as_directory`, a name that is neither a directory nor a link counts as missing.
    fn walk<'a>(&'a self, path: &'a [u8], as_directory: bool) -> Result<Trail<'a>> {
        let mut trail = Trail { nodes: Vec::new(), missing: Vec::new(), climbed: false };
        let mut ahead: Vec<_> = components(path).rev().collect();
        let mut followed = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                trail.climbed |= trail.missing.pop().is_none() && trail.nodes.pop().is_none();
                continue;
            }
            let child = self.child(trail.end(), name).filter(|_| trail.missing.is_empty());
            match child.map(|id| (id, &self.nodes[id].kind)) {
                Some((_, Kind::Symlink(target))) => {
                    followed += 1;
                    if followed > SYMLINKS_FOLLOWED {
                        return Err(Error::BadImage(format!(
                            "the path is over the limit of {SYMLINKS_FOLLOWED} symbolic links, as in a loop"
                        )));
                    }
                    if target.starts_with(b"/") {
                        trail.nodes.clear();
                    }
                    ahead.extend(components(target).rev());
                }
                Some((id, Kind::Directory(_))) => trail.nodes.push(id),
                Some((id, _)) if !as_directory => trail.nodes.push(id),
                _ => trail.missing.push(name),
            }
        }
        Ok(trail)
    }

    /// The node that a program in the guest would open.
    pub(crate) fn resolve(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let trail = self.walk(path, false)?;
        Ok(trail.missing.is_empty().then(|| trail.end()))
    }

    /// The way to a directory that a layer names. It may not pass above the root.
    fn walk_inside<'a>(&'a self, path: &'a [u8]) -> Result<Trail<'a>> {
        let trail = self.walk(path, true)?;
        if trail.climbed {
            return Err(Error::BadImage(format!(
                "a symbolic link in {} points outside the image's root",
                quote(path)
            )));
        }
        Ok(trail)
    }

    pub(super) fn find_directory(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let trail = self.walk_inside(path)?;
        Ok(trail.missing.is_empty().then(|| trail.end()))
    }

    /// The node with this name, even if it is a symbolic link.
    pub(super) fn find(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let (directory, name) = split(path);
        Ok(self.find_directory(directory)?.and_then(|directory| self.child(directory, name)))
    }

    /// Makes what is missing of a directory. A file in the way is replaced.
    pub(super) fn make_directory(&mut self, path: &[u8]) -> Result<NodeId> {
        let trail = self.walk_inside(path)?;
        if trail.nodes.len() + trail.missing.len() >= DEPTH {
            return Err(Error::TooLarge(format!("the path is over the limit of {DEPTH} levels")));
        }
        let mut directory = trail.end();
        let missing: Vec<Vec<u8>> = trail.missing.into_iter().map(Vec::from).collect();
        for name in missing {
            admit_name(&name)?;
            self.count_entry(name.len())?;
            let made = self.add(Node::implied_directory())?;
            self.link(directory, &name, made);
            directory = made;
        }
        Ok(directory)
    }

    /// The shortest start of a normalised path that does not name a directory.
    pub(super) fn first_non_directory<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let (mut directory, mut end) = (ROOT, 0);
        for name in components(path) {
            end += name.len();
            match self.child(directory, name).filter(|id| self.nodes[*id].is_directory()) {
                Some(id) => directory = id,
                None => return Some(&path[..end]),
            }
            end += 1;
        }
        None
    }
}
