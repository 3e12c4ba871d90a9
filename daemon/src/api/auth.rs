//! Finds out whom a request is made for, from its key or its ticket, and ends the request and its
//! answer as soon as that key stops working. Upgraded connections see to that themselves.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use blastwall_protocol::rest::TENANT_HEADER;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use hyper::body::{Frame, SizeHint};

use super::Shared;
use super::problem::{Problem, Result};
use crate::sandbox::{Caller, Error, Service, Slot};

/// Counts a request among its tenant's open ones, for as long as any copy is held.
#[derive(Clone)]
pub struct Admitted {
    _slot: Option<Arc<Slot>>,
}

/// An answer that is aborted when its caller lapses.
struct Revocable {
    body: Body,
    lapsed: Fuse<BoxFuture<'static, Error>>,
    _admitted: Admitted,
}

pub(super) fn caller(service: &Service, headers: &HeaderMap) -> Result<Caller> {
    let value =
        headers.get(header::AUTHORIZATION).ok_or_else(|| refuse("the request has no API key"))?;
    let bearer = value.to_str().ok().and_then(|value| value.split_once(' '));
    let (_, key) = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .ok_or_else(|| refuse("the Authorization header does not hold a Bearer key"))?;
    service.keys.holder(key.trim()).ok_or_else(|| refuse("the API key is not valid"))
}

pub async fn require_key(
    State(api): State<Shared>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let holder = identify(&api, &mut request).await?;
    Ok(run_as(&api, holder, request, next).await)
}

/// Holds the request to the quotas of its key's tenant, and to the key's life.
pub async fn run_as(api: &Shared, holder: Caller, mut request: Request, next: Next) -> Response {
    let (caller, admitted) = match admit(&api.service, holder.clone(), &mut request) {
        Ok(admitted) => admitted,
        Err(error) => return turn_away(holder, error),
    };
    request.extensions_mut().insert(caller.clone());
    request.extensions_mut().insert(admitted.clone());
    // A key may revoke itself, and should hear that it did. Only a guest's port streams in
    // answer to a DELETE, and its tunnel ends with the key.
    if request.method() == Method::DELETE {
        return next.run(request).await;
    }
    let mut lapsed = caller.lapsed().boxed().fuse();
    tokio::select! {
        biased;
        error = &mut lapsed => turn_away(caller, error),
        response = next.run(request) => {
            response.map(|body| Body::new(Revocable { body, lapsed, _admitted: admitted }))
        }
    }
}

async fn identify(api: &Shared, request: &mut Request) -> Result<Caller> {
    let given = tickets_in(request);
    if given.is_empty() || request.headers().contains_key(header::AUTHORIZATION) {
        let caller = caller(&api.service, request.headers())?;
        // Beside a key, a `ticket` may be meant for a guest's server. One of ours is not.
        for ticket in given {
            if api.redeem_ticket(&ticket).await?.is_some() {
                remove_ticket(request, &ticket);
            }
        }
        return Ok(caller);
    }
    if request.method() != Method::GET {
        return Err(refuse("a ticket works only for a GET"));
    }
    given.iter().for_each(|ticket| remove_ticket(request, ticket));
    let holder = api.redeem_ticket(&given[0]).await?;
    holder.ok_or_else(|| refuse("the ticket is not valid, used or expired"))
}

fn admit(
    service: &Service,
    mut caller: Caller,
    request: &mut Request,
) -> Result<(Caller, Admitted), Error> {
    let admitted = Admitted { _slot: service.admit_request(&caller)?.map(Arc::new) };
    if let Some(name) = request.headers_mut().remove(TENANT_HEADER) {
        caller = service.keys.act_as(caller, String::from_utf8_lossy(name.as_bytes()).trim())?;
    }
    Ok((caller, admitted))
}

/// The answer carries the caller, for the audit log.
fn turn_away(caller: Caller, error: Error) -> Response {
    let mut response = Problem::from(error).into_response();
    response.extensions_mut().insert(caller);
    response
}

impl HttpBody for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match self.lapsed.poll_unpin(cx) {
            Poll::Ready(error) => Poll::Ready(Some(Err(axum::Error::new(error)))),
            Poll::Pending => Pin::new(&mut self.body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn tickets_in(request: &Request) -> Vec<String> {
    let pairs = request.uri().query().unwrap_or_default().split('&');
    pairs.filter_map(|pair| pair.strip_prefix("ticket=")).map(String::from).collect()
}

/// So that neither a handler nor a guest sees it.
fn remove_ticket(request: &mut Request, ticket: &str) {
    let pairs = request.uri().query().unwrap_or_default().split('&');
    let rest: Vec<_> = pairs.filter(|pair| pair.strip_prefix("ticket=") != Some(ticket)).collect();
    let query = if rest.is_empty() { String::new() } else { format!("?{}", rest.join("&")) };
    if let Ok(uri) = format!("{}{query}", request.uri().path()).parse() {
        *request.uri_mut() = uri;
    }
}

fn refuse(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail).hint(
        "send `Authorization: Bearer KEY`; the first key is in admin.key in the state directory",
    )
}
