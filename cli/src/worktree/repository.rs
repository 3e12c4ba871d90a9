//! What is read from a repository on the host. It may be a stranger's, so no file that its
//! configuration or a link in its git directory names is passed on to the guest.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::git::{self, Git};
use super::ignore::Excludes;
use crate::failure::hinted;
use crate::text_file;

#[derive(Clone)]
pub struct Repository {
    pub top: PathBuf,
    /// From the top to the directory that is sent.
    pub prefix: PathBuf,
    /// Holds HEAD and the index.
    pub git_dir: PathBuf,
    /// Holds the rest, and differs from `git_dir` in a linked worktree.
    pub common_dir: PathBuf,
    settings: Vec<Setting>,
}

#[derive(Clone)]
struct Setting {
    is_users: bool,
    /// The file that holds it, which may be relative to the top.
    origin: Option<PathBuf>,
    key: String,
    value: Vec<u8>,
}

impl Repository {
    /// The one that `directory`, a canonical path, lies in.
    pub async fn around(directory: &Path) -> Result<Option<Self>> {
        ensure!(!is_git_dir(directory), "it is a git directory, and not a working tree");
        if !directory.ancestors().any(has_git) {
            return Ok(None);
        }
        let ask = async |flag| -> Result<PathBuf> {
            let answer = Git::asking(directory).args(["rev-parse", flag]).run().await?;
            Ok(directory.join(git::path(&git::line(answer))).canonicalize()?)
        };
        let top = match ask("--show-toplevel").await {
            Err(error)
                if !has_git(directory) && error.to_string().contains("not a git repository (") =>
            {
                return Ok(None);
            }
            Err(error) if error.to_string().contains("dubious ownership") => {
                let hint = "if you trust it: git config --global --add safe.directory PATH";
                return Err(hinted(error.to_string(), hint));
            }
            top => top?,
        };
        let prefix = directory.strip_prefix(&top).ok().map(Path::to_owned);
        let prefix = prefix.filter(|prefix| prefix == Path::new("") || !has_git(directory));
        let prefix =
            prefix.with_context(|| format!("git takes {} for its working tree", top.display()))?;
        let listing = ["config", "--list", "--show-scope", "--show-origin", "-z"];
        let settings = parse(&Git::asking(directory).args(listing).run().await?);
        let (git_dir, common_dir) = (ask("--git-dir").await?, ask("--git-common-dir").await?);
        Ok(Some(Self { top, prefix, git_dir, common_dir, settings }))
    }

    fn last(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().rfind(|setting| setting.key == key)
    }

    /// `key` is in lower case.
    pub fn setting(&self, key: &str) -> Option<&[u8]> {
        self.last(key).map(|setting| &*setting.value)
    }

    /// The ignore rules that no `.gitignore` holds: all of them, and those that the guest may see.
    pub fn excludes(&self) -> Result<(Excludes, Vec<u8>)> {
        let named = self.last("core.excludesfile");
        let file = named.map(|setting| expand(&self.top, &setting.value)).or_else(|| {
            let base = std::env::var_os("XDG_CONFIG_HOME").filter(|base| !base.is_empty());
            let base = base.map(PathBuf::from).or(std::env::home_dir().map(|h| h.join(".config")));
            Some(base?.join("git/ignore"))
        });
        let own = self.common_dir.join("info/exclude");
        let files =
            [(named.is_none_or(|setting| setting.is_users), file), (!own.is_symlink(), Some(own))];
        let (mut patterns, mut shared) = (Vec::new(), Vec::new());
        for (may_share, path) in files {
            let Some(path) = path.filter(|path| path.is_file()) else { continue };
            let text = File::open(&path).map_err(Into::into).and_then(text_file::read_bytes);
            let text = text.with_context(|| format!("cannot read {}", path.display()))?;
            let text = [text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text), b"\n"].concat();
            if may_share {
                shared.extend(&text);
            }
            patterns.extend(text);
        }
        let case = self.setting("core.ignorecase");
        let folds_case = case.is_some_and(|value| value.eq_ignore_ascii_case(b"true"));
        Ok((Excludes { patterns, folds_case }, shared))
    }

    /// The places that git on this host takes programs and configuration from.
    pub fn trusted_paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.git_dir.clone(), self.common_dir.join("config")];
        let hooks = self.setting("core.hookspath").map(|path| expand(&self.top, path));
        for hooks in hooks.into_iter().chain([self.common_dir.join("hooks")]) {
            let entries = fs::read_dir(&hooks).into_iter().flatten().flatten();
            paths.extend(entries.map(|entry| entry.path()).chain([hooks]));
        }
        for Setting { origin, key, value, .. } in &self.settings {
            let origin = origin.as_ref().map(|file| self.top.join(file));
            if key.starts_with("include") && key.ends_with(".path") {
                paths.push(expand(
                    origin.as_deref().and_then(Path::parent).unwrap_or(&self.top),
                    value,
                ));
            } else if key == "core.fsmonitor" && value.contains(&b'/') {
                paths.push(expand(&self.top, value));
            }
            paths.extend(origin.filter(|origin| paths.last() != Some(origin)));
        }
        paths
    }
}

pub fn has_git(directory: &Path) -> bool {
    directory.join(".git").symlink_metadata().is_ok()
}

/// As a bare repository is.
pub fn is_git_dir(directory: &Path) -> bool {
    directory.join("HEAD").is_file()
        && ["objects", "refs"].iter().all(|name| directory.join(name).is_dir())
}

/// Copies a regular file that is no link, and says whether there was one.
pub fn copy_plain(from: &Path, to: &Path) -> Result<bool> {
    if !from.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Ok(false);
    }
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let source = File::options().read(true).custom_flags(flags).open(from);
    let mut source = source.with_context(|| format!("cannot read {}", from.display()))?;
    let mut copy = File::create(to)?;
    std::io::copy(&mut source, &mut copy)?;
    copy.set_modified(source.metadata()?.modified()?)?;
    Ok(true)
}

fn expand(base: &Path, value: &[u8]) -> PathBuf {
    match (value.strip_prefix(b"~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(git::path(rest)),
        _ => base.join(git::path(value)),
    }
}

fn parse(listing: &[u8]) -> Vec<Setting> {
    let items: Vec<_> = git::items(listing).collect();
    let setting = |[scope, origin, pair]: &[&[u8]; 3]| {
        let mut parts = pair.splitn(2, |&byte| byte == b'\n');
        Setting {
            is_users: matches!(*scope, b"system" | b"global" | b"command"),
            origin: origin.strip_prefix(b"file:").map(git::path),
            key: String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned(),
            value: parts.next().unwrap_or(b"true").to_vec(),
        }
    };
    items.as_chunks().0.iter().map(setting).collect()
}
