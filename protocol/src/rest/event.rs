//! What happened in a sandbox: one event at a time, and summed up in a receipt.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Approval, BlockedProtocol, BlockedReason, Ended, ExitReason, HttpRequest, Isolation, Policy,
    Reaction,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Sorts in the order of the sandbox's events.
    pub id: String,
    pub sandbox_id: String,
    pub at: DateTime<Utc>,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum EventKind {
    Created {
        template: String,
        snapshot_id: Option<String>,
    },
    Paused {
        /// Given when the host made the pause for its own sake.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<PauseReason>,
    },
    Resumed,
    RolledBack {
        snapshot_id: String,
    },
    Ended {
        ended: Ended,
    },
    PolicyChanged {
        /// `sha256:` and the hash of the new policy's JSON.
        digest: String,
    },
    /// A command was submitted. One that is blocked has no process.
    Command {
        process_id: Option<String>,
        command: Option<String>,
        argv: Option<Vec<String>>,
        user: Option<String>,
        outcome: Outcome,
        rule: Option<String>,
    },
    CommandExited {
        process_id: String,
        reason: ExitReason,
        exit_code: Option<i32>,
        signal: Option<i32>,
        duration_ms: u64,
    },
    /// A lookup that was blocked, or only observed.
    Lookup {
        host: String,
        #[serde(flatten)]
        verdict: Verdict,
    },
    /// A connection was let through, refused or cut.
    Connection {
        host: String,
        port: u16,
        protocol: BlockedProtocol,
        #[serde(flatten)]
        verdict: Verdict,
    },
    /// A connection that was let through has ended. The bytes are counted at the guest.
    ConnectionClosed {
        host: String,
        port: u16,
        sent_bytes: u64,
        received_bytes: u64,
        duration_ms: u64,
    },
    Request {
        #[serde(flatten)]
        request: HttpRequest,
        #[serde(flatten)]
        verdict: Verdict,
    },
    SecretUsed {
        secret: String,
        #[serde(flatten)]
        request: HttpRequest,
    },
    /// Something is held, or its approval has left `pending`.
    Approval {
        approval: Box<Approval>,
    },
    Violation(Violation),
    /// The sandbox passed a limit on its events. The receipt still counts those that were dropped.
    Dropped {
        count: u64,
    },
    /// Sent to a follower after 15 seconds of silence, and never stored.
    Keepalive,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PauseReason {
    /// The host ran short of memory.
    HostMemory,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    pub outcome: Outcome,
    /// With `blocked`.
    pub reason: Option<BlockedReason>,
    pub rule: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Allowed,
    /// Held, then approved.
    Approved,
    /// Let through by `observe`, where `enforce` would have denied it.
    Observed,
    Blocked,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Violation {
    pub kind: ViolationKind,
    pub detail: String,
    pub reaction: Reaction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ViolationKind {
    /// Many different hosts were refused in a short time.
    DeniedBurst,
    /// Several names were tried that look like encoded data.
    RandomNames,
    /// A placeholder was sent to a place that its secret may not go to.
    MisplacedSecret,
    /// The guest spoke the agent's protocol wrongly.
    AgentProtocol,
    /// The VMM was killed by its seccomp filter, which always ends the sandbox.
    VmmSeccomp,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    pub sandbox_id: String,
    pub template: String,
    pub snapshot_id: Option<String>,
    /// `sha256:` and the hash of the template's root image.
    pub image_digest: Option<String>,
    pub isolation: Isolation,
    pub created_at: DateTime<Utc>,
    /// `null` while the receipt can still grow.
    pub ended: Option<Ended>,
    /// The last one in force.
    pub policy: Policy,
    pub policy_changes: u64,
    pub commands: Vec<CommandSummary>,
    pub peaks: Peaks,
    pub hosts: Vec<HostSummary>,
    pub secrets: Vec<SecretSummary>,
    pub approvals: Vec<Approval>,
    pub violations: Vec<Violation>,
    pub omitted: Omitted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CommandSummary {
    pub process_id: Option<String>,
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    pub at: DateTime<Utc>,
    pub outcome: Outcome,
    /// `null` while it runs, and when it was blocked.
    pub reason: Option<ExitReason>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub duration_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Peaks {
    /// In all.
    pub cpu_ms: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

/// The counts are of lookups, connections and requests together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostSummary {
    pub host: String,
    /// `null` for lookups.
    pub port: Option<u16>,
    /// Includes what was approved.
    pub allowed: u64,
    pub observed: u64,
    pub blocked: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SecretSummary {
    pub secret: String,
    pub host: String,
    pub uses: u64,
}

/// How much the lists of a receipt, and the sandbox's events, leave out because they are full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Omitted {
    pub commands: u64,
    pub hosts: u64,
    pub approvals: u64,
    pub violations: u64,
    pub events: u64,
}
