use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Policy, Problem, Rates, present};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateSandbox {
    /// Default: `base`.
    pub template: Option<String>,
    /// A snapshot's id or name, in place of a template. The size is then the snapshot's.
    pub snapshot_id: Option<String>,
    /// Boot from the snapshot's disk and leave its memory aside.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub boot: bool,
    /// Rounded up to a shape. Default: 1.
    pub vcpus: Option<u32>,
    /// Rounded up to a shape. Default: 1024.
    pub memory_mib: Option<u32>,
    /// Default: 10240.
    pub disk_mib: Option<u32>,
    /// Default: the operator's, or else none.
    #[serde(skip_serializing_if = "Rates::is_empty")]
    pub rates: Rates,
    /// Default: 900. `null` means no deadline.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<Option<u64>>,
    pub on_expiry: Option<OnExpiry>,
    /// Pause after this long without requests, traffic or CPU use.
    pub idle_pause_seconds: Option<u64>,
    /// Set for every command.
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// Default: the tenant's `default_policy`, or else nothing may leave the sandbox.
    pub policy: Option<Policy>,
    /// A stored policy, in place of `policy`. The sandbox gets a copy.
    pub policy_name: Option<String>,
    /// How long to queue for quota, and for room on the host.
    pub wait_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateSandbox {
    /// Replaces all labels.
    pub labels: Option<BTreeMap<String, String>>,
    /// Counted from now. `null` removes the deadline.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<Option<u64>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResumeSandbox {
    /// Boot from the disk, keeping the files and not the processes.
    pub boot: bool,
    /// How long to queue for quota, and for room on the host.
    pub wait_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub state: State,
    pub template: String,
    /// The snapshot that it was created from, or last rolled back to.
    pub snapshot_id: Option<String>,
    pub isolation: Isolation,
    pub started_from: StartedFrom,
    /// Why it was booted from its disk, keeping its files but not its processes.
    pub boot_reason: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    #[serde(default)]
    pub rates: Rates,
    pub created_at: DateTime<Utc>,
    /// `null` without a deadline, and while paused.
    pub expires_at: Option<DateTime<Utc>>,
    pub on_expiry: OnExpiry,
    pub idle_pause_seconds: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub policy: Policy,
    /// The policies of the key that created it, which hold whatever `policy` says.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ceilings: Vec<Policy>,
    pub ended: Option<Ended>,
    /// The violation that it is paused for. No request wakes it then, but only a resume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_for: Option<super::ViolationKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Pausing,
    Paused,
    Resuming,
    Ended,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    Kvm,
    /// Software emulation, which is not a security boundary.
    Emulated,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StartedFrom {
    Pool,
    Restore,
    Boot,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnExpiry {
    #[default]
    Destroy,
    Pause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ended {
    pub reason: EndReason,
    pub cause: Cause,
    pub at: DateTime<Utc>,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Destroyed,
    Expired,
    GuestShutdown,
    GuestPanic,
    AgentUnresponsive,
    VmmCrashed,
    PolicyViolation,
    StartFailed,
    NodeLost,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    User,
    Workload,
    Platform,
    #[serde(other)]
    Unknown,
}

/// What a sandbox uses, as its guest reports it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SandboxMetrics {
    pub at: DateTime<Utc>,
    pub cpu_ms: u64,
    pub memory_used_bytes: u64,
    pub memory_total_bytes: u64,
    /// Its page cache, most of which does not count as used.
    pub memory_cached_bytes: u64,
    pub disk_used_bytes: u64,
    pub disk_total_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateSnapshot {
    /// Unique among the tenant's snapshots, and accepted wherever a snapshot's id is.
    pub name: Option<String>,
    /// A protected snapshot cannot be deleted.
    pub protected: bool,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateSnapshot {
    pub protected: Option<bool>,
    /// Replaces all labels.
    pub labels: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The sandbox that it was taken from, which may have ended since.
    pub sandbox_id: String,
    pub template: String,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Host disk space taken by its memory and disk.
    pub size_bytes: u64,
    pub protected: bool,
    pub labels: BTreeMap<String, String>,
    pub created_at: DateTime<Utc>,
    /// Why this host cannot restore its memory. A sandbox made from it then boots from its disk.
    pub boot_reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot's id or name.
    pub snapshot_id: String,
}

/// Takes `count` or `children`; with neither, it makes one child.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    pub count: Option<u32>,
    pub children: Option<Vec<ForkChild>>,
    /// How long each child queues for quota, and for room on the host.
    pub wait_seconds: Option<u64>,
    /// The children's deadline. Default: the length of the source's. `null` means none.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<Option<u64>>,
}

/// Laid over the source's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ForkChild {
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forked {
    pub items: Vec<ForkResult>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ForkResult {
    Sandbox(Box<Sandbox>),
    Error(Problem),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatePreview {
    pub port: u16,
    /// Default: 3600.
    pub expires_in_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// Whoever has it can reach the port.
    pub url: String,
    pub port: u16,
    pub expires_at: DateTime<Utc>,
}

/// Stands in for the key, as `?ticket=`, on one GET request.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    pub ticket: String,
    pub expires_at: DateTime<Utc>,
}
