//! `/mcp`: the Model Context Protocol over HTTP, with no sessions.
//!
//! A tool's REST requests go through this daemon's own router, under the client's key. Any `Host`
//! is served, as on the other routes: a page that rebinds its name to this address has no key, and
//! is refused for its `Origin` too.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::extract::{ConnectInfo, FromRequest, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use blastwall_mcp::{Daemon, Failure, Place, Server};
use blastwall_protocol::rest::{self, CreateSandbox, TENANT_HEADER};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tower::ServiceExt;

use super::Shared;
use super::extract::{Input, Query};
use super::problem::{Problem, Result};
use crate::id::Id;
use crate::limits::{JSON_BODY_BYTES, LABEL_VALUE_BYTES};
use crate::sandbox::Caller;

pub const ROUTE: &str = "/mcp";

/// Built on first use, since the router that it copies holds this route.
type Inner = Arc<OnceLock<Router>>;

struct InProcess {
    router: Router,
    headers: HeaderMap,
    peer: Option<ConnectInfo<SocketAddr>>,
    recipe: CreateSandbox,
}

pub fn routes() -> Router<Shared> {
    Router::new().route(ROUTE, post(serve)).layer(Extension(Inner::default()))
}

async fn serve(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Extension(inner): Extension<Inner>,
    query: Query,
    request: Request,
) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    // For the limits that every JSON body has.
    let message = Request::from_parts(head.clone(), body);
    let Input(message, _) = Input::<serde_json::Value>::from_request(message, &()).await?;
    check_origin(&api, &head.headers)?;
    let (place, recipe) = choose(&caller, query)?;

    let mut headers = HeaderMap::new();
    headers.insert(header::ACCEPT, HeaderValue::from_static(blastwall_mcp::ACCEPT));
    headers
        .extend(head.headers.remove(header::AUTHORIZATION).map(|it| (header::AUTHORIZATION, it)));
    if caller.key.contains('@') {
        let tenant = HeaderValue::try_from(&caller.tenant);
        headers.insert(TENANT_HEADER, tenant.map_err(|error| Problem::invalid(error.to_string()))?);
    }
    let router = inner.get_or_init(|| super::router(api)).clone();
    let peer = std::mem::take(&mut head.extensions).remove();
    let service = Server::new(InProcess { router, headers, peer, recipe }, place).over_http();
    let request = Request::from_parts(head, Body::from(message.to_string()));
    Ok(service.handle(request).await.map(Body::new))
}

fn check_origin(api: &Shared, headers: &HeaderMap) -> Result<()> {
    let allowed = api.origins.read();
    let is_allowed = |origin: &HeaderValue| allowed.iter().any(|it| it == "*" || origin == it);
    if headers.get_all(header::ORIGIN).iter().all(is_allowed) {
        return Ok(());
    }
    let detail = "a page from this `Origin` may not use the MCP server";
    Err(Problem::new(StatusCode::FORBIDDEN, "origin_not_allowed", detail)
        .hint("the operator can add it to `cors_origins`"))
}

/// The URL is the user's to write. All of it goes into the labels, so that a URL which names
/// another policy never finds a sandbox that has the old one.
fn choose(caller: &Caller, mut query: Query) -> Result<(Place, CreateSandbox)> {
    let given = query.optional::<Id>("sandbox")?.or(caller.sandbox);
    let mut name = |parameter| match query.optional::<String>(parameter)? {
        Some(name) if !(1..=LABEL_VALUE_BYTES).contains(&name.len()) => {
            Err(Problem::invalid(format!("`{parameter}` must have 1 to {LABEL_VALUE_BYTES} bytes")))
        }
        Some(_) if given.is_some() => Err(Problem::invalid(format!(
            "`{parameter}` is for a new sandbox, but the URL or the key names one that exists"
        ))),
        name => Ok(name),
    };
    let (workspace, template, policy) = (name("workspace")?, name("template")?, name("policy")?);
    query.finish()?;
    let labels = [
        ("mcp", "http"),
        ("mcp.key", &caller.key),
        ("mcp.workspace", workspace.as_deref().unwrap_or("default")),
        ("mcp.template", template.as_deref().unwrap_or_default()),
        ("mcp.policy", policy.as_deref().unwrap_or_default()),
    ];
    let place = match given {
        Some(id) => Place::Given(id.into()),
        None => Place::Own(labels.map(|(name, value)| (name.into(), value.into())).into()),
    };
    Ok((place, CreateSandbox { template, policy_name: policy, ..CreateSandbox::default() }))
}

impl InProcess {
    async fn call(&self, asked: blastwall_mcp::Request) -> Result<blastwall_mcp::Body, Failure> {
        let request = Request::builder().method(asked.method).uri(format!("/v1/{}", asked.route));
        let mut request = request.body(Body::from(asked.body)).map_err(Failure::new)?;
        *request.headers_mut() = self.headers.clone();
        if let Some(peer) = self.peer {
            request.extensions_mut().insert(peer);
        }
        let Ok(response) = self.router.clone().oneshot(request).await;
        if response.status().is_success() {
            return Ok(response.into_body().into_data_stream().map_err(Failure::new).boxed());
        }
        let status = response.status();
        let body =
            axum::body::to_bytes(response.into_body(), JSON_BODY_BYTES).await.unwrap_or_default();
        Err(match serde_json::from_slice::<rest::Problem>(&body) {
            Ok(problem) => Failure::Refused(problem.into()),
            Err(_) => Failure::new(format!("the daemon answered {status}")),
        })
    }
}

impl Daemon for InProcess {
    fn send(
        &self,
        request: blastwall_mcp::Request,
    ) -> BoxFuture<'_, Result<blastwall_mcp::Body, Failure>> {
        self.call(request).boxed()
    }

    fn recipe(&self) -> BoxFuture<'_, Result<CreateSandbox, Failure>> {
        std::future::ready(Ok(self.recipe.clone())).boxed()
    }
}
