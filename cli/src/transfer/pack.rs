//! Writes a file or directory as a tar stream. Links inside a directory are stored, never followed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tar::{Builder, EntryType, Header};

use super::PERMISSIONS;
use crate::console;

/// Stores the file or directory under `name` or, with no name, only the directory's contents.
pub fn pack(root: &Path, name: Option<&OsStr>, writer: impl Write) -> Result<()> {
    let mut packer = Packer { archive: Builder::new(writer), linked: HashMap::new() };
    let prefix = PathBuf::from(name.unwrap_or_default());
    let metadata = root.metadata()?;
    if name.is_some() {
        packer.add(root, &prefix, &metadata)?;
    }
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    let mut pending = Vec::from_iter(metadata.is_dir().then(|| (root.to_owned(), prefix)));
    while let Some((directory, prefix)) = pending.pop() {
        for entry in fs::read_dir(&directory).with_context(|| unreadable(&directory))? {
            let entry = entry.with_context(|| unreadable(&directory))?;
            let (path, name) = (entry.path(), prefix.join(entry.file_name()));
            let metadata = entry.metadata().with_context(|| unreadable(&path))?;
            packer.add(&path, &name, &metadata).with_context(|| unreadable(&path))?;
            if metadata.is_dir() {
                pending.push((path, name));
            }
        }
    }
    Ok(packer.archive.into_inner()?.flush()?)
}

/// Adds a symbolic link.
pub fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    // The builder tidies a short target, so it serves only for those that do not fit.
    match header.set_link_name_literal(target.as_os_str().as_bytes()) {
        Ok(()) => archive.append_data(&mut header, name, io::empty()),
        Err(_) => archive.append_link(&mut header, name, target),
    }
}

struct Packer<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(metadata.mode() & PERMISSIONS);
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        let inode = (metadata.dev(), metadata.ino());
        if metadata.is_dir() {
            header.set_entry_type(EntryType::Directory);
            self.archive.append_data(&mut header, name, io::empty())?;
        } else if metadata.is_symlink() {
            append_link(&mut self.archive, header, name, &fs::read_link(path)?)?;
        } else if !metadata.is_file() {
            let path = path.display();
            console::note("warning", format!("skipped {path}: it is a device, socket or pipe"));
        } else if let Some(first) = self.linked.get(&inode) {
            header.set_entry_type(EntryType::Link);
            self.archive.append_link(&mut header, name, first)?;
        } else {
            header.set_entry_type(EntryType::Regular);
            header.set_size(metadata.len());
            let mut content = File::open(path)?.take(metadata.len());
            self.archive.append_data(&mut header, name, &mut content)?;
            ensure!(content.limit() == 0, "it shrank while it was being read");
            if metadata.nlink() > 1 {
                self.linked.insert(inode, name.to_owned());
            }
        }
        Ok(())
    }
}
