//! What one layer says about one request.

use std::sync::Arc;

use blastwall_protocol::rest::Act;

use super::layer::{Layer, Verdict};
use super::probe::{BodyNeed, GitCall, Probe};
use super::requests::Matches;

pub struct Case<'a> {
    layer: &'a Layer,
    probe: &'a Probe<'a>,
    /// The verdict where no request rule matches.
    otherwise: Verdict<'a>,
    allow: Matches<'a>,
    ask: Matches<'a>,
    deny: Matches<'a>,
}

impl<'a> Case<'a> {
    pub fn new(layer: &'a Layer, probe: &'a Probe<'a>) -> Case<'a> {
        let asked = &probe.asked;
        let otherwise = match layer.connection(asked.host, asked.port) {
            // A request exists only once its connection has been approved.
            Verdict::Held(rule) => Verdict::Pass(rule),
            Verdict::Pass(_) => (layer.allow.hosts.find(asked.host, Some(asked.port)))
                .map_or(layer.fallback(), |rule| Verdict::Pass(Some(rule))),
            verdict => verdict,
        };
        Case {
            layer,
            probe,
            otherwise,
            allow: layer.allow.requests.matches(probe, asked.foreign_credential),
            ask: layer.ask.requests.matches(probe, false),
            deny: layer.deny.requests.matches(probe, false),
        }
    }

    /// Whether it is denied whatever its body holds.
    pub fn is_denied(&self) -> bool {
        matches!(self.of_act(None), Verdict::Denied(_))
    }

    pub fn need(&self) -> BodyNeed {
        let Case { allow, ask, deny, .. } = self;
        let is_allowed = matches!(self.otherwise, Verdict::Pass(_)) || allow.plain.is_some();
        let is_hopeless = matches!(self.of_act(None), Verdict::Unlisted(_));
        let push = |list: &Matches| list.git_on(GitCall::Push).is_some();
        if push(deny) || push(ask) || (push(allow) && !is_allowed) {
            BodyNeed::GitPush
        } else if deny.graphql.or(ask.graphql).is_some()
            || (allow.graphql.is_some() && !is_allowed)
            || (self.graphql_guard().is_some() && !is_hopeless)
        {
            BodyNeed::Graphql
        } else {
            BodyNeed::None
        }
    }

    pub fn verdict(&self) -> Verdict<'a> {
        let acts = self.probe.asked.acts;
        let of_acts = acts.iter().map(|act| self.of_act(Some(act))).max();
        let verdict = of_acts.unwrap_or_else(|| self.of_act(None));
        let is_graphql = !acts.is_empty() && acts.iter().all(|a| matches!(a, Act::Graphql { .. }));
        // A push may update nothing: git sends an empty one before a large one.
        let is_push = acts.iter().all(|act| matches!(act, Act::GitPush { .. }));
        let push_guard = self.deny.git_on(GitCall::Push).or(self.ask.git_on(GitCall::Push));
        let unmet =
            self.graphql_guard().filter(|_| !is_graphql).or(push_guard.filter(|_| !is_push));
        match verdict {
            Verdict::Unlisted(_) => Verdict::Unlisted(self.but_for_credential()),
            _ => unmet.map_or(verdict, |rule| verdict.max(Verdict::Unjudged(rule))),
        }
    }

    /// A `deny` or `ask` rule that must see this request's GraphQL.
    fn graphql_guard(&self) -> Option<&'a Arc<str>> {
        let Case { allow, ask, deny, .. } = self;
        let is_other_api = allow.names_path || ask.names_path;
        let guess = deny.graphql_guess.or(ask.graphql_guess).filter(|_| !is_other_api);
        deny.graphql.or(ask.graphql).or(guess)
    }

    fn of_act(&self, act: Option<&Act>) -> Verdict<'a> {
        let matching = |list: &Matches<'a>| list.plain.or_else(|| list.act(act?));
        if let Verdict::Denied(_) = self.otherwise {
            self.otherwise
        } else if let Some(rule) = matching(&self.deny) {
            Verdict::Denied(rule)
        } else if let Some(rule) = matching(&self.ask) {
            self.hold(rule)
        } else if let Some(rule) = allowing(&self.allow, act) {
            Verdict::Pass(Some(rule))
        } else if let Some((_, rule)) = self.ask.git.filter(|_| act.is_none())
            && self.otherwise > Verdict::Observed
        {
            // Without what comes before a push, there would never be one to ask about.
            self.hold(rule)
        } else {
            self.otherwise
        }
    }

    /// An `ask` rule for `*` also matches an address, but does not open one.
    fn hold(&self, rule: &'a Arc<str>) -> Verdict<'a> {
        let asked = &self.probe.asked;
        match self.layer.connection(asked.host, asked.port) {
            closed @ Verdict::Unlisted(_) => closed,
            _ => Verdict::Held(Some(rule)),
        }
    }

    fn but_for_credential(&self) -> Option<&'a Arc<str>> {
        let asked = &self.probe.asked;
        let without = asked
            .foreign_credential
            .then(|| self.layer.allow.requests.matches(self.probe, false))?;
        let acts = asked.acts.iter().map(Some).chain(asked.acts.is_empty().then_some(None));
        acts.filter(|act| allowing(&self.allow, *act).is_none())
            .find_map(|act| allowing(&without, act))
    }
}

fn allowing<'a>(allow: &Matches<'a>, act: Option<&Act>) -> Option<&'a Arc<str>> {
    allow.plain.or_else(|| match (act, allow.git) {
        (None, Some((_, rule))) => Some(rule),
        (act, _) => allow.act(act?),
    })
}
