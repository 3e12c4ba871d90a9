//! The Connect protocol's streams: a flag, a length and a JSON message, again and again.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use blastwall_protocol::rest;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::api::e2b::{error, unsupported};
use crate::api::extract::parse_json;
use crate::api::problem::{Problem, Result};
use crate::limits;

pub const STREAM_TYPE: &str = "application/connect+json";
const HEAD_BYTES: usize = 5;
/// The flag of the last frame, which says how the stream ended.
const END: u8 = 2;
const KEEPALIVE: Duration = Duration::from_secs(15);

pub fn messages<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Result<T>> + Unpin {
    let reader = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let frames = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .length_adjustment(HEAD_BYTES as isize)
        .num_skip(0)
        .max_frame_length(limits::JSON_BODY_BYTES)
        .new_read(reader);
    frames.map(|frame| {
        let most = limits::JSON_BODY_BYTES;
        let problem = format!("a message was cut short, or has more than {most} bytes");
        match frame.map_err(|_| Problem::invalid(problem))?.split_at(HEAD_BYTES) {
            ([0, ..], json) => parse_json(json),
            _ => Err(unsupported("compressed messages")),
        }
    })
}

pub async fn first<T>(messages: &mut (impl Stream<Item = Result<T>> + Unpin)) -> Result<T> {
    let patience = Duration::from_secs(limits::JSON_BODY_SECONDS);
    let message = tokio::time::timeout(patience, messages.next()).await.ok().flatten();
    message.unwrap_or_else(|| Err(Problem::invalid("the request holds no message")))
}

/// An error is the stream's last word. The first message must be ready at once, since the SDKs
/// take no `keepalive` before it.
pub fn respond(
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
    keepalive: Value,
) -> Response {
    let frames = stream::unfold(Some((messages.boxed(), keepalive)), async |open| {
        let (mut messages, keepalive) = open?;
        let frame = match tokio::time::timeout(KEEPALIVE, messages.next()).await {
            Ok(Some(Ok(message))) => frame(0, &message),
            Ok(Some(Err(Problem(problem)))) => return Some((failure(&problem), None)),
            Ok(None) => return Some((frame(END, &json!({})), None)),
            Err(_) => frame(0, &keepalive),
        };
        Some((frame, Some((messages, keepalive))))
    });
    framed(Body::from_stream(frames.map(Ok::<_, Infallible>)))
}

pub fn refuse_stream(problem: &rest::Problem) -> Response {
    framed(failure(problem).into())
}

fn failure(problem: &rest::Problem) -> Bytes {
    frame(END, &json!({"error": error::of_rpc(problem)}))
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flag][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

fn framed(body: Body) -> Response {
    ([(header::CONTENT_TYPE, STREAM_TYPE)], [("x-accel-buffering", "no")], body).into_response()
}
