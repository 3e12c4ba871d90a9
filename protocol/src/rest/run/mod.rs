//! Runs: a source and a description in; a result, a log, artifacts and a receipt out.

mod description;
mod file;
mod log;
mod outcome;

pub use description::*;
pub use file::*;
pub use log::*;
pub use outcome::*;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Receipt;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateRun {
    /// Default: an empty tree.
    pub source: RunSource,
    /// Required, unless a git source's `file` holds it.
    pub description: Option<RunDescription>,
    /// Read from `ref` for a trusted run, and from `base` for any other. Default: `blastwall.toml`.
    pub file: Option<String>,
    /// Gets secrets and writes the cache. Needs the scope `trusted_runs`.
    pub trusted: bool,
    /// Laid over the description's `env`, and like it part of the cache's key.
    pub env: BTreeMap<String, String>,
    /// Cancels the tenant's unfinished runs of this group. An untrusted run spares trusted ones.
    pub concurrency_group: Option<String>,
    /// Snapshot the sandbox after a step fails.
    pub keep_failed: bool,
    /// Do not read the cache. A trusted run then replaces its entries.
    pub no_cache: bool,
    pub labels: BTreeMap<String, String>,
}

/// Takes `upload_id` or `git`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunSource {
    /// An uncompressed tar archive of the tree's contents, from `/v1/uploads`.
    pub upload_id: Option<String>,
    /// Without `git`: any name for the project, which keeps its cache apart from others'.
    pub repository: Option<String>,
    pub git: Option<GitSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitSource {
    /// `https://` or, without a secret, `http://`.
    pub url: String,
    /// A branch, a tag, a full ref or a full commit id.
    #[serde(rename = "ref")]
    pub reference: String,
    /// Where an untrusted run's description comes from.
    pub base: Option<String>,
    /// The name of the stored secret that holds the token. No step gets it.
    pub secret: Option<String>,
    /// Sent with the token. Default: `x-access-token`.
    pub username: Option<String>,
    /// How many commits of history to fetch; 0 means all. Default: 1.
    pub depth: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Run {
    pub id: String,
    pub state: RunState,
    /// `null` until it has ended.
    pub result: Option<RunResult>,
    pub trusted: bool,
    pub source: RunSourceInfo,
    /// `null` until the description's template or image has been resolved.
    pub template: Option<String>,
    /// The source tree's place in the guest.
    pub directory: Option<String>,
    pub concurrency_group: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub created_at: DateTime<Utc>,
    /// When it left the queue.
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: Option<DateTime<Utc>>,
    /// Then it is deleted, with its log, artifacts and snapshots.
    pub expires_at: Option<DateTime<Utc>>,
    /// The shared steps, then each cell's. Empty until the description has been read.
    pub steps: Vec<StepResult>,
    /// Empty without a matrix.
    pub cells: Vec<RunCell>,
    pub sandbox_ids: Vec<String>,
    /// What `keep_failed` left, by name.
    pub snapshots: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Queued,
    Running,
    Passed,
    /// By the workload's doing.
    Failed,
    /// The code was not judged: the request was at fault, or the platform.
    Errored,
    Cancelled,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunSourceInfo {
    /// A git source's URL, or the name given with an upload.
    pub repository: Option<String>,
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    pub commit: Option<String>,
    pub base: Option<String>,
    pub base_commit: Option<String>,
    /// `sha256:` and an upload's hash.
    pub digest: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunCell {
    /// Counted from 1.
    pub cell: u32,
    pub variables: BTreeMap<String, String>,
    /// `null` until it has ended, and if it never started.
    pub result: Option<RunResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunArtifact {
    pub id: String,
    /// Its path in the tree, under `cell-N/` for a cell's. Unique in the run, relative, and with all
    /// that is unsafe to print or to save percent-encoded.
    pub name: String,
    pub step: String,
    pub cell: Option<u32>,
    pub size_bytes: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunReceipt {
    pub run: Run,
    /// The id of the key that started it.
    pub key_id: String,
    pub template_digest: Option<String>,
    pub description_from: DescriptionOrigin,
    /// The file that held the description, unless it came inline.
    pub file: Option<String>,
    /// As it was carried out, with stored policies filled in.
    pub description: Option<RunDescription>,
    /// In the order of `sandbox_ids`.
    pub sandboxes: Vec<Receipt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DescriptionOrigin {
    Inline,
    Ref,
    Base,
    #[serde(other)]
    Unknown,
}
