//! The audit log, usage and webhooks.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub const AUDIT_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub version: u32,
    /// Sorts in the order of the whole log, and serves as a cursor.
    pub id: String,
    pub at: DateTime<Utc>,
    /// `@host` for what belongs to no tenant.
    pub tenant: String,
    /// Such as `request.create_sandbox`, `refused.exec` or `sandbox.ended`.
    #[serde(rename = "type")]
    pub kind: String,
    pub key_id: Option<String>,
    pub sandbox_id: Option<String>,
    /// The id or name of what was made or acted on, unless that is the sandbox.
    pub object_id: Option<String>,
    pub request_id: Option<String>,
    /// The address that the request came from.
    pub client: Option<String>,
    #[schema(value_type = Object)]
    pub detail: Value,
    /// Tells apart the tenants that have had one name.
    pub chain: String,
    /// Its place in the chain, from 1.
    pub sequence: u64,
    /// The `hash` of the entry before it. Empty in the first.
    pub previous: String,
    /// SHA-256 of the entry without `hash` and `mac`, as compact JSON with sorted keys.
    pub hash: String,
    /// Vouches for `hash`, under a key that only the daemon has.
    pub mac: String,
}

/// What an entry's `hash` is taken of. It takes JSON, so that an added field counts too.
pub fn audit_hash_input(entry: &Value) -> String {
    let mut entry = entry.clone();
    if let Some(fields) = entry.as_object_mut() {
        fields.retain(|name, _| name != "hash" && name != "mac");
    }
    entry.sort_all_objects();
    entry.to_string()
}

/// A place in a chain, written `SEQUENCE:HASH`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditLink {
    pub sequence: u64,
    pub hash: String,
}

impl fmt::Display for AuditLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.sequence, self.hash)
    }
}

impl FromStr for AuditLink {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let link = text.trim().split_once(':').and_then(|(sequence, hash)| {
            let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
            let sequence = sequence.parse().ok().filter(|&sequence| sequence > 0 && is_hash)?;
            Some(Self { sequence, hash: hash.to_ascii_lowercase() })
        });
        link.ok_or("a head is a number, a colon and 64 hex digits")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditHead {
    pub tenant: String,
    pub chain: String,
    /// `SEQUENCE:HASH` of its last entry. Kept elsewhere, it shows later whether the end was cut off.
    pub head: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditVerdict {
    pub tenant: String,
    pub chain: String,
    pub intact: bool,
    /// How many entries were found sound, before any flaw.
    pub entries: u64,
    /// How many came before those. Retention has removed them, or the export leaves them out.
    pub earlier: u64,
    /// `SEQUENCE:HASH` of the last sound entry.
    pub head: Option<String>,
    /// The first one.
    pub flaw: Option<AuditFlaw>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditFlaw {
    pub kind: AuditFlawKind,
    /// The place in the chain at which it shows.
    pub sequence: u64,
    /// Of an entry that was altered or inserted.
    pub id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditFlawKind {
    Altered,
    Removed,
    Inserted,
    /// The record of where the chain starts and ends was changed.
    CheckpointAltered,
    /// The chain does not hold the head that was given.
    HeadMissing,
    /// The head that was given is older than the entries that are left, so it proves nothing.
    HeadTooOld,
    #[serde(other)]
    Unknown,
}

/// What one tenant used in one period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TenantUsage {
    pub tenant: String,
    pub start: DateTime<Utc>,
    pub end: DateTime<Utc>,
    /// The sandboxes' vCPUs, busy or not, by the time for which they ran.
    pub vcpu_seconds: f64,
    pub memory_mib_seconds: f64,
    pub storage_mib_seconds: f64,
    /// From the sandboxes to the network.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sandboxes_started: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WebhookState {
    pub name: String,
    /// Its URL's scheme, host and port.
    pub origin: String,
    /// When the entry that is being delivered was made. `null` if none waits.
    pub pending_since: Option<DateTime<Utc>>,
    /// In a row.
    pub failures: u64,
    pub last_error: Option<String>,
    /// Since the daemon started or reloaded.
    pub last_delivered_at: Option<DateTime<Utc>>,
}
