//! In a cluster, a node has a tenant's template only while it uses it, and takes any node's snapshot
//! of it that fits.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::TemplateState;

use super::{BuiltIn, Template, Templates};
use crate::bucket::Bucket;
use crate::snapshot::{Manifest, Pinned};
use crate::store::TemplateRecord;

/// Past this, its files are only part of the cache.
const IDLE: Duration = Duration::from_secs(600);

impl Templates {
    async fn ready(&self, tenant: &str, reference: &str) -> Result<Option<TemplateRecord>> {
        let records = self.store.templates_called(tenant, reference).await?;
        Ok(records.into_iter().find(|record| record.state == TemplateState::Ready))
    }

    /// Installs the ready template of this name or id, if there is one.
    pub(super) async fn fetch(&self, bucket: &Bucket, tenant: &str, reference: &str) -> Result<()> {
        while self.get(tenant, reference).is_none()
            && let Some(record) = self.ready(tenant, reference).await?
        {
            let template = self.assemble(&record)?;
            bucket.fetch(vec![("root", template.root())]).await?;
            self.store.forget_template_snapshots(template.id(), &template.lineage.digest).await?;
            let id = {
                let mut index = self.index.lock();
                let name = (record.tenant, record.name);
                let installed = index.named.entry(name).or_insert(template).clone();
                index.by_id.insert(installed.id().into(), Arc::downgrade(&installed));
                installed.id().to_owned()
            };
            // It may have been replaced meanwhile, when there was nothing here to take out.
            self.review(tenant, &id).await?;
        }
        Ok(())
    }

    /// For a template whose record has changed. One that is no longer ready loses its name here.
    pub async fn review(&self, tenant: &str, id: &str) -> Result<()> {
        if self.ready(tenant, id).await?.is_none() {
            for (_, template) in self.index.lock().named.extract_if(.., |_, it| it.id() == id) {
                template.retired.store(true, Ordering::SeqCst);
            }
        }
        self.changed.send_replace(());
        Ok(())
    }

    pub fn release_idle(&self) {
        self.index.lock().named.retain(|_, template| {
            BuiltIn::named(template.id()).is_some()
                || Arc::strong_count(template) > 1
                || template.used.lock().elapsed() < IDLE
        });
    }

    /// One that this node has, or can fetch. Booting is the way out of any failure to.
    pub(super) async fn stored_snapshot(
        &self,
        of: &Template,
        size: &str,
    ) -> Result<Option<Pinned>> {
        let hold =
            |stored| self.machines.blobs.hold(Manifest { template: of.info.clone(), ..stored });
        let Some(bucket) = &self.bucket else {
            return Ok(self.store.template_snapshot(&of.lineage, size).await?.map(hold));
        };
        for manifest in self.store.shared_template_snapshots(&of.lineage, size).await? {
            let snapshot = hold(manifest);
            if bucket.fetch(snapshot.saved().collect()).await.is_ok() {
                return Ok(Some(snapshot));
            }
        }
        Ok(None)
    }

    /// In the background. Other nodes are spared a boot, and the first pause most of its upload.
    pub(super) fn share_snapshot(&self, snapshot: Pinned) {
        let Some(bucket) = self.bucket.clone() else { return };
        tokio::spawn(async move {
            let shared = async {
                bucket.keep(snapshot.saved().collect()).await?;
                bucket.keep(snapshot.blobs().collect()).await
            };
            if let Err(error) = shared.await {
                tracing::warn!(
                    template = snapshot.template.name,
                    "cannot upload its snapshot: {error:#}"
                );
            }
        });
    }
}
