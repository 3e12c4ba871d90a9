//! Walking, making, moving and removing trees. No walk follows a link.

use std::ffi::CString;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use blastwall_protocol::guest::Reply;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, Timespec, Timestamps, openat, unlinkat};
use rustix::io::Errno;

use super::temporary::{Temporary, is_temporary};
use super::{at, entries, invalid, present, rules};
use crate::confine::Use;

/// Visits all below `root`, parents first, by their paths relative to it. It enters a directory
/// when `visit` returns true, and passes over what is hidden, what vanishes meanwhile and our own
/// temporaries.
pub fn walk(
    root: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<bool>,
) -> io::Result<()> {
    let mut open = vec![fs::read_dir(root)?];
    while let Some(directory) = open.last_mut() {
        let Some(entry) = directory.next().transpose()? else {
            open.pop();
            continue;
        };
        if is_temporary(&entry.file_name()) {
            continue;
        }
        let path = entry.path();
        let relative = path.strip_prefix(root).unwrap_or(&path);
        let mut step = || {
            let metadata = present(entry.metadata())?.filter(|found| !rules::is_cover(found));
            let Some(metadata) = metadata else { return Ok(None) };
            let enter = visit(relative, &metadata)? && metadata.is_dir();
            if enter { present(fs::read_dir(&path)) } else { Ok(None) }
        };
        open.extend(step().map_err(|error| at(relative, error))?);
    }
    Ok(())
}

pub fn make_all(directory: &Path) -> io::Result<()> {
    rules::allow_directory(directory)?;
    let missing: Vec<_> = directory.ancestors().take_while(|path| !path.is_dir()).collect();
    for path in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !path.is_dir() => return Err(at(path, Errno::NOTDIR.into())),
            _ => {}
        }
    }
    Ok(())
}

pub fn make_parents(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), make_all)
}

/// An existing directory keeps its mode.
pub fn make_dir(path: &Path, mode: Option<u32>) -> io::Result<Reply> {
    rules::allow_directory(path)?;
    make_parents(path)?;
    match DirBuilder::new().mode(mode.unwrap_or(0o755) & 0o777).create(path) {
        Ok(()) => mode.map_or(Ok(()), |mode| set_mode(path, mode))?,
        Err(_) if path.is_dir() => {}
        Err(error) => return Err(error),
    }
    entries::stat(path)
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))
}

/// Does not follow a final link.
pub fn set_mtime(path: &Path, seconds: i64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<Reply> {
    rules::allow(from, Use::Unlink)?;
    rules::allow(to, Use::Unlink)?;
    let metadata = fs::symlink_metadata(from)?;
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            if to.starts_with(from) {
                return Err(invalid("a directory cannot move into itself"));
            }
            let temporary = Temporary::beside(to)?;
            copy_tree(from, &metadata, temporary.path())?;
            temporary.rename_to(to)?;
            remove(from, true)?;
        }
        outcome => outcome?,
    }
    entries::stat(to)
}

fn copy_tree(from: &Path, metadata: &Metadata, to: &Path) -> io::Result<()> {
    let keep_attributes = |path: &Path, metadata: &Metadata| {
        let owned = lchown(path, Some(metadata.uid()), Some(metadata.gid())).is_ok();
        if !metadata.is_symlink() {
            set_mode(path, metadata.mode() & if owned { 0o7777 } else { 0o1777 })?;
        }
        set_mtime(path, metadata.mtime())
    };
    let mut directories = Vec::new();
    let mut copy = |from: &Path, metadata: &Metadata, to: &Path| {
        if metadata.is_dir() {
            directories.push((to.to_owned(), metadata.clone()));
            return DirBuilder::new().mode(0o700).create(to);
        } else if metadata.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if metadata.is_file() {
            fs::copy(from, to)?;
        } else {
            return Err(invalid("a FIFO, socket or device cannot move to another filesystem"));
        }
        keep_attributes(to, metadata)
    };
    copy(from, metadata, to)?;
    if metadata.is_dir() {
        walk(from, |path, metadata| {
            copy(&from.join(path), metadata, &to.join(path)).map(|()| true)
        })?;
    }
    directories.iter().rev().try_for_each(|(path, metadata)| keep_attributes(path, metadata))
}

pub fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    if path.file_name().is_none() {
        return Err(invalid("`/` and paths that end in `..` are never removed"));
    }
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    if recursive {
        empty(path)?;
    }
    fs::remove_dir(path)
}

/// Works through descriptors, so a directory that is swapped for a link leads nowhere else.
fn empty(path: &Path) -> io::Result<()> {
    let enter = |parent: BorrowedFd<'_>, name: CString| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Dir::new(openat(parent, &name, flags, Mode::empty())?).map(|directory| (directory, name))
    };
    let mut open = vec![enter(CWD, CString::new(path.as_os_str().as_encoded_bytes())?)?];
    while let Some((directory, _)) = open.last_mut() {
        let Some(entry) = directory.read().transpose()? else {
            if let (Some((_, name)), Some((parent, _))) = (open.pop(), open.last()) {
                unlinkat(parent.fd()?, name, AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(directory.fd()?, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) => {
                let child = enter(directory.fd()?, name.to_owned())?;
                open.push(child);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
