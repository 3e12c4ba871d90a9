//! A machine is a VM with its host resources, all named by the machine's id.
//!
//! A machine is handed out only after its agent has confirmed the clock, fresh entropy and, for a
//! clone, a new identity. Its egress is closed until its gate is opened.

mod account;
mod capture;
mod console;
mod foreground;
mod layers;
mod rates;
mod slot;
mod start;
mod turns;

pub use capture::{Capture, Keep};
#[doc(hidden)]
pub use console::explain as explain_console;
pub use foreground::{Busy, Foreground};
pub use rates::{Past, can_limit_cpu};
pub use start::{Adopted, Boot, Disk, Restore};
pub use turns::for_tenant;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use blastwall_protocol::guest::{self, Client, Control, Ending, Frame, Program, Reply, Request};
use blastwall_protocol::rest::{EndReason, ViolationKind};
use tokio_util::task::TaskTracker;

use self::slot::{Slot, Spares};
use self::turns::Turns;
use crate::config;
use crate::config::VmmKind;
use crate::egress::Session;
use crate::helper::{self, Helper, Name};
use crate::id::Id;
use crate::snapshot::{Blobs, Flats, Manifest, Platform, sparse};
use crate::store::{NodeRecord, Phase, RECORD_VERSION};
use crate::vmm::{self, Driver};

/// How long a starting guest may take over any one step. Emulated ones on a busy host need it.
const START_PATIENCE: Duration = Duration::from_secs(180);

/// For a command whose pid nobody waits for. A short one then costs the guest one packet, not two.
pub const LINGER_MS: u64 = 100;

/// Makes and removes this host's machines.
pub struct Machines {
    pub platform: Platform,
    pub blobs: Arc<Blobs>,
    pub flats: Flats,
    pub foreground: Foreground,
    pub helper: Helper,
    dir: PathBuf,
    /// The digests of the VMM builds in the state directory.
    pub builds: HashSet<String>,
    hosts: HashMap<&'static str, String>,
    diffs_work: bool,
    spares: Spares,
    starting: Turns,
    teardowns: TaskTracker,
}

pub struct Machine {
    slot: Slot,
    pub agent: Client,
}

/// Why a machine stopped by itself.
pub struct Halt {
    pub reason: EndReason,
    pub detail: String,
    pub violation: Option<ViolationKind>,
}

impl Machines {
    pub fn new(
        helper: Helper,
        blobs: Arc<Blobs>,
        dir: PathBuf,
        platform: Platform,
        builds: Vec<String>,
    ) -> anyhow::Result<Arc<Self>> {
        let kinds = [VmmKind::Firecracker, VmmKind::Qemu];
        Ok(Arc::new(Self {
            // A disk too full to try must not keep the daemon from starting.
            diffs_work: sparse::holes_are_exact(&dir).unwrap_or(false),
            hosts: kinds.map(|kind| (kind.name(), Platform::host_for(kind))).into(),
            builds: builds.into_iter().collect(),
            flats: Flats::default(),
            foreground: Foreground::default(),
            spares: Spares::default(),
            starting: Turns::new(crate::host::cores() * 2),
            teardowns: TaskTracker::new(),
            platform,
            blobs,
            helper,
            dir,
        }))
    }

    /// Why this host cannot restore the snapshot's memory, if it cannot. A guest that carries on
    /// keeps the VMM that it has. A new one gets the kind that is configured.
    pub fn obstacle(&self, manifest: &Manifest, kind: Restore) -> Option<String> {
        let Platform { vmm, host } = &manifest.platform;
        let here = &self.hosts[vmm.kind.name()];
        if manifest.memory_lost.is_some() {
            manifest.memory_lost.clone()
        } else if vmm.kind != self.platform.vmm.kind && kind == Restore::Clone {
            let (then, now) = (vmm.kind.name(), self.platform.vmm.kind.name());
            Some(format!("its memory was saved by {then}, and this host runs {now}"))
        } else if host != here {
            Some(format!("its memory was saved on {host}, and this host has {here}"))
        } else if !self.builds.contains(&vmm.digest) {
            Some(format!("the build of {} that saved its memory is gone", vmm.kind.name()))
        } else {
            None
        }
    }

    /// This host as a node that has just started.
    pub fn describe(&self, settings: &config::Cluster, address: String) -> NodeRecord {
        NodeRecord {
            version: RECORD_VERSION,
            name: settings.name(),
            address,
            release: env!("CARGO_PKG_VERSION").into(),
            lease_seconds: settings.lease_seconds,
            phase: Phase::Starting,
            vmm: self.platform.vmm.kind,
            hosts: self.hosts.iter().map(|(kind, host)| ((*kind).into(), host.clone())).collect(),
            builds: self.builds.iter().cloned().collect(),
            admin_key: String::new(),
            vacancy: Default::default(),
        }
    }

    /// Removes every machine that was not adopted and every VMM build not in `builds`. The disks
    /// of `kept` machines stay.
    pub async fn sweep(&self, kept: &HashSet<Id>, builds: HashSet<String>) -> anyhow::Result<()> {
        let builds = builds.iter().chain([&self.platform.vmm.digest]).map(|build| Name::new(build));
        let request = helper::Request::Sweep { builds: builds.collect::<Result<_, _>>()? };
        let [] = self.helper.call(request, None).await?;
        for entry in std::fs::read_dir(&self.dir)? {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if id.is_some_and(|id| !kept.contains(&id)) {
                tokio::fs::remove_dir_all(entry.path()).await?;
            }
        }
        Ok(())
    }

