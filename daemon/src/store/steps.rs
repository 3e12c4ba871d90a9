//! The cached steps of Dockerfile builds.
//!
//! Each is an internal snapshot whose labels say which step it holds. With no table beside the
//! snapshots', a crash cannot leave one without the other.

use anyhow::Result;

use super::{SnapshotRecord, Store, decode_all};

pub const STEP_LABEL: &str = "blastwall.step";

impl Store {
    /// Oldest first.
    pub async fn cached_steps(&self, tenant: &str) -> Result<Vec<SnapshotRecord>> {
        let sql = "SELECT record FROM snapshots
                   WHERE tenant = $1 AND name IS NULL AND record LIKE $2 ORDER BY id";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(mention());
        let mut records: Vec<SnapshotRecord> = decode_all(query.fetch_all(&self.readers).await?)?;
        // Anybody can put the label on a snapshot, but only a build or a run takes an internal one.
        records.retain(|record| record.internal && record.labels.contains_key(STEP_LABEL));
        Ok(records)
    }

    pub async fn tenants_with_cached_steps(&self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT tenant FROM snapshots
                   WHERE name IS NULL AND record LIKE $1";
        let query = sqlx::query_scalar(sql).bind(mention());
        Ok(query.fetch_all(&self.readers).await?)
    }
}

fn mention() -> String {
    format!("%\"{STEP_LABEL}\"%")
}
