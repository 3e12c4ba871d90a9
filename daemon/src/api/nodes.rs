//! The list of nodes, and what this one tells the others of itself.

use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, Page};
use chrono::{TimeDelta, Utc};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::Query;
use super::problem::Result;
use super::{Api, Shared};
use crate::cluster::Node;
use crate::sandbox::{Caller, Scope};
use crate::store::{NodeRecord, Phase};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(list_nodes))
}

impl Api {
    fn phase(&self) -> Phase {
        match (self.service.draining.load(Ordering::Relaxed), self.ready.load(Ordering::Relaxed)) {
            (true, _) => Phase::Draining,
            (false, true) => Phase::Ready,
            (false, false) => Phase::Starting,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase() == Phase::Ready
    }

    pub fn measure(&self, record: &mut NodeRecord) {
        (record.phase, record.vacancy) = (self.phase(), self.service.pool.vacancy());
        record.vacancy.free_runs = self.runs.free_places();
    }
}

/// List the nodes, by name
///
/// One that has lost its lease stays in the list for a day.
#[utoipa::path(get, path = "/v1/nodes", tag = "daemon",
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<rest::Node>)))]
async fn list_nodes(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<rest::Node>>> {
    caller.need(Scope::Operator)?;
    let (limit, after) = (query.limit(100)? as usize, query.optional::<String>("cursor")?);
    query.finish()?;
    let service = &api.service;
    let mut own = match &service.cluster {
        Some(cluster) => cluster.record(),
        None => service.machines.describe(&Default::default(), String::new()),
    };
    api.measure(&mut own);
    let mut items = vec![show(&Node::here(service.store.own_node(), own))];
    if let Some(cluster) = &service.cluster {
        items.extend(
            cluster.directory().nodes().filter(|it| it.id != cluster.id).map(|it| show(it)),
        );
    }
    let place = |node: &rest::Node| Some(format!("{} {}", node.name, node.id));
    items.retain(|node| place(node) > after);
    items.sort_by_cached_key(place);
    let next_cursor = items.get(limit - 1).filter(|_| items.len() > limit).and_then(place);
    items.truncate(limit);
    Ok(Json(Page { items, next_cursor }))
}

fn show(node: &Node) -> rest::Node {
    let NodeRecord { name, address, release, vmm, hosts, vacancy, .. } = node.record.clone();
    rest::Node {
        id: node.id.clone(),
        name,
        state: node.state(),
        address: Some(address).filter(|address| !address.is_empty()),
        release,
        vmm: vmm.name().into(),
        host: hosts.get(vmm.name()).cloned().unwrap_or_default(),
        seen_at: Utc::now() - TimeDelta::milliseconds(node.silent_ms),
        running_sandboxes: if node.lost { 0 } else { vacancy.running_sandboxes },
        memory_mib: vacancy.memory_mib,
        free_memory_mib: vacancy.free_memory_mib,
        pool_idle: vacancy.warm.into_iter().map(|(template, _, idle)| (template, idle)).collect(),
    }
}
