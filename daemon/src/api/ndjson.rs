//! Streams of events, one JSON object a line.

use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt};
use serde::Serialize;

use crate::sandbox::Error;

pub const MEDIA_TYPE: &str = "application/x-ndjson";
const KEEPALIVE: Duration = Duration::from_secs(15);

/// An error aborts the answer, so that a client cannot take it for a whole one.
pub fn respond<T: Serialize>(
    events: impl Stream<Item = Result<T, Error>> + Send + 'static,
) -> Response {
    let lines = futures::stream::unfold(Box::pin(events), async |mut events| {
        let line = match tokio::time::timeout(KEEPALIVE, events.next()).await {
            Ok(event) => event?.and_then(|event| {
                serde_json::to_string(&event).map_err(|error| Error::Internal(error.into()))
            }),
            Err(_) => Ok(r#"{"type":"keepalive"}"#.into()),
        };
        Some((line.map(|line| line + "\n"), events))
    });
    let headers = [(header::CONTENT_TYPE, MEDIA_TYPE), (header::CACHE_CONTROL, "no-store")];
    // Tells nginx not to gather the lines.
    (headers, [("x-accel-buffering", "no")], Body::from_stream(lines)).into_response()
}
