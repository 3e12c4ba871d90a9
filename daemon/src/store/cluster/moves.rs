//! Which node has a sandbox, a run or a build, and the writes that give one to another node.

use std::collections::HashSet;

use anyhow::Result;
use blastwall_protocol::rest::State;

use crate::id::Id;
use crate::metrics::label;
use crate::store::{RunRecord, SandboxRecord, Store, TemplateRecord, decode, decode_all};

/// Of a row of `nodes`.
pub(super) const HOLDS_ANY: &str = "EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.id)
    OR EXISTS (SELECT 1 FROM runs WHERE node = nodes.id)
    OR EXISTS (SELECT 1 FROM templates WHERE node = nodes.id)
    OR EXISTS (SELECT 1 FROM turns WHERE node = nodes.id)
    OR EXISTS (SELECT 1 FROM shares WHERE node = nodes.id)";

/// A node gives away what is its own, or takes what is a lost node's. The lock makes a lost node
/// that comes back wait for the write, so that it never adopts what is being taken.
const MAY_MOVE: &str =
    "node = $1 AND ($1 = $2 OR EXISTS (SELECT 1 FROM nodes WHERE id = $1 AND lost = 1 FOR SHARE))";

#[derive(Clone, Copy)]
pub struct Mover<'a> {
    pub from: &'a str,
    pub to: &'a str,
}

/// What belongs to one node at a time.
#[derive(Clone, Copy)]
pub enum Owned {
    Sandbox,
    Run,
    Build,
}

impl Owned {
    /// Its table, and what holds for a row once its work is over.
    fn sql(self) -> (&'static str, &'static str) {
        match self {
            Self::Sandbox => ("sandboxes", "ended_at IS NOT NULL"),
            Self::Run => ("runs", "expires_at IS NOT NULL"),
            Self::Build => ("templates", "state NOT IN ('queued', 'building')"),
        }
    }

    /// Of its files, in the bucket.
    pub fn object(self, id: Id) -> String {
        format!("{}/{id}", self.sql().0)
    }
}

impl Store {
    /// Its node, and whether it has ended.
    pub async fn locate(&self, what: Owned, id: Id) -> Result<Option<(String, bool)>> {
        let (table, ended) = what.sql();
        let sql = format!("SELECT node, {ended} FROM {table} WHERE id = $1");
        Ok(sqlx::query_as(&sql).bind(id.to_string()).fetch_optional(&self.readers).await?)
    }

