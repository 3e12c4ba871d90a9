//! Runs, and the index of their cache.

use std::collections::BTreeMap;

use anyhow::Result;
use blastwall_protocol::rest::{
    CreateRun, DescriptionOrigin, Policy, Run, RunArtifact, RunDescription, RunResult, RunState,
};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::outage::surely;
use super::{Paging, SnapshotRecord, Store, decode, decode_all};
use crate::id::Id;
use crate::metrics::label;

/// A page of runs ends early once its records take this much.
const PAGE_BYTES: usize = 16 << 20;

/// All that the next daemon needs to carry a run on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    /// The id of the key that it acts for.
    pub key: String,
    /// The policies that the key is bound to.
    #[serde(default)]
    pub ceilings: Vec<Policy>,
    /// Counts changes, so that a write which was overtaken does nothing.
    pub revision: i64,
    /// What clients are shown.
    pub run: Run,
    /// Its description has moved to `plan`.
    pub request: CreateRun,
    pub origin: DescriptionOrigin,
    /// The description, checked and with its defaults filled in.
    pub plan: Option<RunDescription>,
    /// The exact template, and the digest of its contents.
    pub template: Option<(String, String)>,
    /// The size of the source's archive, once it is whole.
    pub source_bytes: Option<u64>,
    /// Set when its first sandbox is ready, and put off by later waits for room.
    pub deadline: Option<DateTime<Utc>>,
    /// That of the shared steps, then each cell's.
    pub lanes: Vec<LaneRecord>,
    /// The snapshot that the cells start from.
    pub fork: Option<String>,
    pub artifacts: Vec<RunArtifact>,
    /// Once this is set, only the cleaning up is left.
    pub ending: Option<RunResult>,
    /// How often it has been started over, because its node was lost.
    #[serde(default)]
    pub retries: u32,
}

/// A sandbox in which some of a run's steps follow one another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LaneRecord {
    pub sandbox: Option<String>,
    pub has_source: bool,
    /// The process of each service that is ready.
    pub services: BTreeMap<String, String>,
    /// The first that counts.
    pub failure: Option<RunResult>,
    pub done: bool,
}

#[derive(Debug, Default)]
pub struct RunFilter {
    pub states: Vec<RunState>,
    /// All of these rows of `run_facts`. Without a value, the name need only be there.
    pub facts: Vec<(String, Option<String>)>,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct WarmEntry {
    pub tenant: String,
    /// Of all that went into the snapshot.
    pub digest: String,
    pub repository: String,
    pub snapshot_id: String,
    /// The source tree's place in the snapshot.
    pub directory: String,
    pub size_bytes: i64,
    pub used_at: i64,
}

impl Store {
    /// Durable while it is queued and once it has ended. In between it need not outlast its VMs.
    pub async fn save_run(&self, record: &RunRecord) -> Result<()> {
        surely(|| self.write_run(record)).await
    }

    async fn write_run(&self, record: &RunRecord) -> Result<()> {
        let (id, run) = (record.id.to_string(), &record.run);
        let json = serde_json::to_string(record)?;
        let mut tx = self.writer.begin().await?;
        let sql = if record.revision == 0 {
            "INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING"
        } else {
            "UPDATE runs SET node = $3, revision = $4, state = $5, expires_at = $6, record = $7
             WHERE id = $1 AND tenant = $2 AND node = $3 AND revision < $4"
        };
        let write = sqlx::query(sql).bind(&id).bind(&record.tenant).bind(&self.node);
        let write = write.bind(record.revision).bind(label(run.state));
        let write = write.bind(run.expires_at.map(|at| at.timestamp_millis())).bind(json);
        if write.execute(&mut *tx).await?.rows_affected() == 1 {
            for (name, value) in facts(record) {
                let sql = "INSERT INTO run_facts VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
                let insert = sqlx::query(sql).bind(&id).bind(&record.tenant);
                insert.bind(name).bind(value).execute(&mut *tx).await?;
            }
        }
        tx.commit().await?;
        if run.state == RunState::Running { Ok(()) } else { self.flush().await }
    }

    pub async fn run(&self, tenant: &str, id: Id) -> Result<Option<RunRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM runs WHERE id = $1 AND tenant = $2");
        let row = query.bind(id.to_string()).bind(tenant).fetch_optional(&self.readers).await?;
        row.map(decode).transpose()
    }

