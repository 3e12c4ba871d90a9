//! The VMM alone: no jail, cgroup, API, record or listener, and no new clock, entropy or identity.
//!
//! This is the floor, so all that can be done before the VMM starts is done before the clock does.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use blastwall_daemon::config::VmmKind;
use blastwall_daemon::host::layout::{DataDir, Installation};
use blastwall_daemon::machine;
use blastwall_daemon::snapshot::{Manifest, sparse};
use blastwall_daemon::store::Store;
use blastwall_daemon::vmm::{self, file, firecracker, qemu};
use blastwall_protocol::guest::{Client, Ending, Program};
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::measure::Sample;
use crate::sys::{self, Namespace, TAP};

const PATIENCE: Duration = Duration::from_secs(180);
/// Finer than the runtime's timers, whose rounding would pad the floor.
const POLL: Duration = Duration::from_micros(300);
const API_SOCKET: &str = "api.sock";
const LOG: &str = "log";

pub struct Bare {
    pub manifest: Manifest,
    blobs: PathBuf,
    /// The daemon's own copy of the VMM.
    build: PathBuf,
    scratch: PathBuf,
    /// Holds the TAP that the snapshot's network device needs.
    namespace: Namespace,
}

impl Bare {
    /// Takes the snapshot of a daemon that has made just one.
    pub async fn new(state_dir: PathBuf, scratch: &Path) -> anyhow::Result<Self> {
        let state_dir = state_dir.canonicalize()?;
        let installation: Installation =
            serde_json::from_slice(&fs::read(state_dir.join("layout.json"))?)?;
        let data = DataDir(state_dir.join("data"));
        let store = Store::open(&data.database(), &installation.id).await?;
        let manifest = store.manifests().await?.pop().context("the daemon made no snapshot")?;
        Ok(Self {
            namespace: Namespace::with_tap()?,
            build: state_dir.join("vmm").join(&manifest.platform.vmm.digest),
            blobs: data.blobs(),
            scratch: scratch.into(),
            manifest,
        })
    }

    /// Times a restore and one command, from the VMM's spawning to the command's exit. With no
    /// command, it ends when the agent answers.
    pub async fn run(&self, argv: &[&str]) -> anyhow::Result<Sample> {
        let dir = self.furnish()?;
        let (mut vmm, began) = self.spawn(dir.path())?;
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(PATIENCE, self.drive(dir.path(), argv, began)) => outcome,
            status = vmm.wait() => {
                let log = fs::read_to_string(dir.path().join(LOG))?;
                bail!("the VMM ended ({}): {log}", status?)
            }
        };
        vmm.kill().await?;
        outcome.context("the guest did not answer in time")?
    }

    fn furnish(&self) -> anyhow::Result<TempDir> {
        let dir = TempDir::with_prefix_in("blastwall-bare.", &self.scratch)?;
        for (name, blob) in self.manifest.blobs() {
            let (from, to) = (self.blobs.join(&blob.id), dir.path().join(name));
            if name == file::DISK {
                sparse::copy(&from, &to)?;
            } else {
                symlink(from, to)?;
            }
        }
        Ok(dir)
    }

    fn spawn(&self, dir: &Path) -> anyhow::Result<(Child, Instant)> {
        let kind = self.manifest.platform.vmm.kind;
        let mut command = Command::new(self.build.join(kind.name()));
        command.env_clear().current_dir(dir).kill_on_drop(true);
        sys::in_own_session(&mut command);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(dir.join(LOG))?);
        match kind {
            VmmKind::Firecracker => command.args(["--api-sock", API_SOCKET, "--level", "Warning"]),
            VmmKind::Qemu => command
                .env("QEMU_MODULE_DIR", &self.build)
                .args(qemu::restore_args(self.manifest.shape))
                .arg("-netdev")
                .arg(format!("tap,id=net,ifname={TAP},script=no,downscript=no")),
        };
        let (began, vmm) = self.namespace.within(|| (Instant::now(), command.spawn()))?;
        Ok((vmm.context("cannot run the VMM")?, began))
    }

    async fn drive(&self, dir: &Path, argv: &[&str], began: Instant) -> anyhow::Result<Sample> {
        let build = &self.manifest.platform.vmm;
        match build.kind {
            VmmKind::Firecracker => {
                let socket = connect(dir.join(API_SOCKET)).await?;
                firecracker::Api::over(socket).await?.load_snapshot(build.version).await?;
            }
            VmmKind::Qemu => {
                let socket = connect(dir.join(qemu::STATE_SOCKET)).await?;
                qemu::load_state(socket, &dir.join(file::STATE)).await?;
            }
        }
        let loaded = began.elapsed();
        let (medium, socket) = (vmm::driver(build.kind).medium(), dir.join(file::AGENT_SOCKET));
        let agent =
            Client::connect(medium, move || Box::pin(connect(socket.clone())), PATIENCE).await?;
        let reached = began.elapsed();
        if argv.is_empty() {
            return Ok(Sample::of_steps(&[("load", loaded), ("connect", reached)]));
        }
        let program = Program::Argv(argv.iter().map(|&word| word.into()).collect());
        let ending = machine::run(&agent, &self.manifest.template.user, program).await;
        let done = began.elapsed();
        agent.close();
        let ending = ending?;
        ensure!(ending == Ending::Exited { code: 0 }, "the command failed: {ending:?}");
        Ok(Sample::of_steps(&[("load", loaded), ("connect", reached), ("exec", done)]))
    }
}

/// Waits for the VMM to listen. The caller sets the deadline.
async fn connect(socket: PathBuf) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(&socket).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                std::thread::sleep(POLL);
                tokio::task::yield_now().await;
            }
            outcome => return outcome,
        }
    }
}
