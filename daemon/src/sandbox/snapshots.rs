//! Snapshots that outlive their sandbox, and rolling back to one.

use std::sync::Arc;

use blastwall_protocol::rest::{self, EventKind, Page, State};
use chrono::Utc;

use super::owner::Owner;
use super::policy::check_processes;
use super::quota::Room;
use super::revive::Source;
use super::state::Request;
use super::tenants::Tenant;
use super::{Caller, Error, Idempotency, Result, Scope, Service, check, process, view};
use crate::fault;
use crate::id::Id;
use crate::machine::{Capture, Keep, Restore};
use crate::snapshot::Pinned;
use crate::store::{Paging, RECORD_VERSION, Settings, SnapshotRecord};

impl Service {
    pub async fn snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::CreateSnapshot,
        once: Option<Idempotency>,
    ) -> Result<rest::Snapshot> {
        caller.need_within(Scope::Sandboxes)?;
        let rest::CreateSnapshot { name, protected, labels } = request;
        name.as_deref().map_or(Ok(()), |name| check::name("name", name))?;
        check::labels(&labels)?;
        let found = self.control(caller, id).await?;
        let reserved = self.reserve_here(caller, once, 1).await?;
        let (id, tenant) = (reserved.ids[0], caller.tenant.clone());
        if reserved.repeated
            && let Some(record) = self.store.snapshot(&tenant, &id.to_string()).await?
        {
            return Ok(self.show_snapshot(record));
        }
        if let Some(name) = &name
            && self.store.snapshot(&tenant, name).await?.is_some()
        {
            return Err(Error::SnapshotNameTaken(name.clone()));
        }
        let (this, sandbox) = (self.clone(), found.live()?);
        self.need_storage(&sandbox.account, 1).await?;
        let internal = caller.work.is_some() && name.is_none();
        self.detach(async move {
            let _reserved = reserved;
            let Settings { env, ceilings, .. } = sandbox.record.borrow().settings.clone();
            let Source { snapshot, processes } =
                sandbox.ask(|owner| Box::pin(owner.source(Keep::Running))).await?;
            let (version, sandbox_id, created_at, manifest) =
                (RECORD_VERSION, sandbox.id, Utc::now(), (*snapshot).clone());
            let record = SnapshotRecord {
                version,
                id,
                tenant,
                name,
                sandbox_id,
                protected,
                labels,
                created_at,
                manifest,
                env,
                processes,
                internal,
                ceilings,
            };
            this.keep(snapshot.blobs().collect()).await?;
            this.add_snapshot(&sandbox.account, &record).await?;
            fault::step("snapshot.recorded").ok();
            Ok(this.show_snapshot(record))
        })
        .await
    }

    async fn add_snapshot(&self, tenant: &Tenant, record: &SnapshotRecord) -> Result<()> {
        let _turn = self.turn_for("snapshots", &tenant.name).await;
        if tenant.deleted.is_cancelled() {
            return Err(Error::TenantDeleting);
        }
        self.charge(tenant, record.id, self.machines.blobs.space(&record.manifest)).await?;
        let refusal = match self.store.add_snapshot(record).await {
            Ok(true) => return Ok(()),
            Ok(false) => Error::SnapshotNameTaken(record.name.clone().unwrap_or_default()),
            Err(error) => error.into(),
        };
        self.release_storage(record.id).await.ok();
        Err(refusal)
    }

    pub(super) async fn find_snapshot(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<SnapshotRecord> {
        let record = self.store.snapshot(&caller.tenant, reference).await?;
        let is_visible = |record: &SnapshotRecord| {
            caller.sees(record.sandbox_id) && (!record.internal || caller.work.is_some())
        };
        record.filter(is_visible).ok_or_else(|| Error::SnapshotNotFound(check::excerpt(reference)))
    }

    /// A cache's snapshots are kept in order by whichever run or build comes by.
    async fn snapshot_to_change(&self, caller: &Caller, reference: &str) -> Result<Id> {
        let record = self.find_snapshot(caller, reference).await?;
        if !record.internal {
            caller.need_ceilings_in(&record.ceilings)?;
        }
        Ok(record.id)
    }

    pub(super) fn source_of(&self, record: SnapshotRecord) -> Source {
        Source { snapshot: self.machines.blobs.hold(record.manifest), processes: record.processes }
    }

    fn show_snapshot(&self, record: SnapshotRecord) -> rest::Snapshot {
        let size_bytes = self.machines.blobs.space(&record.manifest);
        let boot_reason = self.machines.obstacle(&record.manifest, Restore::Clone);
        view::snapshot(record, size_bytes, boot_reason)
    }

    pub async fn inspect_snapshot(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<rest::Snapshot> {
        caller.need_within(Scope::Read)?;
        Ok(self.show_snapshot(self.find_snapshot(caller, reference).await?))
    }

    pub async fn list_snapshots(
        &self,
        caller: &Caller,
        sandbox: Option<Id>,
        paging: Paging,
    ) -> Result<Page<rest::Snapshot>> {
        caller.need_within(Scope::Read)?;
        let sandbox = sandbox.or(caller.sandbox);
        let mut records =
            self.store.snapshots(&caller.tenant, sandbox, view::one_more(paging)).await?;
        records.retain(|record| caller.sees(record.sandbox_id));
        Ok(view::page(records, paging, |record| record.id, |record| self.show_snapshot(record)))
    }

    pub async fn update_snapshot(
        &self,
        caller: &Caller,
        reference: &str,
        change: rest::UpdateSnapshot,
    ) -> Result<rest::Snapshot> {
        caller.need_within(Scope::Sandboxes)?;
        change.labels.as_ref().map_or(Ok(()), check::labels)?;
        let id = self.snapshot_to_change(caller, reference).await?;
        let changed = self.store.change_snapshot(id, |record| {
            record.protected = change.protected.unwrap_or(record.protected);
            if let Some(labels) = change.labels {
                record.labels = labels;
            }
        });
        Ok(self.show_snapshot(changed.await?.ok_or_else(|| Error::SnapshotNotFound(id.into()))?))
    }

    /// Sandboxes that came from it keep what they need of it.
    pub async fn delete_snapshot(&self, caller: &Caller, reference: &str) -> Result<()> {
        caller.need_within(Scope::Sandboxes)?;
        let id = self.snapshot_to_change(caller, reference).await?;
        let (store, tenant) = (self.store.clone(), self.tenants.get(&caller.tenant)?);
        // Apart from the request, whose end must not come between the two. Runs also delete
        // theirs while the daemon shuts down, when `detach` refuses.
        let deleted = tokio::spawn(async move {
            let deleted = store.delete_snapshot(id).await?;
            if deleted {
                tenant.meter.record(id, 0);
            }
            anyhow::Ok(deleted)
        });
        if !deleted.await.map_err(anyhow::Error::from)?? {
            self.find_snapshot(caller, &id.to_string()).await?;
            return Err(Error::SnapshotProtected);
        }
        self.machines.blobs.unpinned.notify_one();
        Ok(())
    }

    pub async fn roll_back(
        &self,
        caller: &Caller,
        id: &str,
        request: rest::Rollback,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Sandboxes)?;
        let sandbox = self.live(caller, id).await?;
        let record = self.find_snapshot(caller, &request.snapshot_id).await?;
        check_processes(&sandbox.record.borrow().settings.ceilings, &record)?;
        let (snapshot_id, taken_from, source) =
            (record.id, record.sandbox_id, self.source_of(record));
        if taken_from != sandbox.id {
            caller.need_secrets_of(&sandbox.record.borrow().settings.policy)?;
        }
        let room = sandbox.queue_for_room(self.wait(None)?).await?;
        self.change(caller, id, move |owner| {
            Box::pin(owner.roll_back(snapshot_id, taken_from, source, room))
        })
        .await
    }
}

