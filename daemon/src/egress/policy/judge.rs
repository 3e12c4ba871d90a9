//! Decisions, as pure functions. Each layer judges alone and the strictest answer stands, so no layer
//! can widen another.

use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use blastwall_protocol::rest::BlockedReason;

use super::automaton::Budget;
use super::case::Case;
use super::layer::{Layer, Verdict};
use super::probe::{Asked, BodyNeed, Probe};
use crate::egress::address;
use crate::egress::name::{Host, Name};

/// The layers of one sandbox, below the operator's.
#[derive(Clone, Debug)]
pub struct Layers {
    pub ceilings: Vec<Arc<Layer>>,
    pub sandbox: Arc<Layer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: BlockedReason,
    pub rule: Option<Arc<str>>,
}

impl From<BlockedReason> for Refusal {
    fn from(reason: BlockedReason) -> Refusal {
        Refusal { reason, rule: None }
    }
}

/// With the text of the rule that decided, if one did.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Allow(Option<Arc<str>>),
    /// No rule allows it, and `observe` lets it through.
    Observe,
    Ask(Option<Arc<str>>),
    Deny(Refusal),
}

/// How to answer the lookup of a name that is not refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup {
    /// A rule names it or it needs an approval, so nothing is sent until the guest connects.
    Local,
    /// Only `*` allows it, so the guest is told whether it exists.
    Upstream,
    /// Only `observe` lets it through. It goes upstream too.
    Observed,
}

/// Every layer that has a say in a decision.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub operator: &'a Layer,
    pub layers: &'a Layers,
}

impl<'a> Judge<'a> {
    pub fn lookup(self, name: &Name) -> Result<Lookup, Refusal> {
        match self.strictest(|layer| layer.lookup(name)) {
            Decision::Deny(refusal) => Err(refusal),
            Decision::Ask(_) => Ok(Lookup::Local),
            Decision::Observe => Ok(Lookup::Observed),
            Decision::Allow(_) if self.all().any(|l| l.allow.names(name)) => Ok(Lookup::Local),
            Decision::Allow(_) => Ok(Lookup::Upstream),
        }
    }

    /// Judges a connection.
    pub fn admit(self, host: &Host, port: u16) -> Decision {
        self.strictest(|layer| layer.connection(host, port))
    }

    /// Whether a request rule covers this host and port, so that only HTTP may go there.
    pub fn sees_requests(self, host: &Host, port: u16) -> bool {
        self.all().any(|layer| layer.sees_requests(host, port))
    }

    /// Judges an address that an allowed host led to. Only `deny` ranges apply.
    pub fn address(self, to: SocketAddr) -> Result<(), Refusal> {
        let forms = [Some(to.ip()), address::wrapped(to.ip()).map(IpAddr::V4)];
        let decision = self.strictest(|layer| {
            let denies = |ip: &IpAddr| layer.deny.hosts.find(&Host::Literal(*ip), Some(to.port()));
            forms.iter().flatten().find_map(denies).map_or(Verdict::Pass(None), Verdict::Denied)
        });
        match decision {
            Decision::Deny(refusal) => Err(refusal),
            _ => Ok(()),
        }
    }

    /// What to read from the body, so that `request` can judge. It does not look at `asked.acts`.
    pub fn body_need(self, asked: &Asked) -> BodyNeed {
        let budget = Budget::new();
        let probe = Probe::new(*asked, &budget);
        let cases: Vec<_> = self.all().map(|layer| Case::new(layer, &probe)).collect();
        if cases.iter().any(Case::is_denied) {
            return BodyNeed::None;
        }
        // With the budget spent this may say too little, but then `request` spends it too.
        cases.iter().map(Case::need).max().unwrap_or(BodyNeed::None)
    }

    /// Judges a request on a connection that `admit` let through, or that was approved since.
    pub fn request(self, asked: &Asked) -> Decision {
        let budget = Budget::new();
        let probe = Probe::new(*asked, &budget);
        let judge: Judge<'_> = self;
        let decision = judge.strictest(|layer| Case::new(layer, &probe).verdict());
        if budget.is_spent() {
            Decision::Deny(BlockedReason::LimitReached.into())
        } else {
            decision
        }
    }

    fn ceilings(self) -> impl Iterator<Item = &'a Layer> {
        iter::once(self.operator).chain(self.layers.ceilings.iter().map(Arc::as_ref))
    }

    fn all(self) -> impl Iterator<Item = &'a Layer> {
        self.ceilings().chain([&*self.layers.sandbox])
    }

    /// `NotAllowed` comes after the ceilings, so it means that one more `allow` rule would do.
    fn strictest(self, ask: impl Fn(&'a Layer) -> Verdict<'a>) -> Decision {
        use BlockedReason::{AboveCeiling, Denied, Malformed, NotAllowed};
        let deny = |reason, rule: Option<&Arc<str>>| {
            Decision::Deny(Refusal { reason, rule: rule.cloned() })
        };
        let own = ask(&self.layers.sandbox);
        let ceiling = self.ceilings().map(&ask).max().unwrap_or(own);
        match (own, ceiling) {
            (Verdict::Denied(rule), _) => deny(Denied, Some(rule)),
            (_, Verdict::Denied(rule)) => deny(AboveCeiling, Some(rule)),
            (_, Verdict::Unlisted(rule)) => deny(AboveCeiling, rule),
            (Verdict::Unlisted(rule), _) => deny(NotAllowed, rule),
            (Verdict::Unjudged(rule), _) | (_, Verdict::Unjudged(rule)) => {
                deny(Malformed, Some(rule))
            }
            (Verdict::Held(own), Verdict::Held(ceiling)) => Decision::Ask(ceiling.or(own).cloned()),
            (Verdict::Held(rule), _) | (_, Verdict::Held(rule)) => Decision::Ask(rule.cloned()),
            (Verdict::Observed, _) | (_, Verdict::Observed) => Decision::Observe,
            (Verdict::Pass(rule), Verdict::Pass(_)) => Decision::Allow(rule.cloned()),
        }
    }
}
