//! The nodes, and their leases.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;
use url::Url;

use crate::config::{Shape, VmmKind};
use crate::store::{Engine, Store, decode, open};

/// What a node tells the others with each beat. A new field needs a default, since releases mix.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRecord {
    pub version: u32,
    pub name: String,
    /// Of its link.
    pub address: String,
    pub release: String,
    pub lease_seconds: u64,
    pub phase: Phase,
    pub vmm: VmmKind,
    /// As a manifest would have it, by the kind of VMM.
    pub hosts: BTreeMap<String, String>,
    /// The digests of the VMM builds that it has.
    pub builds: Vec<String>,
    /// Tells one `admin.key` from another.
    pub admin_key: String,
    pub vacancy: Vacancy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Starting,
    Ready,
    Draining,
    Stopped,
}

/// What a node has room for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Vacancy {
    pub running_sandboxes: u64,
    pub free_sandboxes: u64,
    pub memory_mib: u64,
    pub free_memory_mib: u64,
    /// Below 0, runs are queued.
    pub free_runs: i64,
    /// Each pool's template, shape and idle machines.
    pub warm: Vec<(String, Shape, u64)>,
}

#[derive(Clone, Debug)]
pub struct NodeRow {
    pub id: String,
    pub beats: i64,
    /// Since its last beat, by the database's clock.
    pub silent_ms: i64,
    pub lost: bool,
    pub record: NodeRecord,
}

/// A node's connection for its lease, which waits for no other query.
pub struct Pulse {
    url: Arc<Url>,
    node: String,
    connection: Option<AnyConnection>,
}

type Columns = (String, i64, i64, i64, String);
const COLUMNS: &str = "id, beats, now_ms() - beat_at, lost, record";

fn node((id, beats, silent_ms, lost, record): Columns) -> Result<NodeRow> {
    Ok(NodeRow { id, beats, silent_ms, lost: lost == 1, record: decode(record)? })
}

impl Store {
    /// Takes a lease. A node that was lost gets back only what has not been taken from it yet.
    pub async fn join(&self, record: &NodeRecord) -> Result<Pulse> {
        let Engine::Postgres(url) = &self.engine else { bail!("a cluster needs PostgreSQL") };
        let sql = "INSERT INTO nodes VALUES ($1, 0, now_ms(), 0, $2) ON CONFLICT (id) DO UPDATE
                   SET beats = nodes.beats + 1, beat_at = now_ms(), lost = 0, record = $2";
        let join = sqlx::query(sql).bind(&self.node).bind(serde_json::to_string(record)?);
        join.execute(&self.writer).await?;
        let forget = sqlx::query("DELETE FROM turns WHERE node = $1").bind(&self.node);
        forget.execute(&self.writer).await?;
        Ok(Pulse { url: url.clone(), node: self.node.clone(), connection: None })
    }

    pub async fn node(&self, id: &str) -> Result<Option<NodeRow>> {
        let sql = format!("SELECT {COLUMNS} FROM nodes WHERE id = $1");
        sqlx::query_as(&sql).bind(id).fetch_optional(&self.readers).await?.map(node).transpose()
    }
}

impl Pulse {
    /// Renews the lease, takes those of `silent` that still have those beats, and gives all nodes.
    /// `None` if its own lease has passed on. A beat that fails, or is dropped, drops the connection.
    pub async fn beat(
        &mut self,
        record: &NodeRecord,
        silent: &[(String, i64)],
    ) -> Result<Option<Vec<NodeRow>>> {
        let mut db = match self.connection.take() {
            Some(connection) => connection,
            None => open::connect(&self.url).await?,
        };
        let sql = "UPDATE nodes SET beats = beats + 1, beat_at = now_ms(), record = $2
                   WHERE id = $1 AND lost = 0";
        let renew = sqlx::query(sql).bind(&self.node).bind(serde_json::to_string(record)?);
        if renew.execute(&mut db).await?.rows_affected() == 0 {
            return Ok(None);
        }
        for (id, beats) in silent {
            let take = sqlx::query("UPDATE nodes SET lost = 1 WHERE id = $1 AND beats = $2");
            take.bind(id).bind(beats).execute(&mut db).await?;
        }
        let sql = format!("SELECT {COLUMNS} FROM nodes ORDER BY id");
        let rows = sqlx::query_as(&sql).fetch_all(&mut db).await?;
        self.connection = Some(db);
        rows.into_iter().map(node).collect::<Result<_>>().map(Some)
    }
}
