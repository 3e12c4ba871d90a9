//! A quota of running sandboxes that holds across a cluster, because the database counts them.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::meter::fits;
use crate::cluster::Held;
use crate::config::Shape;
use crate::id::Id;
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Error, Result, Service};
use crate::store::{SandboxRecord, ShareRow, Tally};

const POLL: Duration = Duration::from_millis(250);

impl Service {
    /// `None` on a single host. Does not wait for what would not fit even alone.
    pub(super) async fn share_in_cluster(
        &self,
        tenant: &Tenant,
        (sandbox, shape): (Id, Shape),
        wait: Duration,
    ) -> Result<Option<Held>> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        let deadline = Instant::now() + wait;
        loop {
            let (store, quota) = (self.store.clone(), tenant.terms().record.quota);
            let row =
                ShareRow { token: Id::generate(), tenant: tenant.name.clone(), sandbox, shape };
            let is_limited = quota.sandboxes.or(quota.vcpus).or(quota.memory_mib).is_some();
            let token = row.token;
            let take = async move {
                let admits = |others: &Tally| fits(&quota, others, shape).is_ok();
                store.take_share(&row, is_limited.then_some(&admits)).await
            };
            match cluster.claim(token, take).await?.map_err(|others| fits(&quota, &others, shape)) {
                Ok(held) => return Ok(Some(held)),
                Err(Err(Error::QuotaInUse(_))) if Instant::now() < deadline => sleep(POLL).await,
                Err(refusal) => refusal?,
            }
        }
    }

    /// At a start. Each has its own id as its token, which `occupy` relies on.
    pub(in crate::sandbox) async fn reset_shares(
        &self,
        running: &[SandboxRecord],
    ) -> anyhow::Result<()> {
        let row = |it: &SandboxRecord| ShareRow {
            token: it.id,
            tenant: it.tenant.clone(),
            sandbox: it.id,
            shape: it.shape,
        };
        self.store.reset_shares(&Vec::from_iter(running.iter().map(row))).await
    }
}
