//! Unpacks a tar stream that a guest wrote.
//!
//! Every path is walked from the target's descriptor one name at a time, following no link, so
//! nothing outside the target is touched. An existing file is replaced by a rename and never
//! opened, so its other hard links keep their content and mode.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self as sys, AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use super::PERMISSIONS;
use crate::client::random_token;
use crate::console;

/// The tar reader holds an entry's long name and extended header in memory.
pub(super) const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_DEFERRED_BYTES: usize = 256 << 20;
const BLOCK: u64 = 512;

pub fn unpack(reader: impl Read, root: &File) -> Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Metered { reader, allowance: &allowance });
    let (mut directories, mut deferred_bytes) = (Vec::new(), 0);
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        let path = entry.path()?.into_owned();
        let context = || format!("cannot unpack {}", path.display());
        if let Some(directory) = place(&mut entry, &path, root).with_context(context)? {
            deferred_bytes += size_of::<Directory>() + path.as_os_str().len();
            ensure!(deferred_bytes < MAX_DEFERRED_BYTES, "the archive has too many directories");
            directories.push(directory);
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // An archive ends with two empty blocks, of which the reader has taken one.
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(rest >= BLOCK, "the archive was cut short");

    // Last and deepest first, since filling a directory changes its time and needs its permission.
    directories.sort_by(|a, b| b.path.cmp(&a.path));
    directories.dedup_by(|a, b| a.path == b.path);
    for Directory { path, mode, times } in directories {
        let directory = descend(root, &names(&path)?)?;
        let applied =
            sys::futimens(&directory, &times).and_then(|()| sys::fchmod(&directory, mode));
        applied.with_context(|| format!("cannot set the mode of {}", path.display()))?;
    }
    Ok(())
}

/// Writes one file of `size` bytes, which cannot be run, with the same care.
pub fn save_below(root: &File, path: &Path, content: impl Read, size: u64) -> Result<()> {
    let names = names(path)?;
    let (name, parents) = names.split_last().context("it has no name")?;
    let parent = descend(root, parents)?;
    let partial = Partial { parent: &parent, name: format!(".blastwall-{}", random_token()?) };
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file =
        File::from(sys::openat(&parent, &partial.name, flags, Mode::from_raw_mode(0o666))?);
    ensure!(io::copy(&mut content.take(size), &mut file)? == size, "it was cut short");
    Ok(sys::renameat(&parent, &partial.name, &parent, *name)?)
}

struct Directory {
    path: PathBuf,
    mode: Mode,
    times: Timestamps,
}

fn place(entry: &mut Entry<impl Read>, path: &Path, root: &File) -> Result<Option<Directory>> {
    let names = names(path)?;
    let Some((name, parents)) = names.split_last() else { return Ok(None) };
    let mode = Mode::from_raw_mode(entry.header().mode()? & PERMISSIONS);
    let time = Timespec { tv_sec: entry.header().mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    let kind = entry.header().entry_type();
    if kind.is_dir() {
        descend(root, &names)?;
        return Ok(Some(Directory { path: path.to_owned(), mode, times }));
    }
    let parent = descend(root, parents)?;
    let partial = Partial { parent: &parent, name: format!(".blastwall-{}", random_token()?) };
    match kind {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(sys::openat(&parent, &partial.name, flags, Mode::RUSR)?);
            ensure!(io::copy(entry, &mut file)? == entry.size(), "the archive was cut short");
            sys::fchmod(&file, mode)?;
            sys::futimens(&file, &times)?;
        }
        EntryType::Symlink => {
            let target = entry.link_name()?.context("the link has no target")?;
            sys::symlinkat(&*target, &parent, &partial.name)?;
            sys::utimensat(&parent, &partial.name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        EntryType::Link => {
            let target = entry.link_name()?.unwrap_or_default();
            let names = self::names(&target)?;
            let (first, parents) = names.split_last().context("the link has no target")?;
            sys::linkat(descend(root, parents)?, *first, &parent, &partial.name, AtFlags::empty())?;
        }
        _ => {
            let path = path.display();
            console::note(
                "warning",
                format!("skipped {path}: it is not a file, directory or link"),
            );
            return Ok(None);
        }
    }
    sys::renameat(&parent, &partial.name, &parent, *name)?;
    Ok(None)
}

fn names(path: &Path) -> Result<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => bail!("{} leads outside the target", path.display()),
        })
        .collect()
}

/// Opens a directory below the root, making those that are missing.
fn descend(root: &File, names: &[&OsStr]) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = OwnedFd::from(root.try_clone()?);
    for &name in names {
        let open = || sys::openat(&directory, name, flags, Mode::empty());
        let opened = match open() {
            Err(Errno::NOENT) => {
                sys::mkdirat(&directory, name, Mode::from_raw_mode(0o755)).and_then(|()| open())
            }
            opened => opened,
        };
        directory = match opened {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                bail!("{} is a link or a file, not a directory", name.display())
            }
            opened => opened?,
        };
    }
    Ok(directory)
}

/// A temporary name, removed unless it was renamed.
struct Partial<'a> {
    parent: &'a OwnedFd,
    name: String,
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        let _ = sys::unlinkat(self.parent, &self.name, AtFlags::empty());
    }
}

