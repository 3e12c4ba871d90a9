//! The daemon that root's `run` or `ci` starts when no other serves the state directory.
//! It is never killed from here, since other runs may be using it: it exits by itself once its
//! stdin has closed and its sandboxes have ended.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use blastwall_protocol::rest::{CreateSandbox, Isolation};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::ci::inert;
use crate::client::Client;
use crate::connection::{DEFAULT_STATE_DIR, StateDir, Target};
use crate::console::{self, note, shell_quote};
use crate::failure::hinted;
use crate::options::Vmm;

/// The exit code of a daemon that found the state directory locked.
const LOST_RACE: i32 = 75;
/// A first start builds the base template.
pub const START_LIMIT: Duration = Duration::from_secs(3600);
const EXIT_WAIT: Duration = Duration::from_secs(5);
const MAX_MESSAGE: u64 = 16 << 10;
const LOCK_ATTEMPTS: u32 = 120;
const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(next_help_heading = "Daemon")]
pub struct PrivateOptions {
    /// VMM of the private daemon that root gets when no other is running [default: firecracker]
    #[arg(long, env = "BLASTWALL_VMM", ignore_case = true)]
    pub vmm: Option<Vmm>,
    /// Let that private daemon's sandboxes reach this host at a non-public address (repeatable)
    #[arg(long, value_name = "HOST")]
    pub allow_private: Vec<String>,
}

impl PrivateOptions {
    /// These flags cannot change a daemon that was already there. `known` is the isolation of a
    /// sandbox of that daemon, if the caller has one: nothing else shows its VMM.
    pub async fn check_foreign(&self, client: &Client, known: Option<Isolation>) -> Result<()> {
        let url = client.url();
        if !self.allow_private.is_empty() {
            note(
                "warning",
                format!("--allow-private has no effect on the running daemon at {url}"),
            );
        }
        let actual = match known {
            None if self.vmm == Some(Vmm::Firecracker) => {
                let brief =
                    CreateSandbox { ttl_seconds: Some(Some(1)), ..CreateSandbox::default() };
                Some(client.create(&brief).await.context("cannot check the VMM")?.isolation)
            }
            known => known,
        };
        match self.vmm {
            Some(Vmm::Firecracker) if actual != Some(Isolation::Kvm) => Err(hinted(
                format!("--vmm firecracker was asked for, but the daemon at {url} does not use it"),
                "restart that daemon with `--vmm firecracker`, or use another one",
            )),
            Some(Vmm::Qemu) if actual == Some(Isolation::Kvm) => {
                note("warning", format!("--vmm qemu has no effect: the daemon at {url} uses KVM"));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// What another command needs to start the same daemon, each with a space before it.
    pub fn flags(&self, target: &Target) -> String {
        let mut flags = self.vmm.map(|vmm| format!(" --vmm {}", vmm.name())).unwrap_or_default();
        if let Target::Local(StateDir { path, .. }) = target
            && path.as_os_str() != DEFAULT_STATE_DIR
        {
            flags += &format!(" --state-dir {}", shell_quote(&path.to_string_lossy()));
        }
        flags
    }
}

pub struct PrivateDaemon {
    child: Child,
    messages: JoinHandle<()>,
}

/// The configured daemon, or else as `join_or_start`.
pub async fn connect(
    target: &Target,
    options: &PrivateOptions,
    own: &mut Option<PrivateDaemon>,
) -> Result<Client> {
    match target {
        Target::Configured(client) => Ok(client.clone()),
        Target::Local(state) => join_or_start(state, options, own).await,
    }
}

/// Joins the state directory's daemon or starts one. One that was started is put in `own` at
/// once, so that the caller can release it even after cancelling this.
pub async fn join_or_start(
    state: &StateDir,
    options: &PrivateOptions,
    own: &mut Option<PrivateDaemon>,
) -> Result<Client> {
    let attempts = async {
        let (mut lost, mut announced) = (0, false);
        while lost < LOCK_ATTEMPTS {
            if let Some(client) = state.running().await {
                if client.probe("readyz").await {
                    return Ok(client);
                }
                if !std::mem::replace(&mut announced, true) {
                    console::say(format!("waiting for the daemon at {} to be ready", client.url()));
                }
            } else if let Some(url) =
                own.insert(PrivateDaemon::spawn(state, options)?).url().await?
            {
                return state.client(&url);
            } else {
                *own = None;
                lost += 1;
            }
            sleep(POLL).await;
        }
        bail!("another daemon holds {} but does not answer", state.path.display())
    };
    timeout(START_LIMIT, attempts).await.context("the daemon was not ready within an hour")?
}

impl PrivateDaemon {
    fn spawn(state: &StateDir, options: &PrivateOptions) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--private", "--state-dir"]).arg(&state.path);
        command.args(options.vmm.iter().flat_map(|vmm| ["--vmm", vmm.name()]));
        command.args(options.allow_private.iter().map(|host| format!("--allow-private={host}")));
        // In a group of its own it does not get the Ctrl-C that is meant for the command.
        command.process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a private daemon")?;
        let mut stderr = BufReader::new(child.stderr.take().context("the daemon has no stderr")?);
        let messages = tokio::spawn(async move {
            let mut line = Vec::new();
            while let Ok(1..) = (&mut stderr).take(MAX_MESSAGE).read_until(b'\n', &mut line).await {
                // It may quote a guest.
                let text = inert::output(line.trim_ascii_end(), false) + "\n";
                line.clear();
                // Reading goes on after a failed write, or the daemon would block.
                let _ = console::write_raw(rustix::stdio::stderr(), text.into()).await;
            }
        });
        Ok(Self { child, messages })
    }

    /// `None` if another daemon has the state directory.
    async fn url(&mut self) -> Result<Option<String>> {
        let stdout = self.child.stdout.take().context("the daemon has no stdout")?;
        let mut line = String::new();
        BufReader::new(stdout.take(4096)).read_line(&mut line).await?;
        if line.ends_with('\n') {
            return Ok(Some(line.trim().to_owned()));
        }
        match timeout(EXIT_WAIT, self.child.wait()).await {
            Ok(Ok(status)) if status.code() == Some(LOST_RACE) => Ok(None),
            Ok(Ok(status)) => bail!("the private daemon did not start ({status})"),
            _ => bail!("the private daemon did not start"),
        }
    }

    /// Lets the daemon exit, and waits briefly for that and for its last messages.
    pub async fn release(mut self) {
        drop(self.child.stdin.take());
        if timeout(EXIT_WAIT, self.child.wait()).await.is_ok() {
            let _ = timeout(POLL, self.messages).await;
        }
    }
}
