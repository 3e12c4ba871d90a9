//! The operator's requests about tenants. Changes to one tenant take turns, and each reaches all
//! its sandboxes before it is answered.

use std::sync::Arc;

use blastwall_protocol::rest::{self, Page, Policy, Quota, TenantState};
use chrono::Utc;
use serde_json::json;

use super::Tenant;
use crate::limits;
use crate::sandbox::policy::Ceiling;
use crate::sandbox::{Caller, Error, Idempotency, Result, Scope, Service, check};
use crate::store::{DEFAULT_TENANT, TenantRecord};

/// Keeps every sum and conversion in range.
const LARGEST_QUOTA: u64 = 1_000_000_000;

impl Service {
    pub async fn create_tenant(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreateTenant,
        once: Option<Idempotency>,
    ) -> Result<rest::Tenant> {
        caller.need(Scope::Operator)?;
        let rest::CreateTenant { name, quota, policy, default_policy } = request;
        check::name("name", &name)?;
        // Or two tenants could pass for each other.
        check::require(name == name.to_ascii_lowercase(), || {
            "`name` must be in lower case".into()
        })?;
        check_quota(&quota)?;
        self.check_default_policy(default_policy.as_ref())?;
        let ceiling = policy.as_ref().map(|policy| self.compile_ceiling(policy)).transpose()?;
        let reserved = self.reserve(caller, once, 1).await?;
        let (this, turn) = (self.clone(), self.exclusive("tenant", &name).await?);
        match self.tenants.get(&name) {
            Ok(first) if first.terms().record.id == reserved.ids[0] => {
                return self.show_tenant(&first).await;
            }
            Ok(_) => return Err(Error::TenantExists(name)),
            Err(_) => {}
        }
        let record = TenantRecord {
            quota,
            policy,
            default_policy,
            ..TenantRecord::new(reserved.ids[0], name)
        };
        self.detach(async move {
            let _held = (reserved, turn);
            this.store.save_tenant(&record).await?;
            this.audit.note(&record.name, "tenant.created", &record.name, json!({}));
            let tenant = this.tenants.add(record, ceiling);
            this.spread().await;
            this.show_tenant(&tenant).await
        })
        .await
    }

    /// In the order of their names. The cursor is the last name of the page before.
    pub async fn list_tenants(
        &self,
        caller: &Caller,
        limit: u32,
        cursor: Option<String>,
    ) -> Result<Page<rest::Tenant>> {
        caller.need(Scope::Operator)?;
        let (all, after) = (self.tenants.all(), cursor.unwrap_or_default());
        let mut rest = all.iter().filter(|tenant| tenant.name > after);
        let mut items = Vec::new();
        for tenant in rest.by_ref().take(limit as usize) {
            items.push(self.show_tenant(tenant).await?);
        }
        let next_cursor = rest.next().and(items.last()).map(|last| last.name.clone());
        Ok(Page { items, next_cursor })
    }

    pub async fn inspect_tenant(&self, caller: &Caller, name: &str) -> Result<rest::Tenant> {
        caller.need(Scope::Operator)?;
        self.show_tenant(&*self.tenants.get(name)?).await
    }

    pub async fn own_tenant(&self, caller: &Caller) -> Result<rest::Tenant> {
        caller.need(Scope::Read)?;
        self.show_tenant(&*self.tenants.get(&caller.tenant)?).await
    }

    pub async fn update_tenant(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        change: rest::UpdateTenant,
    ) -> Result<rest::Tenant> {
        caller.need(Scope::Operator)?;
        check_quota(&change.quota.over(Quota::default()))?;
        self.check_default_policy(change.default_policy.as_ref().and_then(Option::as_ref))?;
        self.change_tenant(name, move |record| {
            record.quota = change.quota.over(record.quota);
            if let Some(policy) = change.policy {
                record.policy = policy;
            }
            if let Some(policy) = change.default_policy {
                record.default_policy = policy;
            }
        })
        .await
    }

    /// Safe to repeat, which tries again to pause a sandbox that could not be.
    pub async fn set_suspended(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        suspended: bool,
    ) -> Result<rest::Tenant> {
        caller.need(Scope::Operator)?;
        if suspended && name == DEFAULT_TENANT {
            return Err(Error::DefaultTenant);
        }
        self.change_tenant(name, move |record| {
            if record.state == TenantState::Suspended && !suspended {
                record.active_since = Utc::now();
            }
            record.state = if suspended { TenantState::Suspended } else { TenantState::Active };
        })
        .await
    }

    async fn change_tenant(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(&mut TenantRecord),
    ) -> Result<rest::Tenant> {
        let (this, turn) = (self.clone(), self.exclusive("tenant", name).await?);
        let tenant = self.tenants.undeleted(name)?;
        let before = tenant.terms();
        let (mut record, mut ceiling) = (before.record.clone(), before.ceiling.clone());
        change(&mut record);
        if record.policy != before.record.policy {
            ceiling =
                record.policy.as_ref().map(|policy| self.compile_ceiling(policy)).transpose()?;
            record.policy_since = Utc::now();
        }
        self.detach(async move {
            let _turn = turn;
            let detail = json!({"suspended": record.state == TenantState::Suspended});
            this.set_terms(&tenant, record, ceiling).await?;
            this.audit.note(&tenant.name, "tenant.updated", &tenant.name, detail);
            tokio::join!(this.impose_terms(&tenant), this.spread()).0?;
            this.show_tenant(&tenant).await
        })
        .await
    }

    pub(super) async fn set_terms(
        &self,
        tenant: &Tenant,
        record: TenantRecord,
        ceiling: Option<Arc<Ceiling>>,
    ) -> Result<()> {
        self.store.save_tenant(&record).await?;
        tenant.set_terms(record, ceiling);
        Ok(())
    }

    fn check_default_policy(&self, policy: Option<&Policy>) -> Result<()> {
        let Some(policy) = policy else { return Ok(()) };
        check::require(policy.secrets.is_empty(), || {
            "`default_policy` takes no `secrets`: only a key that was granted one attaches it"
                .into()
        })?;
        let named = |error| Error::Invalid(format!("`default_policy`: {error}"));
        self.compile(policy).map(drop).map_err(named)
    }
}

fn check_quota(quota: &Quota) -> Result<()> {
    let fields = [
        ("sandboxes", quota.sandboxes, 0, LARGEST_QUOTA),
        ("vcpus", quota.vcpus, 0, LARGEST_QUOTA),
        ("memory_mib", quota.memory_mib, 0, LARGEST_QUOTA),
        ("storage_mib", quota.storage_mib, 0, LARGEST_QUOTA),
        ("lifetime_seconds", quota.lifetime_seconds, 1, limits::SECONDS),
        ("requests_per_second", quota.requests_per_second, 1, LARGEST_QUOTA),
        ("open_requests", quota.open_requests, 1, LARGEST_QUOTA),
    ];
    fields.into_iter().try_for_each(|(name, value, least, most)| {
        check::require(value.is_none_or(|value| (least..=most).contains(&value)), || {
            format!("`quota.{name}` must be from {least} to {most}, or null for no limit")
        })
    })
}
