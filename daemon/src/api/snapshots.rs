//! Routes for snapshots.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{CreateSnapshot, Page, Snapshot, UpdateSnapshot};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::Result;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(inspect_snapshot, update_snapshot, delete_snapshot))
}

/// Snapshot a sandbox's memory and disk
///
/// The sandbox carries on, and the snapshot outlives it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", tag = "snapshots", request_body = CreateSnapshot,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The snapshot", body = Snapshot)))]
async fn create_snapshot(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, once): Input<CreateSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    Ok((StatusCode::CREATED, Json(api.service.snapshot(&caller, &id, request, once).await?)))
}

/// List snapshots, newest first
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots",
    params(("sandbox_id" = Option<String>, Query), ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Snapshot>)))]
async fn list_snapshots(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Snapshot>>> {
    let (sandbox, paging) = (query.optional("sandbox_id")?, query.paging()?);
    query.finish()?;
    Ok(Json(api.service.list_snapshots(&caller, sandbox, paging).await?))
}

/// Inspect a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path, description = "Its id or name")),
    responses((status = 200, description = "The snapshot", body = Snapshot)))]
async fn inspect_snapshot(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(snapshot): Path<String>,
) -> Result<Json<Snapshot>> {
    Ok(Json(api.service.inspect_snapshot(&caller, &snapshot).await?))
}

/// Change a snapshot's protection or labels
#[utoipa::path(patch, path = "/v1/snapshots/{snapshot}", tag = "snapshots", request_body = UpdateSnapshot,
    params(("snapshot" = String, Path, description = "Its id or name")),
    responses((status = 200, description = "The snapshot", body = Snapshot)))]
async fn update_snapshot(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(snapshot): Path<String>,
    Input(change, _): Input<UpdateSnapshot>,
) -> Result<Json<Snapshot>> {
    Ok(Json(api.service.update_snapshot(&caller, &snapshot, change).await?))
}

/// Delete a snapshot that is not protected
///
/// Sandboxes that were made from it are not disturbed.
#[utoipa::path(delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path, description = "Its id or name")),
    responses((status = 204, description = "Deleted")))]
async fn delete_snapshot(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(snapshot): Path<String>,
) -> Result<StatusCode> {
    api.service.delete_snapshot(&caller, &snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}
