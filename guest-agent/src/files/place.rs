//! A tar stream into the tree, as a Dockerfile's `COPY` puts it there: owners, modes, links and
//! extended attributes are kept, and directories merge with those that exist.
//!
//! What a container engine would cover with a mount, such as `/dev` or `/etc/hosts`, is passed over.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{lchown, symlink};
use std::path::{Component, Path, PathBuf};

use blastwall_protocol::guest::{MAX_DATA, Placement, Reply};
use rustix::fs::{CWD, FileType, Mode, XattrFlags, lsetxattr, makedev, mknodat};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::collect::{ImageBounds, XATTR_KEY};
use super::peer::Peer;
use super::unpack::{for_each_entry, malformed};
use super::{at, invalid, present, tree};

pub fn place(
    peer: &mut Peer,
    destination: &Path,
    ends_in_slash: bool,
    placement: &Placement,
    owner: Option<(u32, u32)>,
) -> io::Result<Reply> {
    let renames = placement.lone_file && !ends_in_slash && !destination.is_dir();
    let mut target = Target {
        destination: destination.canonicalize().unwrap_or_else(|_| destination.to_owned()),
        renames,
        adopts_top: !ends_in_slash && !destination.exists(),
        owner,
        mode: placement.mode,
        bounds: ImageBounds::find()?,
        times: BTreeMap::new(),
    };
    if !renames {
        target.make_directories(destination)?;
    }
    for_each_entry(peer, |name, entry| target.add(name, entry))?;
    for (path, mtime) in target.times {
        present(tree::set_mtime(&path, mtime))?;
    }
    Ok(Reply::Done)
}

struct Target {
    destination: PathBuf,
    /// The destination is the only entry's new name.
    renames: bool,
    /// The destination is new, and takes after the directory that is copied.
    adopts_top: bool,
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    bounds: ImageBounds,
    /// Of directories. They wait until the end, since filling one changes its time.
    times: BTreeMap<PathBuf, i64>,
}

impl Target {
    fn add(&mut self, name: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let path = if self.renames { self.destination.clone() } else { self.locate(name)? };
        let is_top = path == self.destination && !self.renames;
        if is_top && !(self.adopts_top && kind.is_dir()) {
            return Ok(());
        }
        if !self.make_directories(path.parent().unwrap_or(&path))? || !self.clear(&path, kind)? {
            return Ok(());
        }
        self.create(&path, entry)?;
        if kind.is_hard_link() { Ok(()) } else { self.describe(path, entry) }
    }

    fn locate(&self, name: &Path) -> io::Result<PathBuf> {
        let mut path = self.destination.clone();
        for component in name.components() {
            match component {
                Component::Normal(part) => path.push(part),
                Component::ParentDir => return Err(invalid("it leads outside the directory")),
                Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(path)
    }

    /// False if the directory is no part of the image.
    fn make_directories(&self, directory: &Path) -> io::Result<bool> {
        let missing: Vec<_> = directory.ancestors().take_while(|path| !path.is_dir()).collect();
        let existing = directory.ancestors().nth(missing.len()).unwrap_or(Path::new("/"));
        if !self.bounds.hold(existing, &fs::metadata(existing)?) {
            return Ok(false);
        }
        for path in missing.into_iter().rev() {
            fs::create_dir(path).map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => at(path, Errno::NOTDIR.into()),
                _ => error,
            })?;
            lchown(path, self.owner.map(|owner| owner.0), self.owner.map(|owner| owner.1))?;
        }
        Ok(true)
    }

    /// Removes what is in the way of a new entry. False if that is to stay as it is.
    fn clear(&self, path: &Path, kind: EntryType) -> io::Result<bool> {
        let Some(found) = present(fs::symlink_metadata(path))? else { return Ok(true) };
        let removed = match (found.is_dir(), kind.is_dir()) {
            (true, _) if !self.bounds.hold(path, &found) => return Ok(false),
            (true, true) => return Ok(true),
            // Such as /bin, in an image where it leads to /usr/bin.
            (false, true) if path.is_dir() => return Ok(false),
            (true, false) => fs::remove_dir(path),
            (false, _) => fs::remove_file(path),
        };
        match removed {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(false),
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                Err(io::Error::new(io::ErrorKind::IsADirectory, "a directory is in its place"))
            }
            other => other.map(|()| true),
        }
    }

    fn create(&self, path: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let target = || entry.link_name()?.ok_or_else(|| invalid("the link has no target"));
        let node = |kind| {
            let number = |field: io::Result<Option<u32>>| field.ok().flatten().unwrap_or(0);
            let header = entry.header();
            let device = makedev(number(header.device_major()), number(header.device_minor()));
            Ok(mknodat(CWD, path, kind, Mode::empty(), device)?)
        };
        match entry.header().entry_type() {
            EntryType::Directory if path.is_dir() => Ok(()),
            EntryType::Directory => fs::create_dir(path),
            EntryType::Symlink => symlink(target()?, path),
            EntryType::Link => fs::hard_link(self.locate(&target()?)?, path),
            EntryType::Fifo => node(FileType::Fifo),
            EntryType::Char => node(FileType::CharacterDevice),
            EntryType::Block => node(FileType::BlockDevice),
            _ => {
                let mut file = BufWriter::with_capacity(MAX_DATA, File::create_new(path)?);
                if io::copy(entry, &mut file)? != entry.size() {
                    return Err(invalid("the archive ends in the middle of this file"));
                }
                file.flush()
            }
        }
    }

    /// The owner comes first, since changing it clears setuid bits and capabilities.
    fn describe(&mut self, path: PathBuf, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let header = entry.header().clone();
        let id = |field: io::Result<u64>| field.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let (uid, gid) = self.owner.unwrap_or_else(|| (id(header.uid()), id(header.gid())));
        lchown(&path, Some(uid), Some(gid))?;
        if !header.entry_type().is_symlink() {
            tree::set_mode(&path, self.mode.map_or_else(|| header.mode().map_err(malformed), Ok)?)?;
        }
        for extension in entry.pax_extensions()?.into_iter().flatten() {
            let extension =
                extension.map_err(|_| invalid("an extended attribute of it cannot be read"))?;
            let Some(name) = extension.key().ok().and_then(|key| key.strip_prefix(XATTR_KEY))
            else {
                continue;
            };
            match lsetxattr(&path, name, extension.value_bytes(), XattrFlags::empty()) {
                // Archives made on other systems have kinds that Linux does not.
                Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mtime = header.mtime().map_err(malformed)?.try_into().unwrap_or(0);
        if header.entry_type().is_dir() {
            self.times.insert(path, mtime);
            return Ok(());
        }
        tree::set_mtime(&path, mtime)
    }
}
