//! One party's policy, compiled, and what it alone says about a name or a connection.

use std::sync::Arc;

use blastwall_protocol::rest::{EgressDefault, EgressMode, EgressPolicy, EgressRule};

use super::explain::parse_host;
use super::index::{Index, Purpose, Sets, Tally};
use super::reading::Width;
use super::request_rule::RequestRule;
use super::requests::Requests;
use super::rule::{PolicyError, clip, trim};
use crate::egress::name::{Host, Name};

#[derive(Debug, Default)]
pub struct Layer {
    pub(super) allow: List,
    pub(super) ask: List,
    pub(super) deny: List,
    fallback: Fallback,
}

#[derive(Debug, Default)]
pub(super) struct List {
    pub hosts: Index,
    pub requests: Requests,
}

/// What becomes of that which no rule names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fallback {
    #[default]
    Deny,
    Ask,
    Observe,
    /// Only the operator's layer can say that.
    Allow,
}

/// One layer's answer, with the rule behind it. From the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict<'a> {
    Pass(Option<&'a Arc<str>>),
    Observed,
    Held(Option<&'a Arc<str>>),
    /// The rule needs something of the body that is not there.
    Unjudged(&'a Arc<str>),
    /// With the rule that would match but for its `only_secrets`.
    Unlisted(Option<&'a Arc<str>>),
    Denied(&'a Arc<str>),
}

impl Layer {
    /// A layer that allows nothing.
    pub fn closed() -> Arc<Layer> {
        Arc::default()
    }

    pub fn of(policy: &EgressPolicy, sets: &Sets) -> Result<Layer, PolicyError> {
        Ok(Layer {
            allow: List::compile("egress.allow", &policy.allow, Purpose::Allow, sets)?,
            ask: List::compile("egress.ask", &policy.ask, Purpose::Select, sets)?,
            deny: List::compile("egress.deny", &policy.deny, Purpose::Select, sets)?,
            fallback: match (policy.mode, policy.default) {
                (EgressMode::Observe, _) => Fallback::Observe,
                (EgressMode::Enforce, EgressDefault::Ask) => Fallback::Ask,
                (EgressMode::Enforce, EgressDefault::Deny) => Fallback::Deny,
            },
        })
    }

    /// The operator's layer. Without `allow`, it limits only what it denies.
    pub fn compile(
        allow: Option<&[String]>,
        deny: &[String],
        sets: &Sets,
    ) -> Result<Layer, PolicyError> {
        let rules = |texts: &[String]| texts.iter().map(EgressRule::from).collect();
        let policy = EgressPolicy {
            allow: rules(allow.unwrap_or_default()),
            deny: rules(deny),
            ..EgressPolicy::default()
        };
        let fallback = if allow.is_some() { Fallback::Deny } else { Fallback::Allow };
        Ok(Layer { fallback, ..Layer::of(&policy, sets)? })
    }

    pub(super) fn fallback(&self) -> Verdict<'static> {
        match self.fallback {
            Fallback::Deny => Verdict::Unlisted(None),
            Fallback::Ask => Verdict::Held(None),
            Fallback::Observe => Verdict::Observed,
            Fallback::Allow => Verdict::Pass(None),
        }
    }

    /// `Held` stands for any name whose traffic may have to wait for an approval.
    pub(super) fn lookup(&self, name: &Name) -> Verdict<'_> {
        let (allow, ask) = (&self.allow, &self.ask);
        if let Some(rule) = self.deny.hosts.find(&Host::Name(name.clone()), None) {
            Verdict::Denied(rule)
        } else if ask.hosts.has_any_name() || ask.names(name) {
            Verdict::Held(None)
        } else if allow.has_any_name() || allow.names(name) {
            Verdict::Pass(None)
        } else if ask.has_any_name() && self.fallback != Fallback::Observe {
            Verdict::Held(None)
        } else {
            self.fallback()
        }
    }

    pub(super) fn connection(&self, host: &Host, port: u16) -> Verdict<'_> {
        // `*` never opens an address, but whoever denies or asks for `*` means everything.
        let deny = &self.deny.hosts;
        if let Some(rule) = deny.find(host, Some(port)).or(deny.any_name_on(port)) {
            return Verdict::Denied(rule);
        }
        if let Some(rule) = self.ask.hosts.find(host, Some(port)) {
            return Verdict::Held(Some(rule));
        }
        let opening = (self.allow.hosts.find(host, Some(port)))
            .or_else(|| self.allow.requests.naming(host, port))
            .or_else(|| self.ask.requests.naming(host, port));
        let verdict = opening.map_or(self.fallback(), |rule| Verdict::Pass(Some(rule)));
        match self.ask.hosts.any_name_on(port) {
            Some(rule) => verdict.max(Verdict::Held(Some(rule))),
            None => verdict,
        }
    }

    /// Whether this layer asks about connections there. In doubt, it does.
    pub fn holds_connections(&self, host: &str, port: u16) -> bool {
        let holds = |(host, _)| matches!(self.connection(&host, port), Verdict::Held(_));
        parse_host(host).ok().is_none_or(holds)
    }

    /// Whether this layer asks about any of the requests there. In doubt, it does.
    pub fn may_hold_requests(&self, host: &str, port: u16) -> bool {
        parse_host(host).ok().is_none_or(|(host, _)| {
            !self.ask.requests.roots_of(&host, port).is_empty()
                || (self.fallback == Fallback::Ask && self.sees_requests(&host, port))
        })
    }

    pub(super) fn sees_requests(&self, host: &Host, port: u16) -> bool {
        let lists = [&self.allow, &self.ask, &self.deny];
        lists.iter().any(|list| !list.requests.roots_of(host, port).is_empty())
    }
}

impl List {
    fn compile(
        list: &str,
        rules: &[EgressRule],
        purpose: Purpose,
        sets: &Sets,
    ) -> Result<List, PolicyError> {
        let allows = purpose == Purpose::Allow;
        let mut hosts = Index::default();
        let mut requests = Requests::new(if allows { Width::Narrow } else { Width::Wide });
        let mut tally = Tally::new(purpose, sets);
        for (position, rule) in rules.iter().enumerate() {
            let added = match rule {
                EgressRule::Host(host) => {
                    tally.expand(host).map(|rules| hosts.add(&rules, purpose))
                }
                EgressRule::Request(request) => tally.expand(&request.host).and_then(|hosts| {
                    let parsed = RequestRule::parse(request, allows)?;
                    requests.add(&hosts, &parsed, &name_of(rule))
                }),
            };
            added.map_err(|fault| fault.in_rule(list, position, &rule.to_string()))?;
        }
        Ok(List { hosts, requests })
    }

    /// Whether a rule other than `*` covers `name` on some port.
    pub fn names(&self, name: &Name) -> bool {
        self.hosts.names(name) || self.requests.roots.names(name)
    }

    fn has_any_name(&self) -> bool {
        self.hosts.has_any_name() || self.requests.roots.has_any_name()
    }
}

/// One short line, fit for a header, a log and a terminal.
pub(super) fn name_of(rule: &EgressRule) -> String {
    let text = rule.to_string();
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).map(trim);
    clip(&words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "))
}
