//! Gets a machine from a sandbox's snapshot: restored where this host can, and otherwise booted
//! from the snapshot's disk, which keeps the files and says why it lost the processes.

use blastwall_protocol::guest::{Reply, Request};
use blastwall_protocol::rest::StartedFrom;
use chrono::Utc;

use super::{Error, Result, Service};
use crate::id::Id;
use crate::machine::{Boot, Disk, Machine, Restore};
use crate::snapshot::Pinned;
use crate::store::{MachineRecord, ProcessRecord, RECORD_VERSION, SandboxRecord};
use crate::template::{Fault, startup};

/// The agent keeps no more than this many.
const MAX_INHERITED: usize = 512;

#[derive(Clone)]
pub struct Source {
    pub snapshot: Pinned,
    /// Describes the processes in it.
    pub processes: Vec<ProcessRecord>,
}

pub struct Revived {
    pub machine: Machine,
    pub origin: Pinned,
    pub started_from: StartedFrom,
    pub boot_reason: Option<String>,
}

impl Service {
    pub(super) async fn revive(
        &self,
        source: &Source,
        kind: Restore,
        boot: bool,
    ) -> Result<Revived> {
        let (_busy, origin) = (self.machines.foreground.busy(), source.snapshot.clone());
        let asked = || boot.then(|| "a boot was asked for".to_owned());
        let boot_reason = self.machines.obstacle(&origin, kind).or_else(asked);
        if boot_reason.is_none() {
            self.fetch(origin.blobs().collect()).await?;
            // `after_clone` has no network, and must not wait for one.
            let opens_soon =
                kind == Restore::Resume || origin.template.commands.after_clone.is_none();
            let machine = self.machines.restore(&origin, kind, opens_soon).await?;
            if kind == Restore::Clone {
                startup::after_clone(&machine, &origin.template, None).await?;
            }
            machine.flush_disk().await?;
            return Ok(Revived {
                machine,
                origin,
                started_from: StartedFrom::Restore,
                boot_reason,
            });
        }
        self.fetch(origin.guest.blobs().into_iter().chain([("disk", &origin.disk)]).collect())
            .await?;
        self.machines.blobs.verify([("disk", &origin.disk)]).map_err(Error::Damaged)?;
        let disk = Disk::CopyOf(self.machines.blobs.path(&origin.disk));
        let boot = Boot {
            guest: &origin.guest,
            shape: origin.shape,
            disk,
            trusted_pem: &self.templates.trusted_pem,
        };
        let machine = self.machines.boot(boot).await?;
        let restarted = async {
            startup::start(&machine, &origin.template, None).await?;
            match kind {
                Restore::Clone => startup::after_clone(&machine, &origin.template, None).await,
                Restore::Resume => Ok(()),
            }
        };
        // A boot is the last way to a sandbox's files, so a server that fails must not bar it.
        let boot_reason = match restarted.await {
            Ok(()) => boot_reason,
            Err(Fault::Template(why)) => boot_reason.map(|reason| format!("{reason}; then {why}")),
            Err(fault) => return Err(fault.into()),
        };
        machine.flush_disk().await?;
        Ok(Revived { machine, origin, started_from: StartedFrom::Boot, boot_reason })
    }
}

impl Revived {
    /// Makes the record name this machine. With `replaced`, its earlier processes are no more.
    pub fn describe(&self, record: &mut SandboxRecord, replaced: bool) {
        record.epoch += 1;
        record.paused_for = None;
        record.machine =
            Some(MachineRecord { id: self.machine.id(), vmm: self.machine.build().clone() });
        record.origin = Some((*self.origin).clone());
        record.isolation = self.machine.driver().isolation();
        record.started_from = self.started_from;
        record.deadline = record.deadline.started(Utc::now());
        if replaced {
            record.generation = Id::generate();
            record.boot_reason = self.boot_reason.clone();
        }
    }

    /// New records for the processes that run on in a clone. The agent says which those are.
    pub async fn inherit(
        &self,
        described: &[ProcessRecord],
        generation: Id,
    ) -> Result<Vec<ProcessRecord>> {
        if described.is_empty() || self.boot_reason.is_some() {
            return Ok(Vec::new());
        }
        let Reply::Processes(mut running) = self.machine.ask(&Request::ListProcesses).await? else {
            return Err(Error::GuestMisbehaved);
        };
        running.truncate(MAX_INHERITED);
        let inherit = |record: &ProcessRecord| {
            let pid = running.iter().find(|process| process.id == record.agent_id)?.pid;
            let (id, version) = (Id::generate(), RECORD_VERSION);
            Some(ProcessRecord {
                version,
                id,
                generation,
                pid,
                output_bytes: [0, 0],
                exit: None,
                ..record.clone()
            })
        };
        Ok(described.iter().filter_map(inherit).collect())
    }
}
