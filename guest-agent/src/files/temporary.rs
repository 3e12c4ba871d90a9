//! A hidden name beside a destination, so that nothing is half made under its real name.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

const PREFIX: &str = ".blastwall-partial-";

pub fn is_temporary(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// Whatever still has this name is removed on drop.
pub struct Temporary(PathBuf);

impl Temporary {
    pub fn beside(destination: &Path) -> io::Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random[..], GetRandomFlags::empty())?;
        let name = format!("{PREFIX}{:016x}", u64::from_ne_bytes(random));
        Ok(Self(destination.with_file_name(name)))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create_file(&self) -> io::Result<File> {
        File::options().write(true).create_new(true).mode(0o600).open(&self.0)
    }

    pub fn rename_to(self, destination: &Path) -> io::Result<()> {
        fs::rename(&self.0, destination)
    }
}

impl Drop for Temporary {
    // Also after a rename, which leaves both names when they are links to one file.
    fn drop(&mut self) {
        let _ = super::tree::remove(&self.0, true);
    }
}
