//! Follows a path as the kernel would, noting all that it depends on.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(Debug, PartialEq)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    Present,
    Absent,
    /// A file stands where a directory would have to be.
    Blocked,
}

#[derive(Debug)]
pub struct Resolved {
    /// Absolute, and without links.
    pub path: PathBuf,
    pub found: Found,
    /// Every entry on the way that exists, links and the end included.
    pub passed: Vec<PathBuf>,
    pub links: Vec<Link>,
}

/// What does not exist, or cannot be seen, is taken by its name.
pub fn resolve(path: &Path, follow_last: bool) -> io::Result<Resolved> {
    let names = |path: &Path| -> Vec<OsString> { path.iter().rev().map(Into::into).collect() };
    let mut ahead = names(path);
    let mut end =
        Resolved { path: "/".into(), found: Found::Present, passed: vec![], links: vec![] };
    while let Some(name) = ahead.pop() {
        match name.as_encoded_bytes() {
            b"." => continue,
            b".." => drop(end.path.pop()),
            _ => end.path.push(name),
        }
        let metadata = match fs::symlink_metadata(&end.path) {
            Ok(metadata) => metadata,
            Err(error) => {
                end.found = match error.kind() {
                    ErrorKind::NotFound | ErrorKind::PermissionDenied => Found::Absent,
                    ErrorKind::NotADirectory => Found::Blocked,
                    _ => return Err(error),
                };
                continue;
            }
        };
        end.found = Found::Present;
        end.passed.extend(end.path.parent().map(|_| end.path.clone()));
        if metadata.is_symlink() && (follow_last || !ahead.is_empty()) {
            if end.links.len() == MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            let target = fs::read_link(&end.path)?;
            ahead.extend(names(&target));
            end.links.push(Link { path: end.path.clone(), target });
            end.path.pop();
        }
    }
    Ok(end)
}

/// A handle on the entry itself, even a link. Fails if a link has appeared on the way to it.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    open_at(CWD, path)
}

pub fn open_at(directory: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat2(directory, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_and_noted_also_towards_what_is_absent() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(at("real/deep")).unwrap();
        fs::write(at("file"), "").unwrap();
        symlink("real/deep", at("short")).unwrap();
        symlink(at("short/../new"), at("far")).unwrap();
        symlink("loop", at("loop")).unwrap();

        let far = resolve(&at("far/x"), true).unwrap();
        assert_eq!((far.path, far.found), (at("real/new/x"), Found::Absent));
        assert_eq!(far.links[1], Link { path: at("short"), target: "real/deep".into() });
        for name in ["far", "short", "real", "real/deep"] {
            assert!(far.passed.contains(&at(name)), "{name}");
        }
        assert_eq!(resolve(&at("far"), false).unwrap().path, at("far"));
        assert_eq!(resolve(&at("file/x/y"), true).unwrap().found, Found::Blocked);
        assert_eq!(resolve(&at("loop"), true).unwrap_err().raw_os_error(), Some(libc::ELOOP));
        assert!(open(&at("short")).is_ok() && open(&at("short/.")).is_err());
    }
}
