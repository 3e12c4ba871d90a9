//! Runs the host's git, which starts no other program whatever a repository's configuration says.
//!
//! A user's repository is opened only by `Git::asking`, for questions that read neither its index
//! nor its files. All else runs in a scratch git directory, and reads no configuration but that one's.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio_util::io::SyncIoBridge;

use crate::failure::hinted;

const QUESTION_LIMIT: Duration = Duration::from_secs(60);
const WORK_LIMIT: Duration = Duration::from_secs(15 * 60);

pub struct Git {
    command: Command,
    limit: Duration,
    input: Vec<u8>,
}

impl Git {
    /// With the user's configuration, in the repository that `directory` lies in.
    pub fn asking(directory: &Path) -> Self {
        let mut command = Command::new("git");
        // A hook's environment would lead to another repository.
        for (name, _) in std::env::vars_os() {
            let name_starts = |start: &str| name.as_bytes().starts_with(start.as_bytes());
            if name_starts("GIT_") && !name_starts("GIT_CONFIG_") {
                command.env_remove(&name);
            }
        }
        command.arg("-C").arg(directory);
        Self::new(command, QUESTION_LIMIT)
    }

    /// `git_dir` is one that `init` made.
    pub fn scratch(git_dir: &Path) -> Self {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ATTR_NOSYSTEM", "1")]);
        command.env("GIT_DIR", git_dir).arg("-C").arg(git_dir);
        Self::new(command, WORK_LIMIT)
    }

    fn new(mut command: Command, limit: Duration) -> Self {
        // A partial clone would fetch what it lacks, through a program that it names.
        command.envs([("GIT_ALLOW_PROTOCOL", ""), ("GIT_NO_LAZY_FETCH", "1"), ("LC_ALL", "C")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own it does not get a Ctrl-C, which this process acts on.
        command.process_group(0).kill_on_drop(true);
        Self { command, limit, input: Vec::new() }
    }

    /// Works on the files under `top`, starting at `prefix` below it.
    pub fn on(mut self, top: &Path, prefix: &Path) -> Self {
        self.command.env("GIT_WORK_TREE", top).arg("-C").arg(top.join(prefix));
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn input(self, input: Vec<u8>) -> Self {
        Self { input, ..self }
    }

    pub async fn run(self) -> Result<Vec<u8>> {
        let output = self.output().await?;
        if output.status.success() { Ok(output.stdout) } else { complain(&output) }
    }

    /// For a command that says no with exit code 1.
    pub async fn run_or_none(self) -> Result<Option<Vec<u8>>> {
        let output = self.output().await?;
        match output.status.code() {
            Some(0) => Ok(Some(output.stdout)),
            Some(1) => Ok(None),
            _ => complain(&output),
        }
    }

    pub async fn output(mut self) -> Result<Output> {
        let child = self.spawn()?;
        self.finish(child).await
    }

    /// Hands the output to `read` as it comes, on another thread. If that fails, git is ended.
    pub async fn read<T: Send + 'static>(
        mut self,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut child = self.spawn()?;
        let stdout = child.stdout.take().context("git has no stdout")?;
        let mut stdout = BufReader::with_capacity(64 << 10, SyncIoBridge::new(stdout));
        let reading = tokio::task::spawn_blocking(move || {
            let value = read(&mut stdout)?;
            std::io::copy(&mut stdout, &mut std::io::sink())?;
            Ok(value)
        });
        let (value, output) = tokio::try_join!(async { reading.await? }, self.finish(child))?;
        if output.status.success() { Ok(value) } else { complain(&output) }
    }

    fn spawn(&mut self) -> Result<Child> {
        match self.command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(hinted(
                "git is not installed on this host",
                "install it: a repository, --diff and --apply need it",
            )),
            child => child.context("cannot start git"),
        }
    }

    async fn finish(self, mut child: Child) -> Result<Output> {
        let mut stdin = child.stdin.take().context("git has no stdin")?;
        // If git stops reading, its own message says why.
        let feed = async move { drop(stdin.write_all(&self.input).await) };
        let both = async { tokio::join!(feed, child.wait_with_output()).1 };
        let limit = humantime::format_duration(self.limit);
        let output = tokio::time::timeout(self.limit, both).await;
        Ok(output.with_context(|| format!("git did not finish within {limit}"))??)
    }
}

fn complain<T>(output: &Output) -> Result<T> {
    let text = String::from_utf8_lossy(&output.stderr);
    let fatal = text.lines().find_map(|line| line.strip_prefix("fatal: "));
    match fatal.or(text.lines().next()) {
        Some(line) => bail!("git says: {line}"),
        None => bail!("git failed ({})", output.status),
    }
}

/// Makes an empty git directory, with no template's hooks. `settings` is more of its configuration.
pub fn init(git_dir: &Path, settings: &[u8]) -> Result<()> {
    for name in ["objects/pack", "objects/info", "refs/heads", "refs/tags", "info", "hooks"] {
        fs::create_dir_all(git_dir.join(name))?;
    }
    fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n")?;
    let core = b"[core]\n\trepositoryformatversion = 0\n\tbare = false\n";
    Ok(fs::write(git_dir.join("config"), [core, settings].concat())?)
}

/// The items of output that was asked for with `-z`.
pub fn items(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|item| !item.is_empty())
}

pub fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

pub fn line(mut output: Vec<u8>) -> Vec<u8> {
    output.pop_if(|byte| *byte == b'\n');
    output
}
