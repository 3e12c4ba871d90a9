//! Creates sandboxes, from a template or a snapshot.
//!
//! The record is written once, when the machine is ready. Until then the machine is nobody's, and
//! the next daemon removes such machines.

use std::sync::Arc;
use std::time::Instant;

use blastwall_protocol::rest::{self, CreateSandbox, Policy, State};
use chrono::Utc;

use super::idempotency::Reserved;
use super::policy::{Compiled, check_interpreter, check_processes};
use super::quota::Room;
use super::revive::{Revived, Source};
use super::{
    Caller, Error, Header, Idempotency, Notes, Result, Scope, Service, check, process, upkeep, view,
};
use crate::config::Shape;
use crate::fault;
use crate::id::Id;
use crate::machine::{Past, Restore, for_tenant};
use crate::metrics::{METRICS, label};
use crate::pool::Fresh;
use crate::store::{Deadline, ProcessRecord, RECORD_VERSION, SandboxRecord, Settings};
use crate::template::{Variant, starts_interpreter};

/// A sandbox that has all it needs but a record.
pub(super) struct Newborn {
    pub id: Id,
    pub tenant: String,
    pub settings: Settings,
    pub policy: Compiled,
    pub room: Room,
    pub revived: Revived,
    pub disk_mib: u32,
    pub snapshot_id: Option<Id>,
    pub reserved: Arc<Reserved>,
}

enum Origin {
    Template(Variant),
    Snapshot(Id, Source),
}

/// What a front end can give a sandbox beyond the request.
#[derive(Default)]
pub struct Extras {
    pub notes: Notes,
    pub headers: Vec<Header>,
}

