use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Bytes that wait for a template or a run to be made from them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub id: String,
    pub size_bytes: u64,
    pub sha256: String,
    /// A restart of the daemon also removes it.
    pub expires_at: DateTime<Utc>,
}
