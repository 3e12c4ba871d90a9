//! Takes up what other nodes have changed of the tenants, keys, secrets and templates that every
//! node holds in memory.
//!
//! A change names a row, which is read as it is now. So applying one twice, or late, does no harm.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::cluster::{Call, Cluster};
use crate::sandbox::Service;
use crate::sandbox::activity::Activity;
use crate::store::Change;

/// A node that takes longer to read the changes serves nothing until it has.
const PATIENCE: Duration = Duration::from_secs(15);

pub struct Feed {
    service: Weak<Service>,
    /// The last change that has been applied.
    serial: AtomicI64,
    reading: Semaphore,
    /// Counts the changes of tenants' terms that have yet to reach all sandboxes.
    imposing: Activity,
    /// What each tenant stores on all nodes. Only the leader knows, so it is metered once.
    pub stored_bytes: watch::Sender<Vec<(String, u64)>>,
}

impl Feed {
    pub fn new(service: Weak<Service>) -> Self {
        let (serial, imposing, stored_bytes) = Default::default();
        Self { service, serial, reading: Semaphore::new(1), imposing, stored_bytes }
    }

    /// Comes before anything is loaded.
    pub fn start_after(&self, serial: i64) {
        self.serial.store(serial, Ordering::SeqCst);
    }

    /// No change is applied while the permit is held.
    pub async fn hold(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.reading.acquire().await?)
    }
}

impl Service {
    /// Afterwards this node has every change that was stored before.
    pub async fn catch_up(&self) -> Result<()> {
        let (Some(cluster), Some(this)) = (&self.cluster, self.feed.service.upgrade()) else {
            return Ok(());
        };
        let _reading = self.feed.hold().await?;
        loop {
            let (changes, are_all) =
                self.store.changes_after(self.feed.serial.load(Ordering::SeqCst)).await?;
            for change in changes {
                if change.node.as_ref().is_none_or(|node| *node == cluster.id) {
                    this.apply(cluster, &change).await?;
                }
                self.feed.serial.store(change.serial, Ordering::SeqCst);
            }
            if are_all {
                return Ok(());
            }
        }
    }

    /// As `catch_up`, and they have reached this node's sandboxes and its part of the audit log too.
    pub async fn catch_up_fully(&self) -> Result<()> {
        self.catch_up().await?;
        self.feed.imposing.transfers_done().await;
        self.audit.flush().await;
        Ok(())
    }

    /// Has the nodes that can be reached take up a change before it is answered. The others do at
    /// their next beat, and serve nothing once they have missed that.
    pub async fn spread(&self) {
        if let Some(cluster) = &self.cluster {
            // A new tenant's chain must begin before another node can add to it.
            self.audit.flush().await;
            let _ = tokio::join!(self.catch_up(), cluster.call_all(&Call::CatchUp));
        }
    }

    pub(super) async fn follow_changes(self: Arc<Self>, cluster: Arc<Cluster>) {
        let mut beats = cluster.view.subscribe();
        while beats.changed().await.is_ok() {
            self.audit.lead(cluster.leads());
            let both = async { self.catch_up().await.and(self.audit.look_for_others().await) };
            match tokio::time::timeout(PATIENCE, both).await.unwrap_or_else(|late| Err(late.into()))
            {
                Ok(()) => cluster.caught_up(),
                Err(error) => {
                    tracing::warn!("cannot read the cluster's changes: {error:#}");
                    cluster.fell_behind();
                }
            }
        }
    }

    async fn apply(self: &Arc<Self>, cluster: &Cluster, change: &Change) -> Result<()> {
        let Change { tenant, name, .. } = change;
        match change.kind.as_str() {
            "tenants" => {
                if let Some(changed) =
                    self.take_up_tenant(name, self.store.changed_tenant(change).await?)
                {
                    let (this, imposing) = (self.clone(), self.feed.imposing.transfer());
                    tokio::spawn(async move {
                        if let Err(error) = this.follow_terms(&changed).await {
                            tracing::warn!(
                                tenant = changed.name,
                                "cannot apply its terms: {error}"
                            );
                        }
                        drop(imposing);
                    });
                }
            }
            "api_keys" => self.keys.take_up(name.parse()?, self.store.changed_key(change).await?),
            "secrets" => {
                self.take_up_secret(tenant, name, self.store.changed_secret(change).await?)
            }
            "templates" => self.templates.review(tenant, name).await?,
            "audit_chains" => self.audit.learn_chain(tenant, name),
            "sandboxes" => drop(tokio::spawn(self.clone().receive_for_sure(name.parse()?))),
            "runs" => cluster.runs_given.notify_one(),
            // From a newer release.
            _ => {}
        }
        Ok(())
    }

    pub(super) fn shared(&self) -> Result<Arc<Self>> {
        self.feed.service.upgrade().ok_or_else(|| anyhow::anyhow!("the service is gone"))
    }
}
