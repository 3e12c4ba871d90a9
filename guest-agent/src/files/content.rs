//! Reading and replacing one regular file.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use blastwall_protocol::guest::{MAX_DATA, Reply};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use super::entries::Describer;
use super::peer::Peer;
use super::temporary::Temporary;
use super::{attributes, invalid, present, rules, tree};
use crate::confine::Use;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;
const SET_ID_BITS: u32 = 0o6000;

pub fn read(peer: &mut Peer, path: &Path) -> io::Result<Reply> {
    rules::allow(path, Use::Read)?;
    // Checked before opening too, since opening a device can itself have an effect.
    require_regular(&fs::metadata(path)?)?;
    let (mut file, metadata) = open_regular(path)?;
    peer.send(&Reply::Entry(Describer::default().describe(path, &metadata)))?;
    let mut buffer = vec![0; MAX_DATA];
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(Reply::End),
            Ok(count) => peer.write_all(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Never waits, even if a FIFO has just taken the file's place.
pub fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    require_regular(&metadata)?;
    Ok((file, metadata))
}

pub fn write(
    peer: &mut Peer,
    path: &Path,
    mode: Option<u32>,
    extended: &BTreeMap<String, String>,
) -> io::Result<Reply> {
    rules::allow(path, Use::Write)?;
    let (path, old) = follow_links(path)?;
    match &old {
        Some(old) => {
            require_regular(old)?;
            // A rename asks only for the right to the directory.
            accessat(CWD, &path, Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        None => tree::make_parents(&path)?,
    }
    if rules::is_lone_file(&path) {
        // Nothing can be put beside it.
        let mut file = File::create(&path)?;
        receive(peer, &mut file)?;
        attributes::write(&file, extended)?;
        return mode.map_or(Ok(()), |mode| tree::set_mode(&path, mode)).map(|()| Reply::Done);
    }
    let temporary = Temporary::beside(&path)?;
    let mut file = temporary.create_file()?;
    receive(peer, &mut file)?;
    attributes::write(&file, extended)?;
    let inherited = old.map_or(0o644, |old| {
        if fchown(&file, Some(old.uid()), Some(old.gid())).is_ok() {
            return old.mode();
        }
        let _ = fchown(&file, None, Some(old.gid()));
        old.mode() & !SET_ID_BITS
    });
    file.set_permissions(Permissions::from_mode(mode.unwrap_or(inherited) & 0o7777))?;
    // A program that is open for writing cannot be run.
    drop(file);
    temporary.rename_to(&path)?;
    Ok(Reply::Done)
}

fn receive(peer: &mut Peer, file: &mut File) -> io::Result<()> {
    while let data @ [_, ..] = peer.fill_buf()? {
        let count = data.len();
        file.write_all(data)?;
        peer.consume(count);
    }
    Ok(())
}

/// Where a write to `path` lands, and what is there now.
fn follow_links(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        match present(fs::symlink_metadata(&path))? {
            Some(metadata) if metadata.is_symlink() => {
                let target = fs::read_link(&path)?;
                path.pop();
                path.push(target);
            }
            metadata => return Ok((path, metadata)),
        }
    }
    Err(Errno::LOOP.into())
}

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        Ok(())
    } else if metadata.is_dir() {
        Err(Errno::ISDIR.into())
    } else {
        Err(invalid("it is a FIFO, socket or device, not a regular file"))
    }
}
