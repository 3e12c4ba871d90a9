//! Decisions, as pure functions. Each layer judges alone and the strictest answer stands, so no layer
//! can widen another.

use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use blastwall_protocol::rest::{BlockedReason, EgressPolicy, EgressRule};

use super::index::{Index, Purpose, Sets};
use super::rule::PolicyError;
use crate::egress::address;
use crate::egress::name::{Host, Name};

/// One party's compiled policy.
#[derive(Debug)]
pub struct Layer {
    /// `None` limits nothing. Only the operator's layer can say that.
    allow: Option<Index>,
    deny: Index,
}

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

/// How to answer the lookup of an allowed name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup {
    /// A rule names it, so nothing is sent until the guest connects.
    Local,
    /// Only `*` allows it, so the guest is told whether it exists.
    Upstream,
}

enum Verdict<'a> {
    Pass,
    Unlisted,
    Denied(&'a Arc<str>),
}

impl Layer {
    /// A layer that allows nothing.
    pub fn closed() -> Arc<Layer> {
        Arc::new(Layer { allow: Some(Index::default()), deny: Index::default() })
    }

    pub fn of(policy: &EgressPolicy, sets: &Sets) -> Result<Layer, PolicyError> {
        let hosts = |rules: &[EgressRule]| -> Vec<String> {
            let host = |rule: &EgressRule| match rule {
                EgressRule::Host(host) => host.clone(),
                EgressRule::Request(_) => String::new(),
            };
            rules.iter().map(host).collect()
        };
        Layer::compile(Some(&hosts(&policy.allow)), &hosts(&policy.deny), sets)
    }

    pub(in crate::egress) fn compile(
        allow: Option<&[String]>,
        deny: &[String],
        sets: &Sets,
    ) -> Result<Layer, PolicyError> {
        let allow = allow.map(|rules| Index::compile("egress.allow", rules, Purpose::Allow, sets));
        Ok(Layer {
            allow: allow.transpose()?,
            deny: Index::compile("egress.deny", deny, Purpose::Select, sets)?,
        })
    }

    fn verdict<'a>(
        &'a self,
        denial: Option<&'a Arc<str>>,
        allows: impl FnOnce(&Index) -> bool,
    ) -> Verdict<'a> {
        match denial {
            Some(rule) => Verdict::Denied(rule),
            None if self.allow.as_ref().is_none_or(allows) => Verdict::Pass,
            None => Verdict::Unlisted,
        }
    }
}

/// Every layer that has a say in a decision.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub operator: &'a Layer,
    pub layers: &'a Layers,
}

impl<'a> Judge<'a> {
    pub fn lookup(self, name: &Name) -> Result<Lookup, Refusal> {
        let host = Host::Name(name.clone());
        self.strictest(|layer| {
            let allows = |allow: &Index| allow.has_any_name() || allow.names(name);
            layer.verdict(layer.deny.find(&host, None), allows)
        })?;
        let mut layers = self.ceilings().chain([&*self.layers.sandbox]);
        let named = layers.any(|layer| layer.allow.as_ref().is_some_and(|allow| allow.names(name)));
        Ok(if named { Lookup::Local } else { Lookup::Upstream })
    }

    pub fn connection(self, host: &Host, port: u16) -> Result<(), Refusal> {
        self.strictest(|layer| {
            // `*` never allows a literal, but whoever denies `*` means everything.
            let denial = layer.deny.find(host, Some(port)).or(layer.deny.any_name_on(port));
            layer.verdict(denial, |allow| allow.find(host, Some(port)).is_some())
        })
    }

    /// Judges an address that an allowed host led to. Only `deny` ranges apply.
    pub fn address(self, to: SocketAddr) -> Result<(), Refusal> {
        let forms = [Some(to.ip()), address::wrapped(to.ip()).map(IpAddr::V4)];
        self.strictest(|layer| {
            let denies = |ip: &IpAddr| layer.deny.find(&Host::Literal(*ip), Some(to.port()));
            layer.verdict(forms.iter().flatten().find_map(denies), |_| true)
        })
    }

    fn ceilings(self) -> impl Iterator<Item = &'a Layer> {
        iter::once(self.operator).chain(self.layers.ceilings.iter().map(Arc::as_ref))
    }

    /// `NotAllowed` comes last, so it always means that one more `allow` rule would do.
    fn strictest(self, ask: impl Fn(&'a Layer) -> Verdict<'a>) -> Result<(), Refusal> {
        let own = ask(&self.layers.sandbox);
        if let Verdict::Denied(rule) = own {
            return Err(Refusal { reason: BlockedReason::Denied, rule: Some(rule.clone()) });
        }
        for ceiling in self.ceilings() {
            let rule = match ask(ceiling) {
                Verdict::Pass => continue,
                Verdict::Unlisted => None,
                Verdict::Denied(rule) => Some(rule.clone()),
            };
            return Err(Refusal { reason: BlockedReason::AboveCeiling, rule });
        }
        match own {
            Verdict::Pass => Ok(()),
            Verdict::Unlisted | Verdict::Denied(_) => Err(BlockedReason::NotAllowed.into()),
        }
    }
}
