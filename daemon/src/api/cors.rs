//! Lets pages from the operator's `cors_origins` use the API.
//!
//! Only a real preflight is answered here. Any other `OPTIONS` request goes on, since it may be
//! meant for a guest's port.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Shared;

pub async fn allow(State(api): State<Shared>, request: Request, next: Next) -> Response {
    let origins = api.origins.read().clone();
    if origins.is_empty() {
        return next.run(request).await;
    }
    let asked = request.headers();
    let is_allowed =
        |origin: &&HeaderValue| origins.iter().any(|allowed| allowed == "*" || *origin == allowed);
    let origin = asked.get(header::ORIGIN).filter(is_allowed).cloned();
    let method = asked
        .get(header::ACCESS_CONTROL_REQUEST_METHOD)
        .filter(|_| request.method() == Method::OPTIONS);
    let mut response = match method.filter(|_| origin.is_some()) {
        None => next.run(request).await,
        Some(method) => {
            let mut response =
                (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_MAX_AGE, "600")]).into_response();
            let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
            response
                .headers_mut()
                .extend(headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
            response
        }
    };
    let headers = response.headers_mut();
    headers.append(header::VARY, header::ORIGIN.into());
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}
