//! The git directory that a guest gets. It is built from nothing, so it holds only what is named
//! here: HEAD, the index, branches, tags, the objects that those reach, and a few settings.

use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::git::{self, Git};
use super::repository::{Repository, copy_plain};

/// Each with the variable that overrides it.
const SETTINGS: [(&str, &str, Option<&str>); 5] = [
    ("user", "name", Some("GIT_AUTHOR_NAME")),
    ("user", "email", Some("GIT_AUTHOR_EMAIL")),
    ("core", "autocrlf", None),
    ("core", "eol", None),
    ("core", "filemode", None),
];
/// A link to the user's objects, which git only reads.
const BORROWED: &str = "borrowed";

/// How much of the history goes along.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    All,
    /// One commit, as in a shallow clone.
    Tip,
}

pub struct History<'a> {
    repository: &'a Repository,
    git_dir: PathBuf,
}

impl<'a> History<'a> {
    /// Starts with the index.
    pub fn begin(repository: &'a Repository, git_dir: PathBuf) -> Result<Self> {
        git::init(&git_dir, &settings(repository))?;
        symlink(repository.common_dir.join("objects"), git_dir.join(BORROWED))?;
        fs::write(git_dir.join("objects/info/alternates"), format!("../{BORROWED}\n"))?;
        for name in shared_indexes(&repository.git_dir)?.into_iter().chain(["index".into()]) {
            copy_plain(&repository.git_dir.join(&name), &git_dir.join(&name))?;
        }
        Ok(Self { repository, git_dir })
    }

    pub fn git_dir(&self) -> &Path {
        &self.git_dir
    }

    fn git(&self) -> Git {
        Git::scratch(&self.git_dir).on(&self.repository.top, Path::new(""))
    }

    /// Adds the rest, and moves the directory to `target`.
    pub async fn finish(self, reach: Reach, excludes: &[u8], target: &Path) -> Result<()> {
        let ask =
            |question: &[&str]| Git::asking(&self.repository.top).args(question).run_or_none();
        let commit = ask(&["rev-parse", "--quiet", "--verify", "HEAD"]).await?;
        let branch = ask(&["symbolic-ref", "--quiet", "HEAD"]).await?;
        let head = branch.as_ref().map(|branch| [b"ref: ", &**branch].concat());
        fs::write(self.git_dir.join("HEAD"), head.or(commit.clone()).unwrap_or_default())?;
        match (reach, commit) {
            (Reach::All, _) => self.copy_refs(&["refs/heads", "refs/tags", "refs/remotes"]).await?,
            (Reach::Tip, None) => {}
            (Reach::Tip, Some(commit)) => {
                fs::write(self.git_dir.join("shallow"), &commit)?;
                let only = branch.map(|branch| [git::line(commit), b" ".into(), branch].concat());
                fs::write(self.git_dir.join("packed-refs"), only.unwrap_or_default())?;
            }
        }
        self.seal(excludes, target).await
    }

    /// The same for a checkout of `commit`, with nothing that does not lead to it.
    pub async fn finish_at(self, commit: &str, reach: Reach, target: &Path) -> Result<()> {
        fs::write(self.git_dir.join("HEAD"), format!("{commit}\n"))?;
        match reach {
            Reach::All => self.copy_refs(&["--merged", commit, "refs/tags"]).await?,
            Reach::Tip => fs::write(self.git_dir.join("shallow"), format!("{commit}\n"))?,
        }
        self.git().args(["read-tree", commit]).run().await?;
        self.seal(b"", target).await
    }

    async fn seal(self, excludes: &[u8], target: &Path) -> Result<()> {
        if self.git_dir.join("index").exists() {
            // These extensions name the host's paths and other files of its git directory.
            let plain = ["--no-split-index", "--no-untracked-cache", "--no-fsmonitor"];
            self.git().args(["update-index", "--force-write-index"]).args(plain).run().await?;
        }
        let wanted = ["--all", "--indexed-objects", "--missing=allow-any", "--non-empty"];
        let pack = self.git().args(["pack-objects", "--quiet", "--delta-base-offset"]).args(wanted);
        pack.args([self.git_dir.join("objects/pack/pack")]).run().await?;

        let borrowed = [BORROWED, "objects/info/alternates"].map(PathBuf::from);
        for name in shared_indexes(&self.git_dir)?.into_iter().chain(borrowed) {
            fs::remove_file(self.git_dir.join(name))?;
        }
        fs::write(self.git_dir.join("info/exclude"), excludes)?;
        Ok(fs::rename(&self.git_dir, target)?)
    }

    async fn copy_refs(&self, which: &[&str]) -> Result<()> {
        let list = ["for-each-ref", "--format=%(objectname) %(refname)"];
        let refs = Git::asking(&self.repository.top).args(list).args(which).run().await?;
        copy_plain(&self.repository.common_dir.join("shallow"), &self.git_dir.join("shallow"))?;
        Ok(fs::write(self.git_dir.join("packed-refs"), refs)?)
    }
}

/// The other parts of a split index.
fn shared_indexes(git_dir: &Path) -> Result<Vec<PathBuf>> {
    let names = fs::read_dir(git_dir)?.flatten().map(|entry| PathBuf::from(entry.file_name()));
    Ok(names.filter(|name| name.file_stem().is_some_and(|stem| stem == "sharedindex")).collect())
}

fn settings(repository: &Repository) -> Vec<u8> {
    let mut text = Vec::new();
    if repository.setting("extensions.objectformat") == Some(b"sha256") {
        text.extend(b"\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n");
    }
    for (section, name, variable) in SETTINGS {
        let stored = repository.setting(&format!("{section}.{name}")).map(<[u8]>::to_vec);
        let Some(value) = variable.and_then(std::env::var_os).map(|v| v.into_vec()).or(stored)
        else {
            continue;
        };
        text.extend(format!("[{section}]\n\t{name} = \"").bytes());
        for byte in value {
            match byte {
                b'"' | b'\\' => text.extend([b'\\', byte]),
                b'\n' => text.extend(b"\\n"),
                _ => text.push(byte),
            }
        }
        text.extend(b"\"\n");
    }
    text
}
