//! HTTP to a guest's port on the API's own origin, for programs that hold a key.
//!
//! The guest sees no credential of the API's. Its answers can neither run in this origin, nor set
//! anything for it, nor redirect a client and its key to another route.

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Uri, header};
use axum::response::Response;
use axum::routing::any;
use axum::{Extension, Router};
use url::Url;
use utoipa::OpenApi;

use super::Shared;
use super::problem::{Problem, Result};
use super::relay::relay;
use crate::sandbox::Caller;

/// What a guest's answer may not say on the API's origin, beside anything about CORS.
const FORBIDDEN: [&str; 10] = [
    "set-cookie",
    "clear-site-data",
    "strict-transport-security",
    "alt-svc",
    "service-worker-allowed",
    "refresh",
    "report-to",
    "reporting-endpoints",
    "nel",
    "content-security-policy",
];

#[derive(OpenApi)]
#[openapi(paths(guest_port))]
pub struct Description;

/// The sandbox and the port in a route's path. The framework's extractor would also decode the
/// rest of the path, which is the guest's business, and refuse it unless it is UTF-8.
pub(super) struct Target {
    pub id: String,
    pub port: u16,
}

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self> {
        let segment = |index| head.uri.path().split('/').nth(index).unwrap_or_default();
        let port =
            segment(5).parse().map_err(|_| Problem::invalid("`port` must be from 1 to 65535"))?;
        Ok(Self { id: segment(3).into(), port })
    }
}

pub fn routes() -> Router<Shared> {
    let paths =
        ["", "/", "/{*path}"].map(|rest| format!("/v1/sandboxes/{{id}}/ports/{{port}}{rest}"));
    paths.iter().fold(Router::new(), |router, path| router.route(path, any(guest_port)))
}

/// Send a request to a server in the guest
///
/// Takes any method, and WebSockets. The guest gets `X-Guest-Authorization` as its
/// `Authorization`. A redirect to another host comes back as `X-Guest-Location`.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}/{path}", tag = "ports",
    params(("id" = String, Path), ("port" = u16, Path), ("path" = String, Path, description = "May hold slashes")),
    responses((status = 200, description = "Whatever the guest's server answers")))]
async fn guest_port(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Target { id, port }: Target,
    mut request: Request,
) -> Result<Response> {
    let tunnel = api.service.dial(&caller, &id, port).await?;
    let prefix = format!("/v1/sandboxes/{id}/ports/{port}");
    let path = request.uri().path().splitn(7, '/').nth(6).unwrap_or_default();
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let target = format!("/{path}{query}");
    *request.uri_mut() =
        target.parse::<Uri>().map_err(|error| Problem::invalid(format!("bad path: {error}")))?;

    let headers = request.headers_mut();
    for name in [header::AUTHORIZATION, header::COOKIE, header::REFERER] {
        headers.remove(name);
    }
    let authorization = headers.remove("x-guest-authorization");
    headers.extend(authorization.map(|value| (header::AUTHORIZATION, value)));
    for (name, value) in
        [("host", format!("localhost:{port}")), ("x-forwarded-prefix", prefix.clone())]
    {
        headers.insert(name, value.try_into().map_err(|_| Problem::invalid("bad sandbox id"))?);
    }
    let mut response = relay(tunnel, request).await?;
    confine(response.headers_mut(), &prefix, &format!("http://localhost:{port}{target}"));
    Ok(response)
}

pub(super) fn confine(headers: &mut HeaderMap, prefix: &str, requested: &str) {
    let is_forbidden =
        |name: &str| FORBIDDEN.contains(&name) || name.starts_with("access-control-");
    for name in
        headers.keys().filter(|name| is_forbidden(name.as_str())).cloned().collect::<Vec<_>>()
    {
        headers.remove(name);
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(location) = headers.remove(header::LOCATION) {
        match relocate(&location, prefix, requested) {
            Some(inside) => headers.insert(header::LOCATION, inside),
            None => headers.insert("x-guest-location", location),
        };
    }
}

/// The same place under the port's prefix, if it is on the guest's own server.
fn relocate(location: &HeaderValue, prefix: &str, requested: &str) -> Option<HeaderValue> {
    let requested = Url::parse(requested).ok()?;
    let target = requested
        .join(location.to_str().ok()?)
        .ok()
        .filter(|url| url.origin() == requested.origin())?;
    format!("{prefix}{}", &target[url::Position::BeforePath..]).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_cannot_leave_the_port() {
        for (location, expected) in [
            ("/v1/sandboxes?label=a", Some("/p/v1/sandboxes?label=a")),
            ("../../../../%2e%2e/x", Some("/p/x")),
            ("c", Some("/p/a/c")),
            ("http://localhost:80/d", Some("/p/d")),
            ("//127.0.0.1:7420/v1/sandboxes", None),
            ("\\\\example.com/", None),
            ("javascript:alert(1)", None),
        ] {
            let moved =
                relocate(&HeaderValue::from_static(location), "/p", "http://localhost:80/a/b");
            assert_eq!(moved.as_ref().map(|value| value.to_str().unwrap()), expected, "{location}");
        }
    }
}
