//! The narrowest policy that allows what a sandbox was seen to do.
//!
//! It only adds to `allow`, so what the current policy denies or asks for by a rule stays so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use blastwall_protocol::rest::{
    Act, BlockedReason, EgressDefault, EgressMode, EgressPolicy, EgressRule, GitPushRule,
    GraphqlOperation, GraphqlRule, HttpRequest, RequestRule,
};

use super::explain::place;
use super::glob::Glob;
use super::index::{Sets, WEB_PORTS};
use super::judge::{Decision, Judge, Layers};
use super::layer::Layer;
use super::path::Path;
use super::probe::{Asked, GitCall};
use super::request_rule::{MAX_ITEMS, parse_branch, parse_field, parse_method};
use super::rule::MAX_RULE_BYTES;
use crate::egress::name::Host;

/// How many segments of a path to keep. The later ones serve only where a list would overflow.
const DEPTHS: [usize; 6] = [usize::MAX, 4, 3, 2, 1, 0];

/// Something that was let through.
#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Connection { host: String, port: u16 },
    Request(HttpRequest),
}

/// A request rule, less its list of paths or names.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Plain { method: Option<String> },
    Graphql { path: String, method: String, operation: GraphqlOperation },
    GitPush { path: String },
}

#[derive(Default)]
struct Missing {
    /// Each host and port, and the host alone.
    connections: BTreeMap<String, Option<String>>,
    requests: BTreeMap<(String, Group), BTreeSet<String>>,
}

pub fn suggest(current: &EgressPolicy, seen: &[Seen], sets: &Sets) -> EgressPolicy {
    let enforced = EgressPolicy { mode: EgressMode::Enforce, ..current.clone() };
    let closed = EgressPolicy { default: EgressDefault::Deny, ..enforced.clone() };
    let (Ok(operator), Ok(sandbox)) = (Layer::compile(None, &[], sets), Layer::of(&closed, sets))
    else {
        return enforced;
    };
    let layers = Layers { ceilings: Vec::new(), sandbox: Arc::new(sandbox) };
    let judge = Judge { operator: &operator, layers: &layers };
    let with = |added: &[EgressRule]| {
        let policy = EgressPolicy { allow: [&enforced.allow, added].concat(), ..enforced.clone() };
        Layer::of(&policy, sets).is_ok().then_some(policy)
    };
    let mut added = Vec::new();
    for depth in DEPTHS {
        added = Missing::find(judge, seen, depth).rules();
        if let Some(policy) = with(&added) {
            return policy;
        }
    }
    // More hosts were seen than a list can hold.
    let lengths: Vec<_> = (1..=added.len()).collect();
    let fitting = lengths.partition_point(|length| with(&added[..*length]).is_some());
    with(&added[..fitting]).unwrap_or_else(|| enforced.clone())
}

fn lacks_rule(decision: Decision) -> bool {
    matches!(decision, Decision::Deny(refusal) if refusal.reason == BlockedReason::NotAllowed)
}

impl Missing {
    fn find(judge: Judge, seen: &[Seen], depth: usize) -> Missing {
        let mut missing = Missing::default();
        for seen in seen {
            let (host, port) = match seen {
                Seen::Connection { host, port } => (host, *port),
                Seen::Request(request) => (&request.host, request.port),
            };
            let (Ok(host), 1..) = (Host::parse(host), port) else { continue };
            if lacks_rule(judge.admit(&host, port)) {
                let bare = WEB_PORTS.contains(&port).then(|| host.to_string());
                missing.connections.insert(place(&host, port), bare);
            }
            if let Seen::Request(HttpRequest { method, path, acts, .. }) = seen
                && judge.sees_requests(&host, port)
                && let Ok(path) = Path::normalise(path)
            {
                let (host, path, query) = (&host, &path, None);
                let asked =
                    Asked { host, port, method, path, query, acts, foreign_credential: false };
                missing.add_request(judge, &asked, depth);
            }
        }
        // A request rule lets its connection through.
        for (place, _) in missing.requests.keys() {
            missing.connections.remove(place);
        }
        missing
    }

    fn add_request(&mut self, judge: Judge, asked: &Asked, depth: usize) {
        let parts = asked.acts.chunks(1).chain(asked.acts.is_empty().then_some(asked.acts));
        for acts in parts.filter(|&acts| lacks_rule(judge.request(&Asked { acts, ..*asked }))) {
            let path = pattern(asked.path, depth);
            let method = parse_method(asked.method).ok().filter(|method| method == asked.method);
            let name = |text: &str| if depth == 0 { "*".to_owned() } else { text.to_owned() };
            let (group, entry) = match (acts, method) {
                ([Act::Graphql { operation, field }], Some(method))
                    if parse_field(field).is_ok() =>
                {
                    (Group::Graphql { path, method, operation: *operation }, name(field))
                }
                ([Act::GitPush { reference, .. }], _)
                    if parse_branch(reference).is_ok_and(|full| full == *reference)
                        && asked.git_call().is_some_and(|(call, _)| call == GitCall::Push) =>
                {
                    (Group::GitPush { path }, reference.clone())
                }
                (_, method) => (Group::Plain { method }, path),
            };
            self.requests.entry((place(asked.host, asked.port), group)).or_default().insert(entry);
        }
    }

    fn rules(self) -> Vec<EgressRule> {
        let mut web_ports: BTreeMap<&String, usize> = BTreeMap::new();
        for bare in self.connections.values().flatten() {
            *web_ports.entry(bare).or_default() += 1;
        }
        let hosts = self.connections.iter().map(|(place, bare)| {
            bare.as_ref().filter(|bare| web_ports[bare] == WEB_PORTS.len()).unwrap_or(place)
        });
        let mut rules: Vec<_> = BTreeSet::from_iter(hosts).into_iter().map(Into::into).collect();
        for ((host, group), entries) in self.requests {
            for entries in Vec::from_iter(entries).chunks(MAX_ITEMS) {
                rules.push(EgressRule::Request(Box::new(group.rule(&host, entries.to_vec()))));
            }
        }
        rules
    }
}

impl Group {
    fn rule(&self, host: &str, entries: Vec<String>) -> RequestRule {
        let one = |text: &String| Some(vec![text.clone()]);
        let rule = RequestRule { host: host.to_owned(), ..RequestRule::default() };
        match self {
            Group::Plain { method } => {
                RequestRule { methods: method.as_ref().and_then(one), paths: Some(entries), ..rule }
            }
            Group::Graphql { path, method, operation } => {
                let (operations, fields) = (Some(vec![*operation]), Some(entries));
                let graphql = Some(GraphqlRule { operations, fields });
                RequestRule { methods: one(method), paths: one(path), graphql, ..rule }
            }
            Group::GitPush { path } => {
                let git_push = Some(GitPushRule { branches: Some(entries) });
                RequestRule { paths: one(path), git_push, ..rule }
            }
        }
    }
}

/// Exactly `path`, unless it is deeper than `depth` or too long for a rule.
fn pattern(path: &Path, depth: usize) -> String {
    const BELOW: &str = "/**";
    let mut pattern = String::new();
    for (position, segment) in path.segments().map(Glob::escape).enumerate() {
        if position >= depth || pattern.len() + 1 + segment.len() + BELOW.len() > MAX_RULE_BYTES {
            return pattern + BELOW;
        }
        pattern.extend(["/", &segment]);
    }
    pattern
}
