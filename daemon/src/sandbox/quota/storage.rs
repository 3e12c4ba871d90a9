//! The storage quota. Snapshots and paused sandboxes are counted from their own records at each
//! start, and all else from the charges that are stored here.

use crate::id::Id;
use crate::sandbox::{Result, Service};

impl Service {
    /// Counts an object's bytes against its tenant, in place of any that it had. Stored.
    pub async fn charge_storage(&self, tenant: &str, object: Id, bytes: u64) -> Result<()> {
        let meter = self.tenants.undeleted(tenant)?.meter.clone();
        let before = meter.charge(object, bytes)?;
        let stored = self.store.save_charge(tenant, object, bytes).await;
        Ok(stored.inspect_err(|_| meter.record(object, before))?)
    }

    /// Safe to repeat.
    pub async fn release_storage(&self, object: Id) -> anyhow::Result<()> {
        self.tenants.all().iter().for_each(|tenant| tenant.meter.record(object, 0));
        self.store.delete_charge(object).await
    }

    /// `None` without a quota.
    pub async fn storage_left(&self, tenant: &str) -> anyhow::Result<Option<u64>> {
        Ok(self.tenants.get(tenant)?.meter.bytes_left())
    }

    /// The bytes that count against each tenant's quota.
    pub fn storage_by_tenant(&self) -> Vec<(String, u64)> {
        let all = self.tenants.all();
        all.iter().map(|tenant| (tenant.name.clone(), tenant.meter.stored_bytes())).collect()
    }

    /// Paused sandboxes count themselves as they are taken up.
    pub(in crate::sandbox) async fn count_storage(&self) -> anyhow::Result<()> {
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
