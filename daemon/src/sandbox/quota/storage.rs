//! The storage quota.
//!
//! On a single host, snapshots and paused sandboxes are counted from their own records at each
//! start, and all else from the charges that are stored here. In a cluster all of them are charges,
//! and the database does the counting.

use super::meter::holds;
use crate::id::Id;
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Result, Service};
use crate::store::Tally;

impl Service {
    /// Counts an object's bytes against its tenant, in place of any that it had. Stored.
    pub async fn charge_storage(&self, tenant: &str, object: Id, bytes: u64) -> Result<()> {
        let tenant = self.tenants.undeleted(tenant)?;
        if self.cluster.is_some() {
            return self.charge(&tenant, object, bytes).await;
        }
        let before = tenant.meter.charge(object, bytes)?;
        let stored = self.store.save_charge(&tenant.name, object, bytes).await;
        Ok(stored.inspect_err(|_| tenant.meter.record(object, before))?)
    }

    /// The same for a snapshot or a paused sandbox, whose record is about to be stored.
    pub(in crate::sandbox) async fn charge(
        &self,
        tenant: &Tenant,
        object: Id,
        bytes: u64,
    ) -> Result<()> {
        if self.cluster.is_none() {
            return tenant.meter.charge(object, bytes).map(drop);
        }
        let quota = tenant.terms().record.quota;
        if quota.storage_mib.is_none() {
            return Ok(self.charge_past_quota(tenant, object, bytes).await?);
        }
        let admits = |others: &Tally| holds(&quota, others, bytes).is_ok();
        let refused = self.store.charge_if(&tenant.name, object, bytes, &admits).await?;
        refused.map_or(Ok(()), |others| holds(&quota, &others, bytes))
    }

    /// For a pause that nobody asked for. On a single host, its record is all that counts.
    pub(in crate::sandbox) async fn charge_past_quota(
        &self,
        tenant: &Tenant,
        object: Id,
        bytes: u64,
    ) -> anyhow::Result<()> {
        match self.cluster {
            Some(_) => self.store.save_charge(&tenant.name, object, bytes).await,
            None => Ok(()),
        }
    }

    /// Safe to repeat.
    pub async fn release_storage(&self, object: Id) -> anyhow::Result<()> {
        self.tenants.all().iter().for_each(|tenant| tenant.meter.record(object, 0));
        self.store.delete_charge(object).await
    }

    pub(in crate::sandbox) async fn tally(&self, tenant: &Tenant) -> anyhow::Result<Tally> {
        match self.cluster {
            Some(_) => self.store.tally(&tenant.name).await,
            None => Ok(tenant.meter.tally()),
        }
    }

    /// Whether this many more bytes would fit now.
    pub(in crate::sandbox) async fn need_storage(&self, tenant: &Tenant, more: u64) -> Result<()> {
        let quota = tenant.terms().record.quota;
        match quota.storage_mib {
            Some(_) => holds(&quota, &self.tally(tenant).await?, more),
            None => Ok(()),
        }
    }

    /// `None` without a quota.
    pub async fn storage_left(&self, tenant: &str) -> anyhow::Result<Option<u64>> {
        let tenant = self.tenants.get(tenant)?;
        let Some(mib) = tenant.terms().record.quota.storage_mib else { return Ok(None) };
        Ok(Some(
            mib.saturating_mul(1 << 20).saturating_sub(self.tally(&tenant).await?.stored_bytes),
        ))
    }

    /// The bytes that this daemon is to meter for each tenant.
    pub fn storage_by_tenant(&self) -> Vec<(String, u64)> {
        if self.cluster.is_some() {
            return self.feed.stored_bytes.borrow().clone();
        }
        let all = self.tenants.all();
        all.iter().map(|tenant| (tenant.name.clone(), tenant.meter.tally().stored_bytes)).collect()
    }

    /// Paused sandboxes count themselves as they are taken up.
    pub(in crate::sandbox) async fn count_storage(&self) -> anyhow::Result<()> {
        if self.cluster.is_some() {
            return Ok(());
        }
        let mut charges = self.store.charges().await?;
        for record in self.store.snapshots_on_node().await? {
            charges.push((record.tenant, record.id, self.machines.blobs.space(&record.manifest)));
        }
        for (tenant, object, bytes) in charges {
            if let Ok(tenant) = self.tenants.get(&tenant) {
                tenant.meter.record(object, bytes);
            }
        }
        Ok(())
    }
}
