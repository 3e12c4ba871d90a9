//! How a run and its steps ended.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::rest::{Blocked, Cause};

/// The first failure, or that there was none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunResult {
    pub reason: RunReason,
    /// `null` when it passed.
    pub cause: Option<Cause>,
    /// For a client to exit with: the failing step's own code, 128+N for signal N, 124 for a
    /// timeout, 125 for an errored run, 126 for a denied command, 130 for a cancelled run, or 1.
    pub exit_code: i32,
    pub step: Option<String>,
    pub cell: Option<u32>,
    /// May quote a guest.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunReason {
    Passed,
    StepFailed,
    StepTimeout,
    RunTimeout,
    OutOfMemory,
    CommandDenied,
    /// A service exited, or did not become ready.
    ServiceFailed,
    PolicyViolation,
    /// The cause says whether the workload, a user or the platform ended it.
    SandboxEnded,
    InvalidDescription,
    /// The source could not be fetched, read or unpacked.
    SourceFailed,
    /// The template does not exist, or the image could not be built.
    TemplateFailed,
    KeyRevoked,
    Cancelled,
    /// A newer run of its concurrency group cancelled it.
    Superseded,
    /// It waited for quota or room for as long as the operator allows.
    NoRoom,
    PlatformError,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StepResult {
    pub name: String,
    pub cell: Option<u32>,
    pub state: StepState,
    /// Why it failed.
    pub reason: Option<RunReason>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub allow_failure: bool,
    /// When its command started.
    pub started_at: Option<DateTime<Utc>>,
    /// The same moment, counted from the run's `started_at`.
    pub started_after_ms: Option<u64>,
    pub duration_ms: Option<u64>,
    pub cache: Option<CacheOutcome>,
    pub blocked: Vec<Blocked>,
    /// From the JUnit reports among its artifacts.
    pub tests: Option<TestSummary>,
    pub artifacts: u32,
    /// Matches that were links or special files, or past a limit. The log says which.
    pub artifacts_omitted: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Pending,
    Running,
    Passed,
    Failed,
    Skipped,
    /// The run ended while it ran, through no doing of its own.
    Cancelled,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CacheOutcome {
    /// The step did not run: the sandbox started from what it had made before.
    Hit,
    Miss,
    /// A miss, after which the cache was written.
    Saved,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TestSummary {
    pub total: u64,
    pub passed: u64,
    pub failed: u64,
    pub errors: u64,
    pub skipped: u64,
    /// The first few failures and errors.
    pub failures: Vec<TestFailure>,
}

/// Written by the workload, so untrusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TestFailure {
    pub suite: String,
    pub name: String,
    pub message: String,
}
