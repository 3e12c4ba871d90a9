mod advice;
mod bodies;
mod hosts;
mod model;
mod paths;
mod requests;
mod scopes;

use std::collections::BTreeMap;
use std::sync::Arc;

use blastwall_protocol::rest::{Act, BlockedReason, EgressPolicy, GraphqlOperation};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

use super::{Asked, BodyNeed, Decision, Host, Judge, Layer, Layers, Path, Sets};

const API: &str = "api.example.com";

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

fn sets() -> Sets {
    let mirrors = strings(&["a.example", "*.b.example:81"]);
    Sets::parse(&BTreeMap::from([("mirrors".to_owned(), mirrors)])).unwrap()
}

fn policy(json: Value) -> EgressPolicy {
    serde_json::from_value(json).unwrap()
}

fn query(field: &str) -> Act {
    Act::Graphql { operation: GraphqlOperation::Query, field: field.to_owned() }
}

fn mutation(field: &str) -> Act {
    Act::Graphql { operation: GraphqlOperation::Mutation, field: field.to_owned() }
}

fn push(reference: &str) -> Act {
    Act::GitPush { reference: reference.to_owned(), delete: false }
}

/// Policies under an operator who limits nothing. The last is the sandbox's.
struct Court {
    operator: Layer,
    layers: Layers,
}

impl Court {
    fn new(json: Value) -> Court {
        Court::of(&[policy(json)])
    }

    fn of(policies: &[EgressPolicy]) -> Court {
        let compile = |policy| Arc::new(Layer::of(policy, &sets()).unwrap());
        let mut ceilings: Vec<_> = policies.iter().map(compile).collect();
        let sandbox = ceilings.pop().unwrap();
        let operator = Layer::compile(None, &[], &sets()).unwrap();
        Court { operator, layers: Layers { ceilings, sandbox } }
    }

    fn judge(&self) -> Judge<'_> {
        Judge { operator: &self.operator, layers: &self.layers }
    }

    fn admit(&self, host: &str, port: u16) -> &'static str {
        word(&self.judge().admit(&Host::parse(host).unwrap(), port))
    }

    /// `line` is a method and a target on `API`.
    fn request(&self, line: &str, acts: &[Act]) -> &'static str {
        word(&self.decide(API, 443, line, acts, false).1)
    }

    fn need(&self, line: &str) -> BodyNeed {
        self.decide(API, 443, line, &[], false).0
    }

    /// Like the proxy, it learns the acts only if it is told to look.
    fn decide(
        &self,
        host: &str,
        port: u16,
        line: &str,
        acts: &[Act],
        foreign_credential: bool,
    ) -> (BodyNeed, Decision) {
        let (method, target) = line.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let (host, path) = (&Host::parse(host).unwrap(), &Path::normalise(path).unwrap());
        let asked = Asked { host, port, method, path, query, acts: &[], foreign_credential };
        let need = self.judge().body_need(&asked);
        let acts = if need == BodyNeed::None { &[] } else { acts };
        (need, self.judge().request(&Asked { acts, ..asked }))
    }
}

fn word(decision: &Decision) -> &'static str {
    match decision {
        Decision::Allow(_) => "allow",
        Decision::Observe => "observe",
        Decision::Ask(_) => "ask",
        Decision::Deny(refusal) => match refusal.reason {
            BlockedReason::NotAllowed => "unlisted",
            BlockedReason::Denied => "denied",
            BlockedReason::AboveCeiling => "ceiling",
            BlockedReason::Malformed => "malformed",
            BlockedReason::LimitReached => "limit",
            other => panic!("no policy refuses for {other:?}"),
        },
    }
}
