//! A tar stream into a directory. All that it makes belongs to the user, lies inside the
//! directory, and gets its real name only when whole. FIFOs and devices are left out.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use blastwall_protocol::guest::{MAX_DATA, Reply};
use tar::{Archive, Entry, EntryType};

use super::peer::Peer;
use super::temporary::Temporary;
use super::{at, invalid, present, rules, tree};
use crate::confine::Use;

/// The library holds an entry's long names and extensions in memory.
const MAX_HEADER_BYTES: usize = 1024 * 1024;

pub fn unpack(peer: &mut Peer, directory: &Path) -> io::Result<Reply> {
    tree::make_all(directory)?;
    let mut target = Target { root: directory.canonicalize()?, directories: BTreeMap::new() };
    for_each_entry(peer, |name, entry| target.add(name, entry))?;
    target.finish()?;
    Ok(Reply::Done)
}

pub type Incoming<'a, 'b> = Entry<'a, Rationed<'b, &'b mut Peer>>;

/// Reads the stream to its end.
pub fn for_each_entry(
    peer: &mut Peer,
    mut add: impl FnMut(&Path, &mut Incoming) -> io::Result<()>,
) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed { source: &mut *peer, allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry.map_err(malformed)?;
        allowance.set(usize::MAX);
        let name = entry.path()?.into_owned();
        add(&name, &mut entry).map_err(|error| at(&name, error))?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    io::copy(peer, &mut io::sink()).map(drop)
}

pub fn malformed(error: io::Error) -> io::Error {
    invalid(format!("the data is not a whole, uncompressed tar archive ({error})"))
}

pub struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(count);
        self.allowance.set(left.ok_or_else(|| invalid("an entry's header is over 1 MiB"))?);
        Ok(count)
    }
}

struct Target {
    root: PathBuf,
    /// Modes and times wait until the end, since filling a directory needs one and changes the other.
    directories: BTreeMap<PathBuf, (u32, i64)>,
}

impl Target {
    fn add(&mut self, name: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        use EntryType::{Continuous, Directory, GNUSparse, Link, Regular, Symlink};
        let kind = entry.header().entry_type();
        if !matches!(kind, Regular | Continuous | GNUSparse | Directory | Symlink | Link) {
            return Ok(());
        }
        let mode = entry.header().mode().map_err(malformed)?;
        let mtime = entry.header().mtime().map_err(malformed)?.try_into().unwrap_or(0);
        let Some(path) = self.locate(name)? else {
            return if kind == Directory { Ok(()) } else { Err(invalid("the entry has no name")) };
        };
        if kind == Directory {
            return self.add_directory(path, mode, mtime);
        }
        rules::allow(&path, Use::Unlink)?;
        let temporary = Temporary::beside(&path)?;
        if matches!(kind, Symlink | Link) {
            let nameless = || invalid("the link has no target");
            let target = entry.link_name()?.ok_or_else(nameless)?;
            if kind == Link {
                let original = self.locate(&target)?.ok_or_else(nameless)?;
                rules::allow(&original, Use::Write)?;
                fs::hard_link(original, temporary.path())?;
                return temporary.rename_to(&path);
            }
            symlink(target, temporary.path())?;
        } else {
            let mut file = BufWriter::with_capacity(MAX_DATA, temporary.create_file()?);
            if io::copy(entry, &mut file)? != entry.size() {
                return Err(invalid("the archive ends in the middle of this file"));
            }
            file.flush()?;
            tree::set_mode(temporary.path(), mode)?;
        }
        tree::set_mtime(temporary.path(), mtime)?;
        temporary.rename_to(&path)
    }

    fn add_directory(&mut self, path: PathBuf, mode: u32, mtime: i64) -> io::Result<()> {
        rules::allow_directory(&path)?;
        match present(fs::symlink_metadata(&path))? {
            None => fs::create_dir(&path)?,
            Some(existing) if existing.is_dir() => {}
            // Such as /bin, in an image where it leads to /usr/bin.
            Some(_) if path.is_dir() => return Ok(()),
            Some(_) => return Err(rustix::io::Errno::NOTDIR.into()),
        }
        // Someone else's directory stays as it is, and may still take files.
        if tree::set_mode(&path, mode | 0o700).is_ok() {
            self.directories.insert(path, (mode, mtime));
        }
        Ok(())
    }

    /// Where `name` goes, with its parents made. `None` is the root itself.
    fn locate(&self, name: &Path) -> io::Result<Option<PathBuf>> {
        let outside = || invalid("it leads outside the directory");
        let mut path = self.root.clone();
        for component in name.components() {
            match component {
                Component::Normal(part) => path.push(part),
                Component::ParentDir => return Err(outside()),
                Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
            }
        }
        if path == self.root {
            return Ok(None);
        }
        let existing = path.ancestors().skip(1).find_map(|parent| parent.canonicalize().ok());
        if !existing.is_some_and(|parent| parent.starts_with(&self.root)) {
            return Err(outside());
        }
        tree::make_parents(&path)?;
        Ok(Some(path))
    }

    fn finish(self) -> io::Result<()> {
        self.directories.iter().rev().try_for_each(|(path, &(mode, mtime))| {
            let outcome = tree::set_mtime(path, mtime).and_then(|()| tree::set_mode(path, mode));
            outcome.map_err(|error| at(path, error))
        })
    }
}
