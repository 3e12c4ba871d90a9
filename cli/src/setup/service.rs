//! Starts the daemon so that it outlives `setup`, and shows its progress until it is ready.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

use super::settings::Settings;
use super::{run_tool, unit};
use crate::connection::{StateDir, UserConfig};
use crate::console::say;
use crate::failure::hinted;
use crate::private_daemon::START_LIMIT;

const UNIT: &str = "blastwall.service";
const POLL: Duration = Duration::from_millis(250);

enum Service {
    /// It was running already.
    Found,
    Systemd {
        journal: Option<tokio::process::Child>,
    },
    Detached {
        child: std::process::Child,
        log: File,
    },
}

pub async fn start(config: &Path, settings: &Settings) -> Result<UserConfig> {
    let state = StateDir { path: settings.state_dir.clone(), api_key: None };
    let mut service = match state.running().await {
        Some(client) => {
            let (url, port) = (client.url(), settings.listen.port());
            if port != 0
                && !settings.tls
                && reqwest::Url::parse(url)?.port_or_known_default() != Some(port)
            {
                return Err(hinted(
                    format!("another daemon, at {url}, is using {}", state.path.display()),
                    "stop it, or let the `blastwall run` that started it finish",
                ));
            }
            Service::Found
        }
        None if Path::new("/run/systemd/system").exists() => Service::systemd(config)?,
        None => Service::detached(config, &state.path).context("cannot start the daemon")?,
    };
    let deadline = Instant::now() + START_LIMIT;
    loop {
        let client = state.running().await;
        if !service.is_alive(client.is_some())? {
            // Its last words may still be on their way through the journal.
            sleep(POLL).await;
            return Err(stopped_early());
        }
        if let Some(client) = client
            && client.probe("readyz").await
        {
            say(format!("The daemon is running at {}. {}", client.url(), service.how_to_stop()));
            return Ok(UserConfig {
                url: Some(client.url().to_owned()),
                api_key: Some(state.key()?),
            });
        }
        ensure!(Instant::now() < deadline, "the daemon was not ready within an hour");
        sleep(POLL).await;
    }
}

impl Service {
    fn systemd(config: &Path) -> Result<Self> {
        unit::install(config)?;
        run_tool(Command::new("systemctl").arg("daemon-reload"))?;
        let journal = tokio::process::Command::new("journalctl")
            .args(["--follow", "--since=now", "--output=cat", "--unit", UNIT])
            .stdout(io::stderr())
            .kill_on_drop(true)
            .spawn();
        if run_tool(Command::new("systemctl").args(["enable", "--now", UNIT])).is_err() {
            // Its last words may still be on their way through the journal.
            std::thread::sleep(POLL);
            return Err(stopped_early());
        }
        say(format!("Enabled and started {UNIT}"));
        Ok(Self::Systemd { journal: journal.ok() })
    }

    fn detached(config: &Path, state_dir: &Path) -> Result<Self> {
        fs::create_dir_all(state_dir)?;
        let path = state_dir.join("daemon.log");
        let output = File::options().create(true).append(true).mode(0o600).open(&path)?;
        let mut log = File::open(&path)?;
        log.seek(io::SeekFrom::End(0))?;
        // A child is no group leader, so `setsid` becomes the daemon without forking.
        let mut command = Command::new("setsid");
        command.arg(std::env::current_exe()?).args(["serve", "--config"]).arg(config);
        command.current_dir("/").stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let child = command.spawn().context("cannot run setsid")?;
        say(format!("Started the daemon as process {}, logging to {}", child.id(), path.display()));
        Ok(Self::Detached { child, log })
    }

    /// Also shows what the daemon has logged since the last call.
    fn is_alive(&mut self, answers: bool) -> Result<bool> {
        match self {
            Self::Found => Ok(answers),
            Self::Systemd { .. } => unit_is_active(),
            Self::Detached { child, log } => {
                let alive = child.try_wait()?.is_none();
                io::copy(log, &mut io::stderr())?;
                Ok(alive)
            }
        }
    }

    fn how_to_stop(self) -> String {
        let by_systemd = "To stop it: sudo systemctl disable --now blastwall".to_owned();
        match self {
            Self::Systemd { journal } => {
                drop(journal);
                by_systemd
            }
            Self::Detached { child, .. } => format!("To stop it: sudo kill {}", child.id()),
            Self::Found if unit::exists() => by_systemd,
            Self::Found => "To stop it, send SIGTERM to its `blastwall serve` process.".to_owned(),
        }
    }
}

fn stopped_early() -> anyhow::Error {
    hinted(
        "the daemon stopped before it was ready",
        "`blastwall doctor` checks this host and gives the fix for each problem",
    )
}

fn unit_is_active() -> Result<bool> {
    Ok(Command::new("systemctl").args(["is-active", "--quiet", UNIT]).status()?.success())
}
