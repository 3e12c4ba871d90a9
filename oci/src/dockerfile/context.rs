//! A build's context: an untrusted tar file, indexed and read in place. Everything here blocks.
//!
//! Its names are keys in a map and never paths on the host, and its links lead only to other keys.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::writer::FILTERED;
use super::{Ignore, MAX_TEXT_BYTES, decode};
use crate::error::{quote, stop_if};
use crate::layer::{Packing, Slice};
use crate::tarball::{self, EntryKind};
use crate::{Error, Result};

const MAX_ENTRIES: usize = 1_000_000;
/// Of all names and link targets together.
const MAX_NAME_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 128;
const MAX_LINKS_FOLLOWED: usize = 40;

pub struct Context {
    pub(super) archive: Slice,
    /// Paths sort by component, so a directory is followed by all that is in it. Every parent is here.
    pub(super) items: BTreeMap<PathBuf, Item>,
    name_bytes: usize,
}

#[derive(Clone)]
pub(super) struct Item {
    pub content: Content,
    pub mode: u32,
    pub mtime: u64,
}

#[derive(Clone)]
pub(super) enum Content {
    Directory,
    File { offset: u64, size: u64 },
    Symlink(PathBuf),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Times {
    Kept,
    /// For a hash that does not change when a file is only touched.
    Zeroed,
}

const IMPLIED: Item = Item { content: Content::Directory, mode: 0o755, mtime: 0 };

impl Context {
    /// Devices and FIFOs are left out.
    pub fn open(file: File, cancel: &AtomicBool) -> Result<Self> {
        let archive = Slice::whole(file)?;
        if !matches!(archive.packing(), Ok(Packing::Plain)) {
            return Err(Error::BadImage("it is compressed; upload a plain tar file".into()));
        }
        let items = BTreeMap::from([(PathBuf::new(), IMPLIED)]);
        let mut context = Self { archive: archive.clone(), items, name_bytes: 0 };
        let mut rest = archive.clone();
        while let Some(entry) = tarball::next_entry(&mut rest)? {
            stop_if(cancel)?;
            let offset = archive.length() - rest.length();
            rest.part(0, entry.stored)?;
            rest = rest.after(entry.stored + tarball::padding(entry.stored));
            context.add(entry, offset)?;
        }
        Ok(context)
    }

    fn add(&mut self, entry: tarball::Entry, offset: u64) -> Result<()> {
        let bad = |why: &str| Error::BadImage(format!("its entry {} {why}", quote(&entry.name)));
        let path =
            inside(&entry.name).ok_or_else(|| bad("leads outside, or is nested too deeply"))?;
        let content = match &entry.kind {
            EntryKind::Directory => Content::Directory,
            EntryKind::File { size, .. } if *size != entry.stored => return Err(bad("is sparse")),
            EntryKind::File { size, .. } => Content::File { offset, size: *size },
            EntryKind::Symlink(target) => Content::Symlink(OsStr::from_bytes(target).into()),
            EntryKind::HardLink(target) => {
                let original = inside(target).and_then(|target| self.items.get(&target));
                let original = original.filter(|item| !item.is_directory());
                original.ok_or_else(|| bad("is a hard link to no earlier file"))?.content.clone()
            }
            _ => return Ok(()),
        };
        let mode = entry.attributes.permissions.into();
        let mtime = entry.attributes.mtime.seconds.try_into().unwrap_or(0);
        let item = Item { content, mode, mtime };
        if self.items.get(&path).is_some_and(|old| old.is_directory() && !item.is_directory()) {
            return Err(bad("takes the place of a directory"));
        }
        for parent in path.ancestors().skip(1) {
            match self.items.get(parent) {
                Some(found) if found.is_directory() => break,
                Some(_) => return Err(bad("is inside something that is not a directory")),
                None => self.insert(parent.into(), IMPLIED)?,
            }
        }
        self.insert(path, item)
    }

    fn insert(&mut self, path: PathBuf, item: Item) -> Result<()> {
        self.name_bytes += path.as_os_str().len();
        if let Content::Symlink(target) = &item.content {
            self.name_bytes += target.as_os_str().len();
        }
        if self.items.len() > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            let limits = format!("{MAX_ENTRIES} entries or {} MiB of names", MAX_NAME_BYTES >> 20);
            return Err(Error::TooLarge(format!("it has over {limits}")));
        }
        self.items.insert(path, item);
        Ok(())
    }

    /// A Dockerfile or an ignore file. `None` if there is no such file.
    pub fn text(&self, path: &str) -> Result<Option<String>> {
        let found = self.resolve(Path::new(path)).and_then(|path| self.items.get(&path));
        let Some(&Item { content: Content::File { offset, size }, .. }) = found else {
            return Ok(None);
        };
        if size > MAX_TEXT_BYTES as u64 {
            return Err(Error::TooLarge(format!("{} is larger than 1 MiB", quote(path))));
        }
        let text = decode(self.archive.bytes(offset, size)?);
        text.map(Some).map_err(|invalid| Error::BadImage(format!("{}: {invalid}", quote(path))))
    }

    /// Drops what `DOCKERFILE.dockerignore` excludes or, without that file, `.dockerignore`.
    pub fn apply_ignore_file(&mut self, dockerfile: &str, cancel: &AtomicBool) -> Result<()> {
        let start = self.archive.bytes(0, self.archive.length().min(1024))?;
        if start.get(156) == Some(&b'g')
            && start.get(512..).is_some_and(|data| data.starts_with(FILTERED))
        {
            return Ok(());
        }
        for name in [&format!("{dockerfile}{}", Ignore::FILE), Ignore::FILE] {
            if let Some(text) = self.text(name)? {
                let invalid = |invalid| Error::BadImage(format!("{}: {invalid}", quote(name)));
                return self.drop_excluded(&Ignore::parse(&text).map_err(invalid)?, cancel);
            }
        }
        Ok(())
    }

    fn drop_excluded(&mut self, ignore: &Ignore, cancel: &AtomicBool) -> Result<()> {
        let mut parents = HashSet::new();
        for (path, item) in std::mem::take(&mut self.items).into_iter().rev() {
            stop_if(cancel)?;
            if parents.remove(&path) || !ignore.excludes(&path) {
                parents.extend(path.parent().map(Path::to_owned));
                self.items.insert(path, item);
            }
        }
        Ok(())
    }

    /// Follows every link, with the context as the root.
    pub(super) fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let (mut reached, mut followed) = (PathBuf::new(), 0);
        let mut ahead: Vec<_> = path.components().rev().collect();
        while let Some(component) = ahead.pop() {
            match component {
                Component::RootDir => reached.clear(),
                Component::ParentDir => drop(reached.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => match &self.items.get(&reached.join(name))?.content {
                    Content::Symlink(_) if followed == MAX_LINKS_FOLLOWED => return None,
                    Content::Symlink(target) => {
                        followed += 1;
                        ahead.extend(target.components().rev());
                    }
                    _ => reached.push(name),
                },
            }
        }
        Some(reached)
    }
}

impl Item {
    pub fn is_directory(&self) -> bool {
        matches!(self.content, Content::Directory)
    }
}

fn inside(name: &[u8]) -> Option<PathBuf> {
    let components = Path::new(OsStr::from_bytes(name)).components();
    let fits = components.clone().count() <= MAX_DEPTH
        && components.clone().all(|component| component != Component::ParentDir);
    fits.then(|| components.filter(|part| matches!(part, Component::Normal(_))).collect())
}
