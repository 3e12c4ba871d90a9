//! Opens the database that a state directory belongs to.
//!
//! A daemon removes every machine and blob that its database does not name. So a state directory
//! remembers which database is its own, and opens no other.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::BoxFuture;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::error::BoxDynError;
use sqlx::migrate::{Migration, MigrationSource, Migrator};
use sqlx::{AnyConnection, AnyPool, Connection, Executor};
use url::Url;

use super::{DATABASE_FILE, Engine, Store, keepalive};
use crate::config::Config;
use crate::host::layout::write_whole;
use crate::id::Id;

/// Beside where SQLite's file would be. It holds the setting `DATABASE_ID`.
pub const POSTGRES_MARK: &str = "postgresql.1";
pub(super) const DATABASE_ID: &str = "database_id.1";
/// The node that has the database to itself. It is empty in a cluster.
pub(super) const ONLY_NODE: &str = "only_node.1";
/// Set for as long as no daemon has used what `migrate` copied.
pub(super) const UNUSED: &str = "unused.1";

const LOG_RESERVE_BYTES: u64 = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(15);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

const SQLITE_READER: &str = "PRAGMA busy_timeout = 30000; PRAGMA temp_store = memory";
const SQLITE_WRITER: &str = "PRAGMA busy_timeout = 30000; PRAGMA temp_store = memory;
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL";
/// A node that is cut off in mid transaction must not keep its locks.
const POSTGRES_SESSION: &str =
    "SET idle_in_transaction_session_timeout = '15s'; SET client_min_messages = warning";

impl Store {
    pub async fn configured(config: &Config, dir: &Path, node: &str) -> Result<Self> {
        let known = std::fs::read_to_string(dir.join(POSTGRES_MARK)).ok();
        let Some(url) = config.database_url()? else {
            ensure!(known.is_none(), "this state directory uses PostgreSQL: set `database_url`");
            return Self::open(dir, node).await;
        };
        ensure!(
            !dir.join(DATABASE_FILE).exists(),
            "this state directory has its records in SQLite; `blastwall migrate` moves them to \
             `database_url`"
        );
        // A node's work waits out any outage that its lease does.
        let patience = config.cluster.as_ref().map(|it| Duration::from_secs(it.lease_seconds));
        let connections = config.database_connections.into();
        let this = Self::postgres(&url, node, connections, patience.unwrap_or(PATIENCE)).await?;
        let id = this.database_id().await?;
        ensure!(
            known.is_none_or(|known| known == id),
            "`database_url` names another database than the one that this state directory uses"
        );
        this.take_place(config.cluster.is_some()).await?;
        write_whole(&dir.join(POSTGRES_MARK), id.as_bytes(), 0o600)?;
        Ok(this)
    }

    /// Tells this installation or cluster from all others.
    pub async fn database_id(&self) -> Result<String> {
        self.setting(DATABASE_ID, || Ok(Id::generate().into())).await
    }

    async fn take_place(&self, in_cluster: bool) -> Result<()> {
        let wanted = if in_cluster { "" } else { &self.node };
        match self.setting(ONLY_NODE, || Ok(wanted.into())).await? {
            only if only == self.node || only == wanted => {}
            only if only.is_empty() => bail!("the database is a cluster's: add [cluster]"),
            _ => bail!("another host has the database to itself; give that one [cluster] first"),
        }
        let update = sqlx::query("UPDATE settings SET value = $2 WHERE name = $1");
        update.bind(ONLY_NODE).bind(wanted).execute(&self.writer).await?;
        let delete = sqlx::query("DELETE FROM settings WHERE name = $1").bind(UNUSED);
        Ok(delete.execute(&self.writer).await.map(drop)?)
    }