pub(super) struct Metered<'a, R> {
    pub reader: R,
    pub allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a tar header is too large"))?);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use EntryType::{Char, Link, Regular, Symlink};

    use super::*;

    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, path, link) in entries {
            let data: &[u8] = if kind == Regular { b"guest" } else { b"" };
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(link).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o6777);
            header.set_size(data.len() as u64);
            header.set_cksum();
            builder.append(&header, data).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn listing(directory: &Path) -> Vec<PathBuf> {
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn nothing_outside_the_target_changes() {
        let top = tempfile::tempdir().unwrap();
        let (outside, victim) = (top.path().join("out"), top.path().join("out/victim"));
        fs::create_dir(&outside).unwrap();
        fs::write(&victim, "host").unwrap();
        let state = || {
            let modes = [&outside, &victim].map(|path| path.metadata().unwrap().mode());
            (modes, listing(&outside), fs::read(&victim).unwrap())
        };
        let (before, absolute) = (state(), victim.to_str().unwrap());
        let cases: &[(&[_], bool)] = &[
            (&[(Regular, "../out/victim", "")], false),
            (&[(Regular, absolute, "")], false),
            (&[(Symlink, "s", "../out"), (Regular, "s/new", "")], false),
            (&[(Symlink, "s", "../out"), (EntryType::Directory, "s", "")], false),
            (&[(EntryType::Directory, "d", ""), (Symlink, "d", "../out")], false),
            (&[(Regular, "old-link/victim", "")], false),
            (&[(Link, "h", "../out/victim")], false),
            (&[(Link, "h", absolute)], false),
            (&[(Link, "h", "old-link/victim")], false),
            (&[(Symlink, "s", absolute), (Link, "h", "s"), (Regular, "h", "")], true),
            (&[(Symlink, "s", absolute), (Regular, "s", "")], true),
            (&[(Regular, "old-hard", "")], true),
        ];
        for (entries, accepted) in cases {
            let target = tempfile::tempdir_in(&top).unwrap();
            symlink(&outside, target.path().join("old-link")).unwrap();
            fs::hard_link(&victim, target.path().join("old-hard")).unwrap();
            let result = unpack(&archive(entries)[..], &File::open(&target).unwrap());
            assert_eq!(result.is_ok(), *accepted, "{entries:?}: {result:?}");
            assert_eq!(state(), before, "{entries:?}");
        }
    }

    #[test]
    fn makes_no_device_and_no_setuid_file() {
        let target = tempfile::tempdir().unwrap();
        let bytes = archive(&[(Char, "device", ""), (Regular, "file", "")]);
        unpack(&bytes[..], &File::open(&target).unwrap()).unwrap();
        let file = target.path().join("file");
        assert_eq!(file.metadata().unwrap().mode() & 0o7777, 0o777);
        assert_eq!(listing(target.path()), [file]);
    }

    #[test]
    fn a_cut_archive_fails_and_leaves_no_short_file() {
        for (length, files) in [(0, 0), (100, 0), (514, 0), (1024, 1)] {
            let target = tempfile::tempdir().unwrap();
            let bytes = archive(&[(Regular, "file", "")]);
            unpack(&bytes[..length], &File::open(&target).unwrap()).unwrap_err();
            assert_eq!(listing(target.path()).len(), files, "cut at {length}");
        }
    }

    #[test]
    fn a_huge_name_is_refused() {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut tar::Header::new_gnu(), "n".repeat(2 << 20), io::empty()).unwrap();
        let (bytes, target) = (builder.into_inner().unwrap(), tempfile::tempdir().unwrap());
        let error = unpack(&bytes[..], &File::open(&target).unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "a tar header is too large");
    }

    #[test]
    fn a_packed_tree_comes_back_the_same() {
        let (source, target) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let odd = Path::new("dir").join(OsStr::from_bytes(&b"a \n\xff%".repeat(30)));
        let from = |name: &Path| source.path().join(name);
        let to = |name: &Path| target.path().join("top").join(name);
        let [dir, hard, soft] = ["dir", "hard", "soft"].map(Path::new);
        fs::create_dir(from(dir)).unwrap();
        fs::write(from(&odd), "content").unwrap();
        fs::hard_link(from(&odd), from(hard)).unwrap();
        symlink("./a//b/", from(soft)).unwrap();
        for name in [dir, hard] {
            fs::set_permissions(from(name), fs::Permissions::from_mode(0o750)).unwrap();
            let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000_000);
            File::open(from(name)).unwrap().set_modified(time).unwrap();
        }

        let mut bytes = Vec::new();
        crate::transfer::pack::pack(source.path(), Some("top".as_ref()), &mut bytes).unwrap();
        unpack(&bytes[..], &File::open(&target).unwrap()).unwrap();

        let facts =
            |path: PathBuf| path.symlink_metadata().map(|m| (m.mode(), m.mtime(), m.nlink()));
        for name in [dir, hard, soft, &odd] {
            assert_eq!(facts(to(name)).unwrap(), facts(from(name)).unwrap(), "{name:?}");
        }
        assert_eq!(fs::read(to(&odd)).unwrap(), b"content");
        assert_eq!(fs::read_link(to(soft)).unwrap().as_os_str(), "./a//b/");
    }
}
