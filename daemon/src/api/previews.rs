//! Preview URLs, for browsers. Each is an origin of its own, on a listener that serves nothing else.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::{Extension, Json, Router};
use blastwall_protocol::rest::{CreatePreview, Preview};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Input, Path};
use super::problem::Result;
use super::relay::relay;
use super::{Api, Shared, e2b};
use crate::sandbox::{Caller, Error};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(create_preview))
}

pub fn router(api: Shared) -> Router {
    Router::new().fallback(visit).with_state(api)
}

/// Make a URL at which anyone who has it can reach a guest's port
#[utoipa::path(post, path = "/v1/sandboxes/{id}/previews", tag = "ports", request_body = CreatePreview,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The preview", body = Preview)))]
async fn create_preview(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, once): Input<CreatePreview>,
) -> Result<(StatusCode, Json<Preview>)> {
    let port = request.port;
    let preview = api.service.create_preview(&caller, &id, request, once).await?;
    let url = api.preview_url.replacen('*', &preview.token, 1);
    Ok((StatusCode::CREATED, Json(Preview { url, port, expires_at: preview.expires_at })))
}

/// A client that sends its key with every request must not hand it to the guest. The guest's
/// server also expects a path where a proxy's client sends a URL.
pub(super) fn hide_key(api: &Api, request: &mut Request) {
    if super::auth::caller(&api.service, request.headers()).is_ok() {
        request.headers_mut().remove(header::AUTHORIZATION);
    }
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
}

async fn visit(State(api): State<Shared>, request: Request) -> Result<Response> {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let (label, _) = host.and_then(|host| host.split_once('.')).ok_or(Error::PreviewNotFound)?;
    let label = label.to_ascii_lowercase();
    let mut response = match e2b::visit(&api, &label, request).await {
        Ok(response) => response,
        Err(mut request) => {
            let tunnel = api.service.dial_preview(&label).await?;
            hide_key(&api, &mut request);
            relay(tunnel, request).await?
        }
    };

    let headers = response.headers_mut();
    // A cookie with a domain would reach the other previews.
    let has_domain = |cookie: &HeaderValue| {
        let text = String::from_utf8_lossy(cookie.as_bytes()).to_ascii_lowercase();
        text.split(';').skip(1).any(|attribute| attribute.trim_start().starts_with("domain"))
    };
    let cookies: Vec<_> = headers
        .get_all(header::SET_COOKIE)
        .iter()
        .filter(|cookie| !has_domain(cookie))
        .cloned()
        .collect();
    headers.remove(header::SET_COOKIE);
    for cookie in cookies {
        headers.append(header::SET_COOKIE, cookie);
    }
    headers.remove("clear-site-data");
    // The origin is the secret, so links must not pass it on.
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    Ok(response)
}
