//! Takes up what the last daemon left: adopts the sandboxes in the store, and removes all else.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use blastwall_protocol::rest::{EndReason, EventKind, OnExpiry, State};
use chrono::Utc;

use super::owner::Owner;
use super::quota::Room;
use super::state::settle;
use super::{Error, Result, Service, approval, process};
use crate::id::Id;
use crate::machine::{Adopted, back_off};
use crate::store::SandboxRecord;

impl Service {
    /// Returns once every sandbox can be found. Requests to one wait until its guest has answered.
    pub async fn recover(self: &Arc<Self>) -> anyhow::Result<()> {
        self.check_operators_rates()?;
        if self.cluster.is_some() {
            self.feed.start_after(self.store.last_change().await?);
        }
        self.load_tenants().await?;
        let (mut machines, mut owners) = (HashSet::new(), Vec::new());
        self.store.all_secrets().await?.into_iter().for_each(|record| self.secrets.put(record));
        let mut approvals = HashMap::<_, Vec<_>>::new();
        for record in self.store.approvals_in_effect(None).await? {
            approvals.entry(record.sandbox_id).or_default().push(record);
        }
        let manifests = self.store.manifests().await?;
        let mut builds: HashSet<_> =
            manifests.into_iter().map(|manifest| manifest.platform.vmm.digest).collect();
        let (mut live, mut shelved) = (self.store.live_sandboxes().await?, Vec::new());
        if self.cluster.is_some() {
            // Any node's snapshot may need any build, and a paused sandbox's files may be in the bucket alone.
            builds.clone_from(&self.machines.builds);
            shelved.extend(live.extract_if(.., |record| record.machine.is_none()).map(|it| it.id));
            self.reset_shares(&live).await?;
        }
        for mut record in live {
            let Some(origin) = record.origin.clone() else { continue };
            let policy =
                self.compile_or_close(&format!("sandbox {}", record.id), &record.settings.policy);
            let mut adopted = None;
            if let Some(machine) = &record.machine {
                machines.insert(machine.id);
                builds.insert(machine.vmm.digest.clone());
                adopted = self.machines.adopt(machine.id, &machine.vmm).await?;
                if adopted.is_some() {
                    self.audit.meter_adopted(&record);
                }
            }
            let state = settle(record.state, false);
            let rates = record.settings.rates.within(self.config.capacity.max_rates);
            let changed = (state, rates) != (record.state, record.settings.rates);
            (record.state, record.settings.rates) = (state, rates);
            let _journal = self.journals.take_up(&record).await?;
            let (owner, mailbox) =
                self.assemble(record, self.machines.blobs.hold(origin), policy)?;
            owners.push((owner, mailbox, adopted, changed));
        }
        self.journals.complete_ended().await?;
        self.machines.sweep(&machines, builds).await?;
        for (mut owner, mailbox, adopted, changed) in owners {
            process::take_up(self, &owner.sandbox).await?;
            self.enrol(&owner.sandbox);
            let record = owner.record();
            owner.count_storage(&record);
            approval::take_up(&owner.sandbox, approvals.remove(&record.id).unwrap_or_default())
                .await;
            if changed {
                owner.announce(record.state).await;
            }
            // One whose VMM has gone gives its share back at once.
            let adopted = adopted.zip(
                record.machine.is_some().then(|| self.occupy(&owner.sandbox.account, &record)),
            );
            let lost = record.machine.filter(|_| adopted.is_none());
            let mut salvaged = match &lost {
                Some(machine) => owner.salvage(machine.id).await,
                None => Ok(false),
            };
            // An outage must not keep this node from its other sandboxes.
            if !salvaged.as_ref().is_err_and(Error::is_outage) {
                salvaged = Ok(salvaged
                    .with_context(|| format!("cannot save the disk of sandbox {}", record.id))?);
            }
            tokio::spawn(async move {
                let mut pause = Duration::ZERO;
                while let (Err(error), Some(machine)) = (&salvaged, &lost) {
                    tracing::warn!(sandbox = %record.id, "cannot save its disk yet: {error}");
                    pause = back_off(pause);
                    tokio::time::sleep(pause).await;
                    salvaged = owner.salvage(machine.id).await;
                }
                if let Some((adopted, room)) = adopted {
                    owner.reconnect(adopted, room).await;
                } else if matches!(salvaged, Ok(true))
                    && let Err(error) = owner.wake(None).await
                {
                    tracing::warn!(sandbox = %record.id, "it stays paused, since it cannot be booted now: {error}");
                }
                // The last daemon may have died between a violation and its pause.
                if let Some(kind) = record.paused_for.filter(|_| owner.running.is_some()) {
                    owner.detain(kind).await;
                }
                owner.run(mailbox).await;
            });
        }
        for id in shelved {
            approvals.remove(&id);
            tokio::spawn(self.clone().receive_for_sure(id));
        }
        for left_by_ended in approvals.into_values().flatten() {
            approval::withdraw_stored(self, left_by_ended).await;
        }
        self.watch_memory();
        let this = self.clone();
        self.audit.meter_storage(move || this.storage_by_tenant());
        Ok(())
    }
}

