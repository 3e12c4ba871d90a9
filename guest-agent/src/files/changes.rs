//! How the root differs from its image, as an OCI layer.
//!
//! The overlay's upper layer says which paths have changed. What they hold is read through the
//! overlay, since the contents of a renamed directory are still in the image, under the old name.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blastwall_protocol::guest::Reply;
use rustix::fs::lgetxattr_query;

use super::collect::Collector;
use super::{invalid, present, tree};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

pub struct Changes {
    upper: PathBuf,
    /// What the agent itself wrote while booting, such as mount points and certificates.
    own: OnceLock<HashMap<PathBuf, Stamp>>,
}

/// Differs after any change to an entry, apart from changes to what a directory holds.
#[derive(PartialEq)]
enum Stamp {
    Directory { mode: u32, owner: (u32, u32), replaces: bool },
    Other { inode: u64, changed: (i64, i64) },
}

impl Changes {
    /// On a disk that is not new, the agent's changes cannot be told from the workload's.
    pub fn new(upper: PathBuf, disk_is_new: bool) -> Self {
        Self { upper, own: if disk_is_new { OnceLock::new() } else { HashMap::new().into() } }
    }

    /// Counts all changes so far as the agent's. Only the first call does anything.
    pub fn mark_own(&self) -> io::Result<()> {
        if self.own.get().is_none() {
            let mut own = HashMap::new();
            tree::walk(&self.upper, |name, _| {
                own.extend(self.stamp(name).map(|stamp| (name.to_owned(), stamp)));
                Ok(true)
            })?;
            self.own.get_or_init(|| own);
        }
        Ok(())
    }

    pub fn export(&self, sink: impl Write) -> io::Result<Reply> {
        let mut layer = Layer { changes: self, collector: Collector::new(sink)?, held: Vec::new() };
        tree::walk(&self.upper, |name, upper| layer.add_changed(name, upper))?;
        layer.add_run()?;
        layer.collector.finish().map(|()| Reply::End)
    }

    fn stamp(&self, name: &Path) -> Option<Stamp> {
        let found = fs::symlink_metadata(self.upper.join(name)).ok()?;
        Some(if found.is_dir() {
            let owner = (found.uid(), found.gid());
            Stamp::Directory { mode: found.mode(), owner, replaces: self.replaces(name) }
        } else {
            Stamp::Other { inode: found.ino(), changed: (found.ctime(), found.ctime_nsec()) }
        })
    }

    fn is_own(&self, name: &Path) -> bool {
        let marked = self.own.get().and_then(|own| own.get(name));
        marked.is_some_and(|marked| Some(marked) == self.stamp(name).as_ref())
    }

    /// Whether a directory shows nothing of what the image has under the same name.
    fn replaces(&self, name: &Path) -> bool {
        let path = self.upper.join(name);
        let has = |attribute: &str| lgetxattr_query(&path, attribute).is_ok();
        has("trusted.overlay.opaque") || has("trusted.overlay.redirect")
    }
}

struct Layer<'a, W: Write> {
    changes: &'a Changes,
    collector: Collector<W>,
    /// The agent's directories on the way to the current entry, each with whether it is opaque.
    /// They are written only if something inside them is.
    held: Vec<(PathBuf, Metadata, bool)>,
}

impl<W: Write> Layer<'_, W> {
    /// Takes an entry of the upper layer, and returns whether to go on inside it.
    fn add_changed(&mut self, name: &Path, upper: &Metadata) -> io::Result<bool> {
        if upper.file_type().is_char_device() && upper.rdev() == 0 {
            let mut marker = OsString::from(WHITEOUT);
            marker.push(name.file_name().unwrap_or_default());
            self.write_parents(name)?;
            self.collector.add_marker(&name.with_file_name(marker), upper)?;
            return Ok(false);
        }
        let path = Path::new("/").join(name);
        let Some(merged) = present(fs::symlink_metadata(&path))? else { return Ok(false) };
        let opaque = upper.is_dir() && self.changes.replaces(name);
        let entered = self.add(name, &merged, opaque)?;
        if entered && opaque {
            tree::walk(&path, |below, merged| self.add(&name.join(below), merged, false))?;
        }
        Ok(entered && !opaque)
    }

    /// `/run` is a filesystem of its own, which started as a copy of the image's.
    fn add_run(&mut self) -> io::Result<()> {
        let path = fs::canonicalize("/run")?;
        let name = path.strip_prefix("/").unwrap_or(&path);
        self.write(name, &fs::metadata(&path)?, true)?;
        self.collector.add_all(&path, name)
    }

    /// Returns whether it is a directory of the overlay.
    fn add(&mut self, name: &Path, merged: &Metadata, opaque: bool) -> io::Result<bool> {
        if name.file_name().is_some_and(|last| last.as_encoded_bytes().starts_with(b".wh.")) {
            return Err(invalid("no name in an image may start with `.wh.`"));
        }
        if merged.is_dir() && !self.collector.bounds.is_on_root(merged) {
            return Ok(false);
        }
        if !self.changes.is_own(name) {
            self.write_parents(name)?;
            self.write(name, merged, opaque)?;
        } else if merged.is_dir() {
            self.held.retain(|(parent, ..)| name.starts_with(parent));
            self.held.push((name.to_owned(), merged.clone(), opaque));
        }
        Ok(merged.is_dir())
    }

    fn write_parents(&mut self, name: &Path) -> io::Result<()> {
        let held = std::mem::take(&mut self.held).into_iter();
        held.filter(|(parent, ..)| name.starts_with(parent))
            .try_for_each(|(parent, merged, opaque)| self.write(&parent, &merged, opaque))
    }

    fn write(&mut self, name: &Path, merged: &Metadata, opaque: bool) -> io::Result<()> {
        self.collector.add(&Path::new("/").join(name), name, merged)?;
        if opaque { self.collector.add_marker(&name.join(OPAQUE), merged) } else { Ok(()) }
    }
}
