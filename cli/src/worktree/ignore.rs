//! Asks git which paths it ignores.

use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::git::{self, Git};

/// The rules from outside the working tree.
#[derive(Default)]
pub struct Excludes {
    pub patterns: Vec<u8>,
    pub folds_case: bool,
}

impl Excludes {
    /// Git in a scratch directory, with these rules.
    pub fn git(&self, git_dir: &Path) -> Result<Git> {
        fs::write(git_dir.join("info/exclude"), &self.patterns)?;
        Ok(Git::scratch(git_dir).args(["-c", &format!("core.ignorecase={}", self.folds_case)]))
    }
}

/// A part of the tree with ignore rules of its own: the whole, or a repository nested in it.
pub struct Scope {
    /// Where it starts in the tree.
    pub at: PathBuf,
    /// The host's directory whose `.gitignore` is the first to count.
    pub top: PathBuf,
    /// From `top` to where it starts.
    pub prefix: PathBuf,
    pub excludes: Excludes,
}

impl Scope {
    /// Which of `scopes` a path of the tree belongs to. Outer ones come first.
    pub fn index(scopes: &[Self], path: &Path) -> usize {
        scopes
            .iter()
            .rposition(|scope| path.starts_with(&scope.at) && path != scope.at)
            .unwrap_or(0)
    }

    /// Where a path of the tree lies under `top`, or under a stand-in for it.
    pub fn place(&self, top: &Path, path: &Path) -> PathBuf {
        top.join(&self.prefix).join(path.strip_prefix(&self.at).unwrap_or(path))
    }

    /// Those of the tree's `paths` that the rules under `top` ignore.
    pub async fn ignored(
        &self,
        git_dir: &Path,
        top: &Path,
        paths: &[&Path],
    ) -> Result<HashSet<PathBuf>> {
        if paths.is_empty() {
            return Ok(HashSet::new());
        }
        // After `./`, a colon does not start a pathspec's magic.
        let asked: Vec<_> = paths.iter().map(|path| self.place(Path::new("."), path)).collect();
        let input = asked.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]).flatten();
        let check = self.excludes.git(git_dir)?.on(top, Path::new(""));
        let check = check.args(["check-ignore", "--no-index", "--stdin", "-z"]);
        let output = check.input(input.copied().collect()).run_or_none().await?.unwrap_or_default();
        let ignored: HashSet<_> = git::items(&output).map(git::path).collect();
        let pairs = paths.iter().zip(asked).filter(|(_, asked)| ignored.contains(asked));
        Ok(pairs.map(|(path, _)| path.to_path_buf()).collect())
    }
}
