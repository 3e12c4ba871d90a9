//! Tenants: the terms that the operator has set for each, and what each has in use.

mod follow;
mod manage;
mod obey;
mod removal;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use blastwall_protocol::rest::{self, QuotaUse, TenantState};
use governor::{DefaultDirectRateLimiter, RateLimiter};
use parking_lot::RwLock;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::policy::Ceiling;
use super::quota::{Meter, Slot, Slots};
use super::{Caller, Error, Result, Scope, Service, check};
use crate::limits;
use crate::store::{Tally, TenantRecord};

/// Half of the host's, so that slow command lines hold up only their own tenant.
const JUDGES: usize = 2;

#[derive(Clone, Default)]
pub struct Tenants(Arc<RwLock<BTreeMap<String, Arc<Tenant>>>>);

/// A later tenant of the same name is another one of these.
pub struct Tenant {
    pub name: String,
    terms: RwLock<Arc<Terms>>,
    pub meter: Meter,
    requests: Slots,
    connections: Slots,
    pub queued: Slots,
    /// Its commands that rules are being applied to.
    pub judges: Arc<Semaphore>,
    /// Counts the idempotency keys that it has sent.
    pub reservations: AtomicU32,
    pub deleted: CancellationToken,
}

pub struct Terms {
    pub record: TenantRecord,
    pub ceiling: Option<Arc<Ceiling>>,
    rate: Option<DefaultDirectRateLimiter>,
    /// Cancelled once the tenant is not active. Resuming it makes a new one.
    pub stopped: CancellationToken,
}

impl Tenants {
    pub fn get(&self, name: &str) -> Result<Arc<Tenant>> {
        self.0.read().get(name).cloned().ok_or_else(|| Error::TenantNotFound(check::excerpt(name)))
    }

    pub fn undeleted(&self, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self.get(name)?;
        if tenant.deleted.is_cancelled() { Err(Error::TenantDeleting) } else { Ok(tenant) }
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.0.read().values().cloned().collect()
    }

    fn add(&self, record: TenantRecord, ceiling: Option<Arc<Ceiling>>) -> Arc<Tenant> {
        let mut all = self.0.write();
        if let Some(same) = all.get(&record.name).filter(|it| it.terms().record.id == record.id) {
            return same.clone();
        }
        let blank = Terms::new(record.clone(), None, CancellationToken::new());
        let tenant = Arc::new(Tenant {
            name: record.name.clone(),
            terms: RwLock::new(Arc::new(blank)),
            meter: Meter::default(),
            requests: Slots::default(),
            connections: Slots::default(),
            queued: Slots::default(),
            judges: Arc::new(Semaphore::new(JUDGES)),
            reservations: AtomicU32::new(0),
            deleted: CancellationToken::new(),
        });
        tenant.set_terms(record, ceiling);
        all.insert(tenant.name.clone(), tenant.clone());
        tenant
    }
}

impl Tenant {
    pub fn terms(&self) -> Arc<Terms> {
        self.terms.read().clone()
    }

    fn set_terms(&self, record: TenantRecord, ceiling: Option<Arc<Ceiling>>) {
        let mut terms = self.terms.write();
        let stopped = match terms.record.state {
            TenantState::Active => terms.stopped.clone(),
            _ => CancellationToken::new(),
        };
        if record.state == TenantState::Deleting {
            self.deleted.cancel();
        }
        if record.state != TenantState::Active {
            stopped.cancel();
        }
        self.meter.set_quota(record.quota);
        *terms = Arc::new(Terms::new(record, ceiling, stopped));
    }

    /// For a connection to a guest's port, which can outlast its request, or need no key.
    pub fn admit_connection(&self) -> Result<Slot> {
        let most = self.terms().most_open();
        self.connections.take(most).ok_or_else(|| {
            Error::Quota(format!(
                "the tenant's quota of `open_requests` allows {most} connections to guests' ports"
            ))
        })
    }
}

impl Terms {
    fn new(
        record: TenantRecord,
        ceiling: Option<Arc<Ceiling>>,
        stopped: CancellationToken,
    ) -> Self {
        let per_second = record.quota.requests_per_second;
        let per_second = per_second.and_then(|rate| NonZeroU32::new(rate.try_into().ok()?));
        let rate = per_second.map(|rate| RateLimiter::direct(governor::Quota::per_second(rate)));
        Self { record, ceiling, rate, stopped }
    }

    pub fn is_active(&self) -> bool {
        self.record.state == TenantState::Active
    }

    pub fn need_active(&self) -> Result<()> {
        if self.is_active() { Ok(()) } else { Err(Error::TenantSuspended) }
    }

    fn most_open(&self) -> u64 {
        self.record.quota.open_requests.unwrap_or(limits::OPEN_REQUESTS)
    }
}

impl Service {
    async fn show_tenant(&self, tenant: &Tenant) -> Result<rest::Tenant> {
        let TenantRecord { name, state, quota, policy, default_policy, created_at, .. } =
            tenant.terms().record.clone();
        let Tally { sandboxes, vcpus, memory_mib, stored_bytes } = self.tally(tenant).await?;
        let (storage_mib, open_requests) =
            (stored_bytes.div_ceil(1 << 20), tenant.requests.taken());
        let used = QuotaUse { sandboxes, vcpus, memory_mib, storage_mib, open_requests };
        Ok(rest::Tenant { name, state, quota, used, policy, default_policy, created_at })
    }

    /// Counts a request for as long as the slot is held. An operator's are never refused, so that
    /// a flood cannot lock out the one who could stop it.
    pub fn admit_request(&self, caller: &Caller) -> Result<Option<Slot>> {
        caller.check()?;
        if caller.has(Scope::Operator) {
            return Ok(None);
        }
        let tenant = self.tenants.get(&caller.tenant)?;
        let terms = tenant.terms();
        if terms.rate.as_ref().is_some_and(|rate| rate.check().is_err()) {
            return Err(Error::RateLimited(terms.record.quota.requests_per_second.unwrap_or(0)));
        }
        let most = terms.most_open();
        tenant.requests.take(most).map(Some).ok_or_else(|| {
            Error::Quota(format!("the tenant's quota of `open_requests` is {most}, all in use"))
        })
    }
}
