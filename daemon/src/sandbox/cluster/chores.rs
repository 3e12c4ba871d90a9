//! Background work that a cluster adds: some for each node, and some that the leader does for all.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::id::Id;
use crate::sandbox::Service;
use crate::store::Owned;

const INTERVAL: Duration = Duration::from_secs(10);
/// A directory that changed this recently may be in use, or about to get its record.
const SETTLED: Duration = Duration::from_secs(3600);

impl Service {
    pub(super) async fn do_chores(self: Arc<Self>, cluster: Arc<Cluster>) {
        let (this, leader) = (self.clone(), cluster.clone());
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                let stored = match leader.leads() {
                    true => this.store.stored_bytes_by_tenant().await.unwrap_or_default(),
                    false => Vec::new(),
                };
                this.feed.stored_bytes.send_replace(stored);
                this.templates.release_idle();
            }
        });
        tokio::spawn(self.clone().tend_strays(Owned::Sandbox, self.dir.clone()));
        loop {
            sleep(cluster.bucket.collection_interval()).await;
            let chores = async {
                if cluster.leads() {
                    self.store.tidy_cluster().await?;
                    cluster.bucket.collect().await?;
                }
                anyhow::Ok(())
            };
            if let Err(error) = chores.await {
                tracing::warn!("cannot clean up: {error:#}");
            }
        }
    }

    /// Keeps removing the files of what another node has deleted, or that were fetched for a reader.
    pub async fn tend_strays(self: Arc<Self>, what: Owned, dir: PathBuf) {
        loop {
            sleep(SETTLED).await;
            if let Err(error) = self.remove_strays(what, &dir).await {
                tracing::warn!("cannot remove stray files: {error:#}");
            }
        }
    }

    async fn remove_strays(&self, what: Owned, dir: &Path) -> Result<()> {
        let own = self.store.owned(what).await?;
        for entry in std::fs::read_dir(dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().trim_end_matches(".log").to_owned();
            let Ok(id) = name.parse::<Id>() else { continue };
            let is_settled = entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > SETTLED);
            if is_settled && !own.contains(&name) && self.live_by_id(id).is_none() {
                match entry.file_type()?.is_dir() {
                    true => tokio::fs::remove_dir_all(entry.path()).await?,
                    false => tokio::fs::remove_file(entry.path()).await?,
                }
            }
        }
        Ok(())
    }
}
