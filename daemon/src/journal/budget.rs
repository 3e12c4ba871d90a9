//! How many events a sandbox may have. Each class has a budget of its own, so that a flood of one
//! cannot crowd out another.

use std::collections::BTreeMap;
use std::time::Duration;

use blastwall_protocol::rest::{EventKind, Outcome};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Lookup,
    Refusal,
    Traffic,
    Command,
    Approval,
    /// An approval that someone has answered, which a guest cannot bring about.
    Answer,
    Violation,
    Lifecycle,
    Dropped,
}

/// A count and a size: what something may have, or what it has had.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Amount {
    pub count: usize,
    pub bytes: usize,
}

/// For each class, when its burst will be whole again.
#[derive(Default)]
pub struct Rates(BTreeMap<Class, Instant>);

impl Class {
    pub fn of(kind: &EventKind) -> Self {
        use EventKind::*;
        match kind {
            Lookup { .. } => Self::Lookup,
            Connection { verdict, .. } | Request { verdict, .. }
                if verdict.outcome == Outcome::Blocked =>
            {
                Self::Refusal
            }
            Connection { .. } | Request { .. } | ConnectionClosed { .. } | SecretUsed { .. } => {
                Self::Traffic
            }
            Command { .. } | CommandExited { .. } => Self::Command,
            Approval { approval } if approval.answer.is_some() => Self::Answer,
            Approval { .. } => Self::Approval,
            Violation(_) => Self::Violation,
            Dropped { .. } => Self::Dropped,
            Created { .. } | Paused { .. } | Resumed | RolledBack { .. } | Ended { .. } => {
                Self::Lifecycle
            }
            PolicyChanged { .. } | Keepalive | Unknown => Self::Lifecycle,
        }
    }

    /// In the sandbox's whole life.
    pub fn most(self) -> Amount {
        let (count, mib) = match self {
            Self::Lookup | Self::Refusal => (10_000, 4),
            Self::Traffic => (50_000, 16),
            Self::Command => (100_000, 32),
            Self::Approval | Self::Answer => (10_000, 8),
            Self::Lifecycle => (10_000, 2),
            Self::Violation | Self::Dropped => (1_000, 1),
        };
        Amount { count, bytes: mib * MIB }
    }

    /// With this many bytes waiting for the disk, it is dropped. What a guest causes goes first.
    pub fn most_unwritten(self) -> usize {
        match self {
            Self::Lookup | Self::Refusal => MIB,
            Self::Traffic => 2 * MIB,
            Self::Command | Self::Approval | Self::Answer => 4 * MIB,
            Self::Violation | Self::Lifecycle | Self::Dropped => 5 * MIB,
        }
    }

    /// A burst, and the time that each event takes from it.
    fn rate(self) -> Option<(u32, Duration)> {
        match self {
            Self::Lookup | Self::Refusal => Some((500, Duration::from_millis(20))),
            Self::Traffic => Some((5_000, Duration::from_millis(2))),
            Self::Dropped => Some((5, Duration::from_secs(10))),
            Self::Command | Self::Approval | Self::Answer | Self::Violation | Self::Lifecycle => {
                None
            }
        }
    }
}

impl Amount {
    /// Adds one item, unless that would pass `most`.
    pub fn take(&mut self, bytes: usize, most: Amount) -> bool {
        let fits = self.count < most.count && self.bytes + bytes <= most.bytes;
        if fits {
            (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
        }
        fits
    }
}

impl Rates {
    pub fn admit(&mut self, class: Class) -> bool {
        let Some((burst, cost)) = class.rate() else { return true };
        let now = Instant::now();
        let whole_at = self.0.entry(class).or_insert(now);
        let next = now.max(*whole_at) + cost;
        let fits = next - now <= cost * burst;
        if fits {
            *whole_at = next;
        }
        fits
    }
}
