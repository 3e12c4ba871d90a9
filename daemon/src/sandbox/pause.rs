//! Pausing a sandbox to disk, and resuming it.
//!
//! The record changes in one write, from naming a machine to naming a snapshot or back. Until that
//! write the old one is untouched, so a failure or a crash leaves the sandbox as it was.

use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{self, EventKind, PauseReason, State};
use chrono::{DateTime, Utc};

use super::owner::Owner;
use super::quota::Room;
use super::revive::{Revived, Source};
use super::state::{Request, settle};
use super::{Caller, Result, Scope, Service};
use crate::fault;
use crate::machine::{Keep, Restore};
use crate::snapshot::Pinned;
use crate::store::SandboxRecord;

/// How long a pause waits for uploads and downloads before it cuts them.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(30);
/// The same, when the host is running out of memory.
const URGENT_TRANSFER_PATIENCE: Duration = Duration::from_secs(2);

impl Service {
    /// An operator's pause, as for a drain, is not held to the storage quota.
    pub async fn pause(&self, caller: &Caller, id: &str) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Sandboxes)?;
        let within_quota = !caller.has(Scope::Operator);
        self.change(caller, id, move |owner| Box::pin(owner.pause_if(within_quota, None))).await
    }

    pub async fn resume(
        &self,
        caller: &Caller,
        id: &str,
        request: rest::ResumeSandbox,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Sandboxes)?;
        let wait = self.wait(request.wait_seconds)?;
        let room = self.live(caller, id).await?.queue_for_room(wait).await?;
        self.change(caller, id, move |owner| Box::pin(owner.resume(request.boot, room))).await
    }
}

impl Owner {
    /// For a pause that no tenant asked for. It exceeds the storage quota sooner than lose work.
    pub async fn pause(&mut self) -> Result<()> {
        self.pause_if(false, None).await
    }

    /// Says whether it was running. One that was paused already must not be woken for it later.
    pub async fn pause_for_memory(&mut self) -> Result<bool> {
        let was_running = self.running.is_some();
        self.pause_if(false, Some(PauseReason::HostMemory)).await.map(|()| was_running)
    }

    async fn pause_if(&mut self, within_quota: bool, reason: Option<PauseReason>) -> Result<()> {
        let Some(pausing) = self.admit(Request::Pause)? else { return Ok(()) };
        if within_quota {
            self.service.need_storage(&self.sandbox.account, 1).await?;
        }
        let (began, agent) = (Utc::now(), self.sandbox.agent.send_replace(None));
        self.announce(pausing).await;
        // A guest that is paused for a violation must not gain time by stalling a transfer.
        if self.sandbox.may_wake().is_ok() {
            let transfers = self.sandbox.activity.transfers_done();
            let patience = reason.map_or(TRANSFER_PATIENCE, |_| URGENT_TRANSFER_PATIENCE);
            tokio::time::timeout(patience, transfers).await.ok();
        }
        self.sandbox.measure().await;
        if let Err(error) = self.save_and_record(pausing, began, within_quota, reason).await {
            self.announce(settle(pausing, false)).await;
            self.sandbox.agent.send_replace(agent);
            self.watch();
            return Err(error);
        }
        fault::step("pause.recorded").ok();
        if let Some(running) = self.running.take() {
            running.machine.destroy().await;
            running.room.release().await;
        }
        tracing::info!(sandbox = %self.sandbox.id, "paused");
        Ok(())
    }

    async fn save_and_record(
        &mut self,
        pausing: State,
        began: DateTime<Utc>,
        within_quota: bool,
        reason: Option<PauseReason>,
    ) -> Result<()> {
        let snapshot = self.capture(Keep::Frozen).await?;
        let before = self.record();
        let record = SandboxRecord {
            state: settle(pausing, true),
            machine: None,
            origin: Some((*snapshot).clone()),
            deadline: before.deadline.stopped(before.settings.ttl_seconds, began),
            ..before
        };
        let recorded = async {
            let (service, account) = (&self.service, &self.sandbox.account);
            let bytes = service.machines.blobs.space(&snapshot);
            match within_quota {
                true => service.charge(account, record.id, bytes).await?,
                false => service.charge_past_quota(account, record.id, bytes).await?,
            }
            super::process::flush(service, &self.sandbox).await?;
            service.keep_paused(record.id, &snapshot).await?;
            fault::step("pause.captured").map_err(anyhow::Error::from)?;
            self.commit(record, &[]).await
        };
        if let Err(error) = recorded.await {
            self.machine()?.thaw().await?;
            return Err(error);
        }
        self.sandbox.journal.record(EventKind::Paused { reason });
        self.origin = self.service.at_rest(&snapshot);
        Ok(())
    }

    /// In a cluster, a paused sandbox does not itself keep its snapshot on this node.
    pub fn held_origin(&self) -> Pinned {
        self.service.machines.blobs.hold((*self.origin).clone())
    }

    /// Resumes for a request that needs the guest.
    pub async fn wake(&mut self, room: Option<Room>) -> Result<()> {
        self.sandbox.may_wake()?;
        self.resume(false, room).await
    }

    pub async fn resume(&mut self, boot: bool, room: Option<Room>) -> Result<()> {
        let Some(resuming) = self.admit(Request::Resume)? else { return Ok(()) };
        let service = Arc::clone(&self.service);
        let room = self.room(room).await?;
        self.announce(resuming).await;
        let resumed = async {
            let source = Source { snapshot: self.held_origin(), processes: Vec::new() };
            let revived = service.revive(&source, Restore::Resume, boot).await?;
            self.limit(&revived.machine).await?;
            let mut record = self.record();
            record.state = settle(resuming, true);
            let replaced = revived.boot_reason.is_some();
            revived.describe(&mut record, replaced);
            self.sandbox.account.terms().begin_run(&mut record);
            fault::step("resume.restored").map_err(anyhow::Error::from)?;
            self.commit(record, &[]).await.map(|()| (revived, replaced))
        };
        let (Revived { machine, origin, .. }, replaced) = match resumed.await {
            Ok(resumed) => resumed,
            Err(error) => {
                self.announce(settle(resuming, false)).await;
                return Err(error);
            }
        };
        fault::step("resume.recorded").ok();
        self.origin = origin;
        self.sandbox.journal.record(EventKind::Resumed);
        if replaced {
            self.sandbox.processes.replace("the sandbox was booted from its disk".into()).await;
        }
        self.install(machine, room);
        tracing::info!(sandbox = %self.sandbox.id, "resumed");
        Ok(())
    }
}
