//! Writes changes as a patch that `git apply` takes, and keeps it where the user finds it.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::change::{Change, Kind, Version};
use super::git::Git;
use super::sent::Sent;
use crate::output_file;

const START: &[u8] = b"diff --git ";

/// Its paths start at the top of the repository, as git expects also in a subdirectory.
pub async fn render(sent: &Sent, changes: &[Change]) -> Result<Vec<u8>> {
    let prefix = &sent.prefix;
    let mut stream = Vec::new();
    let old = changes.iter().map(|change| (prefix.join(&change.path), &change.old));
    commit(&mut stream, "old", old)?;
    let new = changes.iter().map(|change| (prefix.join(&change.path), &change.new));
    commit(&mut stream, "new", new)?;
    let git = || Git::scratch(&sent.git_dir());
    let import = ["-c", "core.compression=0", "fast-import", "--quiet", "--force"];
    git().args(import).input(stream).run().await?;
    let diff = ["diff-tree", "-r", "--patch", "--binary", "--full-index", "--no-renames"];
    git().args(diff).args(["refs/heads/old", "refs/heads/new", "--"]).run().await
}

fn commit<'a>(
    stream: &mut Vec<u8>,
    branch: &str,
    files: impl Iterator<Item = (PathBuf, &'a Option<Version>)>,
) -> Result<()> {
    writeln!(stream, "commit refs/heads/{branch}\ncommitter - <-> 0 +0000\ndata 0")?;
    for (path, version) in files {
        let Some(Version { kind, content }) = version else { continue };
        let mode = match kind {
            Kind::File => "100644",
            Kind::Executable => "100755",
            Kind::Link => "120000",
        };
        write!(stream, "M {mode} inline \"")?;
        path.as_os_str().as_bytes().iter().try_for_each(|byte| write!(stream, "\\{byte:03o}"))?;
        writeln!(stream, "\"\ndata {}", content.len())?;
        stream.extend(content);
        stream.push(b'\n');
    }
    Ok(writeln!(stream)?)
}

pub fn check_place(path: &Path) -> Result<()> {
    output_file::check_place(path, "a patch", |path| {
        let mut start = [0; START.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == START
    })
}

/// An earlier patch may hold work that is nowhere else, so it is kept beside this one.
pub fn save(path: &Path, patch: &[u8]) -> Result<()> {
    output_file::save(path, patch, |path| fs::read(path).is_ok_and(|old| old == patch))
}

/// Saves a patch that has no file of the user's choosing, outside their directory.
pub fn keep(sandbox: &str, patch: &[u8]) -> Result<PathBuf> {
    let base = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let base = base.filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let directory = base.context("there is no home directory")?.join("blastwall/patches");
    let path = directory.join(format!("{}.patch", crate::client::encode(sandbox)));
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    let saved = made.map_err(Into::into).and_then(|()| save(&path, patch));
    saved.with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
