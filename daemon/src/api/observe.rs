//! A span, an id and a count for each request.

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

use crate::id::Id;
use crate::metrics::METRICS;

const KNOWN_METHODS: [Method; 7] = [
    Method::GET,
    Method::HEAD,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::OPTIONS,
];

pub async fn request(request: Request, next: Next) -> Response {
    // The route's pattern, never its path or query, which hold what clients choose.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("unmatched", MatchedPath::as_str);
    let method = KNOWN_METHODS.into_iter().find(|known| known == request.method());
    let method = method.as_ref().map_or("other", Method::as_str);
    let id = Id::generate().to_string();
    let span = tracing::info_span!("request", id, method, route);

    let mut response = next.run(request).instrument(span.clone()).await;
    let status = response.status();
    tracing::debug!(parent: &span, status = status.as_u16(), "answered");
    METRICS.http_requests.with_label_values(&[method, route, status.as_str()]).inc();
    response.headers_mut().extend(
        HeaderValue::try_from(id)
            .ok()
            .map(|id| (axum::http::HeaderName::from_static("x-request-id"), id)),
    );
    response
}
