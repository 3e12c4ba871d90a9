use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// With an operator's key, sends a request to the node that it names. In the answer, it names the
/// node that gave it.
pub const NODE_HEADER: &str = "blastwall-node";

/// One daemon. A single host lists itself.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub id: String,
    pub name: String,
    pub state: NodeState,
    /// Where the other nodes reach it.
    pub address: Option<String>,
    pub release: String,
    pub vmm: String,
    /// Memory that was saved on one node resumes only on another with the same.
    pub host: String,
    pub seen_at: DateTime<Utc>,
    pub running_sandboxes: u64,
    /// What its sandboxes may be promised in all.
    pub memory_mib: u64,
    pub free_memory_mib: u64,
    /// Warm machines, by template.
    pub pool_idle: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Starting,
    Ready,
    Draining,
    /// Its daemon has shut down.
    Stopped,
    /// It has missed some beats or cannot be reached, and still has its lease.
    Silent,
    /// Its lease has run out.
    Lost,
    #[serde(other)]
    Unknown,
}
