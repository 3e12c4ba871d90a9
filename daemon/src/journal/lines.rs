//! The numbered lines of a summary. Each is stored by itself, so a write costs what has changed.
//!
//! Memory holds only the lines that can still change, and those that are not yet written.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use blastwall_protocol::rest::{
    Approval, ApprovalState, CommandSummary, HostSummary, HttpRequest, SecretSummary, Violation,
};
use serde::{Deserialize, Serialize};

use super::budget::{Amount, MIB};
use super::cut;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Command(CommandSummary),
    Host(HostSummary),
    Secret(SecretSummary),
    Approval(Box<Approval>),
    Violation(Violation),
    /// This and the next were let through, and are for the suggested policy.
    Connection {
        host: String,
        port: u16,
    },
    Request(HttpRequest),
}

/// Finds a line that can still change.
#[derive(Hash)]
pub enum Key<'a> {
    Command(&'a str),
    Host(&'a str, Option<u16>),
    Secret(&'a str, &'a str),
    Approval(&'a str),
}

/// Lines that share a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum List {
    Commands,
    LookedUp,
    Refused,
    Reached,
    Domains,
    /// Lines for `*`, which count what found no other.
    Remainders,
    Secrets,
    Approvals,
    /// Answered approvals that found no room in `Approvals`.
    Answers,
    Violations,
    Connections,
    Requests,
    UnusualRequests,
}

#[derive(Default)]
pub struct Lines {
    pub taken: BTreeMap<List, Amount>,
    pub unwritten: BTreeMap<u32, Arc<Line>>,
    /// By a keyed hash, in which a guest cannot aim for a collision.
    open: HashMap<u64, (u32, Arc<Line>)>,
    hasher: RandomState,
}

impl List {
    fn most(self) -> Amount {
        let (count, mib) = match self {
            Self::Commands => (5_000, 4),
            Self::LookedUp | Self::Refused | Self::Secrets | Self::Approvals | Self::Answers => {
                (500, 1)
            }
            Self::Reached | Self::Remainders => (1_000, 1),
            Self::Domains | Self::Violations => (100, 1),
            Self::Connections | Self::Requests | Self::UnusualRequests => (2_000, 1),
        };
        Amount { count, bytes: mib * MIB }
    }
}

impl Line {
    fn key(&self) -> Option<Key<'_>> {
        match self {
            Self::Command(CommandSummary { process_id: Some(id), reason: None, .. }) => {
                Some(Key::Command(id))
            }
            Self::Host(line) => Some(Key::Host(&line.host, line.port)),
            Self::Secret(line) => Some(Key::Secret(&line.secret, &line.host)),
            Self::Approval(approval) if approval.state == ApprovalState::Pending => {
                Some(Key::Approval(&approval.id))
            }
            _ => None,
        }
    }
}

impl Lines {
    /// Takes up a line that is stored.
    pub fn restore(&mut self, number: u32, line: Arc<Line>) {
        if let Some(key) = line.key().map(|key| self.hasher.hash_one(key)) {
            self.open.insert(key, (number, line));
        }
    }

    /// False if the list is full.
    pub fn add(&mut self, list: List, line: Line) -> bool {
        let number = self.taken.values().map(|taken| taken.count as u32).sum();
        let (taken, most) = (self.taken.entry(list).or_default(), list.most());
        let fits = taken.count < most.count && taken.take(cut::size(&line), most);
        if fits {
            self.put(number, Arc::new(line));
        }
        fits
    }

    pub fn has(&self, key: Key) -> bool {
        self.open.contains_key(&self.hasher.hash_one(key))
    }

    pub fn change(&mut self, key: Key, change: impl FnOnce(&mut Line)) {
        if let Some((number, mut line)) = self.open.remove(&self.hasher.hash_one(key)) {
            self.unwritten.remove(&number);
            change(Arc::make_mut(&mut line));
            self.put(number, line);
        }
    }

    fn put(&mut self, number: u32, line: Arc<Line>) {
        self.unwritten.insert(number, line.clone());
        self.restore(number, line);
    }

    pub fn pending_approvals(&self) -> impl Iterator<Item = &Approval> {
        self.open.values().filter_map(|(_, line)| match &**line {
            Line::Approval(approval) => Some(&**approval),
            _ => None,
        })
    }

    /// A line that has changed since is another allocation, and stays to be written again.
    pub fn written(&mut self, lines: &[(u32, Arc<Line>)]) {
        for (number, line) in lines {
            if self.unwritten.get(number).is_some_and(|now| Arc::ptr_eq(now, line)) {
                self.unwritten.remove(number);
            }
        }
    }
}
