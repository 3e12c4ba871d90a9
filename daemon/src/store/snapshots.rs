//! The snapshots that users take.

use anyhow::Result;

use super::{Paging, SnapshotRecord, Store, decode, decode_all};
use crate::id::Id;

impl Store {
    /// False if the tenant has a snapshot of that name.
    pub async fn add_snapshot(&self, record: &SnapshotRecord) -> Result<bool> {
        let added = sqlx::query(
            "INSERT INTO snapshots (id, tenant, node, name, sandbox_id, protected, record, internal)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING",
        )
        .bind(record.id.to_string())
        .bind(&record.tenant)
        .bind(&self.node)
        .bind(&record.name)
        .bind(record.sandbox_id.to_string())
        .bind(i64::from(record.protected))
        .bind(serde_json::to_string(record)?)
        .bind(i64::from(record.internal))
        .execute(&self.writer)
        .await?;
        self.flush().await.map(|()| added.rows_affected() == 1)
    }

    /// Applies `change` to the record as it is at that moment. `None` if it is gone.
    pub async fn change_snapshot(
        &self,
        id: Id,
        change: impl FnOnce(&mut SnapshotRecord),
    ) -> Result<Option<SnapshotRecord>> {
        let mut tx = self.writer.begin().await?;
        // A write, so that it locks the row.
        let sql = "UPDATE snapshots SET protected = protected WHERE id = $1 RETURNING record";
        let query = sqlx::query_scalar(sql).bind(id.to_string());
        let Some(mut record) = query.fetch_all(&mut *tx).await?.pop().map(decode).transpose()?
        else {
            return Ok(None);
        };
        change(&mut record);
        let update = sqlx::query("UPDATE snapshots SET protected = $2, record = $3 WHERE id = $1")
            .bind(id.to_string());
        update
            .bind(i64::from(record.protected))
            .bind(serde_json::to_string(&record)?)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;
        self.flush().await.map(|()| Some(record))
    }

    /// False if it is protected, or gone.
    pub async fn delete_snapshot(&self, id: Id) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM snapshots WHERE id = $1 AND protected = 0")
            .bind(id.to_string());
        let deleted = delete.execute(&self.writer).await?.rows_affected() == 1;
        self.flush().await.map(|()| deleted)
    }

    /// By id or by name.
    pub async fn snapshot(&self, tenant: &str, reference: &str) -> Result<Option<SnapshotRecord>> {
        let column = if reference.parse::<Id>().is_ok() { "id" } else { "name" };
        let sql = format!("SELECT record FROM snapshots WHERE tenant = $1 AND {column} = $2");
        let query = sqlx::query_scalar(&sql).bind(tenant).bind(reference);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    /// Without the internal ones.
    pub async fn snapshots(
        &self,
        tenant: &str,
        sandbox: Option<Id>,
        paging: Paging,
    ) -> Result<Vec<SnapshotRecord>> {
        let sql = "SELECT record FROM snapshots WHERE tenant = $1 AND id < $2 AND ($3 = '' OR sandbox_id = $3)
                   AND internal = 0 ORDER BY id DESC LIMIT $4";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(paging.bound());
        let query =
            query.bind(sandbox.map(String::from).unwrap_or_default()).bind(i64::from(paging.limit));
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn snapshots_on_node(&self) -> Result<Vec<SnapshotRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM snapshots WHERE node = $1");
        decode_all(query.bind(&self.node).fetch_all(&self.readers).await?)
    }
}
