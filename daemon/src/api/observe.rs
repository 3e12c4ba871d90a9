//! A span, an id, a count and a time for each request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{ConnectInfo, MatchedPath, Request, State};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use blastwall_protocol::rest::Problem;
use tracing::Instrument;
use tracing::field::Empty;

use super::Shared;
use super::audit::Asked;
use crate::id::Id;
use crate::metrics::METRICS;
use crate::telemetry;

const KNOWN_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const TIMED: [&str; 7] =
    ["create_sandbox", "exec", "pause", "resume", "create_snapshot", "fork", "roll_back"];

pub async fn request(State(api): State<Shared>, mut request: Request, next: Next) -> Response {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let asked = Arc::new(Asked {
        id: Id::generate().to_string(),
        method: name(request.method()),
        route: request.extensions().get::<MatchedPath>().cloned(),
        uri: request.uri().clone(),
        client: peer.map(|peer| peer.ip().to_canonical()),
    });
    request.extensions_mut().insert(asked.clone());
    // The route's pattern, never its path or query, which hold what clients choose.
    let (method, route, began) = (asked.method, asked.route(), Instant::now());
    let span = tracing::info_span!(
        target: telemetry::REQUEST,
        "request",
        request_id = asked.id,
        method,
        route,
        trace_id = Empty,
        otel.name = %format_args!("{method} {route}"),
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = method,
        http.route = route,
        http.response.status_code = Empty,
    );
    telemetry::join_trace(&span, request.headers());

    let mut response = next.run(request).instrument(span.clone()).await;
    let (status, elapsed) = (response.status(), began.elapsed());
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.record("otel.status_code", "error");
    }
    let code = response.extensions().get::<Problem>().map(|problem| problem.code.as_str());
    let duration_ms = elapsed.as_millis() as u64;
    tracing::debug!(parent: &span, status = status.as_u16(), code, duration_ms, "answered");

    let seconds = elapsed.as_secs_f64();
    METRICS.http_requests.with_label_values(&[method, route, status.as_str()]).inc();
    METRICS.http_request_seconds.with_label_values(&[method, route]).observe(seconds);
    if status.is_success() && method == "POST" && TIMED.contains(&asked.operation()) {
        METRICS.operation_seconds.with_label_values(&[asked.operation()]).observe(seconds);
    }
    if let Some(code) = code.filter(|_| matches!(status.as_u16(), 401 | 403 | 429 | 503)) {
        METRICS.denials.with_label_values(&[status.as_str(), code]).inc();
    }
    super::audit::record_refusal(&api.service.audit, &asked, &response);
    if let Ok(id) = HeaderValue::try_from(&asked.id) {
        response.headers_mut().insert("x-request-id", id);
    }
    response
}

fn name(method: &Method) -> &'static str {
    KNOWN_METHODS.into_iter().find(|known| *known == method.as_str()).unwrap_or("other")
}
