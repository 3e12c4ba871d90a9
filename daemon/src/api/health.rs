//! Routes about the daemon itself.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::problem::{Problem, Result};
use crate::metrics::METRICS;
use crate::sandbox::{Caller, Error, Scope};
use axum::Extension;

pub fn open() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(readiness))
        .routes(routes!(description))
}

pub fn guarded() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(guarded_metrics))
}

/// Whether the daemon is up
#[utoipa::path(get, path = "/healthz", tag = "daemon", responses((status = 200, description = "It is", body = String)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether sandboxes can be created
#[utoipa::path(get, path = "/readyz", tag = "daemon", responses((status = 200, description = "They can", body = String)))]
async fn readiness(State(api): State<Shared>) -> Result<&'static str> {
    if api.service.draining.load(Ordering::Relaxed) {
        return Err(Error::Draining.into());
    }
    if api.service.cluster.as_ref().is_some_and(|cluster| !cluster.is_served()) {
        return Err(Error::NoDatabase.into());
    }
    let not_ready = || {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "not_ready",
            "the daemon is starting or stopping",
        )
    };
    api.ready.load(Ordering::Relaxed).then_some("ready\n").ok_or_else(not_ready)
}

/// This description
#[utoipa::path(get, path = "/openapi.json", tag = "daemon", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn description() -> impl IntoResponse {
    static SPEC: LazyLock<utoipa::openapi::OpenApi> = LazyLock::new(super::openapi);
    axum::Json(&*SPEC)
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", tag = "daemon", responses((status = 200, description = "The text format", body = String)))]
async fn guarded_metrics(Extension(caller): Extension<Caller>) -> Result<impl IntoResponse> {
    caller.need(Scope::Operator)?;
    metrics().await
}

pub async fn metrics() -> Result<impl IntoResponse> {
    let text = METRICS.render().map_err(|error| Error::Internal(error.into()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
