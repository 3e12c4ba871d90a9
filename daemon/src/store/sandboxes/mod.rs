//! Sandboxes' records and labels.

mod list;

pub use list::SandboxFilter;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};

use super::outage::surely;
use super::{ProcessRecord, SandboxRecord, Store, decode, decode_all, processes};
use crate::id::Id;
use crate::metrics::label;

impl Store {
    /// Writes the record together with the processes that its new machine came with, durably.
    /// It is refused if the stored one has a later epoch, or is another node's.
    pub async fn save_sandbox(
        &self,
        record: &SandboxRecord,
        inherited: &[ProcessRecord],
    ) -> Result<()> {
        surely(|| self.write_sandbox(record, inherited)).await
    }

    async fn write_sandbox(
        &self,
        record: &SandboxRecord,
        inherited: &[ProcessRecord],
    ) -> Result<()> {
        let id = record.id.to_string();
        let mut tx = self.writer.begin().await?;
        let written = sqlx::query(
            "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, 0, $7)
             ON CONFLICT (id) DO UPDATE SET epoch = $4, state = $5, ended_at = $6, record = $7
             WHERE sandboxes.epoch <= $4 AND sandboxes.node = $3",
        )
        .bind(&id)
        .bind(&record.tenant)
        .bind(&self.node)
        .bind(i64::from(record.epoch))
        .bind(label(record.state))
        .bind(record.ended.as_ref().map(|ended| ended.at.timestamp_millis()))
        .bind(serde_json::to_string(record)?)
        .execute(&mut *tx)
        .await?;
        ensure!(written.rows_affected() == 1, "the sandbox has moved on to a later epoch");
        sqlx::query("DELETE FROM sandbox_labels WHERE sandbox_id = $1")
            .bind(&id)
            .execute(&mut *tx)
            .await?;
        for (name, value) in &record.settings.labels {
            let sql = "INSERT INTO sandbox_labels (sandbox_id, tenant, name, value, state)
                       VALUES ($1, $2, $3, $4, $5)";
            let insert = sqlx::query(sql).bind(&id).bind(&record.tenant).bind(name).bind(value);
            insert.bind(label(record.state)).execute(&mut *tx).await?;
        }
        for process in inherited {
            processes::save(&mut *tx, &self.node, &record.tenant, record.id, process).await?;
        }
        tx.commit().await?;
        self.flush().await
    }

    pub async fn sandbox(&self, tenant: &str, id: Id) -> Result<Option<SandboxRecord>> {
        let query =
            sqlx::query_scalar("SELECT record FROM sandboxes WHERE id = $1 AND tenant = $2");
        query
            .bind(id.to_string())
            .bind(tenant)
            .fetch_optional(&self.readers)
            .await?
            .map(decode)
            .transpose()
    }

    pub async fn sandbox_exists(&self, id: Id) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM sandboxes WHERE id = $1").bind(id.to_string());
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    /// This node's sandboxes that have not ended.
    pub async fn live_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let query =
            sqlx::query_scalar("SELECT record FROM sandboxes WHERE ended_at IS NULL AND node = $1");
        decode_all(query.bind(&self.node).fetch_all(&self.readers).await?)
    }

    /// Some of the sandboxes that ended before this time.
    pub async fn sandboxes_ended_before(&self, time: DateTime<Utc>) -> Result<Vec<Id>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM sandboxes WHERE ended_at < $1 AND node = $2 LIMIT 500",
        );
        let ids: Vec<String> =
            query.bind(time.timestamp_millis()).bind(&self.node).fetch_all(&self.readers).await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }

    /// For a create that failed. One that another node has made since stays.
    pub async fn take_back_sandbox(&self, id: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM sandboxes WHERE id = $1 AND node = $2");
        Ok(delete.bind(id.to_string()).bind(&self.node).execute(&self.writer).await.map(drop)?)
    }

    pub async fn forget_sandbox(&self, id: Id) -> Result<()> {
        sqlx::query("DELETE FROM sandboxes WHERE id = $1")
            .bind(id.to_string())
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
