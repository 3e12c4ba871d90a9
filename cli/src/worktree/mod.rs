//! `run --dir`: sends a working tree to a sandbox, and brings back what changed there.
//! `ci` sends a tree or a commit one way, through `Project`.
//!
//! All of git's work is done on the host, in scratch directories, and only files cross. The patch is
//! on disk before the sandbox is destroyed, and stays there unless it has been applied.

mod apply;
mod change;
mod commit;
mod fetch;
mod git;
mod history;
mod ignore;
mod merge;
mod names;
mod patch;
mod project;
mod repository;
mod sensitive;
mod sent;
mod survey;
#[cfg(test)]
mod tests;
mod write;

pub use commit::Commit;
pub use history::Reach;
pub use names::is_inside;
pub use project::Project;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use blastwall_protocol::rest::FileType;

use crate::console::{note, shell_quote};
use crate::failure::{self, hinted};
use crate::signals::Signals;
use crate::transfer::Files;
use change::{Change, count};
use sent::Sent;

/// Relative to the user's home.
pub const PROJECT: &str = "project";
const FETCH_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
#[command(next_help_heading = "Working tree")]
pub struct WorktreeOptions {
    /// Upload this directory to ~/project, and run there. Of a repository, that is the files that
    /// git does not ignore and the history, without configuration, hooks or credentials
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// Write what changed there as a patch, also after a timeout or Ctrl-C
    #[arg(long, value_name = "FILE", requires = "dir")]
    diff: Option<PathBuf>,
    /// Make those changes in the directory: all of them or, on a conflict, none
    #[arg(long, requires = "dir")]
    apply: bool,
    /// Do not ask before --apply changes files that tools run unasked, such as .envrc
    #[arg(long, requires = "apply")]
    accept_sensitive: bool,
}

impl WorktreeOptions {
    pub fn brings_back(&self) -> bool {
        self.diff.is_some() || self.apply
    }

    /// Refuses what would fail later, and copies what is to be sent.
    pub async fn prepare(mut self) -> Result<Option<Worktree>> {
        let Some(dir) = self.dir.take() else { return Ok(None) };
        std::fs::read_dir(&dir).with_context(|| format!("cannot read --dir {}", dir.display()))?;
        if let Some(path) = &self.diff {
            ensure!(
                path != Path::new("-") && path != Path::new("/dev/stdout"),
                "--diff needs a file: on standard output, the command could add to the patch"
            );
            patch::check_place(path)?;
        }
        let sent = Sent::copy(&dir, Reach::All).await;
        let sent = sent.with_context(|| format!("cannot send {}", dir.display()))?;
        if self.brings_back() {
            git::Git::scratch(&sent.git_dir()).args(["version"]).run().await?;
        }
        Ok(Some(Worktree { options: self, sent }))
    }
}

pub struct Worktree {
    options: WorktreeOptions,
    sent: Sent,
}

/// Changes whose patch is on disk.
pub struct Fetched {
    changes: Vec<Change>,
    /// `None` when nothing changed and no file was asked for.
    patch: Option<PathBuf>,
    /// `--diff` named a file that could not be written.
    misplaced: bool,
}

impl Worktree {
    /// Returns its absolute path in the guest, which depends on the user.
    pub async fn upload(&self, files: &Files<'_>) -> Result<PathBuf> {
        let uploaded = files.upload_tree(&self.sent.tree(), None, Path::new(PROJECT)).await;
        uploaded.with_context(|| format!("cannot upload {}", self.sent.source.display()))?;
        Ok(survey::exact_path(&files.stat(Path::new(PROJECT)).await?.1))
    }

    pub async fn fetch(&self, files: &Files<'_>, root: &Path) -> Result<Fetched> {
        let changes = tokio::time::timeout(FETCH_LIMIT, async {
            let is_there = files.entry(root).await?.kind == FileType::Directory;
            ensure!(is_there, "{} is no longer a directory", root.display());
            fetch::changes(files, root, &self.sent).await
        });
        let limit = humantime::format_duration(FETCH_LIMIT);
        let changes = changes.await.with_context(|| format!("it took more than {limit}"))??;
        let text = patch::render(&self.sent, &changes).await?;
        let mut fetched = Fetched { changes, patch: None, misplaced: false };
        if let Some(path) = &self.options.diff {
            match patch::save(path, &text) {
                Ok(()) => fetched.patch = Some(path.clone()),
                Err(error) => {
                    failure::report(&error.context(format!("cannot write {}", path.display())));
                    fetched.misplaced = true;
                }
            }
        }
        if fetched.patch.is_none() && !text.is_empty() {
            fetched.patch = Some(patch::keep(files.sandbox, &text)?);
        }
        Ok(fetched)
    }

    /// Says whether all that was asked for was done.
    pub async fn deliver(&self, fetched: Fetched, signals: &mut Signals) -> bool {
        let Fetched { changes, patch, misplaced } = fetched;
        let Some(patch) = patch.filter(|_| !changes.is_empty()) else {
            note("note", "no file was changed in the sandbox");
            return !misplaced;
        };
        let (files, shown) = (count(&changes), shell_quote(&patch.to_string_lossy()));
        if !self.options.apply {
            note("note", format!("wrote the changes to {files} as {shown}"));
            match signals.race(sensitive::find(&self.sent, &changes)).await {
                Ok(Ok(sensitive)) => apply::mention(&sensitive),
                _ => note("warning", "the patch was not searched for sensitive files"),
            }
            return !misplaced;
        }
        let applying = apply::apply(&self.sent, changes, self.options.accept_sensitive);
        if let Err(error) = signals.race(applying).await.unwrap_or(Err(anyhow!("interrupted"))) {
            let message = format!("cannot apply the changes: {error:#}");
            let hint = format!(
                "the patch is kept as {shown}; read it, then use `git apply`, or `git apply --reject`"
            );
            failure::report(&hinted(message, hint));
            return false;
        }
        note("note", format!("applied the changes to {files}"));
        if self.options.diff.is_none() {
            let _ = std::fs::remove_file(patch);
        } else if misplaced {
            note("note", format!("the patch is kept as {shown}"));
        }
        !misplaced
    }
}
