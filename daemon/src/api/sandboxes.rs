//! Routes that create, find, change and destroy sandboxes.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, CreateSandbox, Page, Sandbox, SandboxMetrics, UpdateSandbox};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::{Problem, Result};
use crate::sandbox::{Caller, excerpt};
use crate::store::SandboxFilter;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox, list_sandboxes, destroy_sandboxes))
        .routes(routes!(inspect_sandbox, update_sandbox, destroy_sandbox))
        .routes(routes!(sandbox_metrics))
}

/// Create a sandbox
///
/// Answers when commands can run in it.
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = CreateSandbox,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The sandbox", body = Sandbox)))]
async fn create_sandbox(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    Ok((StatusCode::CREATED, Json(api.service.create(&caller, request, once).await?)))
}

/// List sandboxes, newest first
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("state" = Option<Vec<rest::State>>, Query, description = "Any of these"),
        ("label" = Option<Vec<String>>, Query, description = "All of these, as `NAME=VALUE` or `NAME`"),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Sandbox>)))]
async fn list_sandboxes(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Sandbox>>> {
    let mut filter = SandboxFilter { states: Vec::new(), labels: query.labels()? };
    for name in query.repeated("state")?.iter().flat_map(|names| names.split(',')) {
        match serde_json::from_value(name.trim().to_ascii_lowercase().into()) {
            Ok(rest::State::Unknown) | Err(_) => {
                let problem =
                    Problem::invalid(format!("`state`: \"{}\" is not a state", excerpt(name)));
                return Err(problem.hint(
                    "the states are starting, running, pausing, paused, resuming and ended",
                ));
            }
            Ok(state) if !filter.states.contains(&state) => filter.states.push(state),
            Ok(_) => {}
        }
    }
    let paging = query.paging()?;
    query.finish()?;
    Ok(Json(api.service.list(&caller, &filter, paging).await?))
}

/// Destroy every sandbox that has these labels
#[utoipa::path(delete, path = "/v1/sandboxes", tag = "sandboxes",
    params(("label" = Vec<String>, Query, description = "`NAME=VALUE` or `NAME`")),
    responses((status = 204, description = "They have ended")))]
async fn destroy_sandboxes(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<StatusCode> {
    let labels = query.labels()?;
    query.finish()?;
    api.service.destroy_group(&caller, &labels).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Inspect a sandbox, also one that has ended
#[utoipa::path(get, path = "/v1/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
async fn inspect_sandbox(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.inspect(&caller, &id).await?))
}

/// Change a sandbox's labels or deadline
#[utoipa::path(patch, path = "/v1/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)),
    request_body = UpdateSandbox, responses((status = 200, description = "The sandbox", body = Sandbox)))]
async fn update_sandbox(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(change, _): Input<UpdateSandbox>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.update(&caller, &id, change).await?))
}

/// Destroy a sandbox
///
/// Safe to repeat.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)),
    responses((status = 204, description = "It has ended")))]
async fn destroy_sandbox(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.service.destroy(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What a sandbox uses, as its guest reports it
#[utoipa::path(get, path = "/v1/sandboxes/{id}/metrics", tag = "sandboxes", params(("id" = String, Path)),
    responses((status = 200, description = "The figures", body = SandboxMetrics)))]
async fn sandbox_metrics(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<SandboxMetrics>> {
    Ok(Json(api.service.metrics(&caller, &id).await?))
}
