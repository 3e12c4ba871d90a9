//! Decisions, as events for the overseer and as refusals for whoever watches a command.
//!
//! Callers record a refusal before they tell the guest. Nothing here is given a header or a query,
//! so no secret can reach an event.

use std::fmt::Display;
use std::sync::Arc;

use blastwall_protocol::rest::{
    Blocked, BlockedProtocol, EventKind, HttpRequest, Outcome, Verdict,
};

use super::policy::Refusal;
use super::session::Session;

/// A guest chooses a request's method and path, and either can be as long as its whole head.
const MAX_METHOD_BYTES: usize = 32;
const MAX_PATH_BYTES: usize = 2048;

impl Session {
    /// A lookup has no port.
    pub(super) fn refuse(
        &self,
        host: &impl Display,
        port: Option<u16>,
        protocol: BlockedProtocol,
        refusal: impl Into<Refusal>,
    ) {
        let host = host.to_string();
        let verdict = self.block(&host, port, protocol, None, refusal.into());
        self.overseer.report(match port {
            Some(port) => EventKind::Connection { host, port, protocol, verdict },
            None => EventKind::Lookup { host, verdict },
        });
    }

    pub(super) fn refuse_request(&self, request: HttpRequest, refusal: impl Into<Refusal>) {
        let request = abridged(request);
        let line = Some(format!("{} {}", request.method, request.path));
        let (port, protocol) = (Some(request.port), BlockedProtocol::Http);
        let verdict = self.block(&request.host, port, protocol, line, refusal.into());
        self.overseer.report(EventKind::Request { request, verdict });
    }

    pub(super) fn report_request(&self, request: HttpRequest, verdict: Verdict) {
        self.overseer.report(EventKind::Request { request: abridged(request), verdict });
    }

    pub(super) fn report_secret(&self, secret: String, request: HttpRequest) {
        self.overseer.report(EventKind::SecretUsed { secret, request: abridged(request) });
    }

    fn block(
        &self,
        host: &str,
        port: Option<u16>,
        protocol: BlockedProtocol,
        request: Option<String>,
        Refusal { reason, rule }: Refusal,
    ) -> Verdict {
        let (host, rule) = (host.to_owned(), rule.as_deref().map(str::to_owned));
        let blocked = Blocked { host, port, protocol, reason, rule, request, count: 1 };
        self.watchers.record(&blocked);
        (self.egress.on_blocked)(protocol, reason);
        Verdict { outcome: Outcome::Blocked, reason: Some(reason), rule: blocked.rule }
    }
}

/// The verdict on what was let through.
pub fn passed(outcome: Outcome, rule: Option<Arc<str>>) -> Verdict {
    Verdict { outcome, reason: None, rule: rule.as_deref().map(str::to_owned) }
}

fn abridged(mut request: HttpRequest) -> HttpRequest {
    for (text, most) in
        [(&mut request.method, MAX_METHOD_BYTES), (&mut request.path, MAX_PATH_BYTES)]
    {
        if text.len() > most {
            *text = format!("{}…", &text[..text.floor_char_boundary(most)]);
        }
    }
    request
}
