//! `/run`: in memory, and at first a copy of the image's, since container images rely on what they
//! put there.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::mounts::{self, NO_DEVICES, mount};

const DEPTH: u32 = 6;
const MAX_ENTRIES: usize = 4096;
const MAX_BYTES: u64 = 8 << 20;

enum Content {
    Directory,
    Link(PathBuf),
    File(Vec<u8>),
}

#[derive(Default)]
struct Saved {
    /// Parents come before their children.
    entries: Vec<(PathBuf, Metadata, Content)>,
    bytes: u64,
}

pub fn mount_run() -> anyhow::Result<()> {
    let mut saved = Saved::default();
    saved.add_all(Path::new("/run"), DEPTH);
    mount("tmpfs", "/run", "tmpfs", NO_DEVICES, c"mode=755,size=25%")?;
    for (path, original, content) in saved.entries {
        restore(&path, &original, content).with_context(|| format!("make {}", path.display()))?;
    }
    mounts::make_shared_directory("/run/lock")?;
    mounts::make_directory(crate::RUN_DIRECTORY).context("make the agent's directory")
}

impl Saved {
    fn add_all(&mut self, parent: &Path, depth: u32) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let path = entry.path();
            if self.entries.len() == MAX_ENTRIES || path == Path::new(crate::RUN_DIRECTORY) {
                continue;
            }
            let Ok(metadata) = entry.metadata() else { continue };
            let Some(content) = self.read(&path, &metadata) else { continue };
            let enter = metadata.is_dir() && depth > 1;
            self.entries.push((path.clone(), metadata, content));
            if enter {
                self.add_all(&path, depth - 1);
            }
        }
    }

    fn read(&mut self, path: &Path, metadata: &Metadata) -> Option<Content> {
        if metadata.is_dir() {
            Some(Content::Directory)
        } else if metadata.is_symlink() {
            fs::read_link(path).ok().map(Content::Link)
        } else if metadata.is_file() && metadata.len() <= MAX_BYTES - self.bytes {
            self.bytes += metadata.len();
            fs::read(path).ok().map(Content::File)
        } else {
            None
        }
    }
}

fn restore(path: &Path, original: &Metadata, content: Content) -> io::Result<()> {
    match content {
        Content::Directory => fs::create_dir(path)?,
        Content::Link(target) => symlink(target, path)?,
        Content::File(bytes) => fs::write(path, bytes)?,
    }
    lchown(path, Some(original.uid()), Some(original.gid()))?;
    if original.is_symlink() { Ok(()) } else { fs::set_permissions(path, original.permissions()) }
}
