//! What a run tests, and where its description comes from. The description of a commit that is not
//! trusted is never that commit's own.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{GitSource, RUN_FILE, RunDescription};
use reqwest::Url;

use crate::failure::hinted;
use crate::text_file;
use crate::worktree::{Commit, Project, Reach};

#[derive(clap::Args)]
#[command(next_help_heading = "Source")]
pub struct SourceOptions {
    /// A directory, or a repository's https:// URL for the daemon to fetch
    #[arg(value_name = "DIR|URL", default_value = ".", help_heading = None)]
    place: PathBuf,
    /// The run's description, looked for in DIR first [default: blastwall.toml]
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    /// Test this commit, and not the files on disk; needs --base or --trusted
    #[arg(long = "ref", value_name = "REF", value_parser = revision)]
    reference: Option<String>,
    /// Take the description from this commit, unless the run is trusted
    #[arg(long, value_name = "REF", value_parser = revision)]
    base: Option<String>,
    /// You vouch for this code: it gets secrets, writes the cache and uses its own description
    #[arg(long)]
    pub trusted: bool,
    /// Send the history and tags, and not just the one commit
    #[arg(long)]
    history: bool,
    /// Whose cache a directory uses [default: its origin's URL, or else its path]
    #[arg(long, value_name = "NAME")]
    repository: Option<String>,
    /// The stored secret that holds the token for URL; no step gets it
    #[arg(long, value_name = "NAME")]
    git_secret: Option<String>,
    /// The user name that goes with that token [default: x-access-token]
    #[arg(long, value_name = "NAME", requires = "git_secret")]
    git_user: Option<String>,
}

fn revision(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_one = !text.is_empty() && !text.starts_with('-');
    is_one.then(|| text.to_owned()).ok_or("expected a branch, a tag or a commit")
}

pub enum Source {
    Remote(GitSource),
    Local(Box<Local>),
}

pub struct Local {
    pub project: Project,
    pub repository: String,
    /// `None` for the files on disk.
    pub commit: Option<Commit>,
    /// `None` for a run that may describe itself.
    pub base: Option<Commit>,
    reach: Reach,
}

impl SourceOptions {
    pub async fn open(&self) -> Result<Source> {
        let url =
            self.place.to_str().filter(|text| text.contains("://") || text.starts_with("git@"));
        if (self.reference.is_some() || url.is_some()) && self.base.is_none() && !self.trusted {
            return Err(hinted(
                "a commit that is not trusted may not choose its own steps and policy",
                "add --base REF to take blastwall.toml from there, or --trusted if you vouch for it",
            ));
        }
        if let Some(url) = url {
            return self.remote(url).map(Source::Remote);
        }
        ensure!(self.git_secret.is_none(), "--git-secret is for a URL, and this is a directory");
        let project = Project::open(&self.place).await;
        let project = project.with_context(|| format!("cannot use {}", self.place.display()))?;
        let find = async |name: Option<&String>| match name {
            Some(name) => project.commit(name).await.map(Some),
            None => Ok(None),
        };
        let commit = find(self.reference.as_ref()).await?;
        let base = find(self.base.as_ref().filter(|_| !self.trusted)).await?;
        let repository = self.repository.clone().unwrap_or_else(|| project.name());
        let reach = if self.history { Reach::All } else { Reach::Tip };
        Ok(Source::Local(Box::new(Local { project, repository, commit, base, reach })))
    }

    /// No message repeats the URL, which may hold a token.
    fn remote(&self, text: &str) -> Result<GitSource> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            hinted(
                "the daemon fetches only http(s) URLs",
                "use one, or clone it and give the directory",
            )
        })?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(hinted(
                "the URL holds a login, which a step could read",
                "store the token with `blastwall secret`, and name it with --git-secret",
            ));
        }
        ensure!(self.repository.is_none(), "--repository is for a directory: a URL names itself");
        Ok(GitSource {
            url: text.to_owned(),
            reference: self.reference.clone().unwrap_or("HEAD".to_owned()),
            base: self.base.clone().filter(|_| !self.trusted),
            secret: self.git_secret.clone(),
            username: self.git_user.clone(),
            depth: self.history.then_some(0),
        })
    }
}

impl Local {
    /// With words that say where it came from.
    pub async fn description(&self, file: Option<&Path>) -> Result<(RunDescription, String)> {
        let (dir, path) = (&self.project.dir, file.unwrap_or(Path::new(RUN_FILE)));
        let (bytes, origin) = match self.base.as_ref().or(self.commit.as_ref()) {
            Some(commit) => {
                let origin = format!("{} of {}", path.display(), commit.name);
                (commit.read(path.strip_prefix(dir).unwrap_or(path)).await, origin)
            }
            None => {
                let elsewhere = file.filter(|file| !dir.join(file).exists());
                let path = elsewhere.map_or_else(|| dir.join(path), Path::to_owned);
                (read_file(&path), path.display().to_string())
            }
        };
        let missing = || hinted("there is no such file", "docs/ci.md shows how to write one");
        let parse = |bytes: Option<Vec<u8>>| -> Result<_> {
            let text = text_file::read_from(&*bytes.ok_or_else(missing)?)?;
            let description = RunDescription::from_toml(text.as_bytes())?;
            ensure!(!description.steps.is_empty(), "it has no [[step]]");
            Ok(description)
        };
        let description = bytes.and_then(parse).with_context(|| format!("cannot use {origin}"))?;
        Ok((description, origin))
    }

    /// An uncompressed tar archive.
    pub async fn pack(&self) -> Result<File> {
        let archive = match &self.commit {
            Some(commit) => commit.pack(self.reach).await,
            None => self.project.pack(self.reach).await,
        };
        archive.with_context(|| format!("cannot send {}", self.project.dir.display()))
    }

    /// A link in a stranger's checkout could lead a path of the user's anywhere on this host.
    pub fn refuse_links(&self, path: &Path) -> Result<()> {
        match self.project.link_on_the_way(path)?.filter(|_| self.base.is_some()) {
            Some(link) => Err(hinted(
                format!("{} is a link in a tree that is not trusted", link.display()),
                "name a place outside that tree",
            )),
            None => Ok(()),
        }
    }
}

fn read_file(path: &Path) -> Result<Option<Vec<u8>>> {
    match File::open(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        file => text_file::read_bytes(file?).map(Some),
    }
}
