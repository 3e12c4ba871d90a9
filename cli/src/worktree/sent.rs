//! A private copy of what goes to the guest. It is uploaded from there, and the changes are measured
//! against it, so what the user edits meanwhile is never taken for the guest's work.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::git;
use super::history::{History, Reach};
use super::ignore::{Excludes, Scope};
use super::names;
use super::repository::{Repository, copy_plain, has_git, is_git_dir};
use crate::console::note;

const MAX_NESTING: usize = 16;

pub struct Sent {
    /// The user's directory, as a canonical path.
    pub source: PathBuf,
    /// From the top of the repository that it lies in, if any.
    pub prefix: PathBuf,
    scratch: TempDir,
    reach: Reach,
    /// The files and links, without those of any `.git`.
    pub files: BTreeSet<PathBuf>,
    pub scopes: Vec<Scope>,
    /// See `Repository::trusted_paths`.
    pub trusted: Vec<PathBuf>,
}

pub fn scratch_directory() -> Result<TempDir> {
    // Not /tmp, which is often in memory.
    let named = std::env::var_os("TMPDIR").filter(|path| !path.is_empty());
    let base = std::path::absolute(named.unwrap_or("/var/tmp".into()))?;
    let mut scratch = tempfile::Builder::new();
    scratch.prefix("blastwall-").permissions(fs::Permissions::from_mode(0o700));
    let scratch = scratch.tempdir_in(base.canonicalize().unwrap_or(base));
    scratch.context("cannot make a temporary directory; set TMPDIR")
}

impl Sent {
    pub async fn copy(source: &Path, reach: Reach) -> Result<Self> {
        let mut sent = Self {
            source: source.canonicalize()?,
            scratch: scratch_directory()?,
            reach,
            prefix: PathBuf::new(),
            files: BTreeSet::new(),
            scopes: Vec::new(),
            trusted: Vec::new(),
        };
        fs::create_dir(sent.tree())?;
        git::init(&sent.git_dir(), b"")?;

        let mut nested = match sent.outermost().await? {
            Some(repository) => sent.add_repository(&repository, Path::new("")).await?,
            None => sent.add_everything().await?,
        };
        while let Some(at) = nested.pop() {
            let depth = sent.scopes.iter().filter(|scope| at.starts_with(&scope.at)).count();
            ensure!(depth <= MAX_NESTING, "repositories are nested more than {MAX_NESTING} deep");
            match Repository::around(&sent.source.join(&at)).await {
                Ok(Some(repository)) => nested.extend(sent.add_repository(&repository, &at).await?),
                Ok(None) => {}
                Err(error) => {
                    note("warning", format!("skipped the repository {}: {error:#}", at.display()));
                }
            }
        }
        Ok(sent)
    }

    pub fn tree(&self) -> PathBuf {
        self.scratch("tree")
    }

