//! The operator's routes for draining the daemon and reloading its configuration.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, Drain, Reloaded, StartDrain};
use chrono::DateTime;
use futures::StreamExt;
use tokio::sync::oneshot;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Input, Query};
use super::problem::{Problem, Result};
use super::{Api, Shared};
use crate::sandbox::{Caller, Error, Scope};
use crate::store::SandboxRecord;

/// Each pause writes a guest's memory to disk.
const PAUSES_AT_ONCE: usize = 4;

/// Where the outcome of a reload is to be sent.
pub type ReloadRequest = oneshot::Sender<anyhow::Result<Reloaded>>;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(start_drain, inspect_drain, end_drain))
        .routes(routes!(reload))
}

/// Refuse new sandboxes, runs and builds
///
/// In a cluster, its sandboxes move to other nodes.
/// It lasts until it is ended or the daemon restarts. With `pause`, the answer comes once the
/// running sandboxes are paused. Safe to repeat.
#[utoipa::path(post, path = "/v1/drain", tag = "daemon", request_body = StartDrain,
    responses((status = 200, description = "What remains", body = Drain)))]
async fn start_drain(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    input: Result<Input<StartDrain>>,
) -> Result<Json<Drain>> {
    caller.need(Scope::Operator)?;
    let Input(request, _) = input?;
    set_draining(&api, true).await;
    let mut not_paused = BTreeMap::new();
    if request.pause {
        not_paused = api.service.detach(pause_all(api.clone())).await?;
    }
    Ok(Json(Drain { not_paused, ..remaining(&api).await? }))
}

/// Show whether the daemon drains, and what still runs
#[utoipa::path(get, path = "/v1/drain", tag = "daemon",
    responses((status = 200, description = "What remains", body = Drain)))]
async fn inspect_drain(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<Json<Drain>> {
    caller.need(Scope::Operator)?;
    query.finish()?;
    Ok(Json(remaining(&api).await?))
}

/// Take new work again
///
/// Sandboxes that the drain paused resume when they are next used. Safe to repeat.
#[utoipa::path(delete, path = "/v1/drain", tag = "daemon",
    responses((status = 200, description = "What runs", body = Drain)))]
async fn end_drain(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Drain>> {
    caller.need(Scope::Operator)?;
    set_draining(&api, false).await;
    Ok(Json(remaining(&api).await?))
}

/// Read the configuration file and the certificates again
///
/// A file with a mistake changes nothing, and is a 409 `invalid_configuration`.
#[utoipa::path(post, path = "/v1/reload", tag = "daemon",
    responses((status = 200, description = "What changed", body = Reloaded)))]
async fn reload(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Reloaded>> {
    caller.need(Scope::Operator)?;
    let (request, outcome) = oneshot::channel();
    api.reloads.send(request).await.map_err(|_| {
        Problem::new(StatusCode::CONFLICT, "not_reloadable", "a private daemon does not reload")
    })?;
    outcome.await.map_err(|_| Error::ShuttingDown)?.map(Json).map_err(|error| {
        Problem::new(StatusCode::CONFLICT, "invalid_configuration", format!("{error:#}"))
            .hint("nothing was changed; correct that, and reload again")
    })
}

async fn set_draining(api: &Api, draining: bool) {
    if api.service.draining.swap(draining, Ordering::Relaxed) != draining {
        tracing::info!("{}", if draining { "draining" } else { "taking new work again" });
        if let Some(cluster) = &api.service.cluster {
            cluster.report().await;
        }
    }
}

async fn remaining(api: &Api) -> Result<Drain, Error> {
    let draining = api.service.draining.load(Ordering::Relaxed);
    // This also sees the creates that have no record yet.
    let sandboxes_busy = api.service.runs_any_since(DateTime::<chrono::Utc>::MIN_UTC);
    let (runs_busy, builds_busy) = (api.runs.busy(), api.builds.busy());
    let live = api.service.store.live_sandboxes().await?;
    let (paused, running): (Vec<_>, Vec<_>) =
        live.iter().partition(|record| record.state == rest::State::Paused);
    let is_moving =
        !api.service.uploading.is_empty() || (draining && !api.service.movable().is_empty());
    let mut running_sandboxes = BTreeMap::new();
    for record in &running {
        *running_sandboxes.entry(record.tenant.clone()).or_default() += 1;
    }
    Ok(Drain {
        draining,
        idle: running.is_empty() && !(sandboxes_busy || runs_busy || builds_busy || is_moving),
        running_sandboxes,
        paused_sandboxes: paused.len() as u64,
        runs_busy,
        builds_busy,
        not_paused: BTreeMap::new(),
    })
}

/// Leaves runs and builds their sandboxes. Gives the reason for each that could not be paused.
async fn pause_all(api: Shared) -> Result<BTreeMap<String, String>, Error> {
    // What another node can take runs on there.
    api.service.move_all().await;
    let mut running = api.service.store.live_sandboxes().await?;
    running.retain(|record| record.state != rest::State::Paused && record.settings.work.is_none());
    let pauses = futures::stream::iter(running).map(move |record| pause(api.clone(), record));
    let outcomes: Vec<_> = pauses.buffer_unordered(PAUSES_AT_ONCE).collect().await;
    Ok(outcomes.into_iter().flatten().collect())
}

async fn pause(api: Shared, record: SandboxRecord) -> Option<(String, String)> {
    if !api.service.draining.load(Ordering::Relaxed) {
        return None;
    }
    let id = record.id.to_string();
    match api.service.pause(&Caller::admin(&record.tenant), &id).await {
        Ok(_) | Err(Error::Ended(_) | Error::Moved) => None,
        Err(error) => Some((id, error.to_string())),
    }
}
