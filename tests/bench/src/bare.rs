//! The VMM alone: no jail, cgroup, API, record or listener, and no new clock, entropy or identity.
//!
//! This is the floor, so all that can be done before the VMM starts is done before the clock does.

use std::cell::RefCell;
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

use crate::series::Sample;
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
    /// Each holds the TAP that the snapshot's network device needs. They are used again, since the
    /// kernel's removing one would slow the next guest.
    namespaces: RefCell<Vec<Namespace>>,
}

/// All that one guest needs before its VMM starts.
pub struct Place<'a> {
    bare: &'a Bare,
    dir: TempDir,
    namespace: Namespace,
}

pub struct Guest<'a> {
    pub agent: Client,
    /// From the VMM's spawning.
    time: Sample,
    vmm: Child,
    place: Place<'a>,
}

impl Bare {
    /// Takes the daemon's snapshot of `base` with this much memory.
    pub async fn new(state_dir: PathBuf, scratch: &Path, memory_mib: u32) -> anyhow::Result<Self> {
        let state_dir = state_dir.canonicalize()?;
        let installation: Installation =
            serde_json::from_slice(&fs::read(state_dir.join("layout.json"))?)?;
        let data = DataDir(state_dir.join("data"));
        let store = Store::open(&data.database(), &installation.id).await?;
        let is_it = |it: &Manifest| it.shape.memory_mib == memory_mib && it.changes.is_empty();
        let manifest = store.manifests().await?.into_iter().find(is_it);
        let manifest = manifest.context("the daemon made no snapshot")?;
        Ok(Self {
            namespaces: RefCell::default(),
            build: state_dir.join("vmm").join(&manifest.platform.vmm.digest),
            blobs: data.blobs(),
            scratch: scratch.into(),
            manifest,
        })
    }

    /// Times a restore and one command, from the VMM's spawning to the command's exit. With no
    /// command, it ends when the agent answers.
    pub async fn run(&self, argv: &[&str]) -> anyhow::Result<Sample> {
        self.place()?.start(argv).await?.end().await
    }

    pub fn place(&self) -> anyhow::Result<Place<'_>> {
        let dir = TempDir::with_prefix_in("blastwall-bare.", &self.scratch)?;
        for (name, blob) in self.manifest.blobs() {
            let (from, to) = (self.blobs.join(&blob.id), dir.path().join(name));
            if name == file::DISK {
                sparse::copy(&from, &to)?;
            } else {
                symlink(from, to)?;
            }
        }
        let namespace = self.namespaces.borrow_mut().pop().map_or_else(Namespace::with_tap, Ok)?;
        Ok(Place { bare: self, dir, namespace })
    }

    fn spawn(&self, dir: &Path, namespace: &Namespace) -> anyhow::Result<(Child, Instant)> {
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
        let (began, vmm) = namespace.within(|| (Instant::now(), command.spawn()))?;
        Ok((vmm.context("cannot run the VMM")?, began))
    }

    async fn drive(
        &self,
        dir: &Path,
        argv: &[&str],
        began: Instant,
    ) -> anyhow::Result<(Client, Sample)> {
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
            return Ok((agent, Sample::of_steps(&[("load", loaded), ("connect", reached)])));
        }
        let program = Program::Argv(argv.iter().map(|&word| word.into()).collect());
        let ending = machine::run(&agent, &self.manifest.template.user, program).await?;
        let done = began.elapsed();
        ensure!(ending == Ending::Exited { code: 0 }, "the command failed: {ending:?}");
        Ok((agent, Sample::of_steps(&[("load", loaded), ("connect", reached), ("exec", done)])))
    }
}

impl<'a> Place<'a> {
    /// Restores the guest, and runs the command if there is one.
    pub async fn start(self, argv: &[&str]) -> anyhow::Result<Guest<'a>> {
        let dir = self.dir.path();
        let (mut vmm, began) = self.bare.spawn(dir, &self.namespace)?;
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(PATIENCE, self.bare.drive(dir, argv, began)) => outcome,
            status = vmm.wait() => {
                bail!("the VMM ended ({}): {}", status?, fs::read_to_string(dir.join(LOG))?)
            }
        };
        let (agent, time) = outcome.context("the guest did not answer in time")??;
        Ok(Guest { agent, time, vmm, place: self })
    }
}

impl Guest<'_> {
    pub fn dir(&self) -> &Path {
        self.place.dir.path()
    }

    pub async fn firecracker(&self) -> anyhow::Result<firecracker::Api> {
        firecracker::Api::over(connect(self.dir().join(API_SOCKET)).await?).await
    }

    /// Gives the time that its start took.
    pub async fn end(mut self) -> anyhow::Result<Sample> {
        self.agent.close();
        self.vmm.kill().await?;
        self.place.bare.namespaces.borrow_mut().push(self.place.namespace);
        Ok(self.time)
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
