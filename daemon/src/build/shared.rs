//! In a cluster: keeps builds' logs in the bucket, and fails the builds of lost nodes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::TemplateState;
use chrono::Utc;

use super::Builds;
use super::failure::interrupted;
use crate::id::Id;
use crate::store::{Owned, TemplateRecord};

/// A build ends without its log in the bucket sooner than wait longer.
const LOG_PATIENCE: Duration = Duration::from_secs(20);

impl Builds {
    pub(super) fn serve_cluster(self: &Arc<Self>) {
        if self.service.cluster.is_some() {
            let this = self.clone();
            tokio::spawn(
                async move { this.service.for_lost_nodes(|node| this.fail_all(node)).await },
            );
            tokio::spawn(self.service.clone().tend_strays(Owned::Build, self.dir.clone()));
        }
    }

    async fn fail_all(&self, from: String) -> Result<()> {
        let store = &self.service.store;
        for mut record in store.unended::<TemplateRecord>(Owned::Build, &from).await? {
            let mut failure = interrupted();
            failure.detail = "the node that was building it stopped answering".into();
            (record.state, record.failure) = (TemplateState::Failed, Some(failure));
            record.finished_at = Some(Utc::now());
            if store.take_build(&from, &record).await? {
                self.service.release_storage(record.id).await?;
                self.note_ending(&record);
            }
        }
        store.take_ended(Owned::Build, &from).await
    }

    pub(super) async fn share_log(&self, id: Id) {
        let Some(cluster) = &self.service.cluster else { return };
        let (name, path) = (Owned::Build.object(id), self.log_path(id));
        let shared =
            tokio::time::timeout(LOG_PATIENCE, cluster.bucket.put_file(&name, &path)).await;
        if let Err(error) = shared.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!(build = %id, "cannot upload its log: {error:#}");
        }
    }

    /// That of a build which died with its node is in no bucket, and reads as empty.
    pub(super) async fn fetch_log(&self, id: Id) -> Result<()> {
        let (name, path) = (Owned::Build.object(id), self.log_path(id));
        match self.service.cluster.as_ref().filter(|_| !path.exists()) {
            Some(cluster) if self.service.store.object_location(&name).await?.is_some() => {
                cluster.bucket.get_file(&name, &path).await
            }
            _ => Ok(()),
        }
    }
}
