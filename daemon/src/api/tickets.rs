//! Tickets, for where a browser cannot send a header: WebSockets, downloads and images.
//!
//! A ticket ends up in URLs and logs, so it lasts a minute, works once, and only for a GET.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::Ticket;
use parking_lot::Mutex;
use tokio::time::Instant;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::problem::{Problem, Result};
use super::{Api, Shared};
use crate::id::{random, sha256};
use crate::limits;
use crate::sandbox::{Caller, Error};

const LIFETIME: Duration = Duration::from_secs(60);
const TICKET_BYTES: usize = 32;

#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, (Caller, Instant)>>);

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(create_ticket))
}

impl Tickets {
    fn issue(&self, caller: Caller) -> Option<String> {
        let (mut tickets, now) = (self.0.lock(), Instant::now());
        tickets.retain(|_, (_, expiry)| *expiry > now);
        if tickets.values().filter(|(holder, _)| holder.tenant == caller.tenant).count()
            >= limits::TICKETS
        {
            return None;
        }
        let ticket = new_ticket();
        tickets.insert(sha256(ticket.as_bytes()), (caller, now + LIFETIME));
        Some(ticket)
    }

    fn redeem(&self, ticket: &str) -> Option<Caller> {
        let (caller, expiry) = self.0.lock().remove(&sha256(ticket.as_bytes()))?;
        (expiry > Instant::now()).then_some(caller)
    }
}

fn new_ticket() -> String {
    hex::encode(random::<TICKET_BYTES>())
}

/// In a cluster, tickets are in the database, since another node may be shown one.
impl Api {
    async fn issue_ticket(&self, caller: Caller) -> Result<Option<String>, Error> {
        if self.service.cluster.is_none() {
            return Ok(self.tickets.issue(caller));
        }
        let (ticket, whose) = (new_ticket(), (&*caller.tenant, &*caller.key));
        let (hash, lifetime_ms) = (sha256(ticket.as_bytes()), LIFETIME.as_millis() as i64);
        let added =
            self.service.store.add_ticket(&hash, whose, lifetime_ms, limits::TICKETS as i64);
        Ok(added.await?.then_some(ticket))
    }

    pub(super) async fn redeem_ticket(&self, ticket: &str) -> Result<Option<Caller>, Error> {
        if self.service.cluster.is_none() || ticket.len() != 2 * TICKET_BYTES {
            return Ok(self.tickets.redeem(ticket));
        }
        let key = self.service.store.redeem_ticket(&sha256(ticket.as_bytes())).await?;
        Ok(key.and_then(|key| self.service.keys.by_id(&key)))
    }
}

/// Get a ticket that stands in for the key, as `?ticket=`, on one GET request
#[utoipa::path(post, path = "/v1/tickets", tag = "daemon", responses((status = 201, description = "The ticket", body = Ticket)))]
async fn create_ticket(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<(StatusCode, Json<Ticket>)> {
    let too_many = || {
        Problem::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too_many_tickets",
            format!("{} tickets are still unused", limits::TICKETS),
        )
    };
    let ticket = api.issue_ticket(caller).await?.ok_or_else(too_many)?;
    Ok((StatusCode::CREATED, Json(Ticket { ticket, expires_at: chrono::Utc::now() + LIFETIME })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_ticket_works_once_and_not_for_long() {
        let tickets = Tickets::default();
        let [used, late] = [(); 2].map(|()| tickets.issue(Caller::admin("a")).unwrap());
        assert_eq!(tickets.redeem(&used).unwrap().tenant, "a");
        assert!(tickets.redeem(&used).is_none());
        tokio::time::advance(LIFETIME).await;
        assert!(tickets.redeem(&late).is_none());
    }
}
