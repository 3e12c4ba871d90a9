//! The REST API: a thin adapter from HTTP to the sandbox service.

mod approvals;
mod audit;
mod auth;
mod batches;
mod cluster;
mod connections;
mod console;
mod cors;
mod e2b;
mod events;
mod extract;
mod files;
mod head;
mod health;
mod keys;
mod lifecycle;
mod mcp;
mod ndjson;
mod nodes;
mod observe;
mod operation;
mod policies;
mod ports;
mod previews;
mod problem;
mod processes;
mod relay;
mod runs;
mod sandboxes;
mod secrets;
mod server;
mod sheddable;
mod snapshots;
mod sockets;
mod spec;
mod templates;
mod tenants;
mod tickets;
mod uploads;

pub use cluster::link_router;
pub use operation::ReloadRequest;
pub use server::serve;
pub use tickets::Tickets;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use parking_lot::RwLock;
use tokio::sync::mpsc;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::build::Builds;
use crate::cluster::Listener;
use crate::run::Runs;
use crate::sandbox::Service;

pub struct Api {
    pub service: Arc<Service>,
    pub builds: Arc<Builds>,
    pub runs: Arc<Runs>,
    pub tickets: Tickets,
    pub e2b: e2b::Memory,
    /// A preview's URL, with `*` for its token.
    pub preview_url: String,
    /// Whether sandboxes can be created without waiting for a first snapshot.
    pub ready: AtomicBool,
    /// `cors_origins`, as last loaded.
    pub origins: RwLock<Vec<String>>,
    pub reloads: mpsc::Sender<ReloadRequest>,
}

type Shared = Arc<Api>;

/// The routes that need a key, less those to guests' ports, which take any method and path.
fn guarded() -> OpenApiRouter<Shared> {
    let groups = [
        sandboxes::routes(),
        lifecycle::routes(),
        snapshots::routes(),
        processes::routes(),
        events::routes(),
        files::routes(),
        sockets::routes(),
        previews::routes(),
        tickets::routes(),
        keys::routes(),
        secrets::routes(),
        policies::routes(),
        approvals::routes(),
        uploads::routes(),
        templates::routes(),
        runs::routes(),
        tenants::routes(),
        audit::routes(),
        operation::routes(),
        nodes::routes(),
    ];
    groups.into_iter().fold(health::guarded(), OpenApiRouter::merge)
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    let guarded = guarded().into_openapi().merge_from(ports::Description::openapi());
    spec::complete(guarded, health::open().into_openapi())
}

pub fn router(api: Shared) -> Router {
    let guarded = Router::from(guarded()).merge(ports::routes()).merge(mcp::routes());
    let routes = guarded
        .route_layer(from_fn(connections::occupy))
        .route_layer(from_fn_with_state(api.clone(), audit::record))
        .route_layer(from_fn_with_state(api.clone(), auth::require_key))
        .merge(e2b::routes(&api))
        .merge(console::routes())
        .merge(health::open());
    let in_sandboxes = e2b::inner_routes(&api).map(|routes| finish(routes, api.clone()));
    let router = finish(routes, api.clone()).layer(from_fn_with_state(in_sandboxes, e2b::divert));
    cluster::dispatch(router, &api, Listener::Api)
}

fn finish(routes: Router<Shared>, api: Shared) -> Router {
    routes
        .fallback(problem::no_route)
        .method_not_allowed_fallback(problem::wrong_method)
        .layer(from_fn(head::check))
        .layer(from_fn_with_state(api.clone(), observe::request))
        .layer(from_fn_with_state(api.clone(), cors::allow))
        .with_state(api)
}

pub fn preview_router(api: Shared) -> Router {
    let router = previews::router(api.clone()).layer(from_fn(connections::occupy));
    cluster::dispatch(router.layer(from_fn(head::check)), &api, Listener::Previews)
}

/// For `metrics_listen`, which takes no key.
pub fn metrics_router() -> Router {
    Router::new().route("/metrics", axum::routing::get(health::metrics)).fallback(problem::no_route)
}
