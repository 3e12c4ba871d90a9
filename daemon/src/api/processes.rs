//! Routes that run commands and read their output.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use blastwall_protocol::rest::{
    Exec, ExecResult, OutputEvent, Page, Process, SendSignal, TerminalSize,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Input, Path, Query, discard};
use super::problem::Result;
use super::spec::Binary;
use super::{Shared, ndjson};
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(exec))
        .routes(routes!(start_process, list_processes))
        .routes(routes!(inspect_process))
        .routes(routes!(read_output))
        .routes(routes!(write_stdin))
        .routes(routes!(signal_process))
        .routes(routes!(resize_terminal))
}

/// Run a command
///
/// Answers when the process exits, whatever its code. With `Accept: application/x-ndjson` the
/// answer is a stream of its exact output. The process carries on if the client leaves.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "processes", request_body = Exec,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 200, description = "The result, or its events",
        content((ExecResult = "application/json"), (OutputEvent = "application/x-ndjson")))))]
async fn exec(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    headers: HeaderMap,
    Input(request, once): Input<Exec>,
) -> Result<Response> {
    let reader = api.service.exec(&caller, &id, request, once).await?;
    let mut accepted =
        headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if accepted.any(|types| types.to_ascii_lowercase().contains(ndjson::MEDIA_TYPE)) {
        return Ok(ndjson::respond(reader.into_events()));
    }
    Ok(Json(reader.gather().await?).into_response())
}

/// Start a command in the background
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes", tag = "processes", request_body = Exec,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The process; `exit` says if it failed to start", body = Process)))]
async fn start_process(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, once): Input<Exec>,
) -> Result<(StatusCode, Json<Process>)> {
    let (process, _) = api.service.spawn(&caller, &id, request, once).await?;
    Ok((StatusCode::CREATED, Json(process)))
}

/// List processes, newest first, also those that have exited
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", tag = "processes",
    params(("id" = String, Path), ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Process>)))]
async fn list_processes(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Json<Page<Process>>> {
    let paging = query.paging()?;
    query.finish()?;
    Ok(Json(api.service.list_processes(&caller, &id, paging).await?))
}

/// Inspect a process
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path)),
    responses((status = 200, description = "The process", body = Process)))]
async fn inspect_process(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, process)): Path<(String, String)>,
) -> Result<Json<Process>> {
    Ok(Json(api.service.inspect_process(&caller, &id, &process).await?))
}

/// Read a process's output from these offsets to its exit
///
/// Works after the sandbox has ended, and does not wake a paused one.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}/output", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path),
        ("stdout_offset" = Option<u64>, Query), ("stderr_offset" = Option<u64>, Query),
        ("follow" = Option<bool>, Query, description = "With `false`, stop at what has been written so far")),
    responses((status = 200, description = "The events", body = OutputEvent, content_type = "application/x-ndjson")))]
async fn read_output(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, process)): Path<(String, String)>,
    mut query: Query,
) -> Result<Response> {
    let offsets = [query.optional("stdout_offset")?, query.optional("stderr_offset")?];
    let follow = query.flag_or("follow", true)?;
    query.finish()?;
    let mut reader =
        api.service.output(&caller, &id, &process, offsets.map(Option::unwrap_or_default)).await?;
    if !follow {
        reader.stop_at_present_end();
    }
    Ok(ndjson::respond(reader.into_events()))
}

/// Write to a process's standard input
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/stdin", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path),
        ("close" = Option<bool>, Query, description = "End the input after this")),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 204, description = "The guest has it")))]
async fn write_stdin(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, process)): Path<(String, String)>,
    mut query: Query,
    body: Body,
) -> Result<StatusCode> {
    let close = query.flag("close")?;
    query.finish()?;
    let mut body = body.into_data_stream();
    let outcome = api.service.write_stdin(&caller, (&id, &process), &mut body, close).await;
    outcome.inspect_err(|_| discard(Body::from_stream(body)))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a process and all its descendants
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/signal", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path)), request_body = SendSignal,
    responses((status = 204, description = "Sent")))]
async fn signal_process(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, process)): Path<(String, String)>,
    Input(request, _): Input<SendSignal>,
) -> Result<StatusCode> {
    api.service.signal(&caller, &id, &process, &request.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a process's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/resize", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path)), request_body = TerminalSize,
    responses((status = 204, description = "Resized")))]
async fn resize_terminal(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((id, process)): Path<(String, String)>,
    Input(size, _): Input<TerminalSize>,
) -> Result<StatusCode> {
    api.service.resize(&caller, &id, &process, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
