//! Processes' records. Their output is in files.

use anyhow::Result;
use sqlx::AnyExecutor;

use super::outage::surely;
use super::{Paging, ProcessRecord, Store, decode, decode_all};
use crate::id::Id;

impl Store {
    pub async fn save_process(
        &self,
        tenant: &str,
        sandbox: Id,
        record: &ProcessRecord,
    ) -> Result<()> {
        surely(|| save(&self.writer, &self.node, tenant, sandbox, record)).await
    }

    pub async fn process(&self, sandbox: Id, id: Id) -> Result<Option<ProcessRecord>> {
        let query =
            sqlx::query_scalar("SELECT record FROM processes WHERE id = $1 AND sandbox_id = $2");
        let row = query
            .bind(id.to_string())
            .bind(sandbox.to_string())
            .fetch_optional(&self.readers)
            .await?;
        row.map(decode).transpose()
    }

    pub async fn processes(&self, sandbox: Id, paging: Paging) -> Result<Vec<ProcessRecord>> {
        let sql = "SELECT record FROM processes WHERE sandbox_id = $1 AND id < $2 ORDER BY id DESC LIMIT $3";
        let query = sqlx::query_scalar(sql).bind(sandbox.to_string()).bind(paging.bound());
        decode_all(query.bind(i64::from(paging.limit)).fetch_all(&self.readers).await?)
    }

    pub async fn unfinished_processes(&self, sandbox: Id) -> Result<Vec<ProcessRecord>> {
        let query =
            sqlx::query_scalar("SELECT record FROM processes WHERE sandbox_id = $1 AND exited = 0");
        decode_all(query.bind(sandbox.to_string()).fetch_all(&self.readers).await?)
    }
}

/// An exit, once stored, is never written over. Nor is anything of another node's sandbox.
pub(super) async fn save(
    db: impl AnyExecutor<'_>,
    node: &str,
    tenant: &str,
    sandbox: Id,
    record: &ProcessRecord,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO processes SELECT $1, $2, id, $4, $5 FROM sandboxes WHERE id = $3 AND node = $6
         ON CONFLICT (id) DO UPDATE SET exited = $4, record = $5 WHERE processes.exited = 0",
    )
    .bind(record.id.to_string())
    .bind(tenant)
    .bind(sandbox.to_string())
    .bind(i64::from(record.exit.is_some()))
    .bind(serde_json::to_string(record)?)
    .bind(node)
    .execute(db)
    .await?;
    Ok(())
}
