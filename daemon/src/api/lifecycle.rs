//! Routes that pause, resume, fork and roll back a sandbox.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{Fork, ForkResult, Forked, ResumeSandbox, Rollback, Sandbox};
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path};
use super::problem::{Problem, Result};
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(fork))
        .routes(routes!(roll_back))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

/// Pause a sandbox to disk
///
/// It then holds no memory and no host process, and its deadline stands still. Safe to repeat.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", tag = "sandboxes", params(("id" = String, Path)),
    responses((status = 200, description = "The paused sandbox", body = Sandbox)))]
async fn pause(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    _: Input<Nothing>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.pause(&caller, &id).await?))
}

/// Resume a paused sandbox
///
/// Any request that needs the guest does so too. Safe to repeat.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", tag = "sandboxes", params(("id" = String, Path)),
    request_body = Option<ResumeSandbox>, responses((status = 200, description = "The running sandbox", body = Sandbox)))]
async fn resume(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, _): Input<ResumeSandbox>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.resume(&caller, &id, request).await?))
}

/// Fork a sandbox, with its processes
///
/// Children inherit its policy, variables and labels, and get a fresh deadline.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", tag = "sandboxes", request_body = Fork,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "A result for each child, in order", body = Forked)))]
async fn fork(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, once): Input<Fork>,
) -> Result<(StatusCode, Json<Forked>)> {
    let items =
        api.service.fork(&caller, &id, request, once).await?.into_iter().map(|child| match child {
            Ok(sandbox) => ForkResult::Sandbox(sandbox.into()),
            Err(error) => ForkResult::Error(*Problem::from(error).0),
        });
    Ok((StatusCode::CREATED, Json(Forked { items: items.collect() })))
}

/// Roll a sandbox back to a snapshot
///
/// It keeps its id, policy and deadline. Open streams end, and processes get new ids.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", tag = "sandboxes", params(("id" = String, Path)),
    request_body = Rollback, responses((status = 200, description = "The running sandbox", body = Sandbox)))]
async fn roll_back(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, _): Input<Rollback>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.roll_back(&caller, &id, request).await?))
}