impl Service {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateSandbox,
        once: Option<Idempotency>,
    ) -> Result<rest::Sandbox> {
        self.create_with(caller, request, Extras::default(), once).await
    }

    /// The policy of its tenant's sandboxes that name none.
    pub fn default_policy(&self, caller: &Caller) -> Result<Policy> {
        let default = self.tenants.get(&caller.tenant)?.terms().record.default_policy.clone();
        // A run's sandbox is closed until a step's policy opens it.
        Ok(default.filter(|_| caller.work.is_none()).unwrap_or_default())
    }

    pub async fn create_with(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: CreateSandbox,
        extras: Extras,
        once: Option<Idempotency>,
    ) -> Result<rest::Sandbox> {
        caller.need(Scope::Sandboxes)?;
        self.refuse_if_draining(caller)?;
        let began = Instant::now();
        let chosen =
            self.chosen_policy(caller, request.policy.take(), request.policy_name.as_deref());
        let account = self.tenants.get(&caller.tenant)?;
        let chosen = chosen.await?.map_or_else(|| self.default_policy(caller), Ok)?;
        let mut settings = self.settings(caller, &request, extras, chosen)?;
        let policy = self.compile(&settings.policy)?;
        let wait = self.wait(request.wait_seconds)?;
        let reserved = self.reserve(caller, once, 1).await?;
        let id = reserved.ids[0];
        if let Some(sandbox) = self.made_before(caller, &reserved, id).await? {
            return Ok(sandbox);
        }
        self.authorise(caller, &settings.policy, &Policy::default())?;
        account.terms().check_ttl(caller, request.ttl_seconds, None)?;
        // Pauses that nobody asked for can exceed the storage quota. This keeps that bounded.
        self.need_storage(&account, 0).await?;
        let (origin, shape, disk_mib) = match &request.snapshot_id {
            None => {
                let (variant, shape, disk_mib) = self.template_origin(caller, &request).await?;
                (Origin::Template(variant), shape, disk_mib)
            }
            Some(reference) => {
                self.snapshot_origin(caller, reference, &request, &mut settings).await?
            }
        };
        let template = match &origin {
            Origin::Template(variant) => &variant.template.info,
            Origin::Snapshot(_, source) => &source.snapshot.template,
        };
        if starts_interpreter(template) {
            let stack = self.stack(&account, &settings.ceilings, policy.clone());
            check_interpreter(template, &account, &stack, &settings.policy).await?;
        }
        let room = self.admit(&account, id, (shape, disk_mib), wait).await?;
        // Again, since the key or a secret may have gone, or a drain begun, while it queued.
        caller.check()?;
        self.refuse_if_draining(caller)?;
        self.authorise(caller, &settings.policy, &Policy::default())?;
        let (this, tenant, boot) = (self.clone(), caller.tenant.clone(), request.boot);
        self.detach(async move {
            let (_busy, reserved) = (this.machines.foreground.busy(), Arc::new(reserved));
            let (revived, snapshot_id, processes) = match origin {
                Origin::Template(variant) => {
                    let (Fresh { machine, snapshot }, started_from) =
                        for_tenant(tenant.clone(), this.pool.take(&variant)).await?;
                    (
                        Revived { machine, origin: snapshot, started_from, boot_reason: None },
                        None,
                        Vec::new(),
                    )
                }
                Origin::Snapshot(id, source) => {
                    let revived = this.revive(&source, Restore::Clone, boot);
                    (for_tenant(tenant.clone(), revived).await?, Some(id), source.processes)
                }
            };
            if disk_mib > revived.origin.disk_mib() {
                revived.machine.grow_disk(disk_mib).await?;
            }
            let past = if snapshot_id.is_some() { Past::Unknown } else { Past::NoStricter };
            revived.machine.limit(settings.rates, past).await?;
            let newborn = Newborn {
                id,
                tenant,
                settings,
                policy,
                room,
                revived,
                disk_mib,
                snapshot_id,
                reserved,
            };
            let sandbox = this.register(newborn, &processes).await?;
            METRICS.create_seconds.observe(began.elapsed().as_secs_f64());
            Ok(sandbox)
        })
        .await
    }

    fn settings(
        &self,
        caller: &Caller,
        request: &CreateSandbox,
        extras: Extras,
        policy: Policy,
    ) -> Result<Settings> {
        check::env(&request.env)?;
        check::labels(&request.labels)?;
        let ttl_seconds = request.ttl_seconds.unwrap_or(Some(self.current().defaults.ttl_seconds));
        Ok(Settings {
            ttl_seconds: check::seconds("ttl_seconds", ttl_seconds)?,
            on_expiry: request.on_expiry.unwrap_or_default(),
            idle_pause_seconds: check::seconds("idle_pause_seconds", request.idle_pause_seconds)?,
            env: request.env.clone(),
            labels: request.labels.clone(),
            policy,
            ceilings: caller.ceilings.to_vec(),
            work: caller.work,
            rates: self.rates(request.rates)?,
            notes: extras.notes,
            headers: self.seal_headers(&caller.tenant, extras.headers)?,
        })
    }

    /// The snapshot gives the size and the variables. It gives no policy: that is never implied.
    async fn snapshot_origin(
        &self,
        caller: &Caller,
        reference: &str,
        request: &CreateSandbox,
        settings: &mut Settings,
    ) -> Result<(Origin, Shape, u32)> {
        check::require(request.template.is_none(), || {
            "give either `template` or `snapshot_id`".into()
        })?;
        let record = self.find_snapshot(caller, reference).await?;
        if !request.boot {
            check_processes(&settings.ceilings, &record)?;
        }
        let (shape, least_disk) = (record.manifest.shape, record.manifest.disk_mib());
        for (field, asked, fixed) in [
            ("vcpus", request.vcpus, shape.vcpus),
            ("memory_mib", request.memory_mib, shape.memory_mib),
        ] {
            check::require(asked.is_none_or(|asked| asked == fixed), || {
                format!("`{field}` cannot differ from the snapshot's {fixed}")
            })?;
        }
        let disk_mib = request
            .disk_mib
            .map_or(Ok(least_disk), |mib| self.config.shapes.check_disk(mib))
            .map_err(Error::Invalid)?;
        check::require(disk_mib >= least_disk, || {
            format!("`disk_mib` cannot be below the snapshot's {least_disk}")
        })?;
        settings.env = record.env.clone().into_iter().chain(request.env.clone()).collect();
        check::env(&settings.env)?;
        Ok((Origin::Snapshot(record.id, self.source_of(record)), shape, disk_mib))
    }

    /// The sandbox that an earlier request with the same idempotency key made, if it did.
    pub(super) async fn made_before(
        &self,
        caller: &Caller,
        reserved: &Reserved,
        id: Id,
    ) -> Result<Option<rest::Sandbox>> {
        if !reserved.repeated || !self.store.sandbox_exists(id).await? {
            return Ok(None);
        }
        Ok(Some(view::sandbox(&self.record_of(caller, &id.to_string()).await?)))
    }

    /// `processes` describes those that the machine's snapshot may hold.
    pub(super) async fn register(
        self: &Arc<Self>,
        newborn: Newborn,
        processes: &[ProcessRecord],
    ) -> Result<rest::Sandbox> {
        let Newborn {
            id,
            tenant,
            settings,
            policy,
            room,
            revived,
            disk_mib,
            snapshot_id,
            reserved,
        } = newborn;
        let started_from = revived.started_from;
        let mut record = SandboxRecord {
            version: RECORD_VERSION,
            id,
            tenant,
            epoch: 0,
            generation: id,
            state: State::Running,
            machine: None,
            origin: None,
            template: revived.origin.template.name.clone(),
            snapshot_id,
            isolation: revived.machine.driver().isolation(),
            started_from,
            boot_reason: None,
            shape: revived.origin.shape,
            disk_mib,
            created_at: Utc::now(),
            deadline: Deadline::after(settings.ttl_seconds),
            settings,
            ended: None,
            paused_for: None,
            running_since: None,
        };
        revived.describe(&mut record, true);
        self.tenants.get(&record.tenant)?.terms().cap(&mut record);
        let inherited = revived.inherit(processes, record.generation).await?;
        let (mut owner, mailbox) = self.assemble(record.clone(), revived.origin, policy)?;
        fault::step("create.claimed").map_err(anyhow::Error::from)?;
        if let Err(error) = self.store.save_sandbox(&record, &inherited).await {
            // The write may have landed all the same.
            if self.store.take_back_sandbox(id).await.is_err() {
                let store = self.store.clone();
                tokio::spawn(async move {
                    // A repeat of the request must not make this id meanwhile.
                    let _reserved = reserved;
                    upkeep::persist(|| store.take_back_sandbox(id)).await;
                });
            }
            self.remove_directory(id).await.ok();
            return Err(error.into());
        }
        fault::step("create.recorded").ok();
        owner.sandbox.journal.created(&record);
        self.audit.meter(&record);
        process::inherit(self, &owner.sandbox, inherited);
        // Before its gate opens, so that no change of its tenant's ceiling can miss its traffic.
        self.enrol(&owner.sandbox);
        owner.install(revived.machine, room);
        tokio::spawn(owner.run(mailbox));
        METRICS.creates.with_label_values(&[&label(started_from)]).inc();
        tracing::info!(sandbox = %id, started_from = label(started_from), "created");
        Ok(view::sandbox(&record))
    }
}