    /// Stops every VMM with all its threads, or lets them run again. It needs none of them to answer.
    pub async fn fence(&self, fenced: bool) -> anyhow::Result<()> {
        self.helper.call(helper::Request::Fence { fenced }, None).await.map(|[]| ())
    }

    /// Removes the spare slots, and waits for the teardowns under way.
    pub async fn shut_down(&self) {
        self.spares.close().await;
        self.teardowns.close();
        self.teardowns.wait().await;
    }
}

impl Machine {
    pub fn id(&self) -> Id {
        self.slot.jail.id
    }

    pub fn build(&self) -> &crate::snapshot::VmmBuild {
        &self.slot.jail.build
    }

    pub fn open_gate(&self, session: Arc<Session>) {
        if let Some(gate) = &self.slot.gate {
            gate.open(session);
        }
    }

    /// Ends its connections, and serves no more. Only an adoption gives it a new gate.
    pub fn remove_gate(&mut self) {
        self.slot.gate = None;
    }

    pub fn driver(&self) -> &'static dyn Driver {
        vmm::driver(self.slot.jail.build.kind)
    }

    /// Resolves when the guest has stopped for good, or has broken the agent's protocol.
    pub async fn halted(&self) -> Halt {
        let link_lost = async {
            let error = self.agent.closed().await;
            // If the VMM is on its way out, that is the better explanation.
            tokio::time::sleep(Duration::from_secs(1)).await;
            Halt {
                reason: EndReason::AgentUnresponsive,
                detail: format!("the link to the agent failed: {error}"),
                violation: (error.kind() == std::io::ErrorKind::InvalidData)
                    .then_some(ViolationKind::AgentProtocol),
            }
        };
        tokio::select! {
            biased;
            halt = self.slot.halted() => halt,
            halt = link_lost => halt,
        }
    }

    /// Kills the VMM and removes all that the machine had. Dropping it does so in the background.
    pub async fn destroy(self) {
        self.agent.close();
        self.slot.destroy().await;
    }

    /// Makes a request that has one answer, under the deadline of a start.
    pub async fn ask(&self, request: &Request) -> anyhow::Result<Reply> {
        match self.slot.supervise(async { Ok(self.agent.call(request).await?) }).await? {
            Reply::Failed(failure) => Err(failure.into()),
            reply => Ok(reply),
        }
    }

    async fn tell(&self, request: &Request) -> anyhow::Result<()> {
        ensure!(
            self.ask(request).await? == Reply::Done,
            "the agent gave an answer that does not fit"
        );
        Ok(())
    }

    /// Corrects the guest's clock until a request has been quick enough to trust.
    pub async fn set_clock(&self) -> anyhow::Result<()> {
        for _ in 0..3 {
            let sent = tokio::time::Instant::now();
            self.tell(&Request::SetClock { unix_nanos: unix_nanos() }).await?;
            if sent.elapsed() < CLOCK_TOLERANCE {
                break;
            }
        }
        Ok(())
    }

    /// Runs one of the daemon's own commands to its end, and drops its output.
    pub async fn run(&self, user: &str, program: Program) -> anyhow::Result<Ending> {
        self.slot.supervise(run(&self.agent, user, program)).await
    }

    /// Makes the machine's copy of its disk as durable as the snapshot that it came from.
    pub async fn flush_disk(&self) -> anyhow::Result<()> {
        let disk = self.slot.jail.dir.join(vmm::file::DISK);
        let flush = move || {
            disk.ancestors().take(3).try_for_each(|path| std::fs::File::open(path)?.sync_all())
        };
        tokio::task::spawn_blocking(flush).await?.context("cannot flush the disk")
    }

    pub async fn grow_disk(&self, disk_mib: u32) -> anyhow::Result<()> {
        let (jail, bytes) = (&self.slot.jail, u64::from(disk_mib) << 20);
        let disk = std::fs::File::options().write(true).open(jail.dir.join(vmm::file::DISK))?;
        if disk.metadata()?.len() >= bytes {
            return Ok(());
        }
        disk.set_len(bytes)?;
        self.driver().disk_grown(jail, bytes).await?;
        self.tell(&Request::GrowDisk { bytes }).await.context("cannot grow the disk")
    }
}

/// The most that the guest's clock may be behind when a machine is handed out.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

fn unix_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// Runs a command through an agent to its end, and drops its output.
pub async fn run(agent: &Client, user: &str, program: Program) -> anyhow::Result<Ending> {
    let spawn = guest::Spawn {
        id: Id::generate().to_string(),
        program,
        env: Default::default(),
        cwd: None,
        user: user.into(),
        open_stdin: false,
        terminal: None,
        timeout_ms: None,
        kill_leftovers: false,
        linger_ms: LINGER_MS,
        rules: Vec::new(),
    };
    let mut channel = agent.open(&Request::Spawn(spawn.into())).await?;
    let mut offsets = [0; 2];
    loop {
        match channel.recv().await? {
            Frame::Message(Reply::Exited(exit)) => {
                channel.send(&Control::Release).await?;
                return Ok(exit.ending);
            }
            Frame::Message(Reply::Failed(failure)) => return Err(failure.into()),
            Frame::Output { stream, offset, data } => {
                offsets[stream as usize] = offset.saturating_add(data.len() as u64);
                let [stdout_offset, stderr_offset] = offsets;
                channel.send(&Control::Ack { stdout_offset, stderr_offset }).await?;
            }
            _ => {}
        }
    }
}

/// The pause before background work that failed is tried again.
pub fn back_off(last: Duration) -> Duration {
    (last * 2).clamp(Duration::from_millis(250), Duration::from_secs(30))
}
