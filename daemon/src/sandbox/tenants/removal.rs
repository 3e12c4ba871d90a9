//! Deletes a tenant with all that it has.
//!
//! The tenant is marked first and goes last, so its name is never free while anything is left
//! under it. After a failure or a crash, the same request carries on.

use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{Cause, TenantState};
use futures::future::join_all;
use serde_json::json;

use super::Tenant;
use crate::sandbox::service::end;
use crate::sandbox::{Caller, Error, Result, Scope, Service};
use crate::store::{DEFAULT_TENANT, Owned, SandboxFilter, TenantRecord};

/// How long sandboxes that were being created get to appear, so that they can be destroyed.
const PATIENCE: Duration = Duration::from_secs(120);

impl Service {
    /// `forget_work` removes its runs and templates, which are above this module.
    pub async fn delete_tenant(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        force: bool,
        forget_work: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) -> Result<()> {
        caller.need(Scope::Operator)?;
        if name == DEFAULT_TENANT {
            return Err(Error::DefaultTenant);
        }
        let (this, turn) = (self.clone(), self.exclusive("tenant", name).await?);
        let tenant = self.tenants.get(name)?;
        let live = match self.cluster {
            Some(_) => self.store.count_unended(Owned::Sandbox, name).await?,
            None => self.select(|record| record.tenant == name && record.ended.is_none()).len(),
        };
        let live = live.max(self.tally(&tenant).await?.sandboxes as usize);
        if live > 0 && !force && !tenant.deleted.is_cancelled() {
            return Err(Error::TenantInUse(live));
        }
        self.detach(async move {
            let (_turn, terms) = (turn, tenant.terms());
            let record = TenantRecord { state: TenantState::Deleting, ..terms.record.clone() };
            this.set_terms(&tenant, record, terms.ceiling.clone()).await?;
            this.sweep_keys().await?;
            let stopped = tokio::time::timeout(PATIENCE, this.stop_everywhere(&tenant)).await;
            stopped.map_err(|_| Error::Interrupted)??;
            forget_work.await?;
            let emptied = tokio::time::timeout(PATIENCE, this.end_sandboxes(&tenant)).await;
            emptied.map_err(|_| Error::Interrupted)??;
            Ok(this.purge(&tenant.name).await?)
        })
        .await
    }

    /// In a cluster, waits until no node has anything of the tenant's under way.
    async fn stop_everywhere(&self, tenant: &Tenant) -> Result<()> {
        self.spread().await;
        while self.cluster.is_some() {
            self.destroy_elsewhere(&Caller::admin(&tenant.name), &SandboxFilter::default()).await?;
            let mut left = self.tally(tenant).await?.sandboxes as usize;
            for what in [Owned::Sandbox, Owned::Run, Owned::Build] {
                left += self.store.count_unended(what, &tenant.name).await?;
            }
            if left == 0 {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    pub(super) async fn end_sandboxes(&self, tenant: &Tenant) -> Result<()> {
        loop {
            // In this order, since a new sandbox has its share before it can be found.
            let is_quiet = tenant.meter.tally().sandboxes == 0;
            let mut live = self.select(|record| record.tenant == tenant.name);
            live.retain(|sandbox| std::ptr::eq(&*sandbox.account, tenant));
            if is_quiet && live.is_empty() {
                return Ok(());
            }
            let mut endings = Vec::new();
            for sandbox in &live {
                endings.push(end(sandbox, Cause::Platform, Some("its tenant was deleted".into())));
            }
            join_all(endings).await.into_iter().collect::<Result<()>>()?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn purge(&self, name: &str) -> anyhow::Result<()> {
        // A change that began before the tenant's keys were revoked holds one of these.
        let mut turns = Vec::new();
        for kind in ["secrets", "policies", "snapshots"] {
            turns.push(self.exclusive(kind, name).await?);
        }
        loop {
            let some = self.store.some_sandboxes_of(name).await?;
            if some.is_empty() {
                break;
            }
            for id in some {
                self.remove_directory(id).await?;
                self.store.forget_sandbox(id).await?;
            }
        }
        self.store.delete_tenant(name).await?;
        self.audit.note(name, "tenant.deleted", name, json!({}));
        self.forget_tenant(name);
        self.spread().await;
        Ok(())
    }

    /// Drops what this node holds of it in memory.
    pub(super) fn forget_tenant(&self, name: &str) {
        self.secrets.forget(name);
        self.uploads.forget(name);
        self.tenants.0.write().remove(name);
        self.machines.blobs.unpinned.notify_one();
    }
}
