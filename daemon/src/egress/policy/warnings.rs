//! Rules that are valid, but wider than they look or without effect.

use std::sync::Arc;

use blastwall_protocol::rest::{EgressMode, EgressPolicy, EgressRule, PolicyWarning, RequestRule};

use super::automaton::Budget;
use super::index::{Index, Sets, WEB_PORTS};
use super::layer::{Layer, List};
use super::path::Path;
use super::probe::{Asked, Probe, RECEIVE_PACK};
use super::request_rule;
use super::rule::{Pattern, Rule, trim};
use crate::egress::name::Host;

const MAX_WARNINGS: usize = 100;
const KNOWN_METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY \
    PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH PURGE";
/// Stands for whatever a wildcard matches. No rule spells it out.
const ANYTHING: &str = "zq0anything0qz";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Allow,
    Ask,
    Deny,
}

struct Review {
    layer: Layer,
    /// Shared by all rules, so that a large policy is reviewed in bounded time.
    budget: Budget,
}

/// A policy that does not compile has none.
pub fn warnings(policy: &EgressPolicy, sets: &Sets) -> Vec<PolicyWarning> {
    let Ok(layer) = Layer::of(policy, sets) else { return Vec::new() };
    let review = Review { layer, budget: Budget::new() };
    let mut found = Vec::new();
    if policy.mode == EgressMode::Observe {
        let message = "observe mode lets through all that no rule denies, and leaves DNS open; \
            enforce the policy once it is learned";
        found.push(PolicyWarning { field: "egress.mode".into(), message: message.into() });
    }
    for (kind, list, rules) in [
        (Kind::Allow, "allow", &policy.allow),
        (Kind::Ask, "ask", &policy.ask),
        (Kind::Deny, "deny", &policy.deny),
    ] {
        for (position, rule) in rules.iter().enumerate() {
            let field = format!("egress.{list}[{position}]");
            let warning = |message| PolicyWarning { field: field.clone(), message };
            found.extend(review.rule(kind, rule, sets).into_iter().map(warning));
            if found.len() >= MAX_WARNINGS {
                found.truncate(MAX_WARNINGS);
                return found;
            }
        }
    }
    found
}

impl Review {
    fn rule(&self, kind: Kind, rule: &EgressRule, sets: &Sets) -> Vec<String> {
        let (host, request) = match rule {
            EgressRule::Host(host) => (host, None),
            EgressRule::Request(request) => (&request.host, Some(&**request)),
        };
        let hosts = sets.expand(host).unwrap_or_default();
        let mut messages = Vec::new();
        if kind == Kind::Allow {
            messages.extend(hosts.iter().find_map(|host| too_wide(host, request)));
        }
        if let Some(request) = request {
            messages.extend(of_request(kind, request, &hosts));
        }
        messages.extend(self.without_effect(kind, &hosts, request));
        messages
    }

    fn without_effect(
        &self,
        kind: Kind,
        hosts: &[Rule],
        request: Option<&RequestRule>,
    ) -> Option<String> {
        let Layer { allow, ask, deny, .. } = &self.layer;
        let by_host = |list| covering_all(hosts, |host| covering_host(list, host, kind));
        let by_request = |list| covering_all(hosts, |h| self.covering_requests(list, h, request?));
        let is_narrower =
            request.is_some_and(|rule| rule.graphql.is_some() || rule.git_push.is_some());
        if kind != Kind::Deny
            && let Some(other) = by_host(&deny.hosts).or_else(|| by_request(deny))
        {
            Some(format!("it has no effect, since the `deny` rule `{other}` covers it"))
        } else if kind != Kind::Allow {
            None
        } else if let Some(other) = by_host(&ask.hosts).or_else(|| by_request(ask)) {
            Some(format!("it allows nothing by itself, since the `ask` rule `{other}` covers it"))
        } else {
            request?;
            let other =
                by_host(&allow.hosts).or_else(|| by_request(allow).filter(|_| is_narrower))?;
            Some(format!(
                "it limits nothing, since the rule `{other}` allows these requests and more"
            ))
        }
    }

