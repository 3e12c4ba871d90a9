//! Background work: deletes what nothing refers to, and what has been kept long enough.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::{TimeDelta, Utc};

use super::{Error, Service};
use crate::id::Id;
use crate::machine::back_off;
use crate::store::Owned;

const IDEMPOTENCY_RETENTION: TimeDelta = TimeDelta::hours(24);
const INTERVAL: Duration = Duration::from_secs(60);

impl Service {
    /// Call it only after `recover`, which pins what running sandboxes use.
    pub async fn start_upkeep(self: &Arc<Self>) -> anyhow::Result<()> {
        self.remove_unowned_directories().await?;
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                let retention = Duration::from_secs(this.current().retention.ended_seconds);
                let interval = INTERVAL.min(retention);
                if let Err(error) = this.collect().await {
                    tracing::warn!("cannot clean up: {error:#}");
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                tokio::time::timeout(interval, this.machines.blobs.unpinned.notified()).await.ok();
            }
        });
        Ok(())
    }

    async fn collect(&self) -> anyhow::Result<()> {
        let stored = async {
            let ids: HashSet<_> = match &self.cluster {
                Some(cluster) => cluster.bucket.worth_caching().await?,
                None => {
                    let manifests = self.store.manifests().await?;
                    let blobs = manifests.iter().flat_map(|manifest| manifest.blobs());
                    blobs.map(|(_, blob)| blob.id.clone()).collect()
                }
            };
            self.machines.flats.prune(|id| ids.contains(id) || self.machines.blobs.is_pinned(id));
            Ok(ids)
        };
        self.machines.blobs.collect(stored).await?;
        self.uploads.expire();
        self.charge_templates().await?;
        self.collect_secrets().await?;
        self.store.forget_previews(Utc::now()).await?;
        let cutoff = Utc::now() - TimeDelta::seconds(self.current().retention.ended_seconds as i64);
        loop {
            let expired = self.store.sandboxes_ended_before(cutoff).await?;
            if expired.is_empty() {
                return self
                    .store
                    .forget_idempotency_keys(Utc::now() - IDEMPOTENCY_RETENTION)
                    .await;
            }
            for id in expired {
                self.remove_directory(id).await?;
                self.store.forget_sandbox(id).await?;
            }
        }
    }

    /// Counts the snapshots that templates have gained. Those of a tenant without room are dropped,
    /// and made again when they are needed.
    async fn charge_templates(&self) -> anyhow::Result<()> {
        for template in self.templates.select(|it| it.grown.swap(false, Ordering::SeqCst)) {
            let (tenant, id) = (&template.lineage.tenant, template.id().parse()?);
            let _turn = self.turn_for("templates", tenant).await;
            let current = self.templates.get(tenant, &template.info.name);
            if !current.is_some_and(|current| Arc::ptr_eq(&current, &template)) {
                continue;
            }
            let bytes = self.templates.space(&template).await?;
            let mut charged = self.charge_storage(tenant, id, bytes).await;
            if matches!(charged, Err(Error::Quota(_))) {
                self.templates.drop_snapshots(&template).await?;
                charged = self.charge_storage(tenant, id, template.root().bytes).await;
            }
            if let Err(error) = charged {
                tracing::warn!(template = %id, "cannot count its storage: {error}");
            }
        }
        Ok(())
    }

    /// A create that was cut short can leave one, and so can a lease that has passed on.
    async fn remove_unowned_directories(&self) -> anyhow::Result<()> {
        for entry in std::fs::read_dir(&self.dir)? {
            if let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok())
                && !self.store.is_own(Owned::Sandbox, id).await?
            {
                self.remove_directory(id).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn remove_directory(&self, sandbox: Id) -> std::io::Result<()> {
        match tokio::fs::remove_dir_all(self.dir.join(sandbox.to_string())).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

/// Repeats a write for as long as the disk has no room for it, or the database is away.
pub(super) async fn persist<F: Future<Output = anyhow::Result<()>>>(write: impl Fn() -> F) {
    let mut pause = Duration::ZERO;
    while write().await.is_err() {
        pause = back_off(pause);
        tokio::time::sleep(pause).await;
    }
}
