//! Puts what must outlast this node in the bucket, and gets it back. On a single host, these do nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::State;

use crate::id::Id;
use crate::machine::back_off;
use crate::sandbox::Service;
use crate::snapshot::{Blob, Manifest, Pinned};
use crate::store::Owned;

/// For the files of what has ended. Past it, they are on this node alone.
const PATIENCE: Duration = Duration::from_secs(3600);

impl Service {
    /// The caller has it pinned, and names it in a record soon afterwards.
    pub async fn keep(&self, blobs: Vec<(&'static str, &Blob)>) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        cluster.bucket.keep(blobs).await
    }

    pub(in crate::sandbox) async fn fetch(&self, blobs: Vec<(&'static str, &Blob)>) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        cluster.bucket.fetch(blobs).await
    }

    pub async fn push_files(&self, what: Owned, id: Id, dir: PathBuf) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        cluster.bucket.push(&what.object(id), &dir).await
    }

    pub async fn pull_files(&self, what: Owned, id: Id, dir: PathBuf) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        cluster.bucket.pull(&what.object(id), &dir).await
    }

    /// For reading what has ended, which any node may be asked for.
    pub async fn pull_ended(&self, what: Owned, id: Id, dir: PathBuf) -> Result<()> {
        let is_here =
            self.cluster.is_none() || (dir.exists() && self.store.is_own(what, id).await?);
        if is_here { Ok(()) } else { self.pull_files(what, id, dir).await }
    }

    /// Tries through an outage, in the background. A drain and a shutdown wait for it.
    pub fn push_files_later(self: &Arc<Self>, what: Owned, id: Id, dir: PathBuf) {
        if self.cluster.is_none() || !dir.exists() {
            return;
        }
        let this = self.clone();
        let push = async move {
            let mut pause = Duration::ZERO;
            while let Err(error) = this.push_files(what, id, dir.clone()).await {
                tracing::warn!(%id, "cannot upload its files yet: {error:#}");
                pause = back_off(pause);
                tokio::time::sleep(pause).await;
            }
        };
        self.uploading.spawn(tokio::time::timeout(PATIENCE, push));
    }

    pub(in crate::sandbox) fn directory(&self, sandbox: Id) -> PathBuf {
        self.dir.join(sandbox.to_string())
    }

    /// All that another node needs in order to resume it.
    pub(in crate::sandbox) async fn keep_paused(
        &self,
        sandbox: Id,
        snapshot: &Manifest,
    ) -> Result<()> {
        self.keep(snapshot.blobs().collect()).await?;
        // Last, so that it has the output that was on its way when the guest stopped.
        self.push_files(Owned::Sandbox, sandbox, self.directory(sandbox)).await
    }

    /// How a paused sandbox holds its snapshot. In a cluster, the local copy is only a cache.
    pub(in crate::sandbox) fn at_rest(&self, snapshot: &Manifest) -> Pinned {
        match self.cluster {
            Some(_) => self.machines.blobs.shelve(snapshot.clone()),
            None => self.machines.blobs.hold(snapshot.clone()),
        }
    }

    /// Uploads what this node stored while it was a single host. It comes before `recover`.
    pub async fn upload_all(&self) -> Result<()> {
        let (store, blobs) = (&self.store, &self.machines.blobs);
        let mut manifests = Vec::new();
        for record in store.snapshots_on_node().await? {
            manifests.push((record.tenant, record.id, record.manifest));
        }
        for record in store.live_sandboxes().await? {
            let paused = matches!(record.state, State::Paused | State::Resuming);
            manifests
                .extend(record.origin.filter(|_| paused).map(|it| (record.tenant, record.id, it)));
        }
        for (tenant, id, manifest) in manifests {
            // What is damaged here is no less so for staying behind.
            let whole = manifest.blobs().filter(|(_, blob)| blob.is_whole_at(&blobs.path(blob)));
            self.keep(whole.collect()).await?;
            store.save_charge(&tenant, id, blobs.space(&manifest)).await?;
        }
        for root in store.template_roots().await? {
            if root.is_whole_at(&blobs.path(&root)) {
                self.keep(vec![("root", &root)]).await?;
            }
        }
        for id in store.owned(Owned::Sandbox).await? {
            self.push_files(Owned::Sandbox, id.parse()?, self.dir.join(&id)).await?;
        }
        Ok(())
    }
}