    /// Belongs to no repository.
    pub fn git_dir(&self) -> PathBuf {
        self.scratch("git")
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// A directory that its repository ignores as a whole is no part of it.
    async fn outermost(&mut self) -> Result<Option<Repository>> {
        let Some(repository) = Repository::around(&self.source).await? else { return Ok(None) };
        let Repository { top, prefix, .. } = &repository;
        self.prefix.clone_from(prefix);
        if prefix == Path::new("") {
            return Ok(Some(repository));
        }
        let (excludes, _) = repository.excludes()?;
        let whole =
            Scope { at: PathBuf::new(), top: top.clone(), prefix: PathBuf::new(), excludes };
        if !whole.ignored(&self.git_dir(), top, &[prefix]).await?.is_empty() {
            let tracked = ["ls-files", "--cached", "-z"];
            let history = History::begin(&repository, self.scratch("outer"))?;
            let listing = git::Git::scratch(history.git_dir()).on(top, prefix).args(tracked);
            if listing.run().await?.is_empty() {
                return Ok(None);
            }
        }
        if self.reach == Reach::All {
            let (top, prefix) = (top.display(), prefix.display());
            let fix = format!("for that, use --dir {top} --cwd {prefix}");
            note("note", format!("a part of a repository is sent without its history; {fix}"));
        }
        Ok(Some(repository))
    }

    /// Returns the repositories that are nested in it.
    async fn add_repository(&mut self, repository: &Repository, at: &Path) -> Result<Vec<PathBuf>> {
        let Repository { top, prefix, .. } = repository;
        let (excludes, shared) = repository.excludes()?;
        let history = History::begin(repository, self.scratch(&self.scopes.len().to_string()))?;
        let list = async |kind| -> Result<BTreeSet<PathBuf>> {
            let list = ["ls-files", kind, "--exclude-standard", "-z"];
            let listing = excludes.git(history.git_dir())?.on(top, prefix).args(list).run().await?;
            Ok(git::items(&listing).map(|name| git::path(name).components().collect()).collect())
        };
        let (directory, mut nested) = (self.source.join(at), Vec::new());
        let (mut paths, untracked) = (list("--cached").await?, list("--others").await?);
        // Git lists a bare repository file by file, with the credentials in its configuration.
        let parents: BTreeSet<_> =
            untracked.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        let bare: Vec<_> =
            parents.into_iter().filter(|path| is_git_dir(&directory.join(path))).collect();
        for path in &bare {
            note("warning", format!("skipped {}: it is git's own", at.join(path).display()));
        }
        paths.extend(
            untracked.iter().filter(|path| !bare.iter().any(|top| path.starts_with(top))).cloned(),
        );
        // A git directory can have any name, and lie in its own working tree.
        let is_private = |path: &Path| {
            [&repository.git_dir, &repository.common_dir].iter().any(|own| path.starts_with(own))
        };
        for path in paths {
            // An index may name anything, and a tracked directory may since have become a link.
            if names::is_inside(&path)
                && names::obstacle(&directory, &path).is_none()
                && !is_private(&directory.join(&path))
                && self.add(&at.join(&path)).await?
                && has_git(&directory.join(&path))
            {
                nested.push(at.join(path));
            }
        }
        // The history of a part would show the guest all the rest.
        if prefix == Path::new("")
            && let Err(error) =
                history.finish(self.reach, &shared, &self.tree().join(at).join(".git")).await
        {
            note("warning", format!("{} is sent without its history: {error:#}", top.display()));
        }
        self.trusted.extend(repository.trusted_paths());
        let (at, top, prefix) = (at.to_owned(), top.clone(), prefix.clone());
        self.scopes.push(Scope { at, top, prefix, excludes });
        Ok(nested)
    }

    /// For a directory that is in no repository. Returns those that are in it.
    async fn add_everything(&mut self) -> Result<Vec<PathBuf>> {
        let (at, prefix, top) = (PathBuf::new(), PathBuf::new(), self.source.clone());
        self.scopes.push(Scope { at, top, prefix, excludes: Excludes::default() });
        let (mut pending, mut nested) = (vec![PathBuf::new()], Vec::new());
        while let Some(directory) = pending.pop() {
            let unreadable = || format!("cannot read {}", directory.display());
            for entry in fs::read_dir(self.source.join(&directory)).with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                let path = directory.join(entry.file_name());
                if !names::is_inside(&path) || is_git_dir(&entry.path()) {
                    note("warning", format!("skipped {}: it is git's own", path.display()));
                } else if self.add(&path).await? {
                    if has_git(&entry.path()) { &mut nested } else { &mut pending }.push(path);
                }
            }
        }
        Ok(nested)
    }

    /// Says whether it is a directory, whose contents are left to the caller.
    async fn add(&mut self, path: &Path) -> Result<bool> {
        // Lets a signal be seen.
        tokio::task::yield_now().await;
        let (from, to) = (self.source.join(path), self.tree().join(path));
        if from.starts_with(self.scratch.path()) {
            return Ok(false);
        }
        let mut copy = || -> Result<bool> {
            let metadata = match from.symlink_metadata() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(false),
                metadata => metadata?,
            };
            // The owner must be able to read and remove the copy.
            let mode =
                |own| fs::Permissions::from_mode(metadata.permissions().mode() & 0o777 | own);
            fs::create_dir_all(if metadata.is_dir() { &to } else { to.parent().unwrap_or(&to) })?;
            if metadata.is_dir() {
                fs::set_permissions(&to, mode(0o700))?;
                return Ok(true);
            } else if self.files.contains(path) {
                return Ok(false);
            } else if metadata.is_symlink() {
                symlink(fs::read_link(&from)?, &to)?;
            } else if copy_plain(&from, &to)? {
                fs::set_permissions(&to, mode(0o400))?;
            } else {
                let path = path.display();
                note("warning", format!("skipped {path}: it is a device, socket or pipe"));
                return Ok(false);
            }
            self.files.insert(path.to_owned());
            Ok(false)
        };
        copy().with_context(|| format!("cannot copy {}", path.display()))
    }
}
