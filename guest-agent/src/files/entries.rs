//! Describing files, and listing a directory a page at a time.

use std::collections::{BinaryHeap, HashMap};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use blastwall_protocol::guest::{Entry, EntryKind, GuestPath, Reply, Resolved};

use super::peer::Peer;
use super::{attributes, present, rules};
use crate::account::{group_name, user_name};
use crate::confine::Use;

/// Remembers names, because each lookup reads a file.
#[derive(Default)]
pub struct Describer {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Describer {
    pub fn describe(&mut self, path: &Path, metadata: &Metadata) -> Entry {
        let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
        let millis = metadata.mtime().saturating_mul(1000);
        Entry {
            path: GuestPath::new(path),
            kind: kind(metadata),
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            owner: self.users.entry(metadata.uid()).or_insert_with_key(|&id| user_name(id)).clone(),
            group: self
                .groups
                .entry(metadata.gid())
                .or_insert_with_key(|&id| group_name(id))
                .clone(),
            modified_unix_millis: millis.saturating_add(metadata.mtime_nsec() / 1_000_000),
            link_target: target.map(GuestPath::new),
            resolved: metadata.is_symlink().then(|| resolve(path)).flatten().map(Box::new),
            attributes: attributes::read(path),
        }
    }
}

fn kind(metadata: &Metadata) -> EntryKind {
    match metadata.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Directory,
        kind if kind.is_symlink() => EntryKind::Symlink,
        _ => EntryKind::Other,
    }
}

fn resolve(link: &Path) -> Option<Resolved> {
    let path = fs::canonicalize(link).ok()?;
    rules::allow(&path, Use::Inspect).ok()?;
    let metadata = fs::metadata(&path).ok().filter(|metadata| !rules::is_cover(metadata))?;
    let (kind, mode) = (kind(&metadata), metadata.mode() & 0o7777);
    Some(Resolved { path: GuestPath::new(path), kind, mode })
}

pub fn stat(path: &Path) -> io::Result<Reply> {
    rules::allow(path, Use::Inspect)?;
    Ok(Reply::Entry(Describer::default().describe(path, &fs::symlink_metadata(path)?)))
}

/// A page is short only at the directory's end, even when entries vanish meanwhile.
pub fn list(
    peer: &mut Peer,
    directory: &Path,
    mut after: Option<GuestPath>,
    limit: u32,
) -> io::Result<Reply> {
    rules::allow(directory, Use::Read)?;
    let mut describer = Describer::default();
    let mut wanted = limit as usize;
    loop {
        let names = first_names(directory, after.as_ref(), wanted)?;
        let exhausted = names.len() < wanted;
        for name in names {
            let path = directory.join(name.as_path());
            let metadata = present(fs::symlink_metadata(&path))?;
            if let Some(metadata) = metadata.filter(|metadata| !rules::is_cover(metadata)) {
                peer.send(&Reply::Entry(describer.describe(&path, &metadata)))?;
                wanted -= 1;
            }
            after = Some(name);
        }
        if exhausted || wanted == 0 {
            return Ok(Reply::End);
        }
    }
}

/// Holds one page of names, however large the directory.
fn first_names(
    directory: &Path,
    after: Option<&GuestPath>,
    count: usize,
) -> io::Result<Vec<GuestPath>> {
    let mut names = BinaryHeap::new();
    for entry in fs::read_dir(directory)? {
        let name = GuestPath::new(entry?.file_name());
        if after.is_none_or(|after| name > *after) {
            names.push(name);
        }
        if names.len() > count {
            names.pop();
        }
    }
    Ok(names.into_sorted_vec())
}