    /// A rule of `list` that matches an example of each method and path of `rule`, with any body.
    fn covering_requests(&self, list: &List, host: &Rule, rule: &RequestRule) -> Option<Arc<str>> {
        let port = host.port.unwrap_or(443);
        let host = match &host.pattern {
            Pattern::Exact(name) => Host::Name(name.clone()),
            Pattern::Below(name) => Host::parse(&format!("{ANYTHING}.{name}")).ok()?,
            Pattern::AnyName => Host::parse(ANYTHING).ok()?,
            Pattern::Network(range) if range.addr() == range.broadcast() => {
                Host::Literal(range.addr())
            }
            Pattern::Network(_) => return None,
        };
        let (method, path) = match (&rule.graphql, &rule.git_push) {
            (Some(_), _) => ("POST", "/graphql"),
            (_, Some(_)) => ("POST", "/**"),
            (None, None) => (ANYTHING, "/**"),
        };
        let methods = request_rule::methods(rule.methods.as_deref()).ok()?;
        let methods = methods.unwrap_or_else(|| vec![method.to_owned()]);
        let mut covering = None;
        for pattern in rule.paths.clone().unwrap_or_else(|| vec![path.to_owned()]) {
            let mut example = trim(&pattern).replace("**", "*/*/*").replace('*', ANYTHING);
            example.extend(rule.git_push.as_ref().map(|_| format!("/{RECEIVE_PACK}")));
            let (host, path) = (&host, &Path::normalise(&example).ok()?);
            for method in &methods {
                let (query, acts, foreign_credential) = (None, &[], !rule.only_secrets);
                let asked = Asked { host, port, method, path, query, acts, foreign_credential };
                let probe = Probe::new(asked, &self.budget);
                covering = Some(list.requests.matches(&probe, foreign_credential).plain?.clone());
            }
        }
        covering
    }
}

/// What `find` gives for the first host, if it gives something for each.
fn covering_all(hosts: &[Rule], find: impl Fn(&Rule) -> Option<Arc<str>>) -> Option<Arc<str>> {
    hosts.iter().map(find).collect::<Option<Vec<_>>>()?.into_iter().next()
}

fn covering_host(index: &Index, host: &Rule, kind: Kind) -> Option<Arc<str>> {
    let on = |port| index.containing(&host.pattern, port).cloned();
    if host.port.is_none() && kind == Kind::Allow && host.pattern != Pattern::AnyName {
        on(Some(WEB_PORTS[0])).and(on(Some(WEB_PORTS[1])))
    } else {
        on(host.port)
    }
}

fn too_wide(host: &Rule, request: Option<&RequestRule>) -> Option<String> {
    let text = &host.text;
    match &host.pattern {
        Pattern::AnyName => {
            Some(format!("`{text}` lets data go to any host, and to any name server by lookups"))
        }
        Pattern::Network(range) => {
            let widest = if range.addr().is_ipv4() { 16 } else { 32 };
            (range.prefix_len() < widest)
                .then(|| format!("`{text}` is wider than a /{widest}, so it has many owners"))
        }
        Pattern::Exact(_) | Pattern::Below(_) if request.is_some_and(|r| r.paths.is_some()) => None,
        Pattern::Exact(name) | Pattern::Below(name) => name.shared_suffix().map(|suffix| {
            format!(
                "anyone can host content or receive uploads under `{suffix}`; \
                 unless `{text}` is yours alone, name the methods and paths that you need"
            )
        }),
    }
}

fn of_request(kind: Kind, rule: &RequestRule, hosts: &[Rule]) -> Vec<String> {
    let methods = request_rule::methods(rule.methods.as_deref()).ok().flatten().unwrap_or_default();
    let unknown = methods.iter().find(|m| !KNOWN_METHODS.split(' ').any(|known| known == *m));
    let (allows, is_graphql) = (kind == Kind::Allow, rule.graphql.is_some());
    let has_range = hosts.iter().any(|host| matches!(host.pattern, Pattern::Network(_)));
    let notes = [
        (
            allows && methods.is_empty() && !is_graphql && rule.git_push.is_none(),
            "it allows every method, DELETE too; name those that you need in `methods`",
        ),
        (
            allows && rule.graphql.as_ref().is_some_and(|g| *g == Default::default()),
            "it allows every mutation; name `operations` or `fields`",
        ),
        (
            allows && rule.git_push.as_ref().is_some_and(|push| push.branches.is_none()),
            "it allows changing and deleting every branch and tag; name `branches`",
        ),
        (
            allows && rule.git_push.is_some() && rule.paths.is_none(),
            "it allows pushes to anyone's repository on the host; name yours in `paths`",
        ),
        (
            !allows && is_graphql && rule.paths.is_none(),
            "it names no endpoint, so any POST to the host that is not GraphQL is refused unless \
             another rule names its path; put the endpoint in `paths`",
        ),
        (
            !allows && is_graphql && !methods.is_empty(),
            "`methods` has no effect here: the rule holds for every method",
        ),
        (
            !allows && has_range,
            "a request rule covers an address that is dialled directly, not the names that lead to it",
        ),
    ];
    let notes = notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned());
    notes
        .chain(unknown.map(|m| format!("`{m}` is not a usual method; check its spelling")))
        .collect()
}
