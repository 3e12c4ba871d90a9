//! One file's change, as bytes. No filter, attribute or line-ending rule ever touches them.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// All that git records of a file's mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File,
    Executable,
    Link,
}

impl Kind {
    pub fn of_file(mode: u32) -> Self {
        if mode & 0o100 == 0 { Self::File } else { Self::Executable }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    pub kind: Kind,
    /// Of a link, its target.
    pub content: Vec<u8>,
}

impl Version {
    /// `None` if there is no file or link there.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        Ok(match path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                let content = fs::read_link(path)?.into_os_string().into_vec();
                Some(Self { kind: Kind::Link, content })
            }
            Ok(metadata) if metadata.is_file() => {
                Some(Self { kind: Kind::of_file(metadata.mode()), content: fs::read(path)? })
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => None,
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Change {
    /// Has passed `names::is_inside`.
    pub path: PathBuf,
    pub old: Option<Version>,
    pub new: Option<Version>,
}

pub fn count(changes: &[Change]) -> String {
    format!("{} file{}", changes.len(), if changes.len() == 1 { "" } else { "s" })
}
