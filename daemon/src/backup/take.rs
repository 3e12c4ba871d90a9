//! Writes a backup. It gets its name only once it is whole and on disk.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::Serialize;
use tempfile::TempPath;

use super::capture::{self, Contents};
use super::child::Child;
use super::format::{self, Summing};
use super::{KEYS, VMM_BUILDS};
use crate::host::layout::Layout;
use crate::snapshot::archive;
use crate::store::POSTGRES_MARK;

#[derive(Serialize)]
pub struct Taken {
    pub path: PathBuf,
    pub size_bytes: u64,
    #[serde(flatten)]
    pub contents: Contents,
}

/// `target` is a new file, or a directory to make one in. Needs a process without threads.
pub fn take(state_dir: &Path, target: &Path) -> anyhow::Result<Taken> {
    super::require_root("read the state directory")?;
    let layout = Layout::open(state_dir)?;
    ensure!(
        !layout.data().database().join(POSTGRES_MARK).exists(),
        "its records are in PostgreSQL, so back up that database, and the bucket or the state directory"
    );
    let _alone = layout.lock_for_backup()?;
    let mut path = std::path::absolute(target)?;
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        path.push(format!("blastwall-{}.backup", chrono::Utc::now().format("%Y%m%dT%H%M%S%3fZ")));
    }
    ensure!(path.symlink_metadata().is_err(), "{} exists already", path.display());
    let dir = path.parent().context("a backup needs a file's name")?;
    ensure!(dir.is_dir(), "the directory {} does not exist", dir.display());
    crate::host::raise_descriptor_limit()?;

    // Forked first, so that it never holds the file.
    let node = layout.installation.node();
    let mut child = Child::start(&layout, |data, out| capture::write(data, node, out))?;
    let unwritable = || format!("cannot write {}", path.display());
    let (file, temporary) = nameless_in(dir).with_context(unwritable)?;
    let mut out = Summing::new(BufWriter::with_capacity(1 << 20, &file));
    write_roots_part(&layout, &mut out).with_context(unwritable)?;
    io::copy(&mut child.output, &mut out).with_context(unwritable)?;
    let contents = child.finish().context("cannot copy the daemon's data")?;
    let publish = || {
        out.seal()?;
        file.sync_all()?;
        match temporary {
            Some(temporary) => temporary.persist_noclobber(&path)?,
            None => rustix::fs::linkat(&file, "", CWD, &path, AtFlags::EMPTY_PATH)?,
        }
        anyhow::Ok(File::open(dir)?.sync_all()?)
    };
    publish().with_context(unwritable)?;
    Ok(Taken { size_bytes: file.metadata()?.len(), path, contents })
}

fn write_roots_part(layout: &Layout, out: &mut dyn io::Write) -> anyhow::Result<()> {
    format::write_header(out, layout.installation.node())?;
    for name in KEYS {
        let path = layout.root.join(name);
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        archive::write_file(out, Path::new(name), &file)?;
    }
    archive::write_tree(out, &layout.root, Path::new(VMM_BUILDS))?;
    Ok(archive::write_end(out)?)
}

/// A file that vanishes if this process is killed, or where the filesystem has no such thing, one
/// with a name that says what it is.
fn nameless_in(dir: &Path) -> io::Result<(File, Option<TempPath>)> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(dir, flags, Mode::from_raw_mode(0o600)) {
        return Ok((file.into(), None));
    }
    let (file, path) = tempfile::Builder::new().suffix(".partial").tempfile_in(dir)?.into_parts();
    Ok((file, Some(path)))
}