impl Owner {
    async fn reconnect(&mut self, adopted: Adopted, room: Room) {
        match adopted.reconnect().await {
            Ok(machine) => {
                let limited = self.limit(&machine).await;
                self.install(machine, room);
                if let Err(error) = limited {
                    self.stop_unlimited(error).await;
                }
            }
            Err(error) => {
                self.end_for(EndReason::AgentUnresponsive, Some(format!("{error:#}"))).await
            }
        }
    }

    /// For a sandbox whose VMM went while no daemon ran, as in a reboot. It becomes a paused one
    /// with a disk and no memory, so that its files are safe before anything is tried with them.
    /// Says whether it should now be resumed. An error leaves the disk for the next start.
    async fn salvage(&mut self, machine: Id) -> Result<bool> {
        let record = self.record();
        let expired = record.deadline.due(None).is_some_and(|due| due <= Utc::now());
        if expired && record.settings.on_expiry == OnExpiry::Destroy {
            self.end_for(EndReason::Expired, None).await;
        } else if matches!(self.service.machines.disk_of(machine).try_exists(), Ok(false)) {
            let detail = "its VMM and its disk went while no daemon ran";
            self.end_for(EndReason::VmmCrashed, Some(detail.into())).await;
        } else {
            self.keep_disk(machine, record).await?;
        }
        if let Err(error) = self.service.machines.remove(machine).await {
            tracing::warn!(%machine, "cannot remove a machine; the next start will: {error:#}");
        }
        Ok(!expired && self.record().state == State::Paused)
    }

    async fn keep_disk(&mut self, machine: Id, before: SandboxRecord) -> Result<()> {
        let why = "its VMM went while no daemon ran, as when the host restarts";
        let snapshot = self
            .service
            .machines
            .salvage(machine, &self.origin, why, self.sandbox.egress.names())
            .await?;
        let (service, bytes) = (self.service.clone(), snapshot.space_bytes);
        service.charge_past_quota(&self.sandbox.account, before.id, bytes).await?;
        service.keep_paused(before.id, &snapshot).await?;
        let deadline = before.deadline.stopped(before.settings.ttl_seconds, Utc::now());
        let (origin, generation) = (Some((*snapshot).clone()), Id::generate());
        self.commit(
            SandboxRecord {
                state: State::Paused,
                machine: None,
                origin,
                generation,
                deadline,
                ..before
            },
            &[],
        )
        .await?;
        self.origin = service.at_rest(&snapshot);
        self.sandbox.processes.replace(format!("the sandbox lost its memory: {why}")).await;
        self.sandbox.journal.record(EventKind::Paused { reason: None });
        Ok(())
    }
}
