//! A sandbox's policy, and all that is under way with its leave.
//!
//! Both sit behind one lock, under which connections and requests are judged and entered. So a change
//! of policy either comes first and judges them, or comes second and finds them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use blastwall_protocol::rest::{Act, BlockedReason, HttpRequest};
use tokio_util::sync::CancellationToken;

use super::name::Host;
use super::policy::Path;
use super::policy::{Asked, BodyNeed, Decision, Judge};
use super::policy::{Layer, Layers, Refusal};
use super::secret::Keyring;

const EXCERPT_BYTES: usize = 2048;

pub struct Ledger {
    pub layers: Layers,
    pub keyring: Arc<Keyring>,
    pub open: HashMap<u64, Open>,
    next_id: u64,
}

/// A connection.
pub struct Open {
    pub host: Host,
    pub port: u16,
    pub addresses: Vec<SocketAddr>,
    pub standing: Standing,
    /// Its bytes pass unread.
    pub opaque: bool,
    pub requests: HashMap<u64, Underway>,
    pub cut: CancellationToken,
    pub gone: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// Nothing has been sent for it yet.
    Waiting,
    /// It lasts while the rules let it through.
    Ruled,
    /// It also lasts while the rules ask about it.
    Approved,
}

/// A request, from its judgement to the last byte in either direction.
pub struct Underway {
    /// `None` for a host whose requests no rule looked at.
    pub facts: Option<Arc<Facts>>,
    pub approved: bool,
}

/// All that rules can know of a request.
pub struct Facts {
    pub method: String,
    pub path: Path,
    pub query: Option<String>,
    pub foreign_credential: bool,
    pub websocket: bool,
    /// What its body was read as, to find `acts`.
    pub read_as: BodyNeed,
    pub acts: Vec<Act>,
}

/// Why a connection must end.
pub enum Breach {
    Connection(Refusal),
    Request(HttpRequest, Refusal),
    /// Nothing is forbidden yet, but rules now need to see what it carries.
    Unseen,
}

impl Ledger {
    pub fn new(layers: Layers) -> Ledger {
        Ledger { layers, keyring: Arc::default(), open: HashMap::new(), next_id: 0 }
    }

    pub fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub fn judge<'a>(&'a self, operator: &'a Layer) -> Judge<'a> {
        Judge { operator, layers: &self.layers }
    }

    pub fn sees(&self, operator: &Layer, host: &Host, port: u16) -> bool {
        self.judge(operator).sees_requests(host, port) || self.keyring.covers_host(host, port)
    }

    pub fn breach(&self, operator: &Layer, open: &Open) -> Option<Breach> {
        let judge = self.judge(operator);
        let admitted = stands(judge.admit(&open.host, open.port), open.standing != Standing::Ruled)
            .and_then(|()| open.addresses.iter().try_for_each(|to| judge.address(*to)));
        if let Err(refusal) = admitted {
            return Some(Breach::Connection(refusal));
        }
        let seen = self.sees(operator, &open.host, open.port);
        let of_request = |request: &Underway| match &request.facts {
            Some(facts) => stands(facts.decide(judge, &open.host, open.port), request.approved)
                .err()
                .map(|refusal| Breach::Request(facts.summary(&open.host, open.port), refusal)),
            None => seen.then_some(Breach::Unseen),
        };
        open.requests
            .values()
            .find_map(of_request)
            .or((seen && open.opaque).then_some(Breach::Unseen))
    }
}

fn stands(decision: Decision, may_be_asked: bool) -> Result<(), Refusal> {
    match decision {
        Decision::Deny(refusal) => Err(refusal),
        Decision::Ask(rule) if !may_be_asked => {
            Err(Refusal { reason: BlockedReason::NotApproved, rule })
        }
        Decision::Allow(_) | Decision::Observe | Decision::Ask(_) => Ok(()),
    }
}

impl Facts {
    fn asked<'a>(&'a self, host: &'a Host, port: u16) -> Asked<'a> {
        Asked {
            host,
            port,
            method: &self.method,
            path: &self.path,
            query: self.query.as_deref(),
            acts: &self.acts,
            foreign_credential: self.foreign_credential,
        }
    }

    pub fn body_need(&self, judge: Judge, host: &Host, port: u16) -> BodyNeed {
        let asked = self.asked(host, port);
        match judge.body_need(&asked) {
            // What a client may not post, it may not send through a socket either.
            BodyNeed::None if self.websocket => {
                match judge.body_need(&Asked { method: "POST", ..asked }) {
                    BodyNeed::Graphql => BodyNeed::Graphql,
                    BodyNeed::None | BodyNeed::GitPush => BodyNeed::None,
                }
            }
            need => need,
        }
    }

    pub fn decide(&self, judge: Judge, host: &Host, port: u16) -> Decision {
        let need = self.body_need(judge, host, port);
        if need != BodyNeed::None && need != self.read_as {
            return Decision::Deny(BlockedReason::Malformed.into());
        }
        judge.request(&self.asked(host, port))
    }

    /// What no rule reads and an approver may need, such as which volume is meant.
    pub fn excerpt(&self, body: &[u8]) -> Option<String> {
        let query = self.query.as_deref().map(|query| ("?", query.as_bytes()));
        let body = (self.read_as == BodyNeed::Graphql && !body.is_empty()).then_some(("", body));
        let shown = query.into_iter().chain(body).map(|(mark, bytes)| {
            let (start, rest) = bytes.split_at(bytes.len().min(EXCERPT_BYTES));
            let more = if rest.is_empty() { "" } else { "…" };
            format!("{mark}{}{more}", String::from_utf8_lossy(start))
        });
        shown.reduce(|query, body| format!("{query}\n{body}"))
    }

    pub fn summary(&self, host: &Host, port: u16) -> HttpRequest {
        HttpRequest {
            host: host.to_string(),
            port,
            method: self.method.clone(),
            path: self.path.as_str().to_owned(),
            acts: self.acts.clone(),
        }
    }
}