    /// One page, and whether there is another.
    pub async fn runs(
        &self,
        tenant: &str,
        filter: &RunFilter,
        paging: Paging,
    ) -> Result<(Vec<RunRecord>, bool)> {
        let mut values = vec![tenant.to_owned(), paging.bound()];
        let mut bind = |value: &str| {
            values.push(value.to_owned());
            format!("${}", values.len())
        };
        let mut sql = "SELECT record FROM runs WHERE tenant = $1 AND id < $2".to_owned();
        if !filter.states.is_empty() {
            let states: Vec<_> = filter.states.iter().map(|state| bind(&label(state))).collect();
            sql += &format!(" AND state IN ({})", states.join(", "));
        }
        for (name, value) in &filter.facts {
            let name = bind(name);
            let value = value.as_ref().map(|value| format!("AND value = {}", bind(value)));
            sql += &format!(
                " AND id IN (SELECT run_id FROM run_facts WHERE tenant = $1 AND name = {name} {})",
                value.unwrap_or_default()
            );
        }
        sql += &format!(" ORDER BY id DESC LIMIT {}", paging.limit + 1);
        let query = values.iter().fold(sqlx::query_scalar(&sql), |query, value| query.bind(value));
        let (mut rows, mut records, mut bytes) = (query.fetch(&self.readers), Vec::new(), 0);
        while let Some(row) = rows.try_next().await? {
            if records.len() == paging.limit as usize || bytes > PAGE_BYTES {
                return Ok((records, true));
            }
            bytes += String::len(&row);
            records.push(decode(row)?);
        }
        Ok((records, false))
    }

    /// This node's, oldest first.
    pub async fn unfinished_runs(&self) -> Result<Vec<RunRecord>> {
        let sql = "SELECT record FROM runs WHERE expires_at IS NULL AND node = $1 ORDER BY id";
        decode_all(sqlx::query_scalar(sql).bind(&self.node).fetch_all(&self.readers).await?)
    }

    /// Some of this node's runs that are due to be deleted.
    pub async fn expired_runs(&self) -> Result<Vec<RunRecord>> {
        let sql = "SELECT record FROM runs WHERE expires_at <= $1 AND node = $2 LIMIT 20";
        let query = sqlx::query_scalar(sql).bind(Utc::now().timestamp_millis()).bind(&self.node);
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn run_exists(&self, id: Id) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM runs WHERE id = $1").bind(id.to_string());
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn delete_run(&self, id: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM runs WHERE id = $1").bind(id.to_string());
        delete.execute(&self.writer).await?;
        self.flush().await
    }

    /// All that were taken of a sandbox, the internal ones too.
    pub async fn snapshots_of(&self, tenant: &str, sandbox: &str) -> Result<Vec<SnapshotRecord>> {
        let sql = "SELECT record FROM snapshots WHERE tenant = $1 AND sandbox_id = $2";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(sandbox);
        decode_all(query.fetch_all(&self.readers).await?)
    }

    /// False if there is an entry with its digest.
    pub async fn add_warm_entry(&self, entry: &WarmEntry) -> Result<bool> {
        let sql =
            "INSERT INTO run_cache VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING";
        let insert = sqlx::query(sql).bind(&entry.tenant).bind(&self.node).bind(&entry.digest);
        let insert = insert.bind(&entry.repository).bind(&entry.snapshot_id).bind(&entry.directory);
        let added = insert.bind(entry.size_bytes).bind(entry.used_at).execute(&self.writer).await?;
        self.flush().await.map(|()| added.rows_affected() == 1)
    }

    /// Finds an entry, and notes that it was used now.
    pub async fn use_warm_entry(&self, tenant: &str, digest: &str) -> Result<Option<WarmEntry>> {
        let sql = "UPDATE run_cache SET used_at = $3 WHERE tenant = $1 AND digest = $2 RETURNING *";
        let query = sqlx::query_as(sql).bind(tenant).bind(digest);
        // All rows, since SQLite commits only once the statement has run to its end.
        let mut rows = query.bind(Utc::now().timestamp_millis()).fetch_all(&self.writer).await?;
        Ok(rows.pop())
    }

    /// The entries for one tenant or for all, the most recently used first.
    pub async fn warm_entries(&self, tenant: Option<&str>) -> Result<Vec<WarmEntry>> {
        let sql = "SELECT * FROM run_cache WHERE $1 = '' OR tenant = $1 ORDER BY used_at DESC";
        let query = sqlx::query_as(sql).bind(tenant.unwrap_or_default());
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn delete_warm_entry(&self, entry: &WarmEntry) -> Result<()> {
        let delete = sqlx::query("DELETE FROM run_cache WHERE tenant = $1 AND snapshot_id = $2");
        delete.bind(&entry.tenant).bind(&entry.snapshot_id).execute(&self.writer).await?;
        Ok(())
    }
}

/// None of them changes once it is known, and only the commit is not known from the start.
fn facts(record: &RunRecord) -> Vec<(String, String)> {
    let run = &record.run;
    let mut facts = Vec::from_iter(run.source.commit.clone().map(|id| ("commit".into(), id)));
    if record.revision == 0 {
        facts.extend(run.source.repository.clone().map(|name| ("repository".into(), name)));
        facts.extend(run.concurrency_group.clone().map(|name| ("concurrency_group".into(), name)));
        let labels = run.labels.iter();
        facts.extend(labels.map(|(name, value)| (format!("label.{name}"), value.clone())));
    }
    facts
}