    /// A single host can ask this too.
    pub async fn is_own(&self, what: Owned, id: Id) -> Result<bool> {
        let sql = format!("SELECT 1 FROM {} WHERE id = $1 AND node = $2", what.sql().0);
        let query = sqlx::query(&sql).bind(id.to_string()).bind(&self.node);
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn sandbox_of_approval(&self, id: Id) -> Result<Option<Id>> {
        let query =
            sqlx::query_scalar::<_, String>("SELECT sandbox_id FROM approvals WHERE id = $1");
        let found = query.bind(id.to_string()).fetch_optional(&self.readers).await?;
        Ok(found.map(|id| id.parse()).transpose()?)
    }

    /// The ids of all that this node has.
    pub async fn owned(&self, what: Owned) -> Result<HashSet<String>> {
        let sql = format!("SELECT id FROM {} WHERE node = $1", what.sql().0);
        let ids = sqlx::query_scalar(&sql).bind(&self.node).fetch_all(&self.readers).await?;
        Ok(ids.into_iter().collect())
    }

    /// How many of them the tenant has on all nodes, that have not ended.
    pub async fn count_unended(&self, what: Owned, tenant: &str) -> Result<usize> {
        let (table, ended) = what.sql();
        let sql = format!("SELECT COUNT(*) FROM {table} WHERE tenant = $1 AND NOT ({ended})");
        let count: i64 = sqlx::query_scalar(&sql).bind(tenant).fetch_one(&self.readers).await?;
        Ok(count.try_into()?)
    }

    /// Errs towards yes: a build may need any of its tenant's secrets later.
    pub async fn is_secret_wanted(&self, tenant: &str, name: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM sandboxes WHERE tenant = $1 AND ended_at IS NULL
                   AND strpos(record, $2) > 0 LIMIT 1";
        let query = sqlx::query(sql).bind(tenant).bind(serde_json::to_string(name)?);
        Ok(query.fetch_optional(&self.readers).await?.is_some()
            || self.count_unended(Owned::Build, tenant).await? > 0)
    }

    /// A sandbox that this node has been given.
    pub async fn own_sandbox(&self, id: Id) -> Result<Option<SandboxRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM sandboxes WHERE id = $1 AND node = $2");
        let query = query.bind(id.to_string()).bind(&self.node);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    /// On all nodes.
    pub async fn unfinished_runs_of(&self, tenant: &str) -> Result<Vec<RunRecord>> {
        let sql = "SELECT record FROM runs WHERE expires_at IS NULL AND tenant = $1";
        decode_all(sqlx::query_scalar(sql).bind(tenant).fetch_all(&self.readers).await?)
    }

    /// The lost nodes that still have something.
    pub async fn nodes_to_clear(&self) -> Result<Vec<String>> {
        let sql = format!("SELECT id FROM nodes WHERE lost = 1 AND ({HOLDS_ANY})");
        Ok(sqlx::query_scalar(&sql).fetch_all(&self.readers).await?)
    }

    /// Those of a node that have not ended.
    pub async fn unended<T: serde::de::DeserializeOwned>(
        &self,
        what: Owned,
        node: &str,
    ) -> Result<Vec<T>> {
        let (table, ended) = what.sql();
        let sql =
            format!("SELECT record FROM {table} WHERE node = $1 AND NOT ({ended}) ORDER BY id");
        decode_all(sqlx::query_scalar(&sql).bind(node).fetch_all(&self.readers).await?)
    }

    /// Writes `record` if the stored one has the epoch before it, and the state `was`.
    pub async fn move_sandbox(
        &self,
        by: Mover<'_>,
        was: State,
        record: &SandboxRecord,
    ) -> Result<bool> {
        let (mut tx, id, state) =
            (self.writer.begin().await?, record.id.to_string(), label(record.state));
        let sql = format!(
            "UPDATE sandboxes SET node = $3, epoch = $5, state = $7, ended_at = $8, record = $9
             WHERE id = $4 AND epoch = $5 - 1 AND state = $6 AND {MAY_MOVE}"
        );
        let write = sqlx::query(&sql).bind(by.from).bind(&self.node).bind(by.to).bind(&id);
        let write = write.bind(i64::from(record.epoch)).bind(label(was)).bind(&state);
        let write = write.bind(record.ended.as_ref().map(|ended| ended.at.timestamp_millis()));
        if write.bind(serde_json::to_string(record)?).execute(&mut *tx).await?.rows_affected() == 0
        {
            return Ok(false);
        }
        let labels = sqlx::query("UPDATE sandbox_labels SET state = $2 WHERE sandbox_id = $1");
        labels.bind(&id).bind(&state).execute(&mut *tx).await?;
        Ok(tx.commit().await.map(|()| true)?)
    }

    /// Writes `record` if the stored one has an earlier revision.
    pub async fn move_run(&self, by: Mover<'_>, record: &RunRecord) -> Result<bool> {
        let sql = format!(
            "UPDATE runs SET node = $3, revision = $5, state = $6, record = $7
             WHERE id = $4 AND revision < $5 AND {MAY_MOVE}"
        );
        let write = sqlx::query(&sql).bind(by.from).bind(&self.node).bind(by.to);
        let write = write.bind(record.id.to_string()).bind(record.revision);
        let write = write.bind(label(record.run.state)).bind(serde_json::to_string(record)?);
        Ok(write.execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Takes a lost node's build, which `record` ends.
    pub async fn take_build(&self, from: &str, record: &TemplateRecord) -> Result<bool> {
        let sql = format!(
            "UPDATE templates SET node = $2, state = $4, record = $5
             WHERE id = $3 AND state IN ('queued', 'building') AND {MAY_MOVE}"
        );
        let write = sqlx::query(&sql).bind(from).bind(&self.node).bind(record.id.to_string());
        let write = write.bind(label(record.state)).bind(serde_json::to_string(record)?);
        Ok(write.execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Takes over what has ended on a lost node, so that somebody deletes it in time.
    pub async fn take_ended(&self, what: Owned, from: &str) -> Result<()> {
        let (table, ended) = what.sql();
        let sql = format!("UPDATE {table} SET node = $2 WHERE {ended} AND {MAY_MOVE}");
        Ok(sqlx::query(&sql).bind(from).bind(&self.node).execute(&self.writer).await.map(drop)?)
    }

    /// Deletes what only a lost node could have used.
    pub async fn drop_claims_of(&self, node: &str) -> Result<()> {
        for table in ["turns", "shares", "template_snapshots"] {
            let sql = format!("DELETE FROM {table} WHERE {MAY_MOVE}");
            sqlx::query(&sql).bind(node).bind(&self.node).execute(&self.writer).await?;
        }
        Ok(())
    }
}
