//! Native problems, in the three forms that the SDKs read.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use blastwall_protocol::rest::Problem;
use serde_json::{Value, json};

use super::envd::{RPC_PREFIXES, wire};
use super::{ENVD_PORT, port};

/// The SDKs look for these words.
const KILLED: &str = "the sandbox was killed or reached its end of life";

pub async fn of_control_plane(request: Request, next: Next) -> Response {
    rewrite(next.run(request).await, |problem| match (problem.code.as_str(), problem.status) {
        ("sandbox_ended", _) => plain(404, message(problem)),
        (_, 422) => plain(400, message(problem)),
        (_, status) => plain(status, message(problem)),
    })
}

pub async fn of_sandbox(request: Request, next: Next) -> Response {
    let is_rpc = port(&request) == Some(ENVD_PORT)
        && RPC_PREFIXES.iter().any(|prefix| request.uri().path().starts_with(prefix));
    let streams = super::header(&request, "content-type") == Some(wire::STREAM_TYPE);
    rewrite(next.run(request).await, |problem| match (is_rpc, streams) {
        (true, true) => wire::refuse_stream(problem),
        (true, false) => (status(classify(problem).0), Json(of_rpc(problem))).into_response(),
        (false, _) => of_port(problem),
    })
}

pub fn of_port(problem: &Problem) -> Response {
    plain(classify(problem).0, within_sandbox(problem))
}

/// Keeps the problem and the caller beside the answer, for the audit log and the metrics.
pub fn rewrite(response: Response, form: impl FnOnce(&Problem) -> Response) -> Response {
    let Some(mut new) = response.extensions().get::<Problem>().map(form) else { return response };
    let (old, _) = response.into_parts();
    let wait = old.headers.get(header::RETRY_AFTER).cloned();
    new.headers_mut().extend(wait.map(|wait: HeaderValue| (header::RETRY_AFTER, wait)));
    *new.extensions_mut() = old.extensions;
    new
}

pub fn of_rpc(problem: &Problem) -> Value {
    json!({"code": classify(problem).1, "message": within_sandbox(problem)})
}

pub fn body(status: u16, message: String) -> Value {
    json!({"code": status, "message": message})
}

fn plain(code: u16, message: String) -> Response {
    (status(code), Json(body(code, message))).into_response()
}

fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

pub fn message(problem: &Problem) -> String {
    let detail = &problem.detail;
    problem.hint.as_ref().map_or_else(|| detail.clone(), |hint| format!("{detail} ({hint})"))
}

fn within_sandbox(problem: &Problem) -> String {
    match problem.code.as_str() {
        "sandbox_ended" | "sandbox_not_found" => {
            format!("The sandbox was not found: {KILLED}; {}", problem.detail)
        }
        "sandbox_paused" => format!("The sandbox was not found running: {}", message(problem)),
        "port_not_open" => {
            format!("The sandbox is running but port is not open: {}", problem.detail)
        }
        _ => message(problem),
    }
}

/// The status, and the code of the Connect protocol.
fn classify(problem: &Problem) -> (u16, &'static str) {
    match (problem.code.as_str(), problem.status) {
        ("sandbox_ended" | "sandbox_not_found" | "sandbox_paused" | "interrupted", _) => {
            (502, "unavailable")
        }
        ("process_exited", _) | (_, 404) => (404, "not_found"),
        ("already_exists", _) => (409, "already_exists"),
        ("is_a_directory" | "not_a_directory", _) | (_, 400 | 422) => (400, "invalid_argument"),
        ("sandbox_disk_full", _) => (507, "internal"),
        ("deadline_exceeded", _) => (504, "deadline_exceeded"),
        (_, 401) => (401, "unauthenticated"),
        (_, 403) => (403, "permission_denied"),
        (_, 429) => (429, "resource_exhausted"),
        (_, 501) => (501, "unimplemented"),
        (_, status @ (502 | 503)) => (status, "unavailable"),
        (_, status @ ..=499) => (status, "failed_precondition"),
        (_, status) => (status, "internal"),
    }
}
