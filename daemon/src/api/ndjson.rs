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
    body(futures::stream::unfold(Box::pin(events), async |mut events| {
        let line = match tokio::time::timeout(KEEPALIVE, events.next()).await {
            Ok(event) => encode(event?),
            Err(_) => Ok(r#"{"type":"keepalive"}"#.into()),
        };
        Some((line, events))
    }))
}

/// For a stream that brings keepalives of its own.
pub fn respond_as_is<T: Serialize + 'static>(
    events: impl Stream<Item = Result<T, Error>> + Send + 'static,
) -> Response {
    body(events.map(encode))
}

fn encode(event: Result<impl Serialize, Error>) -> Result<String, Error> {
    serde_json::to_string(&event?).map_err(|error| Error::Internal(error.into()))
}

fn body(lines: impl Stream<Item = Result<String, Error>> + Send + 'static) -> Response {
    let lines = lines.map(|line| line.map(|line| line + "\n"));
    let headers = [(header::CONTENT_TYPE, MEDIA_TYPE), (header::CACHE_CONTROL, "no-store")];
    // Tells nginx not to gather the lines.
    (headers, [("x-accel-buffering", "no")], Body::from_stream(lines)).into_response()
}
