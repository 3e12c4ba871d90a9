//! All that happens to a request before any of it may be sent: checks, the look, the rules, the hold.

use std::sync::Arc;

use blastwall_protocol::rest::{BlockedReason, HttpRequest};
use hyper::HeaderMap;
use hyper::body::Body;
use hyper::header::{TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;

use super::body::Upload;
use super::flight::{Flight, MAX_REQUESTS};
use super::head::{self, Fault};
use super::{Connection, Wire, look};
use crate::egress::ledger::Facts;
use crate::egress::permit::Denial;
use crate::egress::policy::BodyNeed;
use crate::egress::policy::Path;
use crate::egress::secret::Used;
use crate::egress::ticket::Ticket;

/// A request that may be sent.
pub struct Passed {
    pub flight: Arc<Flight>,
    /// `None` where no rule and no secret cares about the host's requests.
    pub facts: Option<Arc<Facts>>,
}

impl Connection {
    /// Leaves `head` as it is to be forwarded, and `summary` as it is to be reported. `None` means
    /// that the guest left while the request was held.
    pub(super) async fn judge(
        &self,
        head: &mut Parts,
        upload: &mut Upload,
        summary: &mut HttpRequest,
    ) -> Result<Option<Passed>, Denial> {
        let Ticket { session, host, port, .. } = &*self.ticket;
        let two_lengths = self.tap.saw_two_lengths();
        let flight = Flight::begin(&self.ticket).ok_or_else(|| {
            let why = format!("this sandbox has {MAX_REQUESTS} requests under way");
            Denial::because(BlockedReason::LimitReached, why)
        })?;
        head::check(head, host).map_err(|fault| self.denial(fault, summary))?;
        if two_lengths && head.headers.contains_key(TRANSFER_ENCODING) {
            let why = "it has both Transfer-Encoding and Content-Length";
            return Err(Denial::because(BlockedReason::Malformed, why));
        }
        session.check_suspension()?;
        if flight.pass_unjudged() {
            self.check_unjudged(head).map_err(|fault| self.denial(fault, summary))?;
            // No secret may go here, so any path gives the same answer.
            let root = Path::normalise("/").map_err(|why| self.denial(why.into(), summary))?;
            self.apply_secrets(head.method.as_str(), &root, &mut head.headers.clone())?;
            return Ok(Some(Passed { flight, facts: None }));
        }
        let path = head::check_strictly(head, *port, !upload.is_end_stream())
            .map_err(|fault| self.denial(fault, summary))?;
        path.as_str().clone_into(&mut summary.path);
        // On a copy: nobody should be asked about a request that cannot be sent, and the value must be
        // the one that holds when it is.
        self.apply_secrets(head.method.as_str(), &path, &mut head.headers.clone())?;
        let mut facts = Facts {
            method: head.method.to_string(),
            path,
            query: head.uri.query().map(str::to_owned),
            foreign_credential: session.keyring().has_foreign_credential(&head.headers),
            websocket: head.headers.contains_key(UPGRADE),
            read_as: BodyNeed::None,
            acts: Vec::new(),
        };
        let need = flight.body_need(&facts);
        if facts.websocket && need != BodyNeed::None {
            let why = "a GraphQL rule applies here, and what a WebSocket carries cannot be judged";
            return Err(Denial::because(BlockedReason::Malformed, why));
        }
        upload.drops_trailers = true;
        facts.acts = look::acts(need, head, upload, &session.allowance, &flight).await?;
        facts.read_as = need;
        summary.acts.clone_from(&facts.acts);
        let facts = Arc::new(facts);
        let looked_at = upload.looked_at();
        let Some(permit) = flight.permit(&facts, &looked_at, self).await.transpose()? else {
            return Ok(None);
        };
        session.report_request(summary.clone(), permit.verdict);
        Ok(Some(Passed { flight, facts: Some(facts) }))
    }

    pub(super) fn apply_secrets(
        &self,
        method: &str,
        path: &Path,
        headers: &mut HeaderMap,
    ) -> Result<Used, Denial> {
        let Ticket { session, host, port, .. } = &*self.ticket;
        let applied =
            session.keyring().apply(host, *port, method, path, self.wire != Wire::Plain, headers);
        applied.map_err(|misplaced| {
            let reason = if misplaced.revoked {
                BlockedReason::RevokedSecret
            } else {
                BlockedReason::MisplacedSecret
            };
            let mut denial = Denial::because(reason, misplaced.why);
            denial.refusal.rule = misplaced.secret.map(|name| format!("secret {name}").into());
            denial
        })
    }

    fn check_unjudged(&self, head: &mut Parts) -> Result<(), Fault> {
        head::decline_h2c(&mut head.headers);
        match self.origins.forwarder() {
            Some(_) => head::refuse_echo(&head.method),
            None => Ok(()),
        }
    }

    fn denial(&self, fault: Fault, summary: &mut HttpRequest) -> Denial {
        let Ticket { host, port, .. } = &*self.ticket;
        match fault {
            Fault::Malformed(why) => Denial::because(BlockedReason::Malformed, why),
            Fault::OtherHost(claimed) => {
                summary.host = claimed.to_string();
                let why = format!("it names {claimed}, but was sent to {host}");
                Denial::because(BlockedReason::NameMismatch, why)
            }
            Fault::OtherPort(claimed) => {
                let why = format!("it names port {claimed}, but was sent to port {port}");
                Denial::because(BlockedReason::NameMismatch, why)
            }
        }
    }
}
