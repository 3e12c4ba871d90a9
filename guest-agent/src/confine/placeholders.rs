//! Empty directories that stand in for hidden paths which do not exist, since a mount needs a point.
//!
//! Removing a directory undoes the mounts on it in every namespace. So one is removed only when
//! nothing that is confined relies on it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Gid, Uid, chownat, fstat, mkdirat, unlinkat};
use rustix::io::Errno;

use super::resolve::{self, Resolved};

/// How many leases hold each.
#[derive(Default)]
pub struct Placeholders(Mutex<BTreeMap<PathBuf, usize>>);

pub struct Lease {
    placeholders: Arc<Placeholders>,
    held: Vec<PathBuf>,
}

impl Lease {
    pub fn new(placeholders: Arc<Placeholders>) -> Self {
        Self { placeholders, held: Vec::new() }
    }

    /// Resolves `path`, and holds the placeholders on the way.
    pub fn resolve(&mut self, path: &Path) -> io::Result<Resolved> {
        let mut counts = self.placeholders.0.lock();
        let resolved = resolve::resolve(path, true)?;
        for entry in &resolved.passed {
            if let Some(count) = counts.get_mut(entry) {
                *count += 1;
                self.held.push(entry.clone());
            }
        }
        Ok(resolved)
    }

    /// Makes and holds all that is missing of `path`.
    pub fn make(&mut self, path: &Path) -> io::Result<()> {
        let mut counts = self.placeholders.0.lock();
        for directory in downwards(path) {
            let made = make_directory(directory, None)?;
            if made || counts.contains_key(directory) {
                *counts.entry(directory.to_owned()).or_default() += 1;
                self.held.push(directory.to_owned());
            }
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut counts = self.placeholders.0.lock();
        self.held.sort();
        for path in self.held.iter().rev() {
            let Some(count) = counts.get_mut(path) else { continue };
            *count -= 1;
            if *count == 0 {
                counts.remove(path);
                // One that has been filled meanwhile stays.
                let _ = remove_directory(path);
            }
        }
    }
}

/// The path and its parents, outermost first and without the root.
pub fn downwards(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().collect::<Vec<_>>().into_iter().rev().skip(1)
}

/// False if something is there already. Without an `owner` it gets its parent's.
pub fn make_directory(path: &Path, owner: Option<(u32, u32)>) -> io::Result<bool> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(false) };
    let parent = resolve::open(parent)?;
    match mkdirat(&parent, name, 0o755.into()) {
        Err(Errno::EXIST) => return Ok(false),
        outcome => outcome?,
    }
    let above = fstat(&parent)?;
    let (uid, gid) = owner.unwrap_or((above.st_uid, above.st_gid));
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(true)
}

fn remove_directory(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    Ok(unlinkat(resolve::open(parent)?, name, AtFlags::REMOVEDIR)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_goes_with_its_last_lease_unless_it_was_filled() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().canonicalize().unwrap().join(name);
        let placeholders = Arc::<Placeholders>::default();
        let [mut first, mut second] = [(); 2].map(|()| Lease::new(placeholders.clone()));
        for name in ["a/b", "a/c", "filled/d"] {
            first.make(&at(name)).unwrap();
        }
        second.resolve(&at("a/b")).unwrap();
        std::fs::write(at("filled/file"), "").unwrap();
        drop(first);
        assert!(at("a/b").is_dir() && !at("a/c").exists() && !at("filled/d").exists());
        drop(second);
        assert!(!at("a").exists() && at("filled/file").exists());
        assert!(placeholders.0.lock().is_empty());
    }
}
