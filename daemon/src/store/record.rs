//! Sandboxes, processes and snapshots as they are stored. A new field needs a default, so old records open.

use std::collections::BTreeMap;

use blastwall_protocol::rest::{
    Ended, Exit, Isolation, OnExpiry, Policy, Rates, StartedFrom, State, ViolationKind,
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::config::Shape;
use crate::id::Id;
use crate::snapshot::{Manifest, VmmBuild};

pub const RECORD_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    /// Counts the machines that it has run on, and its moves between nodes.
    pub epoch: u32,
    /// Changes when its processes are replaced, by a rollback or a boot from its disk.
    pub generation: Id,
    pub state: State,
    pub machine: Option<MachineRecord>,
    /// The snapshot that it is paused in, or that its machine came from. `None` once it has ended.
    pub origin: Option<Manifest>,
    pub template: String,
    pub snapshot_id: Option<Id>,
    pub isolation: Isolation,
    pub started_from: StartedFrom,
    pub boot_reason: Option<String>,
    pub shape: Shape,
    pub disk_mib: u32,
    pub created_at: DateTime<Utc>,
    pub deadline: Deadline,
    pub settings: Settings,
    pub ended: Option<Ended>,
    /// While this is set, no request wakes it.
    #[serde(default)]
    pub paused_for: Option<ViolationKind>,
    /// When it was last resumed. A lifetime quota counts from here, or else from its creation.
    pub running_since: Option<DateTime<Utc>>,
}

impl SandboxRecord {
    /// Without all that only a live sandbox needs.
    pub fn ended_as(mut self, ended: Ended) -> Self {
        self.settings.env.clear();
        self.settings.headers.clear();
        let (state, ended) = (State::Ended, Some(ended));
        Self { state, ended, machine: None, origin: None, paused_for: None, ..self }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    pub id: Id,
    pub vmm: VmmBuild,
}

/// What the sandbox's owner chose, and its forks inherit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub ttl_seconds: Option<u64>,
    pub on_expiry: OnExpiry,
    pub idle_pause_seconds: Option<u64>,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub policy: Policy,
    /// The policies of the key that created it. They never change.
    #[serde(default)]
    pub ceilings: Vec<Policy>,
    /// The run or build that it belongs to, which alone may use or change it.
    #[serde(default)]
    pub work: Option<Id>,
    #[serde(default)]
    pub rates: Rates,
    /// Kept for the front end that made it. No client reads or writes them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<SealedHeader>,
}

/// A header that the proxy sets on the sandbox's requests to a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SealedHeader {
    pub host: String,
    pub name: String,
    pub sealed: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deadline {
    Never,
    At(DateTime<Utc>),
    /// The clock of a paused sandbox stands still.
    Stopped {
        since: DateTime<Utc>,
        remaining_ms: Option<i64>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessRecord {
    pub version: u32,
    pub id: Id,
    /// The sandbox's generation that it belongs to.
    pub generation: Id,
    /// What the agent calls it. A clone's processes keep this and get a new `id`.
    pub agent_id: String,
    pub pid: Option<u32>,
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    pub user: String,
    pub pty: bool,
    pub started_at: DateTime<Utc>,
    /// Kept until the guest has it, so that a restart does not cut it short.
    pub pending_input: Option<PendingInput>,
    pub output_bytes: [u64; 2],
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingInput {
    pub text: String,
    pub close: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    pub name: Option<String>,
    pub sandbox_id: Id,
    pub protected: bool,
    pub labels: BTreeMap<String, String>,
    pub created_at: DateTime<Utc>,
    pub manifest: Manifest,
    /// The sandbox's variables, which its clones start with.
    pub env: BTreeMap<String, String>,
    /// Describes the processes that were running, which run on in each clone.
    pub processes: Vec<ProcessRecord>,
    /// Part of a cache: only runs and builds can see it.
    #[serde(default)]
    pub internal: bool,
    /// Those that its processes were started under.
    #[serde(default)]
    pub ceilings: Vec<Policy>,
}
