//! Writes a file that the user named. One of another kind is refused, and an earlier one is kept.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::console::note;
use crate::failure::hinted;

const MAX_BACKUPS: u32 = 1000;

fn has_content(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// A pipe or a device, which is written to and not replaced.
fn is_stream(path: &Path) -> bool {
    let is_descriptor = path.starts_with("/dev/fd") || path.parent() == Some(Path::new("/dev"));
    fs::metadata(path).is_ok_and(|file| !file.is_dir() && (is_descriptor || !file.is_file()))
}

pub fn check_place(path: &Path, kind: &str, is_that_kind: impl Fn(&Path) -> bool) -> Result<()> {
    if is_stream(path) {
        return Ok(());
    }
    if path.is_dir() || has_content(path) && !is_that_kind(path) {
        return Err(hinted(
            format!("{} exists, and is not {kind}", path.display()),
            "name another file, or remove that one",
        ));
    }
    draft(&followed(path)).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

fn followed(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

fn draft(path: &Path) -> Result<NamedTempFile> {
    let mode = fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let directory = std::path::absolute(path)?.with_file_name("");
    Ok(tempfile::Builder::new().permissions(mode).tempfile_in(directory)?)
}

/// The file is whole or as it was. What was there is kept beside it, unless it `can_go`.
pub fn save(path: &Path, content: &[u8], can_go: impl Fn(&Path) -> bool) -> Result<()> {
    if is_stream(path) {
        return Ok(fs::File::options().append(true).open(path)?.write_all(content)?);
    }
    let path = followed(path);
    let mut draft = draft(&path)?;
    draft.write_all(content)?;
    if has_content(&path) && !can_go(&path) {
        note("note", format!("the earlier file is kept as {}", back_up(&path)?.display()));
    }
    draft.persist(path)?;
    Ok(())
}

fn back_up(path: &Path) -> Result<PathBuf> {
    for number in 1..=MAX_BACKUPS {
        let backup = path.with_added_extension(format!("~{number}~"));
        match fs::File::create_new(&backup) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            claimed => return Ok(claimed.and_then(|_| fs::copy(path, &backup)).map(|_| backup)?),
        }
    }
    anyhow::bail!("it has {MAX_BACKUPS} backups already")
}
