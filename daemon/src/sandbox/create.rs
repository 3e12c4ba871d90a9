//! Creates sandboxes.
//!
//! The record is written once, when the machine is ready. Until then the machine is nobody's, and
//! the next daemon removes such machines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use blastwall_protocol::rest::{self, StartedFrom, State};
use chrono::Utc;

use super::owner::deadline_after;
use super::{Caller, Error, Idempotency, Result, Service, check, view};
use crate::egress::Layer;
use crate::id::Id;
use crate::machine::Machine;
use crate::metrics::{METRICS, label};
use crate::pool::{Fresh, Room};
use crate::snapshot::Pinned;
use crate::store::{MachineRecord, RECORD_VERSION, SandboxRecord, Settings};
use crate::{fault, limits, template};

/// A sandbox that has all it needs but a record.
pub(super) struct Newborn {
    pub id: Id,
    pub tenant: String,
    pub settings: Settings,
    pub layer: Arc<Layer>,
    pub room: Room,
    pub machine: Machine,
    pub origin: Pinned,
    pub started_from: StartedFrom,
    pub disk_mib: u32,
}

impl Service {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreateSandbox,
        once: Option<Idempotency>,
    ) -> Result<rest::Sandbox> {
        let (began, config) = (Instant::now(), &self.config);
        let settings = Settings {
            ttl_seconds: check::seconds(
                "ttl_seconds",
                request.ttl_seconds.unwrap_or(Some(config.defaults.ttl_seconds)),
            )?,
            on_expiry: request.on_expiry.unwrap_or_default(),
            idle_pause_seconds: check::seconds("idle_pause_seconds", request.idle_pause_seconds)?,
            env: request.env,
            labels: request.labels,
            policy: request.policy.unwrap_or_default(),
        };
        check::env(&settings.env)?;
        check::labels(&settings.labels)?;
        let layer = self.egress.compile(&settings.policy)?;
        let wait = self.wait(request.wait_seconds)?;
        let shape = config.shape(request.vcpus, request.memory_mib).map_err(Error::Invalid)?;
        let disk_mib = config
            .shapes
            .check_disk(request.disk_mib.unwrap_or(config.defaults.disk_mib))
            .map_err(Error::Invalid)?;
        let name = request.template.as_deref().unwrap_or(template::BASE);
        let variant = self.templates.variant(name, shape, disk_mib).ok_or_else(|| {
            Error::TemplateNotFound {
                name: check::excerpt(name),
                known: self.templates.names().join(", "),
            }
        })?;

        let reserved = self.reserve(caller, once, 1).await?;
        let id = reserved.ids[0];
        if reserved.repeated && self.store.sandbox_exists(id).await? {
            return self.inspect(caller, &id.to_string()).await;
        }
        let room = self.admit(shape.memory_mib, wait).await?;
        let (this, tenant) = (self.clone(), caller.tenant.clone());
        self.detach(async move {
            let (_busy, _reserved) = (this.machines.foreground.busy(), reserved);
            let (Fresh { machine, snapshot: origin }, started_from) =
                this.pool.take(&variant).await?;
            if disk_mib > origin.disk_mib() {
                machine.grow_disk(disk_mib).await?;
            }
            let newborn = Newborn {
                id,
                tenant,
                settings,
                layer,
                room,
                machine,
                origin,
                started_from,
                disk_mib,
            };
            let sandbox = this.register(newborn).await?;
            METRICS.create_seconds.observe(began.elapsed().as_secs_f64());
            Ok(sandbox)
        })
        .await
    }

    pub(super) fn wait(&self, wait_seconds: Option<u64>) -> Result<Duration> {
        let most = limits::WAIT_SECONDS;
        check::require(wait_seconds.is_none_or(|wait| wait <= most), || {
            format!("`wait_seconds` must be from 0 to {most}")
        })?;
        Ok(Duration::from_secs(wait_seconds.unwrap_or(self.config.capacity.wait_seconds)))
    }

    pub(super) async fn admit(&self, memory_mib: u32, wait: Duration) -> Result<Room> {
        let room = self.closing.run_until_cancelled(self.capacity.admit(memory_mib, wait)).await;
        Ok(room.ok_or(Error::ShuttingDown)??)
    }

    pub(super) async fn register(self: &Arc<Self>, newborn: Newborn) -> Result<rest::Sandbox> {
        let Newborn { id, tenant, settings, layer, room, machine, origin, started_from, disk_mib } =
            newborn;
        let record = SandboxRecord {
            version: RECORD_VERSION,
            id,
            tenant,
            epoch: 1,
            generation: Id::generate(),
            state: State::Running,
            machine: Some(MachineRecord { id: machine.id(), vmm: machine.build().clone() }),
            origin: Some((*origin).clone()),
            template: origin.template.name.clone(),
            snapshot_id: None,
            isolation: machine.driver().isolation(),
            started_from,
            boot_reason: None,
            shape: origin.shape,
            disk_mib,
            created_at: Utc::now(),
            deadline: deadline_after(settings.ttl_seconds),
            settings,
            ended: None,
        };
        let (mut owner, mailbox) = self.assemble(record.clone(), origin, layer)?;
        fault::step("create.claimed").map_err(anyhow::Error::from)?;
        self.store.save_sandbox(&record, &[]).await?;
        fault::step("create.recorded").ok();
        owner.install(machine, room);
        self.enrol(&owner.sandbox);
        tokio::spawn(owner.run(mailbox));
        METRICS.creates.with_label_values(&[&label(started_from)]).inc();
        tracing::info!(sandbox = %id, started_from = label(started_from), "created");
        Ok(view::sandbox(&record))
    }
}
