//! Sorts out the sandboxes of nodes that have lost their lease: paused ones go to other nodes, and
//! running ones end. Any step can be repeated, by any node.

use std::sync::Arc;

use anyhow::Result;
use blastwall_protocol::rest::{Cause, EndReason, Ended, State};
use chrono::Utc;

use super::moves::need;
use crate::cluster::Cluster;
use crate::metrics::{METRICS, label};
use crate::sandbox::{Service, approval};
use crate::store::{Mover, Owned, SandboxRecord};

impl Service {
    /// Calls `clear` at each beat with each lost node that still has something, if this node leads.
    pub async fn for_lost_nodes<F: Future<Output = Result<()>>>(
        &self,
        clear: impl Fn(String) -> F,
    ) {
        let Some(cluster) = &self.cluster else { return };
        let mut beats = cluster.view.subscribe();
        while beats.changed().await.is_ok() && !self.closing.is_cancelled() {
            if !cluster.leads() || !cluster.directory().nodes().any(|node| node.lost) {
                continue;
            }
            for node in self.store.nodes_to_clear().await.unwrap_or_default() {
                if let Err(error) = clear(node.clone()).await {
                    tracing::warn!(node, "cannot clear up after a lost node yet: {error:#}");
                }
            }
        }
    }

    pub(super) async fn clear_lost_nodes(self: Arc<Self>, cluster: Arc<Cluster>) {
        self.for_lost_nodes(|node| self.clear(&cluster, node)).await;
    }

    async fn clear(&self, cluster: &Cluster, from: String) -> Result<()> {
        let (store, here) = (&self.store, cluster.id.as_str());
        // Its guests are frozen or cut off, and whoever sees one end may want its share.
        store.drop_claims_of(&from).await?;
        for before in store.unended::<SandboxRecord>(Owned::Sandbox, &from).await? {
            let (was, epoch) = (before.state, before.epoch + 1);
            if before.machine.is_none() && before.settings.work.is_none() {
                let to = cluster.directory().shelter(&from, need(&before).platform);
                let by = Mover { from: &from, to: to.as_ref().map_or(here, |node| &node.id) };
                store
                    .move_sandbox(by, was, &SandboxRecord { epoch, state: State::Paused, ..before })
                    .await?;
                continue;
            }
            let detail = Some("the node that it ran on stopped answering".into());
            let ended = Ended {
                reason: EndReason::NodeLost,
                cause: Cause::Platform,
                at: Utc::now(),
                detail,
            };
            let record = SandboxRecord { epoch, ..before }.ended_as(ended.clone());
            if store.move_sandbox(Mover { from: &from, to: here }, was, &record).await? {
                tracing::info!(sandbox = %record.id, reason = label(ended.reason), "ended");
                METRICS.endings.with_label_values(&[&label(ended.reason)]).inc();
                for pending in store.approvals_in_effect(Some(record.id)).await? {
                    approval::withdraw_stored(self, pending).await;
                }
                self.journals.take_up(&record).await?.end(ended);
            }
        }
        store.take_ended(Owned::Sandbox, &from).await
    }
}
