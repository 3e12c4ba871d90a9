//! Routes for runs.

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use blastwall_protocol::rest::{CreateRun, Page, Run, RunArtifact, RunEvent, RunReceipt, RunState};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Input, Path, Query};
use super::problem::{Problem, Result};
use super::spec::Binary;
use super::{Shared, ndjson};
use crate::run::Error;
use crate::sandbox::{Caller, excerpt};
use crate::store::RunFilter;

const CHUNK_BYTES: usize = 256 * 1024;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_run, list_runs))
        .routes(routes!(inspect_run, delete_run))
        .routes(routes!(cancel_run))
        .routes(routes!(read_run_log))
        .routes(routes!(list_run_artifacts))
        .routes(routes!(download_run_artifact))
        .routes(routes!(run_receipt))
        .routes(routes!(clear_run_cache))
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let detail = error.to_string();
        match error {
            Error::NotFound(_) => Self::new(StatusCode::NOT_FOUND, "run_not_found", detail)
                .hint("`blastwall runs ls` shows the ones that do"),
            Error::ArtifactNotFound(_) => {
                Self::new(StatusCode::NOT_FOUND, "artifact_not_found", detail)
                    .hint("give the `id` that the run's list of artifacts shows")
            }
            Error::NotEnded => {
                Self::new(StatusCode::CONFLICT, "run_not_ended", detail).hint("cancel it first")
            }
            Error::Service(error) => error.into(),
        }
    }
}

/// Start a run
///
/// Answers once it is queued.
#[utoipa::path(post, path = "/v1/runs", tag = "runs", request_body = CreateRun,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The run", body = Run)))]
async fn create_run(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateRun>,
) -> Result<(StatusCode, Json<Run>)> {
    Ok((StatusCode::CREATED, Json(api.runs.submit(&caller, request, once).await?)))
}

/// List runs, newest first
#[utoipa::path(get, path = "/v1/runs", tag = "runs",
    params(
        ("state" = Option<Vec<RunState>>, Query, description = "Any of these"),
        ("repository" = Option<String>, Query),
        ("commit" = Option<String>, Query),
        ("concurrency_group" = Option<String>, Query),
        ("label" = Option<Vec<String>>, Query, description = "`NAME=VALUE` or `NAME`; all must match"),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Run>)))]
async fn list_runs(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Run>>> {
    let labels = query.labels()?.into_iter().map(|(name, value)| (format!("label.{name}"), value));
    let mut filter = RunFilter { states: Vec::new(), facts: labels.collect() };
    for name in ["repository", "commit", "concurrency_group"] {
        filter.facts.extend(query.optional(name)?.map(|value| (name.into(), Some(value))));
    }
    for name in query.repeated("state")?.iter().flat_map(|names| names.split(',')) {
        match serde_json::from_value(name.trim().to_ascii_lowercase().into()) {
            Ok(RunState::Unknown) | Err(_) => {
                let problem =
                    Problem::invalid(format!("`state`: \"{}\" is not a state", excerpt(name)));
                let hint = "the states are queued, running, passed, failed, errored and cancelled";
                return Err(problem.hint(hint));
            }
            Ok(state) if !filter.states.contains(&state) => filter.states.push(state),
            Ok(_) => {}
        }
    }
    let paging = query.paging()?;
    query.finish()?;
    Ok(Json(api.runs.list(&caller, &filter, paging).await?))
}

/// Inspect a run
#[utoipa::path(get, path = "/v1/runs/{id}", tag = "runs",
    params(("id" = String, Path), ("wait_seconds" = Option<u64>, Query, description = "How long to wait for its end")),
    responses((status = 200, description = "The run", body = Run)))]
async fn inspect_run(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Json<Run>> {
    let wait_seconds = query.optional("wait_seconds")?.unwrap_or(0);
    query.finish()?;
    Ok(Json(api.runs.inspect(&caller, &id, wait_seconds).await?))
}

/// Delete a run that has ended, with its log, artifacts and snapshots
#[utoipa::path(delete, path = "/v1/runs/{id}", tag = "runs", params(("id" = String, Path)),
    responses((status = 204, description = "Deleted")))]
async fn delete_run(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.runs.delete(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Cancel a run
///
/// Waits up to 30 seconds for it to end. Safe to repeat.
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", tag = "runs", params(("id" = String, Path)),
    responses((status = 200, description = "The run", body = Run)))]
async fn cancel_run(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Run>> {
    Ok(Json(api.runs.cancel(&caller, &id).await?))
}

/// Read or follow a run's log
#[utoipa::path(get, path = "/v1/runs/{id}/log", tag = "runs",
    params(("id" = String, Path),
        ("skip" = Option<u64>, Query, description = "How many lines to leave out, not counting keepalives"),
        ("follow" = Option<bool>, Query, description = "Go on to the run's end. Default: true")),
    responses((status = 200, description = "One event a line", body = RunEvent, content_type = "application/x-ndjson")))]
async fn read_run_log(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Response> {
    let (skip, follow) = (query.optional("skip")?.unwrap_or(0), query.flag_or("follow", true)?);
    query.finish()?;
    Ok(ndjson::respond(api.runs.log(&caller, &id, skip, follow).await?))
}

/// List a run's artifacts, by name
#[utoipa::path(get, path = "/v1/runs/{id}/artifacts", tag = "runs", params(("id" = String, Path)),
    responses((status = 200, description = "All of them", body = Page<RunArtifact>)))]
async fn list_run_artifacts(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Page<RunArtifact>>> {
    Ok(Json(api.runs.artifacts(&caller, &id).await?))
}

/// Download an artifact
#[utoipa::path(get, path = "/v1/runs/{id}/artifacts/{artifact}", tag = "runs",
    params(("id" = String, Path), ("artifact" = String, Path, description = "Its id")),
    responses((status = 200, description = "Its bytes", body = Binary, content_type = "application/octet-stream")))]
async fn download_run_artifact(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, artifact)): Path<(String, String)>,
) -> Result<Response> {
    let (artifact, file) = api.runs.artifact(&caller, &id, &artifact).await?;
    let name =
        utf8_percent_encode(artifact.name.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    // A browser that is sent here must not run what a guest wrote, in the API's origin.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_LENGTH, artifact.size_bytes.to_string()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES))).into_response())
}

/// What a run was made from, and what its sandboxes did
#[utoipa::path(get, path = "/v1/runs/{id}/receipt", tag = "runs", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt", body = RunReceipt)))]
async fn run_receipt(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<RunReceipt>> {
    Ok(Json(api.runs.receipt(&caller, &id).await?))
}

/// Empty the tenant's cache of warm dependencies
#[utoipa::path(delete, path = "/v1/run-cache", tag = "runs",
    params(("repository" = Option<String>, Query, description = "Only this one's entries")),
    responses((status = 204, description = "Emptied")))]
async fn clear_run_cache(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<StatusCode> {
    let repository = query.optional("repository")?;
    query.finish()?;
    api.runs.clear_cache(&caller, repository).await?;
    Ok(StatusCode::NO_CONTENT)
}
