//! A directory whose files, or one of whose commits, a run tests.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reqwest::Url;

use super::commit::Commit;
use super::history::Reach;
use super::names;
use super::repository::Repository;
use super::sent::Sent;
use crate::transfer;

pub struct Project {
    /// A canonical path.
    pub dir: PathBuf,
    repository: Option<Repository>,
}

impl Project {
    pub async fn open(dir: &Path) -> Result<Self> {
        fs::read_dir(dir)?;
        let dir = dir.canonicalize()?;
        Ok(Self { repository: Repository::around(&dir).await?, dir })
    }

    /// The same for every clone of a repository, and without the credentials in its URL.
    pub fn name(&self) -> String {
        let named = self.repository.as_ref().and_then(|repository| {
            let origin = public(str::from_utf8(repository.setting("remote.origin.url")?).ok()?)?;
            Some(format!("{origin}/{}", repository.prefix.display()).trim_end_matches('/').into())
        });
        named.unwrap_or_else(|| self.dir.display().to_string())
    }

    pub async fn commit(&self, name: &str) -> Result<Commit> {
        let outside =
            || format!("cannot find `{name}`: {} is in no repository", self.dir.display());
        Commit::find(self.repository.clone().with_context(outside)?, name).await
    }

    /// The files that git does not ignore, as a tar archive.
    pub async fn pack(&self, reach: Reach) -> Result<File> {
        let sent = Sent::copy(&self.dir, reach).await?;
        let (tree, archive) = (sent.tree(), tempfile::tempfile_in(sent.scratch(""))?);
        let writer = BufWriter::new(archive.try_clone()?);
        tokio::task::spawn_blocking(move || transfer::pack(&tree, None, writer)).await??;
        Ok(archive)
    }

    /// The first link in this directory that `path` passes.
    pub fn link_on_the_way(&self, path: &Path) -> Result<Option<PathBuf>> {
        let top = self.repository.as_ref().map_or(&self.dir, |repository| &repository.top);
        let mut trail = names::trail(&std::path::absolute(path)?).into_iter();
        Ok(trail.find(|step| step.starts_with(top) && step.is_symlink()))
    }
}

/// The host and path of a remote. `None` for one on this host.
fn public(remote: &str) -> Option<String> {
    let (host, path) = if remote.contains("://") {
        let url = Url::parse(remote).ok()?;
        (url.host_str()?.to_owned(), url.path().to_owned())
    } else {
        let (host, path) = remote.rsplit('@').next()?.split_once(':')?;
        (host.to_owned(), path.to_owned())
    };
    Some(format!("{host}/{}", path.trim_matches('/').trim_end_matches(".git")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_no_credentials_and_is_the_same_for_each_protocol() {
        for remote in [
            "https://me:TOKEN@git.example.com/team/app.git?token=TOKEN",
            "ssh://git@git.example.com:22/team/app/",
            "git@git.example.com:team/app.git",
        ] {
            assert_eq!(public(remote).unwrap(), "git.example.com/team/app");
        }
        assert_eq!(public("/srv/app"), None);
    }
}
