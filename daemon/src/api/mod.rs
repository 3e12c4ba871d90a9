//! The REST API: a thin adapter from HTTP to the sandbox service.

mod auth;
mod extract;
mod files;
mod health;
mod ndjson;
mod observe;
mod problem;
mod processes;
mod sandboxes;
mod server;
mod spec;

pub use auth::Keys;
pub use server::serve;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use utoipa_axum::router::OpenApiRouter;

use crate::sandbox::Service;

pub struct Api {
    pub service: Arc<Service>,
    pub keys: Keys,
    /// Whether sandboxes can be created without waiting for a first snapshot.
    pub ready: AtomicBool,
}

type Shared = Arc<Api>;

/// The routes that need a key.
fn guarded() -> OpenApiRouter<Shared> {
    sandboxes::routes().merge(processes::routes()).merge(files::routes()).merge(health::guarded())
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    spec::complete(guarded().into_openapi(), health::open().into_openapi())
}

pub fn router(api: Shared) -> Router {
    let guarded =
        Router::from(guarded()).route_layer(from_fn_with_state(api.clone(), auth::require_key));
    guarded
        .merge(health::open())
        .fallback(problem::no_route)
        .method_not_allowed_fallback(problem::wrong_method)
        .layer(from_fn(observe::request))
        .with_state(api)
}

/// For `metrics_listen`, which takes no key.
pub fn metrics_router() -> Router {
    Router::new().route("/metrics", axum::routing::get(health::metrics)).fallback(problem::no_route)
}
