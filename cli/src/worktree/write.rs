//! Writes changes into the user's directory: all of them or, after a failure, none.
//!
//! Files are only renamed, never opened, so no write goes through a link of either kind. The way to
//! each is checked just before its rename, which also catches two names that the filesystem takes for one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::change::{Change, Kind, Version};
use super::{git, names};

enum Done {
    Renamed { from: PathBuf, to: PathBuf },
    MadeDirectory(PathBuf),
    RemovedDirectory(PathBuf, Permissions),
}

struct Writer<'a> {
    root: &'a Path,
    /// Holds the new files before they are in place, and the old ones after.
    aside: &'a Path,
    owner: Metadata,
    done: Vec<Done>,
}

pub fn write(root: &Path, changes: &[Change]) -> Result<()> {
    let aside = tempfile::Builder::new().prefix(".blastwall-").tempdir_in(root)?;
    let mut writer = Writer { root, aside: aside.path(), owner: root.metadata()?, done: vec![] };
    let Err(error) = writer.write(changes) else { return Ok(()) };
    match writer.undo() {
        Ok(()) => Err(error),
        Err(cause) => {
            let kept = aside.keep();
            let kept = kept.display();
            bail!(
                "{error:#}; undoing the rest failed too ({cause}), and the old files are in {kept}"
            )
        }
    }
}

impl Writer<'_> {
    fn write(&mut self, changes: &[Change]) -> Result<()> {
        type Step<'a> = fn(&mut Writer<'a>, usize, &Change) -> Result<()>;
        let steps: [Step; 3] = [Self::draft, Self::take_away, Self::put];
        for step in steps {
            for (index, change) in changes.iter().enumerate() {
                let done = step(self, index, change);
                done.with_context(|| format!("cannot write {}", change.path.display()))?;
            }
        }
        // As git does, since it has no empty directories.
        for change in changes.iter().filter(|change| change.new.is_none()) {
            for parent in names::parents(&change.path).into_iter().rev() {
                if names::obstacle(self.root, parent).is_none() {
                    let _ = fs::remove_dir(self.root.join(parent));
                }
            }
        }
        Ok(())
    }

    fn draft(&mut self, index: usize, Change { path, old, new }: &Change) -> Result<()> {
        ensure!(names::is_inside(path), "it lies outside the directory, or in .git");
        let Some(Version { kind, content }) = new else { return Ok(()) };
        let draft = self.aside.join(format!("new-{index}"));
        let replaced = old.as_ref().and_then(|_| self.root.join(path).symlink_metadata().ok());
        if *kind == Kind::Link {
            symlink(git::path(content), &draft)?;
        } else {
            let mode = if *kind == Kind::Executable { 0o777 } else { 0o666 };
            let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
            if let Some(old) = replaced.as_ref().filter(|old| old.is_file()) {
                let old = old.mode() & 0o777;
                let mode = match kind {
                    _ if Kind::of_file(old) == *kind => old,
                    Kind::Executable => old | 0o100 | (old & 0o044) >> 2,
                    _ => old & 0o666,
                };
                file.set_permissions(Permissions::from_mode(mode))?;
            }
            file.write_all(content)?;
        }
        give(&draft, replaced.as_ref().unwrap_or(&self.owner));
        Ok(())
    }

    fn take_away(&mut self, index: usize, Change { path, old, .. }: &Change) -> Result<()> {
        if old.is_some() {
            self.check_way(path)?;
            let kept = self.aside.join(format!("old-{index}"));
            self.rename(self.root.join(path), kept.clone())?;
            ensure!(Version::read(&kept)? == *old, "it was changed here just now");
        }
        Ok(())
    }

    fn put(&mut self, index: usize, Change { path, new, .. }: &Change) -> Result<()> {
        if new.is_none() {
            return Ok(());
        }
        self.check_way(path)?;
        for parent in names::parents(path).into_iter().map(|parent| self.root.join(parent)) {
            if !parent.exists() {
                fs::create_dir(&parent)?;
                give(&parent, &self.owner);
                self.done.push(Done::MadeDirectory(parent));
            }
        }
        let place = self.root.join(path);
        if place.symlink_metadata().is_ok() {
            self.remove_directories(&place)?;
        }
        self.rename(self.aside.join(format!("new-{index}")), place)
    }

    fn check_way(&self, path: &Path) -> Result<()> {
        match names::obstacle(self.root, path) {
            Some(other) => bail!("{} is a link or a file here, not a directory", other.display()),
            None => Ok(()),
        }
    }

    /// Removes a tree that holds only directories.
    fn remove_directories(&mut self, top: &Path) -> Result<()> {
        let (mut pending, mut found) = (vec![top.to_owned()], Vec::new());
        while let Some(path) = pending.pop() {
            let metadata = path.symlink_metadata()?;
            let name = path.strip_prefix(self.root).unwrap_or(&path).display();
            ensure!(metadata.is_dir(), "{name} is in the way");
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
            found.push((path, metadata.permissions()));
        }
        for (path, permissions) in found.into_iter().rev() {
            fs::remove_dir(&path)?;
            self.done.push(Done::RemovedDirectory(path, permissions));
        }
        Ok(())
    }

    fn rename(&mut self, from: PathBuf, to: PathBuf) -> Result<()> {
        fs::rename(&from, &to)?;
        self.done.push(Done::Renamed { from, to });
        Ok(())
    }

    fn undo(self) -> std::io::Result<()> {
        self.done.into_iter().rev().try_for_each(|done| match done {
            Done::Renamed { from, to } => fs::rename(to, from),
            Done::MadeDirectory(path) => fs::remove_dir(path),
            Done::RemovedDirectory(path, permissions) => {
                fs::create_dir(&path).and_then(|()| fs::set_permissions(path, permissions))
            }
        })
    }
}

/// Under sudo, the user's files stay theirs. Anyone else cannot give a file away, and need not.
fn give(path: &Path, like: &Metadata) {
    let _ = lchown(path, Some(like.uid()), Some(like.gid()));
}
