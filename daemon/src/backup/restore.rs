//! Fills an empty state directory from a backup.
//!
//! The result is a new installation, with user ids and a cgroup of its own, so the original can go
//! on running beside it.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::path::Path;

use anyhow::{Context, ensure};

use super::child::Child;
use super::format::{self, Header};
use super::{KEYS, VMM_BUILDS};
use crate::host::layout::{self, Layout, UNFINISHED_RESTORE};
use crate::snapshot::archive;

/// Reads the whole backup, and changes nothing.
pub fn check(backup: &Path) -> anyhow::Result<Header> {
    Ok(open(backup)?.0)
}

/// Gives the file at its first entry.
fn open(backup: &Path) -> anyhow::Result<(Header, BufReader<File>)> {
    let read = || {
        ensure!(backup.metadata()?.is_file(), "it is not a file");
        let mut input = BufReader::with_capacity(1 << 20, File::open(backup)?);
        let header = format::read_header(&mut input)?;
        let (entries, length) = (input.stream_position()?, input.get_ref().metadata()?.len());
        input.rewind()?;
        format::verify(&mut input, length)?;
        input.seek(io::SeekFrom::Start(entries))?;
        Ok((header, input))
    };
    read().with_context(|| format!("cannot use {}", backup.display()))
}

/// Needs a process without threads.
pub fn restore(backup: &Path, state_dir: &Path) -> anyhow::Result<Header> {
    super::require_root("make a state directory")?;
    require_empty(state_dir)?;
    let (header, input) = open(backup)?;
    require_empty(state_dir)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let (mut layout, _daemon_lock, _helper_lock) = Layout::claim(state_dir)?;
    let filled = fill(&mut layout, &header, input);
    if filled.is_err()
        && let Err(error) = empty(&layout.root)
    {
        return filled
            .map(|()| header)
            .context(format!("{state_dir:?} is left half full ({error})"));
    }
    filled.with_context(|| format!("cannot restore {}", backup.display()))?;
    Ok(header)
}

fn fill(layout: &mut Layout, header: &Header, mut input: BufReader<File>) -> anyhow::Result<()> {
    let marker = layout.root.join(UNFINISHED_RESTORE);
    layout::write_whole(&marker, b"", 0o644)?;
    layout.take_over_node(&header.node)?;
    let is_roots =
        |name: &Path| name.starts_with(VMM_BUILDS) || KEYS.iter().any(|key| name == *key);
    archive::unpack(&mut input, &layout.root, is_roots)?;
    Child::start(layout, |data, _| archive::unpack(&mut input, &data.0, |_| true))?
        .finish::<()>()?;
    let root = File::open(&layout.root)?;
    rustix::fs::syncfs(&root)?;
    fs::remove_file(marker)?;
    Ok(root.sync_all()?)
}

/// All but what a new filesystem has.
fn entries(dir: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry.file_name() != "lost+found");
    Ok(entries)
}

fn require_empty(dir: &Path) -> anyhow::Result<()> {
    let found = match entries(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found.with_context(|| format!("cannot use {}", dir.display()))?,
    };
    ensure!(
        found.is_empty(),
        "the state directory {} is not empty; stop its daemon and move it away, or name another \
         with --state-dir",
        dir.display()
    );
    Ok(())
}

/// The marker goes last, so that what a failure leaves is not taken for a state directory.
fn empty(dir: &Path) -> io::Result<()> {
    layout::release_uid_range(dir);
    let mut entries = entries(dir)?;
    entries.sort_by_key(|entry| entry.file_name() == UNFINISHED_RESTORE);
    entries.iter().try_for_each(|entry| match entry.file_type()?.is_dir() {
        true => fs::remove_dir_all(entry.path()),
        false => fs::remove_file(entry.path()),
    })
}
