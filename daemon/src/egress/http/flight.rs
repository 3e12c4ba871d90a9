//! One request's entry in the ledger, and its share of what a sandbox may have under way.

use std::sync::Arc;

use blastwall_protocol::rest::Subject;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Connection;
use super::look::Charge;
use crate::egress::ledger::{Facts, Ledger, Underway};
use crate::egress::permit::{Denial, Permit};
use crate::egress::policy::{BodyNeed, Decision};
use crate::egress::ticket::Ticket;

pub const MAX_REQUESTS: usize = 512;
pub const MAX_LOOKED_BYTES: usize = 16 * 1024 * 1024;
const MAX_PARSERS: usize = 2;

/// What one sandbox's requests may take up together.
pub struct Allowance {
    requests: Arc<Semaphore>,
    /// A permit for each byte of a body that is kept until it has been judged.
    pub(super) looked_bytes: Arc<Semaphore>,
    /// A permit for each thread that parses a body.
    pub(super) parsers: Arc<Semaphore>,
}

impl Default for Allowance {
    fn default() -> Allowance {
        let [requests, looked_bytes, parsers] =
            [MAX_REQUESTS, MAX_LOOKED_BYTES, MAX_PARSERS].map(Semaphore::new).map(Arc::new);
        Allowance { requests, looked_bytes, parsers }
    }
}

/// Shared by a request's two bodies, so that it lasts as long as either does.
pub struct Flight {
    ticket: Arc<Ticket>,
    id: u64,
    ended: CancellationToken,
    _share: OwnedSemaphorePermit,
    /// For what was unpacked from its body, which is kept as long as it is.
    pub(super) unpacked: Mutex<Charge>,
}

impl Flight {
    /// `None` when the sandbox has too many.
    pub fn begin(ticket: &Arc<Ticket>) -> Option<Arc<Flight>> {
        let share = ticket.session.allowance.requests.clone().try_acquire_owned().ok()?;
        let id = ticket.session.ledger.lock().new_id();
        Some(Arc::new(Flight {
            ticket: ticket.clone(),
            id,
            ended: CancellationToken::new(),
            _share: share,
            unpacked: Mutex::default(),
        }))
    }

    /// Whether no rule and no secret cares about the host's requests. If so, it is entered as it is.
    pub fn pass_unjudged(&self) -> bool {
        let Ticket { session, host, port, .. } = &*self.ticket;
        let mut ledger = session.ledger.lock();
        let unseen = !ledger.sees(&session.egress.operator, host, *port);
        if unseen {
            self.enter(&mut ledger, Underway { facts: None, approved: false });
        }
        unseen
    }

    pub fn body_need(&self, facts: &Facts) -> BodyNeed {
        let Ticket { session, host, port, .. } = &*self.ticket;
        facts.body_need(session.ledger.lock().judge(&session.egress.operator), host, *port)
    }

    /// Holds the request if the rules ask about it. `None` means that the guest left meanwhile.
    pub(super) async fn permit(
        &self,
        facts: &Arc<Facts>,
        looked_at: &[u8],
        connection: &Connection,
    ) -> Option<Result<Permit, Denial>> {
        let Ticket { session, host, port, .. } = &*self.ticket;
        let decide = |ledger: &Ledger| -> Decision {
            facts.decide(ledger.judge(&session.egress.operator), host, *port)
        };
        let enter = |ledger: &mut Ledger, approved| {
            self.enter(ledger, Underway { facts: Some(facts.clone()), approved });
        };
        let subject = || Subject::Request(facts.summary(host, *port));
        let outcome = session
            .permit(decide, enter, subject, || facts.excerpt(looked_at), connection.guest.left())
            .await;
        if let Some(Ok(Permit { remaining: Some(period), .. })) = outcome {
            let (ticket, id, ended) = (self.ticket.clone(), self.id, self.ended.clone());
            connection.spawner.spawn(ended.run_until_cancelled_owned(async move {
                sleep(period).await;
                ticket.lapse(|open| {
                    open.requests.entry(id).and_modify(|request| request.approved = false);
                });
            }));
        }
        outcome
    }

    fn enter(&self, ledger: &mut Ledger, request: Underway) {
        self.ticket.edit(ledger, |open| _ = open.requests.insert(self.id, request));
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.ended.cancel();
        let mut ledger = self.ticket.session.ledger.lock();
        self.ticket.edit(&mut ledger, |open| _ = open.requests.remove(&self.id));
    }
}
