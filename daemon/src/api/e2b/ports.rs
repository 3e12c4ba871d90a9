//! A guest's ports, which the SDKs name in headers or as `PORT-ID.DOMAIN`.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::access::{self, Grant, KEY_HEADER, TOKEN_HEADER, TRAFFIC_HEADER};
use super::notes::Note;
use super::{ENVD_PORT, PORT_HEADER, SANDBOX_HEADER, envd, error};
use crate::api::problem::{Problem, Result};
use crate::api::relay::relay;
use crate::api::{Api, Shared, ports};
use crate::id::Id;
use crate::sandbox::{Caller, Error};

pub const ROUTES: [&str; 2] = ["/", "/{*guest_path}"];
/// It runs whatever it is sent, so it is never public.
const INTERPRETER_PORT: u16 = 49999;
/// The sandbox's variables, for the interpreter, which was started before they were known.
const ENVIRONMENT_HEADER: &str = "blastwall-env";

pub fn routes() -> Router<Shared> {
    ROUTES.iter().fold(Router::new(), |router, route| router.route(route, any(by_header)))
}

async fn by_header(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut request: Request,
) -> Result<Response> {
    let port = super::port(&request).ok_or_else(|| Problem::invalid("the port is not a number"))?;
    for name in [header::COOKIE, header::REFERER] {
        request.headers_mut().remove(name);
    }
    let host = HeaderValue::try_from(format!("localhost:{port}")).ok();
    request.headers_mut().extend(host.map(|host| (header::HOST, host)));
    let requested = format!("http://localhost:{port}{}", request.uri().path());
    let mut response = forward(&api, &caller, &envd::sandbox_of(&caller), port, request).await?;
    ports::confine(response.headers_mut(), "", &requested);
    Ok(response)
}

/// On the listener for previews. Gives the request back unless its host's `label` names a port.
pub async fn visit(api: &Api, label: &str, request: Request) -> Result<Response, Request> {
    let named = label.split_once('-').and_then(|(port, id)| port.parse().ok().zip(id.parse().ok()));
    let Some((port, id)) = named else { return Err(request) };
    let response = by_host(api, id, port, request).await.into_response();
    Ok(error::rewrite(response, error::of_port))
}

async fn by_host(api: &Api, id: Id, port: u16, request: Request) -> Result<Response> {
    let (service, text) = (&api.service, id.to_string());
    let token = super::header(&request, TRAFFIC_HEADER);
    let is_service = [ENVD_PORT, INTERPRETER_PORT].contains(&port);
    let public =
        || service.keys.by_id(&Note::of(service, &text).public_by.filter(|_| !is_service)?);
    let caller = token.and_then(|token| access::holder(service, Grant::Traffic, &text, token));
    let caller = caller.or_else(public).ok_or_else(|| {
        let detail = "there is no such public port; a private one needs E2B-Traffic-Access-Token";
        Problem::new(StatusCode::FORBIDDEN, "port_private", detail)
    })?;
    let caller = caller.limited_to(id);
    access::awake(service, &caller, &text).await?;
    service.audit.note(&caller.tenant, "preview.visited", &text, serde_json::json!({"port": port}));
    forward(api, &caller, &text, port, request).await
}

async fn forward(
    api: &Api,
    caller: &Caller,
    id: &str,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let tunnel = api.service.dial(caller, id, port).await?;
    let headers = request.headers_mut();
    for name in [KEY_HEADER, TOKEN_HEADER, TRAFFIC_HEADER, SANDBOX_HEADER, PORT_HEADER] {
        // A guest's own server may take an `X-API-Key` too.
        let is_theirs = name == KEY_HEADER
            && headers.get(name).is_some_and(|key| access::key_holder(&api.service, key).is_none());
        if !is_theirs {
            headers.remove(name);
        }
    }
    if let Some(host) = Note::of(&api.service, id).masked_host {
        let host = HeaderValue::try_from(host.replace("${PORT}", &port.to_string())).ok();
        headers.extend(host.map(|host| (header::HOST, host)));
    }
    if port == INTERPRETER_PORT {
        let variables = serde_json::json!(api.service.environment(caller, id).await?).to_string();
        let value = HeaderValue::try_from(BASE64_STANDARD.encode(variables));
        headers.insert(ENVIRONMENT_HEADER, value.map_err(|error| Error::Internal(error.into()))?);
    }
    crate::api::previews::hide_key(api, &mut request);
    relay(tunnel, request).await
}
