//! Sends a request again where that does nothing twice, so that a client sees neither a move nor a
//! choice of a node that has just gone.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::middleware::Next;
use axum::response::Response;
use blastwall_protocol::rest;

use super::subject::Subject;
use crate::api::extract::read_json_body;
use crate::api::problem::Result;
use crate::cluster::Listener;
use crate::machine::back_off;

const ATTEMPTS: u32 = 4;
/// No key has been checked yet.
const KEPT_BYTES: u64 = 64 * 1024;

/// Marks the answer to a request that never reached the node which it was for.
#[derive(Clone)]
pub struct Unsent;

pub async fn repeat(
    State(listener): State<Listener>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let subject = Subject::of(listener, &request);
    let is_harmless = request.method().is_safe()
        || request.method() == Method::DELETE
        || matches!(subject, Subject::Run(_));
    let (mut head, body) = request.into_parts();
    let body = match body.size_hint().exact() {
        Some(0) => Bytes::new(),
        Some(..=KEPT_BYTES) if subject.is_placed() && head.method == Method::POST => {
            head.headers.remove(header::EXPECT);
            read_json_body(&head.headers, body).await?.into()
        }
        _ => return Ok(next.run(Request::from_parts(head, body)).await),
    };
    let (mut attempt, mut pause) = (1, Duration::ZERO);
    loop {
        let request = Request::from_parts(head.clone(), Body::from(body.clone()));
        let response = next.clone().run(request).await;
        let marks = response.extensions();
        let has_moved = marks.get::<rest::Problem>().is_some_and(|problem| problem.code == "moved");
        if is_harmless && has_moved && attempt < ATTEMPTS {
            pause = back_off(pause);
            tokio::time::sleep(pause).await;
        } else if attempt > 1 || marks.get::<Unsent>().is_none() {
            return Ok(response);
        }
        attempt += 1;
    }
}
