//! Chooses the node for a new sandbox, and reaches the sandboxes of other nodes.

use std::collections::HashMap;
use std::sync::Arc;

use blastwall_protocol::rest::{Cause, State};
use futures::future::join_all;

use crate::cluster::{Call, Need, Node, Unreachable};
use crate::id::Id;
use crate::metrics::METRICS;
use crate::sandbox::service::end;
use crate::sandbox::{Caller, Error, Result, Service};
use crate::store::{DEFAULT_TENANT, Owned, Paging, SandboxFilter};
use crate::template::{BASE, BuiltIn};

const PAGE: u32 = 1000;

/// As much of a request to create a sandbox as decides its node. It need not be valid.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct Wish {
    template: Option<String>,
    snapshot_id: Option<String>,
    /// E2B has one name for both.
    #[serde(rename = "templateID")]
    either: Option<String>,
    vcpus: Option<u32>,
    memory_mib: Option<u32>,
}

impl Service {
    /// `None` for this node, which also answers whatever is wrong with the request.
    pub async fn place(&self, caller: &Caller, wish: Wish) -> Option<Arc<Node>> {
        let (cluster, config) = (self.cluster.as_ref()?, self.current());
        let either = wish.either.as_ref().filter(|name| BuiltIn::named(name).is_none());
        let snapshot = match wish.snapshot_id.as_ref().or(either) {
            Some(name) => self.store.snapshot(&caller.tenant, name).await.ok()?,
            None => None,
        };
        let _timer = METRICS.placement_seconds.start_timer();
        let name = wish.template.as_deref().or(wish.either.as_deref()).unwrap_or(BASE);
        let need = match snapshot.as_ref().map(|record| &record.manifest) {
            Some(manifest) => {
                let platform = Some(&manifest.platform).filter(|_| manifest.memory_lost.is_none());
                Need { shape: manifest.shape, template: None, platform }
            }
            None => {
                let memory_mib = wish.memory_mib.or(BuiltIn::memory_mib(name, &config));
                let is_pooled = caller.tenant == DEFAULT_TENANT || BuiltIn::named(name).is_some();
                let shape = config.shape(wish.vcpus, memory_mib).ok()?;
                Need { shape, template: is_pooled.then_some(name), platform: None }
            }
        };
        cluster.directory().place(&Node::here(&cluster.id, cluster.record()), need)
    }

    /// Destroys those on other nodes that have these labels, and that the caller may destroy.
    pub(in crate::sandbox) async fn destroy_elsewhere(
        &self,
        caller: &Caller,
        labels: &SandboxFilter,
    ) -> Result<()> {
        // The sandboxes of a run or a build are all on its node.
        let Some(cluster) = self.cluster.as_ref().filter(|_| caller.work.is_none()) else {
            return Ok(());
        };
        let states = [State::Running, State::Pausing, State::Paused, State::Resuming].into();
        let filter = SandboxFilter { states, labels: labels.labels.clone() };
        let mut paging = Paging { limit: PAGE, before: None };
        loop {
            let page = self.store.sandboxes(&caller.tenant, &filter, paging).await?;
            let (mut by_node, mut calls) = (HashMap::<_, Vec<_>>::new(), Vec::new());
            for record in &page {
                if caller.sees(record.id)
                    && caller.need_ceilings_in(&record.settings.ceilings).is_ok()
                    && let Some((node, false)) =
                        self.store.locate(Owned::Sandbox, record.id).await?
                {
                    by_node.entry(node).or_default().push(record.id);
                }
            }
            for (node, sandboxes) in by_node {
                calls.push(async move {
                    let node = cluster.node(&node).await?;
                    let node = node.ok_or_else(|| Unreachable("it has left".into()))?;
                    cluster.call(&node, &Call::Destroy { sandboxes }).await.map(drop)
                });
            }
            join_all(calls).await.into_iter().collect::<anyhow::Result<()>>()?;
            paging.before = page.last().map(|record| record.id);
            if page.len() < PAGE as usize {
                return Ok(());
            }
        }
    }

    /// For another node, which has checked that its caller may.
    pub async fn destroy_for_node(&self, sandboxes: Vec<Id>) -> Result<()> {
        let mut endings = Vec::new();
        for id in sandboxes {
            endings.push(async move {
                self.receive(id).await?;
                match self.live_by_id(id) {
                    Some(sandbox) => end(&sandbox, Cause::User, None).await,
                    None => match self.store.locate(Owned::Sandbox, id).await? {
                        Some((_, false)) => Err(Error::Moved),
                        _ => Ok(()),
                    },
                }
            });
        }
        join_all(endings).await.into_iter().collect()
    }
}
