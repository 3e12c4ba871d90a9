//! The database. Queries keep to the SQL that SQLite and PostgreSQL share.
//!
//! Every commit survives a killed daemon. Those that a client is told are safe are then flushed,
//! so that they survive a power failure too; a process's record need not outlast its VM.

mod approvals;
mod audit;
mod builds;
mod idempotency;
mod journals;
mod keys;
mod policies;
mod previews;
mod processes;
mod record;
mod runs;
mod sandboxes;
mod secrets;
mod snapshots;
mod steps;
mod templates;
mod tenants;
mod usage;

pub use approvals::{ApprovalFilter, ApprovalRecord};
pub use audit::*;
pub use builds::*;
pub use journals::{EventFilter, EventRecord, JournalBatch};
pub use keys::KeyRecord;
pub use policies::PolicyRecord;
pub use previews::PreviewRecord;
pub use record::*;
pub use runs::*;
pub use sandboxes::SandboxFilter;
pub use secrets::SecretRecord;
pub use steps::*;
pub use templates::*;
pub use tenants::*;
pub use usage::*;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::id::Id;

/// The tenant of the operator's own sandboxes, and of the built-in templates.
pub const DEFAULT_TENANT: &str = "default";

pub const DATABASE_FILE: &str = "blastwall.db";

const LOG_RESERVE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Store {
    /// One connection, so that writers queue here and not in SQLite's sleeping retries.
    writer: SqlitePool,
    readers: SqlitePool,
    log: PathBuf,
    node: String,
}

/// Asks for one page of a list, newest first.
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    pub limit: u32,
    pub before: Option<Id>,
}

impl Store {
    pub async fn open(dir: &Path, node: &str) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(dir.join(DATABASE_FILE))
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal)
            .busy_timeout(Duration::from_secs(30))
            .pragma("temp_store", "memory");
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
            pool.idle_timeout(None).max_lifetime(None).connect_with(options.clone())
        };
        let writer = pool(1).await.context("cannot open the database")?;
        sqlx::migrate!("../migrations")
            .run(&writer)
            .await
            .context("cannot migrate the database")?;
        let log = dir.join("blastwall.db-wal");
        // With room set aside, sandboxes can still be used and destroyed once the disk is full.
        let file = std::fs::File::options().write(true).open(&log)?;
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE_BYTES)
            .ok();
        Ok(Self { writer, readers: pool(4).await?, log, node: node.into() })
    }

    /// Copies the database in `from`, as one transaction sees it, into the empty directory `to`, and
    /// opens the copy for reading. A daemon may be writing meanwhile.
    pub async fn copy(from: &Path, to: &Path, node: &str) -> Result<Self> {
        let open = |dir: &Path| {
            let options = SqliteConnectOptions::new()
                .filename(dir.join(DATABASE_FILE))
                .read_only(true)
                .busy_timeout(Duration::from_secs(30))
                .pragma("temp_store", "memory");
            SqlitePoolOptions::new().max_connections(1).connect_with(options)
        };
        let source = open(from).await.context("cannot open the database")?;
        let target = to.join(DATABASE_FILE);
        let target = target.to_str().context("the database's path is not UTF-8")?;
        let copied = sqlx::query("VACUUM INTO $1").bind(target).execute(&source).await;
        source.close().await;
        copied.context("cannot copy the database")?;
        let copy = open(to).await.context("cannot open the database's copy")?;
        Ok(Self { writer: copy.clone(), readers: copy, log: PathBuf::new(), node: node.into() })
    }

    /// Makes all commits so far outlast a power failure, without holding up other writers.
    async fn flush(&self) -> Result<()> {
        let log = self.log.clone();
        let flushed = tokio::task::spawn_blocking(|| std::fs::File::open(log)?.sync_data()).await?;
        flushed.context("cannot flush the database")
    }

    /// The setting's value, which is `initial` if it had none.
    pub async fn setting(
        &self,
        name: &str,
        initial: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        let read = || sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        if let Some(value) = read().fetch_optional(&self.readers).await? {
            return Ok(value);
        }
        let insert = sqlx::query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(name).bind(initial()?).execute(&self.writer).await?;
        self.flush().await?;
        Ok(read().fetch_one(&self.readers).await?)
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
