//! Tickets and uploads, which a client gets from one node and shows to another.

use anyhow::Result;

use crate::id::Id;
use crate::store::Store;

#[derive(sqlx::FromRow)]
pub struct UploadRow {
    pub id: String,
    pub tenant: String,
    pub key_id: String,
    pub bytes: i64,
    pub sha256: String,
    pub expires_at: i64,
}

impl Store {
    /// False if the tenant has `most` already.
    pub async fn add_ticket(
        &self,
        hash: &str,
        (tenant, key): (&str, &str),
        lifetime_ms: i64,
        most: i64,
    ) -> Result<bool> {
        let sql = "INSERT INTO tickets SELECT $1, $2, $3, now_ms() + $4
                   WHERE (SELECT COUNT(*) FROM tickets WHERE tenant = $2 AND expires_at > now_ms()) < $5";
        let insert = sqlx::query(sql).bind(hash).bind(tenant).bind(key).bind(lifetime_ms);
        Ok(insert.bind(most).execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Gives the key that it stands for, once.
    pub async fn redeem_ticket(&self, hash: &str) -> Result<Option<String>> {
        let sql = "DELETE FROM tickets WHERE hash = $1 AND expires_at > now_ms() RETURNING key_id";
        Ok(sqlx::query_scalar(sql).bind(hash).fetch_all(&self.writer).await?.pop())
    }

    pub async fn add_upload(&self, row: &UploadRow) -> Result<()> {
        let insert = sqlx::query("INSERT INTO uploads VALUES ($1, $2, $3, $4, $5, $6)");
        let insert = insert.bind(&row.id).bind(&row.tenant).bind(&row.key_id).bind(row.bytes);
        Ok(insert.bind(&row.sha256).bind(row.expires_at).execute(&self.writer).await.map(drop)?)
    }

    pub async fn upload(&self, id: Id) -> Result<Option<UploadRow>> {
        let query = sqlx::query_as("SELECT * FROM uploads WHERE id = $1 AND expires_at > now_ms()");
        Ok(query.bind(id.to_string()).fetch_optional(&self.readers).await?)
    }

    /// False if this key has none of that id.
    pub async fn delete_upload(&self, id: &str, key: &str) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM uploads WHERE id = $1 AND key_id = $2");
        Ok(delete.bind(id).bind(key).execute(&self.writer).await?.rows_affected() == 1)
    }
}
