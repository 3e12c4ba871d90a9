//! The calling thread's mounts, and the other paths that they give to a file.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, StatxFlags, statx};

use super::resolve;

/// Filesystems that only hold files. Writing to any other may steer the kernel.
const STORAGE: [&str; 11] =
    ["overlay", "ext4", "ext3", "ext2", "tmpfs", "ramfs", "mqueue", "xfs", "btrfs", "vfat", "fuse"];

#[derive(Debug)]
pub struct Mount {
    id: u64,
    device: Vec<u8>,
    /// The directory of its filesystem that it shows.
    root: PathBuf,
    pub point: PathBuf,
    pub filesystem: String,
    read_only: bool,
}

pub fn read() -> io::Result<Vec<Mount>> {
    parse(&fs::read("/proc/thread-self/mountinfo")?)
}

fn parse(table: &[u8]) -> io::Result<Vec<Mount>> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(Mount {
            id: str::from_utf8(fields.next()?).ok()?.parse().ok()?,
            device: fields.nth(1)?.to_vec(),
            root: unescape(fields.next()?)?,
            point: unescape(fields.next()?)?,
            read_only: !fields.next()?.starts_with(b"rw"),
            filesystem: String::from_utf8_lossy(fields.skip_while(|&field| field != b"-").nth(1)?)
                .into_owned(),
        })
    };
    let lines = table.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines.map(|line| mount(line).ok_or_else(|| io::Error::other("a line is malformed"))).collect()
}

fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next()?.to_vec();
    for piece in pieces {
        let (octal, rest) = piece.split_at_checked(3)?;
        bytes.push(u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?);
        bytes.extend(rest);
    }
    Some(OsString::from_vec(bytes).into())
}

fn id_of(entry: impl AsFd) -> io::Result<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    Ok(statx(entry, c"", flags, StatxFlags::MNT_ID)?.stx_mnt_id)
}

pub fn holding<'a>(mounts: &'a [Mount], path: &Path) -> io::Result<&'a Mount> {
    let id = id_of(resolve::open(path)?)?;
    let found = mounts.iter().find(|mount| mount.id == id);
    found.ok_or_else(|| io::Error::other("its mount is not listed"))
}

impl Mount {
    pub fn takes_files(&self) -> bool {
        let family = self.filesystem.split('.').next().unwrap_or_default();
        !self.read_only && STORAGE.contains(&family)
    }

    /// Nothing if `path` leads elsewhere, as when another mount lies on top.
    pub fn open(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        match resolve::open(path) {
            Ok(entry) => Ok((id_of(&entry)? == self.id).then_some(entry)),
            Err(error) => match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => Ok(None),
                _ => Err(error),
            },
        }
    }

    /// Where `other` shows `path` of this mount, or a part of it.
    pub fn alias(&self, path: &Path, other: &Mount) -> Option<PathBuf> {
        if other.id == self.id || other.device != self.device {
            return None;
        }
        let inside = self.root.join(path.strip_prefix(&self.point).ok()?);
        if let Ok(below) = inside.strip_prefix(&other.root) {
            return Some(other.point.join(below).components().collect());
        }
        // Hiding `/run` is not meant to take `/etc/resolv.conf` with it.
        let source = path.join(other.root.strip_prefix(&inside).ok()?);
        (!source.starts_with(crate::RUN_DIRECTORY)).then(|| other.point.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"\
        1 0 0:20 / / rw,noatime - overlay overlay rw\n\
        2 1 0:20 /home/a\\040b /mnt/x\\134y ro shared:1 master:2 - overlay overlay rw\n\
        3 1 0:21 / /run rw - tmpfs tmpfs rw\n\
        4 1 0:21 /blastwall/hosts /etc/hosts rw - tmpfs tmpfs rw\n\
        5 1 0:22 / /proc rw - proc proc rw\n\
        6 1 0:23 / /remote rw - fuse.sshfs host rw\n";

    #[test]
    fn only_writable_storage_takes_files() {
        let takes: Vec<_> = parse(TABLE).unwrap().iter().map(Mount::takes_files).collect();
        assert_eq!(takes, [true, false, true, true, false, true]);
        assert!(parse(b"1 0 0:20 / /\\04 rw - tmpfs tmpfs rw\n").is_err());
    }

    #[test]
    fn a_bind_mount_is_an_alias_of_what_it_shows() {
        let mounts = parse(TABLE).unwrap();
        let aliases = |holder: usize, path: &str| -> Vec<_> {
            mounts.iter().filter_map(|other| mounts[holder].alias(path.as_ref(), other)).collect()
        };
        assert_eq!(aliases(0, "/home/a b/key"), [Path::new("/mnt/x\\y/key")]);
        assert_eq!(aliases(0, "/home"), [Path::new("/mnt/x\\y")]);
        assert_eq!(aliases(1, "/mnt/x\\y/key"), [Path::new("/home/a b/key")]);
        assert_eq!(aliases(3, "/etc/hosts"), [Path::new("/run/blastwall/hosts")]);
        assert!(aliases(0, "/home/a").is_empty() && aliases(2, "/run").is_empty());
    }
}
