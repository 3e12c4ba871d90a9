//! The daemon that root's `run` starts when no other serves the state directory.
//! It is never killed from here, since other runs may be using it: it exits by itself once its
//! stdin has closed and its sandboxes have ended.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::connection::StateDir;
use crate::console;
use crate::options::Vmm;

/// The exit code of a daemon that found the state directory locked.
const LOST_RACE: i32 = 75;
/// A first start builds the base template.
pub const START_LIMIT: Duration = Duration::from_secs(3600);
const EXIT_WAIT: Duration = Duration::from_secs(5);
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

pub struct PrivateDaemon {
    child: Child,
    messages: JoinHandle<()>,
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
        let mut stderr = child.stderr.take().context("the daemon has no stderr")?;
        let messages = tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
                // Reading goes on after a failed write, or the daemon would block.
                let bytes = buffer[..length].to_vec().into();
                let _ = console::write_raw(rustix::stdio::stderr(), bytes).await;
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
