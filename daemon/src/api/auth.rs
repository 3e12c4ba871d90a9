//! Finds out whom a request is made for, from its key or its ticket.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::Shared;
use super::problem::{Problem, Result};
use crate::sandbox::{Caller, Service};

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
    let ticket = if request.headers().contains_key(header::AUTHORIZATION) {
        // Beside a key, a `ticket` may be meant for a guest's server. One of ours is not.
        take_ticket(&mut request, |ticket| api.tickets.redeem(ticket).is_some());
        None
    } else {
        take_ticket(&mut request, |_| true)
    };
    let caller = match ticket {
        None => caller(&api.service, request.headers())?,
        Some(_) if request.method() != Method::GET => {
            return Err(refuse("a ticket works only for a GET"));
        }
        Some(ticket) => api
            .tickets
            .redeem(&ticket)
            .filter(|caller| !api.service.keys.is_revoked(caller))
            .ok_or_else(|| refuse("the ticket is not valid, used or expired"))?,
    };
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// Removes the ticket from the query, so that neither a handler nor a guest sees it.
fn take_ticket(request: &mut Request, is_ours: impl Fn(&str) -> bool) -> Option<String> {
    let pairs = request.uri().query()?.split('&');
    let (tickets, rest): (Vec<_>, Vec<_>) =
        pairs.partition(|pair| pair.strip_prefix("ticket=").is_some_and(&is_ours));
    let ticket = tickets.first()?.strip_prefix("ticket=")?.to_owned();
    let query = if rest.is_empty() { String::new() } else { format!("?{}", rest.join("&")) };
    *request.uri_mut() = format!("{}{query}", request.uri().path()).parse().ok()?;
    Some(ticket)
}

fn refuse(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail).hint(
        "send `Authorization: Bearer KEY`; the first key is in admin.key in the state directory",
    )
}
