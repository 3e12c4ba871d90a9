//! Admission: a sandbox needs a share of its tenant's quota, and then room on the host.

mod meter;
mod shared;
mod slots;
mod storage;

pub use meter::Meter;
pub use slots::{Slot, Slots};

use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use self::meter::Share;
use super::tenants::Tenant;
use super::{Error, Result, Service, check};
use crate::cluster::Held;
use crate::config::Shape;
use crate::id::Id;
use crate::store::{DEFAULT_TENANT, SandboxRecord};
use crate::{limits, pool};

/// All that a running sandbox holds.
pub struct Room {
    _share: Share,
    _host: pool::Room,
    shared: Option<Held>,
}

impl Room {
    /// As dropping it, but other nodes can use its share once this returns.
    pub async fn release(mut self) {
        let shared = self.shared.take();
        drop(self);
        if let Some(shared) = shared {
            shared.release().await;
        }
    }
}

/// How long to queue. The time spent on the quota counts towards both.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    quota: Duration,
    host: Duration,
}

impl Service {
    /// Only a request that asks for it queues for quota.
    pub(super) fn wait(&self, wait_seconds: Option<u64>) -> Result<Wait> {
        let most = limits::WAIT_SECONDS;
        check::require(wait_seconds.is_none_or(|wait| wait <= most), || {
            format!("`wait_seconds` must be from 0 to {most}")
        })?;
        let or = |default| Duration::from_secs(wait_seconds.unwrap_or(default));
        Ok(Wait { quota: or(0), host: or(self.current().capacity.wait_seconds) })
    }

    pub(super) async fn admit(
        &self,
        tenant: &Tenant,
        sandbox: Id,
        (shape, disk_mib): (Shape, u32),
        wait: Wait,
    ) -> Result<Room> {
        let (terms, began) = (tenant.terms(), Instant::now());
        terms.need_active()?;
        if self.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        // Asking the database is not queueing, so the first try comes before the queue.
        let first = match self.share_in_cluster(tenant, (sandbox, shape), Duration::ZERO).await {
            Err(Error::QuotaInUse(_)) if !wait.quota.is_zero() => None,
            first => Some(first?),
        };
        let mut room = std::pin::pin!(async {
            let shared = match first {
                Some(shared) => shared,
                None => self.share_in_cluster(tenant, (sandbox, shape), wait.quota).await?,
            };
            let _share = match shared {
                Some(_) => tenant.meter.occupy(sandbox, shape),
                None => tenant.meter.take(sandbox, shape, wait.quota).await?,
            };
            let left = wait.host.saturating_sub(Duration::from_secs(began.elapsed().as_secs()));
            let size = pool::Size { memory_mib: shape.memory_mib, disk_mib };
            Ok(Room {
                _share,
                shared,
                _host: self.pool.capacity.admit(&tenant.name, size, left).await?,
            })
        });
        if let Some(outcome) = room.as_mut().now_or_never() {
            return outcome;
        }
        let most = self.queue_length(tenant);
        let _place = tenant.queued.take(most.into()).ok_or_else(|| {
            Error::TooMany(format!("a tenant may have {most} requests waiting for quota or room"))
        })?;
        tokio::select! {
            biased;
            () = self.closing.cancelled() => Err(Error::ShuttingDown),
            () = terms.stopped.cancelled() => Err(Error::TenantSuspended),
            outcome = room => outcome,
        }
    }

    /// For the machine that a build boots, which is no sandbox and takes as much as one.
    /// `on_wait` is called if it has to queue. It queues for as long as any request may, since a
    /// run that waits for its image would otherwise fail for a quota that is only busy.
    pub async fn admit_build(
        &self,
        tenant: &str,
        build: Id,
        shape: Shape,
        on_wait: impl FnOnce(),
    ) -> Result<Room> {
        let (tenant, wait) = (self.tenants.get(tenant)?, self.wait(Some(limits::WAIT_SECONDS))?);
        let size = (shape, self.config.defaults.disk_mib);
        let mut room = std::pin::pin!(self.admit(&tenant, build, size, wait));
        if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(250), room.as_mut()).await {
            return outcome;
        }
        on_wait();
        room.await
    }

    /// The operator's own tenant, which is often the only one, may fill the host's queue.
    fn queue_length(&self, tenant: &Tenant) -> u32 {
        let hosts = self.config.capacity.queue;
        match tenant.name.as_str() {
            DEFAULT_TENANT => limits::TENANT_QUEUE.saturating_add(hosts),
            _ => limits::TENANT_QUEUE.min(hosts / 2).max(1),
        }
    }

    /// For a sandbox that already runs: it stays even if the limits have been lowered under it.
    pub(super) fn occupy(&self, tenant: &Tenant, record: &SandboxRecord) -> Room {
        let _share = tenant.meter.occupy(record.id, record.shape);
        let size = pool::Size { memory_mib: record.shape.memory_mib, disk_mib: record.disk_mib };
        let shared = self.cluster.as_ref().map(|cluster| cluster.hold(record.id, async { true }));
        Room { _share, shared, _host: self.pool.capacity.occupy(size) }
    }
}
