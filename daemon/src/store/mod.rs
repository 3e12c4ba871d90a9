//! The database. Outside `cluster`, queries keep to the SQL that SQLite and PostgreSQL share.
//!
//! Every commit survives a killed daemon. Those that a client is told are safe are then flushed,
//! so that they survive a power failure too; a process's record need not outlast its VM.

mod approvals;
mod audit;
mod builds;
mod cluster;
mod idempotency;
mod journals;
mod keepalive;
mod keys;
mod open;
mod outage;
mod policies;
mod previews;
mod processes;
mod record;
mod rows;
mod runs;
mod sandboxes;
mod secrets;
mod snapshots;
mod steps;
mod templates;
mod tenants;
mod transfer;
mod usage;

pub use approvals::{ApprovalFilter, ApprovalRecord};
pub use audit::*;
pub use builds::*;
pub use cluster::*;
pub use journals::{EventFilter, EventRecord, JournalBatch};
pub use keys::KeyRecord;
pub use open::POSTGRES_MARK;
pub use outage::{is_about_a_nul, is_outage};
pub use policies::PolicyRecord;
pub use previews::PreviewRecord;
pub use record::*;
pub use runs::*;
pub use sandboxes::SandboxFilter;
pub use secrets::SecretRecord;
pub use steps::*;
pub use templates::*;
pub use tenants::*;
pub use transfer::move_to_postgres;
pub use usage::*;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use sqlx::AnyPool;
use url::Url;

use crate::id::Id;

/// The tenant of the operator's own sandboxes, and of the built-in templates.
pub const DEFAULT_TENANT: &str = "default";

pub const DATABASE_FILE: &str = "blastwall.db";

#[derive(Clone)]
pub struct Store {
    /// On SQLite one connection, so that writers queue here and not in its sleeping retries.
    writer: AnyPool,
    readers: AnyPool,
    engine: Engine,
    node: String,
}

#[derive(Clone)]
enum Engine {
    /// With the path of its write-ahead log.
    Sqlite(PathBuf),
    Postgres(Arc<Url>),
}

/// Asks for one page of a list, newest first.
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    pub limit: u32,
    pub before: Option<Id>,
}

impl Store {
    /// The id of the node that it writes for.
    pub fn own_node(&self) -> &str {
        &self.node
    }

    fn is_postgres(&self) -> bool {
        matches!(self.engine, Engine::Postgres(_))
    }

    /// Makes all commits so far outlast a power failure, without holding up other writers.
    async fn flush(&self) -> Result<()> {
        let Engine::Sqlite(log) = self.engine.clone() else { return Ok(()) };
        let flushed = tokio::task::spawn_blocking(|| std::fs::File::open(log)?.sync_data()).await?;
        flushed.context("cannot flush the database")
    }

    /// The setting's value, which is `initial` if it had none.
    pub async fn setting(
        &self,
        name: &str,
        initial: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        if let Some(value) = self.setting_if_any(name).await? {
            return Ok(value);
        }
        let insert = sqlx::query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(name).bind(initial()?).execute(&self.writer).await?;
        self.flush().await?;
        self.setting_if_any(name).await?.context("a setting has vanished")
    }

    pub async fn setting_if_any(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        Ok(query.fetch_optional(&self.readers).await?)
    }
}

impl Paging {
    /// A bound for `id < …`. Ids are hex, so all of them sort before `g`.
    fn bound(&self) -> String {
        self.before.map_or_else(|| "g".into(), String::from)
    }
}

/// Parses stored JSON, unless a newer release wrote it.
fn decode<T: DeserializeOwned>(json: String) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } =
        serde_json::from_str(&json).context("a stored record is damaged")?;
    ensure!(version <= RECORD_VERSION, "a stored record is from a newer release of Blastwall");
    serde_json::from_str(&json).context("a stored record is damaged")
}

fn decode_all<T: DeserializeOwned>(rows: Vec<String>) -> Result<Vec<T>> {
    rows.into_iter().map(decode).collect()
}

#[cfg(test)]
pub(crate) mod tests;