impl Owner {
    /// The sandbox as it is now. A paused one is already a snapshot, and is not woken.
    pub async fn source(&mut self, keep: Keep) -> Result<Source> {
        self.admit(Request::Update)?;
        if self.running.is_none() {
            return Ok(Source {
                snapshot: self.held_origin(),
                processes: self.sandbox.processes.records(),
            });
        }
        // Those from before and after together cover every process that the frozen guest had.
        let witness = self.sandbox.processes.witness();
        let _awake = self.sandbox.activity.hold();
        let snapshot = self.capture(keep).await;
        self.watch();
        Ok(Source { snapshot: snapshot?, processes: witness.records() })
    }

    pub(super) async fn capture(&self, keep: Keep) -> Result<Pinned> {
        let (origin, egress) = (&self.origin, &self.sandbox.egress);
        let restored = self.record().started_from != rest::StartedFrom::Boot;
        let capture = Capture {
            template: &origin.template,
            guest: &origin.guest,
            shape: origin.shape,
            base: restored.then_some(origin),
            keep,
            names: &|| egress.names(),
        };
        Ok(self.service.machines.capture(self.machine()?, capture).await?)
    }

    /// The old machine runs on until the record names the new one.
    async fn roll_back(
        &mut self,
        snapshot_id: Id,
        taken_from: Id,
        source: Source,
        room: Option<Room>,
    ) -> Result<()> {
        self.admit(Request::Update)?;
        let (service, sandbox, mut record) =
            (self.service.clone(), self.sandbox.clone(), self.record());
        check::require(source.snapshot.shape == record.shape, || {
            "`snapshot_id`: its vCPUs or memory differ from this sandbox's; create a sandbox from it instead".into()
        })?;
        let new_room = match &self.running {
            Some(_) => None,
            None => Some(self.room(room).await?),
        };
        let kind = if taken_from == sandbox.id { Restore::Resume } else { Restore::Clone };
        let revived = service.revive(&source, kind, false).await?;
        self.limit(&revived.machine).await?;
        revived.describe(&mut record, true);
        if new_room.is_some() {
            sandbox.account.terms().begin_run(&mut record);
        }
        (record.state, record.snapshot_id) = (State::Running, Some(snapshot_id));
        (record.template, record.disk_mib) =
            (source.snapshot.template.name.clone(), source.snapshot.disk_mib());
        let inherited = revived.inherit(&source.processes, record.generation).await?;
        fault::step("rollback.restored").map_err(anyhow::Error::from)?;

        sandbox.measure().await;
        let names = sandbox.egress.names();
        let foreign_names = !names.starts_with(&source.snapshot.names);
        if foreign_names {
            sandbox.egress.replace_names(&source.snapshot.names).map_err(anyhow::Error::from)?;
        }
        if let Err(error) = self.commit(record, &inherited).await {
            if foreign_names {
                sandbox.egress.replace_names(&names).map_err(anyhow::Error::from)?;
            }
            return Err(error);
        }
        fault::step("rollback.recorded").ok();
        self.origin = revived.origin;
        sandbox.agent.send_replace(None);
        sandbox.processes.replace("the sandbox was rolled back".into()).await;
        sandbox.journal.runs_image_of(&self.record());
        sandbox.journal.record(EventKind::RolledBack { snapshot_id: snapshot_id.into() });
        let old_room = self.running.take().map(|running| {
            running.machine.agent.close();
            running.room
        });
        if let Some(room) = new_room.or(old_room) {
            self.install(revived.machine, room);
        }
        process::inherit(&service, &sandbox, inherited);
        Ok(())
    }
}