    /// SQLite, in `dir`.
    pub async fn open(dir: &Path, node: &str) -> Result<Self> {
        let pool = |size| sqlite(dir, "rwc", SQLITE_WRITER, size);
        let writer = pool(1).await.context("cannot open the database")?;
        let migrated = sqlx::migrate!("../migrations").run(&writer).await;
        migrated.context("cannot migrate the database")?;
        let log = dir.join("blastwall.db-wal");
        // With room set aside, sandboxes can still be used and destroyed once the disk is full.
        let file = std::fs::File::options().write(true).open(&log)?;
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE_BYTES)
            .ok();
        Ok(Self { writer, readers: pool(4).await?, engine: Engine::Sqlite(log), node: node.into() })
    }

    /// Copies the database in `from`, as one transaction sees it, into the empty directory `to`, and
    /// opens the copy for reading. A daemon may be writing meanwhile.
    pub async fn copy(from: &Path, to: &Path, node: &str) -> Result<Self> {
        let open = |dir| sqlite(dir, "ro", SQLITE_READER, 1);
        let source = open(from).await.context("cannot open the database")?;
        let target = to.join(DATABASE_FILE);
        let target = target.to_str().context("the database's path is not UTF-8")?;
        let copied = sqlx::query("VACUUM INTO $1").bind(target).execute(&source).await;
        source.close().await;
        copied.context("cannot copy the database")?;
        let copy = open(to).await.context("cannot open the database's copy")?;
        let engine = Engine::Sqlite(PathBuf::new());
        Ok(Self { writer: copy.clone(), readers: copy, engine, node: node.into() })
    }

    /// A query waits for up to `patience` for the server to be there.
    pub(super) async fn postgres(
        url: &Url,
        node: &str,
        connections: u32,
        patience: Duration,
    ) -> Result<Self> {
        let mut first = connect(url).await.context("cannot reach `database_url`")?;
        // sqlx holds an advisory lock meanwhile, so nodes that start together take turns.
        let migrator = Migrator::new(ForPostgres).await?;
        migrator.run_direct(&mut first).await.context("cannot migrate the database")?;
        first.close().await.ok();
        let (server, pool) =
            (Arc::new(url.clone()), AnyPoolOptions::new().max_connections(connections));
        let engine = Engine::Postgres(server.clone());
        let pool = pool.after_connect(move |connection, _| {
            let server = server.clone();
            Box::pin(async move {
                if let Err(error) = keepalive::watch(server).await {
                    tracing::warn!("cannot watch a connection to the database: {error:#}");
                }
                connection.execute(POSTGRES_SESSION).await.map(drop)
            })
        });
        let pool = pool.acquire_timeout(patience).connect_lazy(url.as_str())?;
        Ok(Self { writer: pool.clone(), readers: pool, engine, node: node.into() })
    }
}

/// A connection outside the pool, which fails at once where the pool would wait.
pub(super) async fn connect(url: &Url) -> Result<AnyConnection> {
    sqlx::any::install_default_drivers();
    let connected = tokio::time::timeout(PATIENCE, AnyConnection::connect(url.as_str())).await;
    let mut connection = connected.map_err(|_| sqlx::Error::PoolTimedOut)??;
    connection.execute(POSTGRES_SESSION).await?;
    Ok(connection)
}

async fn sqlite(dir: &Path, mode: &str, session: &'static str, size: u32) -> Result<AnyPool> {
    let path = std::path::absolute(dir.join(DATABASE_FILE))?;
    let path = percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED);
    sqlx::any::install_default_drivers();
    let pool = AnyPoolOptions::new().max_connections(size).test_before_acquire(false);
    let pool = pool.after_connect(move |connection, _| {
        Box::pin(async move { connection.execute(session).await.map(drop) })
    });
    let pool = pool.idle_timeout(None).max_lifetime(None);
    Ok(pool.connect(&format!("sqlite://{path}?mode={mode}")).await?)
}

/// Both sets of migrations, with text that sorts by its bytes as it does in SQLite and in Rust.
#[derive(Debug)]
struct ForPostgres;

impl MigrationSource<'static> for ForPostgres {
    fn resolve(self) -> BoxFuture<'static, Result<Vec<Migration>, BoxDynError>> {
        let sets = [sqlx::migrate!("../migrations"), sqlx::migrate!("../migrations/postgres")];
        let adapt = |it: &Migration| {
            let sql = Cow::Owned(it.sql.replace(" TEXT", " TEXT COLLATE \"C\""));
            Migration::new(it.version, it.description.clone(), it.migration_type, sql, it.no_tx)
        };
        let mut all: Vec<_> = sets.iter().flat_map(Migrator::iter).map(adapt).collect();
        all.sort_by_key(|migration| migration.version);
        Box::pin(std::future::ready(Ok(all)))
    }
}
