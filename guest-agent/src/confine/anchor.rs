//! What a rule's path depends on, kept where confined code cannot change it.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use blastwall_protocol::guest::{GuestPath, PathRules};
use rustix::fs::readlinkat;

use super::resolve::{self, Link};
use crate::account::Account;

pub struct Anchors {
    image: File,
    disk: PathBuf,
}

impl Anchors {
    pub fn new(image: File, disk: PathBuf) -> Self {
        Self { image, disk }
    }

    /// `..` drops the name before it, so that no link can give it another meaning.
    pub fn absolute(&self, rules: &PathRules, path: &GuestPath) -> anyhow::Result<PathBuf> {
        ensure!(!path.0.is_empty(), "a path is empty");
        let mut joined = path.as_path().to_owned();
        if let (Some(base), false) = (&rules.base, joined.starts_with("~")) {
            joined = base.as_path().join(joined);
        }
        if joined.is_relative() {
            let home = self.home(&rules.base_user).context("find the home directory")?;
            joined = home.join(joined.strip_prefix("~").unwrap_or(&joined));
        }
        let mut plain = PathBuf::from("/");
        for component in joined.components() {
            match component {
                Component::Normal(name) => plain.push(name),
                Component::ParentDir => drop(plain.pop()),
                _ => {}
            }
        }
        Ok(plain)
    }

    /// The home that the user had when first asked, since `/etc/passwd` may be writable.
    pub fn home(&self, user: &str) -> anyhow::Result<PathBuf> {
        let hex: String = user.bytes().map(|byte| format!("{byte:02x}")).collect();
        let record = self.disk.join(format!("home-{hex}"));
        if !record.is_symlink() {
            match symlink(Account::lookup(user)?.home, &record) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error)?,
                _ => {}
            }
        }
        Ok(fs::read_link(record)?)
    }

    /// A link's owner proves nothing, because confined code can be root.
    pub fn is_from_image(&self, link: &Link) -> bool {
        let inside = link.path.strip_prefix("/").unwrap_or(Path::new(""));
        resolve::open_at(&self.image, inside)
            .and_then(|original| Ok(readlinkat(original, c"", Vec::new())?))
            .is_ok_and(|target| target.as_bytes() == link.target.as_os_str().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn anchors(directory: &Path) -> Anchors {
        Anchors::new(File::open(directory).unwrap(), directory.to_owned())
    }

    #[test]
    fn a_path_starts_in_the_base_or_in_the_home_that_was_recorded() {
        let directory = tempfile::tempdir().unwrap();
        symlink("/home/first", directory.path().join("home-30")).unwrap();
        let absolute = |base: Option<&str>, path: &str| {
            let base = base.map(GuestPath::new);
            let rules = PathRules { base, base_user: "0".into(), ..PathRules::default() };
            anchors(directory.path()).absolute(&rules, &GuestPath::new(path))
        };
        for (base, path, expected) in [
            (None, ".", "/home/first"),
            (Some("src"), "out/", "/home/first/src/out"),
            (Some("/app"), "./a//b/../c", "/app/a/c"),
            (Some("/app"), "~/.ssh", "/home/first/.ssh"),
            (Some("/app"), "/../tmp", "/tmp"),
        ] {
            assert_eq!(absolute(base, path).unwrap(), Path::new(expected));
        }
        assert_eq!(absolute(None, "").unwrap_err().to_string(), "a path is empty");
    }

    #[test]
    fn only_a_link_that_the_image_has_with_the_same_target_is_its_own() {
        let image = tempfile::tempdir().unwrap();
        symlink("usr/bin", image.path().join("bin")).unwrap();
        let is_own = |path: &str, target: &str| {
            anchors(image.path()).is_from_image(&Link { path: path.into(), target: target.into() })
        };
        assert!(is_own("/bin", "usr/bin"));
        assert!(!is_own("/bin", "etc") && !is_own("/sbin", "usr/bin"));
    }
}
