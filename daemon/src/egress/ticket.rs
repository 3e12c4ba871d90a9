//! One connection's entry in the ledger, from its admission to the report of its end.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason, EventKind, Subject, Verdict};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::address;
use super::ledger::{Ledger, Open, Standing};
use super::name::Host;
use super::policy::Decision;
use super::policy::Refusal;
use super::route::Cleared;
use super::session::Session;

/// A connection that no rule denies. Whoever holds it closes its sockets before dropping it.
pub struct Ticket {
    pub session: Arc<Session>,
    pub host: Host,
    pub port: u16,
    pub id: u64,
    /// The verdict that let it through, until that is reported or a later check refuses it.
    unreported: Mutex<Option<Verdict>>,
    reported: AtomicBool,
    sent: AtomicU64,
    received: AtomicU64,
    since: Instant,
    cut: CancellationToken,
    pub(super) cleared: OnceCell<Cleared>,
}

impl Session {
    pub(super) fn admit(self: &Arc<Self>, host: &Host, port: u16) -> Result<Arc<Ticket>, Refusal> {
        if matches!(host, Host::Literal(IpAddr::V4(literal)) if address::is_ours(*literal)) {
            return Err(BlockedReason::PrivateAddress.into());
        }
        let mut ledger = self.ledger.lock();
        if let Decision::Deny(refusal) = ledger.judge(&self.egress.operator).admit(host, port) {
            return Err(refusal);
        }
        let (id, cut) = (ledger.new_id(), CancellationToken::new());
        let open = Open {
            host: host.clone(),
            port,
            addresses: Vec::new(),
            standing: Standing::Waiting,
            opaque: false,
            requests: HashMap::new(),
            cut: cut.clone(),
            gone: CancellationToken::new(),
        };
        ledger.open.insert(id, open);
        Ok(Arc::new(Ticket {
            session: self.clone(),
            host: host.clone(),
            port,
            id,
            unreported: Mutex::new(None),
            reported: AtomicBool::new(false),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            since: Instant::now(),
            cut,
            cleared: OnceCell::new(),
        }))
    }
}

impl Ticket {
    /// Holds the connection if the rules ask about it. Returns how long its approval lasts.
    pub async fn permit(&self, left: impl Future<Output = ()>) -> io::Result<Option<Duration>> {
        let operator = &self.session.egress.operator;
        let decide = |ledger: &Ledger| ledger.judge(operator).admit(&self.host, self.port);
        let enter = |ledger: &mut Ledger, approved| {
            let standing = if approved { Standing::Approved } else { Standing::Ruled };
            self.edit(ledger, |open| open.standing = standing);
        };
        let subject = || Subject::Connection { host: self.host.to_string(), port: self.port };
        match self.session.permit(decide, enter, subject, || None, left).await {
            Some(Ok(permit)) => {
                *self.unreported.lock() = Some(permit.verdict);
                Ok(permit.remaining)
            }
            Some(Err(denial)) => Err(self.refuse(BlockedProtocol::Tcp, denial.refusal)),
            None => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }

    /// Takes the approval away after `period`, and never completes.
    pub async fn lapse_after<T>(&self, period: Option<Duration>) -> T {
        if let Some(period) = period {
            sleep(period).await;
            self.lapse(|open| open.standing = Standing::Ruled);
        }
        std::future::pending().await
    }

    /// Takes an approval away, and cuts the connection if it no longer stands without it.
    pub fn lapse(&self, change: impl FnOnce(&mut Open)) {
        self.session.amend(Some(self.id), |ledger| self.edit(ledger, change));
    }

    /// Completes when the connection no longer stands.
    pub async fn cut(&self) {
        self.cut.cancelled().await;
    }

    pub fn edit(&self, ledger: &mut Ledger, change: impl FnOnce(&mut Open)) {
        ledger.open.get_mut(&self.id).map(change);
    }

    pub fn is_seen(&self) -> bool {
        self.session.ledger.lock().sees(&self.session.egress.operator, &self.host, self.port)
    }

    /// Whether its bytes may pass unread. If so, it is cut as soon as that changes.
    pub fn pass_unread(&self) -> bool {
        let mut ledger = self.session.ledger.lock();
        let opaque = !ledger.sees(&self.session.egress.operator, &self.host, self.port);
        self.edit(&mut ledger, |open| open.opaque = opaque);
        opaque
    }

    /// From here on, its requests are entered one by one.
    pub fn read_requests(&self) {
        self.edit(&mut self.session.ledger.lock(), |open| open.opaque = false);
    }

    /// Reports, once, that it was let through.
    pub fn report(&self, protocol: BlockedProtocol) {
        let Some(verdict) = self.unreported.lock().take() else { return };
        self.reported.store(true, Ordering::Relaxed);
        let (host, port) = (self.host.to_string(), self.port);
        self.session.overseer.report(EventKind::Connection { host, port, protocol, verdict });
    }

    /// Records a refusal, and returns the error that ends the connection.
    pub fn refuse(&self, protocol: BlockedProtocol, refusal: impl Into<Refusal>) -> io::Error {
        self.refuse_as(&self.host, protocol, refusal.into())
    }

    fn refuse_as(&self, host: &Host, protocol: BlockedProtocol, refusal: Refusal) -> io::Error {
        *self.unreported.lock() = None;
        self.session.refuse(host, Some(self.port), protocol, refusal);
        io::ErrorKind::PermissionDenied.into()
    }

    /// Checks the server name in a ClientHello against the name that the guest dialled.
    pub fn check_server_name(&self, claim: &str) -> io::Result<()> {
        let claimed = match Host::parse(claim) {
            Ok(claimed) if claimed == self.host => return Ok(()),
            Ok(claimed) => claimed,
            Err(_) => self.host.clone(),
        };
        Err(self.refuse_as(&claimed, BlockedProtocol::Tls, BlockedReason::NameMismatch.into()))
    }

    pub fn count_sent(&self, bytes: usize) {
        self.sent.fetch_add(bytes as u64, Ordering::Relaxed);
        self.session.count_bytes(bytes);
    }

    pub fn count_received(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Ordering::Relaxed);
        self.session.count_bytes(bytes);
    }
}

/// Reports here, since a pause or an ending drops a connection wherever it is.
impl Drop for Ticket {
    fn drop(&mut self) {
        // Even one that carried nothing may have had its name resolved.
        self.report(BlockedProtocol::Tcp);
        if *self.reported.get_mut() {
            self.session.overseer.report(EventKind::ConnectionClosed {
                host: self.host.to_string(),
                port: self.port,
                sent_bytes: *self.sent.get_mut(),
                received_bytes: *self.received.get_mut(),
                duration_ms: self.since.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            });
        }
        if let Some(open) = self.session.ledger.lock().open.remove(&self.id) {
            open.gone.cancel();
        }
    }
}
