//! E2B's API, for its unmodified SDKs: a second adapter over the same service.
//!
//! Its control plane takes an API key. What E2B serves from inside a sandbox is served here, on
//! the host, for a token that stands for that key. So no guest ever holds either.
//! Handlers fail with the native problems, which `error` rewrites on their way out.

mod access;
mod envd;
mod error;
mod gzip;
mod lifecycle;
mod listing;
mod network;
mod notes;
mod ports;
mod snapshots;
mod templates;
mod view;

pub use access::{key_in, signed_for};
pub use ports::visit;

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use serde_json::Value;
use tower::ServiceExt;

use super::problem::{Problem, Result};
use super::{Shared, audit, connections};
use crate::sandbox::excerpt;

pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const ENVD_PORT: u16 = 49983;

/// By method and route, the native operation that the audit log and the metrics name.
const OPERATIONS: [(&str, &str, &str); 38] = [
    ("POST", "/sandboxes", "create_sandbox"),
    ("POST", "/v2/sandboxes", "create_sandbox"),
    ("GET", "/v2/sandboxes", "list_sandboxes"),
    ("GET", "/sandboxes/{id}", "inspect_sandbox"),
    ("DELETE", "/sandboxes/{id}", "destroy_sandbox"),
    ("POST", "/sandboxes/{id}/connect", "connect"),
    ("POST", "/v2/sandboxes/{id}/connect", "connect"),
    ("POST", "/sandboxes/{id}/timeout", "update_sandbox"),
    ("POST", "/sandboxes/{id}/pause", "pause"),
    ("POST", "/sandboxes/{id}/fork", "fork"),
    ("PUT", "/sandboxes/{id}/network", "replace_sandbox_policy"),
    ("GET", "/sandboxes/{id}/metrics", "sandbox_metrics"),
    ("POST", "/sandboxes/{id}/snapshots", "create_snapshot"),
    ("GET", "/snapshots", "list_snapshots"),
    ("DELETE", "/templates/{template}", "delete_template"),
    ("POST", "/v3/templates", "request_build"),
    ("POST", "/v2/templates/{template}/builds/{build}", "build_template"),
    ("GET", "/templates/{template}/files/{hash}", "request_upload"),
    ("PUT", "/templates/{template}/uploads/{build}/{hash}", "create_upload"),
    ("GET", "/files", "download_file"),
    ("POST", "/files", "upload_file"),
    ("POST", "/filesystem.Filesystem/Stat", "stat_file"),
    ("POST", "/filesystem.Filesystem/ListDir", "list_files"),
    ("POST", "/filesystem.Filesystem/MakeDir", "make_directory"),
    ("POST", "/filesystem.Filesystem/Move", "move_file"),
    ("POST", "/filesystem.Filesystem/Remove", "remove_file"),
    ("POST", "/filesystem.Filesystem/WatchDir", "watch_files"),
    ("POST", "/filesystem.Filesystem/CreateWatcher", "watch_files"),
    ("POST", "/filesystem.Filesystem/GetWatcherEvents", "watch_files"),
    ("POST", "/filesystem.Filesystem/RemoveWatcher", "end_watch"),
    ("POST", "/process.Process/Start", "start_process"),
    ("POST", "/process.Process/Connect", "read_output"),
    ("POST", "/process.Process/List", "list_processes"),
    ("POST", "/process.Process/SendInput", "write_stdin"),
    ("POST", "/process.Process/StreamInput", "write_stdin"),
    ("POST", "/process.Process/CloseStdin", "write_stdin"),
    ("POST", "/process.Process/SendSignal", "signal_process"),
    ("POST", "/process.Process/Update", "resize_terminal"),
];

/// What a request has beside the fields that are understood.
type Others = BTreeMap<String, Value>;

/// What lasts from one request to the next, but not through a restart.
#[derive(Default)]
pub struct Memory {
    watchers: envd::Watchers,
    builds: templates::Requested,
}

pub fn operation(method: &str, route: &str) -> Option<&'static str> {
    if ports::ROUTES.contains(&route) {
        return Some("guest_port");
    }
    OPERATIONS.iter().find(|known| (known.0, known.1) == (method, route)).map(|known| known.2)
}

/// The control plane.
pub fn routes(api: &Shared) -> Router<Shared> {
    let lacking = |what: &'static str| any(async move || unsupported(what));
    let routes = Router::new()
        .route("/sandboxes", post(lifecycle::create))
        .route("/v2/sandboxes", post(lifecycle::create).get(listing::list))
        .route("/sandboxes/{id}", get(listing::inspect).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{template}", delete(snapshots::delete))
        .merge(templates::routes())
        .route("/templates/tags", lacking("template tags"))
        .route("/templates/{template}/tags", lacking("template tags"))
        .route("/volumes", lacking("volumes"))
        .route("/volumes/{*rest}", lacking("volumes"))
        .route("/secrets", lacking("E2B's secrets"))
        .route("/secrets/{*rest}", lacking("E2B's secrets"));
    let keyed = recorded(api, routes).route_layer(from_fn_with_state(api.clone(), access::by_key));
    let uploads = recorded(api, templates::upload_route())
        .route_layer(from_fn_with_state(api.clone(), templates::by_url));
    keyed.merge(uploads).route_layer(from_fn(error::of_control_plane))
}

fn recorded(api: &Shared, routes: Router<Shared>) -> Router<Shared> {
    routes
        .route_layer(from_fn(connections::occupy))
        .route_layer(from_fn_with_state(api.clone(), audit::record))
}

/// The routers for what E2B would send into a sandbox: envd's, and that of every other port.
pub fn inner_routes(api: &Shared) -> [Router<Shared>; 2] {
    [(envd::routes(), false), (ports::routes(), true)].map(|(routes, is_port)| {
        recorded(api, routes)
            .route_layer(from_fn_with_state((api.clone(), is_port), access::by_token))
            .route_layer(from_fn(error::of_sandbox))
    })
}

/// A request for a sandbox is known by a header, and its path may be anything.
pub async fn divert(
    State([envd, ports]): State<[Router; 2]>,
    mut request: Request,
    next: Next,
) -> Response {
    let router = match (request.headers().contains_key(SANDBOX_HEADER), port(&request)) {
        (false, _) if request.uri().path() != "/files" => return next.run(request).await,
        (false, _) | (true, Some(ENVD_PORT)) => envd,
        (true, _) => ports,
    };
    request.extensions_mut().remove::<MatchedPath>();
    router.oneshot(request).await.into_response()
}

fn port(request: &Request) -> Option<u16> {
    header(request, PORT_HEADER).map_or(Some(ENVD_PORT), |port| port.parse().ok())
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    Some(request.headers().get(name)?.to_str().ok()?.trim())
}

fn unsupported(what: &str) -> Problem {
    Problem::new(StatusCode::NOT_IMPLEMENTED, "unsupported", format!("Blastwall lacks {what}"))
}

/// A field that asks for nothing passes, so that a newer SDK's defaults do.
fn refuse_others(others: &Others) -> Result<()> {
    fn asks(value: &Value) -> bool {
        match value {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => fields.values().any(asks),
            Value::Bool(true) | Value::Number(_) => true,
        }
    }
    let asked = others.iter().find(|(_, value)| asks(value));
    asked.map_or(Ok(()), |(name, _)| Err(unsupported(&format!("`{}`", excerpt(name)))))
}
