use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// List and inspect; read events, receipts and the output of commands.
    Read,
    /// Commands, files and ports, and proposing a policy.
    Use,
    /// Create, change, pause, snapshot, fork and destroy sandboxes.
    Sandboxes,
    /// Replace a sandbox's policy, and change stored policies.
    Policy,
    /// Change secrets, and attach any of them.
    Secrets,
    /// Build and delete templates.
    Templates,
    /// Start and cancel runs.
    Runs,
    /// Start runs that get secrets and write the cache.
    TrustedRuns,
    /// Approve and deny.
    Approve,
    /// Make and revoke keys that are no wider than this one.
    Keys,
    /// Everything.
    Operator,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateKey {
    /// A name. Default: the caller's. Only an operator makes a key for another.
    pub tenant: Option<String>,
    /// Default: `read`, `use`, `sandboxes` and `runs`; for one sandbox, `read` and `use`.
    pub scopes: Option<BTreeSet<Scope>>,
    /// The only sandbox that exists for it. Default: the caller's, if that has one.
    pub sandbox_id: Option<String>,
    /// The secrets that it may attach to sandboxes, by name.
    pub secrets: BTreeSet<String>,
    /// A ceiling on its sandboxes, beside any that the caller has.
    pub policy: Option<Policy>,
    /// Default: when the caller's key expires, or never.
    pub expires_in_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    /// Only in the first answer to the request that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub tenant: String,
    pub scopes: BTreeSet<Scope>,
    pub sandbox_id: Option<String>,
    pub secrets: BTreeSet<String>,
    /// The policies that it is bound to: its maker's, and then its own.
    pub ceilings: Vec<Policy>,
    /// The key whose revocation also revokes this one. `null` for `admin.key`.
    pub made_by: Option<String>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
}
