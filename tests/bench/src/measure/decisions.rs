//! How long an egress policy takes to decide, at 100 rules and at 10,000.
//!
//! It calls the daemon's library, so it needs no rig. The questions are spread over all the rules,
//! so that the larger policy pays for its misses in the processor's caches.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use blastwall_daemon::egress::policy::{Asked, Decision, Host, Judge, Layer, Layers, Path, Sets};
use blastwall_protocol::rest::{EgressPolicy, EgressRule, RequestRule};

use crate::Options;
use crate::series::Target::AtMost;
use crate::series::{Sample, Series, Workload};

const HOSTS: Workload = Workload::named("host rules");
const REQUESTS: Workload = Workload::named("request rules");
const FEW: &str = "decision, 100 rules";
const MANY: &str = "decision, 10,000 rules";
const QUESTIONS: usize = 20_000;
/// All the request rules are on this one host, where an index of hosts is no help.
const API: &str = "api.example.com";

/// The names and paths of a policy's rules are as varied, and as long, at each size.
fn label(number: usize) -> String {
    format!("{:08x}", (number as u32).wrapping_mul(0x9e37_79b9))
}

struct Trial {
    operator: Layer,
    layers: Layers,
    /// Each a host, and a path if it is a request. The rules allow every other one.
    questions: Vec<(String, Option<String>)>,
}

pub fn series(options: &Options) -> anyhow::Result<Vec<Series>> {
    let (mut trials, mut series) = (Vec::new(), Vec::new());
    for of in [HOSTS, REQUESTS].into_iter().filter(|&of| options.wants(of)) {
        for rules in [100, 10_000] {
            trials.push(Trial::new(rules, of.name == REQUESTS.name)?);
        }
        series.extend([of.series(FEW, "ns"), of.series(MANY, "ns").against(FEW, AtMost(2.0))]);
    }
    for round in 0..=options.samples {
        for (trial, series) in trials.iter().zip(&mut series) {
            let outcome = trial.sample();
            if round > 0 || outcome.is_err() {
                series.record(outcome, true);
            }
        }
    }
    Ok(series)
}

impl Trial {
    fn new(rules: usize, of_requests: bool) -> anyhow::Result<Trial> {
        let rule = |number: usize| {
            let (label, kind) = (label(number), number % 3);
            if !of_requests {
                return EgressRule::Host(format!("{}{label}.example.com", ["", "*.", ""][kind]));
            }
            EgressRule::Request(Box::new(RequestRule {
                host: API.to_owned(),
                methods: Some(vec!["GET".to_owned()]),
                paths: Some(vec![format!("/v1/{}{label}/**", ["items/", "*/", "**/"][kind])]),
                ..RequestRule::default()
            }))
        };
        let question = |turn: usize| {
            // A prime stride visits the rules out of their order.
            let number = turn / 2 * 7919 % rules;
            let label = label(if turn.is_multiple_of(2) { number } else { number + rules });
            if of_requests {
                (API.to_owned(), Some(format!("/v1/items/{label}/files/readme")))
            } else {
                (format!("{}{label}.example.com", ["", "www.", ""][number % 3]), None)
            }
        };
        let policy = EgressPolicy { allow: (0..rules).map(rule).collect(), ..Default::default() };
        let sandbox = Arc::new(Layer::of(&policy, &Sets::default())?);
        Ok(Trial {
            operator: Layer::compile(None, &[], &Sets::default())?,
            layers: Layers { ceilings: Vec::new(), sandbox },
            questions: (0..QUESTIONS).map(question).collect(),
        })
    }

    /// From the text of a name or a path to the decision, as the proxy goes.
    fn sample(&self) -> anyhow::Result<Sample> {
        let judge = Judge { operator: &self.operator, layers: &self.layers };
        let began = Instant::now();
        for (turn, (host, path)) in self.questions.iter().enumerate() {
            let host = &Host::parse(black_box(host))?;
            let decision = match path {
                None => judge.admit(host, 443),
                Some(path) => {
                    let path = &Path::normalise(path).map_err(anyhow::Error::msg)?;
                    let (port, method, query, foreign_credential) = (443, "GET", None, false);
                    let asked =
                        Asked { host, port, method, path, query, acts: &[], foreign_credential };
                    black_box(judge.body_need(&asked));
                    judge.request(&asked)
                }
            };
            let is_allowed = matches!(decision, Decision::Allow(_));
            ensure!(is_allowed == turn.is_multiple_of(2), "{host} {path:?} got {decision:?}");
        }
        let seconds = began.elapsed().as_secs_f64() / QUESTIONS as f64;
        Ok(Sample { value: seconds * 1e9, steps: vec![("decisions a second", 1.0 / seconds)] })
    }
}
