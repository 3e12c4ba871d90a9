//! Finds violations in a sandbox's events, and tells an episode's first sign from the rest.

mod names;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use blastwall_protocol::rest::{BlockedReason, EventKind, HttpRequest, Outcome, ViolationKind};
use tokio::time::Instant;

/// An episode is over after this long without a sign.
const QUIET: Duration = Duration::from_secs(60);
const BURST: Threshold = Threshold { period: Duration::from_secs(30), count: 20, weight: 0 };
/// A name weighs as much as it has encoded characters.
const RANDOM: Threshold = Threshold { period: Duration::from_secs(300), count: 3, weight: 128 };
/// What a rule allows is more likely a CDN's name than an attack.
const ALLOWED_DISCOUNT: usize = 4;

#[derive(Default)]
pub struct Detector {
    refused: Window,
    encoded: Window,
    last_signs: HashMap<ViolationKind, Instant>,
}

struct Threshold {
    period: Duration,
    count: usize,
    weight: usize,
}

/// The different things seen lately. It is emptied at its threshold, which bounds it.
#[derive(Default)]
struct Window {
    seen: VecDeque<(Instant, u64, usize)>,
    hasher: RandomState,
}

impl Detector {
    /// The episodes that this event begins.
    pub fn observe(&mut self, event: &EventKind) -> Vec<(ViolationKind, String)> {
        let mut signs = match event {
            EventKind::Lookup { host, verdict } => self.attempt(host, None, verdict.outcome),
            EventKind::Connection { host, port, verdict, .. } => {
                self.attempt(host, Some(*port), verdict.outcome)
            }
            EventKind::Request { request, verdict }
                if verdict.reason == Some(BlockedReason::MisplacedSecret) =>
            {
                let HttpRequest { method, host, port, .. } = request;
                let rule =
                    verdict.rule.as_ref().map(|rule| format!(" ({rule})")).unwrap_or_default();
                let detail =
                    format!("a secret's placeholder was in a {method} to {host}:{port}{rule}");
                vec![(ViolationKind::MisplacedSecret, detail)]
            }
            // A guest that carries on after one of these must meet the reaction again.
            EventKind::Resumed | EventKind::RolledBack { .. } | EventKind::PolicyChanged { .. } => {
                self.last_signs.clear();
                Vec::new()
            }
            _ => Vec::new(),
        };
        signs.retain(|(kind, _)| self.begins_episode(*kind));
        signs
    }

    /// Notes a sign.
    pub fn begins_episode(&mut self, kind: ViolationKind) -> bool {
        self.last_signs.insert(kind, Instant::now()).is_none_or(|last| last.elapsed() >= QUIET)
    }

    fn attempt(
        &mut self,
        host: &str,
        port: Option<u16>,
        outcome: Outcome,
    ) -> Vec<(ViolationKind, String)> {
        let mut signs = Vec::new();
        let data = names::encoded_part(host);
        let allowed = matches!(outcome, Outcome::Allowed | Outcome::Approved);
        let weight = if allowed { data.len() / ALLOWED_DISCOUNT } else { data.len() };
        if weight > 0
            && let Some(count) = self.encoded.add(&data, weight, &RANDOM)
        {
            let detail =
                format!("{count} names that look like encoded data, the last being {host}");
            signs.push((ViolationKind::RandomNames, detail));
        }
        if outcome == Outcome::Blocked
            && let Some(meant) = names::as_meant(host)
            && let Some(count) = self.refused.add((meant, port), 0, &BURST)
        {
            let seconds = BURST.period.as_secs();
            let detail =
                format!("{count} destinations refused in {seconds} s, the last being {host}");
            signs.push((ViolationKind::DeniedBurst, detail));
        }
        signs
    }
}

impl Window {
    /// Gives their number when the things seen reach the threshold.
    fn add(&mut self, thing: impl Hash, weight: usize, threshold: &Threshold) -> Option<usize> {
        let (now, thing) = (Instant::now(), self.hasher.hash_one(thing));
        self.seen.retain(|&(at, other, _)| other != thing && now - at < threshold.period);
        self.seen.push_back((now, thing, weight));
        let weight: usize = self.seen.iter().map(|(.., weight)| weight).sum();
        (self.seen.len() >= threshold.count && weight >= threshold.weight)
            .then(|| std::mem::take(&mut self.seen).len())
    }
}
