//! The ids that each idempotency key was given.

use anyhow::Result;
use chrono::{DateTime, Utc};

use super::Store;
use super::outage::surely;
use crate::id::Id;

impl Store {
    /// Stores `ids` under the key unless it has some. Gives the fingerprint and ids that it has.
    pub async fn reserve_ids(
        &self,
        tenant: &str,
        key: &str,
        fingerprint: &str,
        ids: &[Id],
    ) -> Result<(String, Vec<Id>)> {
        let sql = "INSERT INTO idempotency_keys VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (tenant, name) DO UPDATE SET name = $2 RETURNING fingerprint, ids";
        let reserve = || async {
            let query = sqlx::query_as(sql).bind(tenant).bind(key).bind(fingerprint);
            let query = query.bind(serde_json::to_string(ids)?).bind(Utc::now().timestamp_millis());
            // All rows, since SQLite commits only once the statement has run to its end.
            Ok(query.fetch_all(&self.writer).await?)
        };
        let rows: Vec<(String, String)> = surely(reserve).await?;
        let (fingerprint, ids) = rows.into_iter().next().ok_or(sqlx::Error::RowNotFound)?;
        Ok((fingerprint, serde_json::from_str(&ids)?))
    }

    /// Forgets all but the tenant's newest.
    pub async fn trim_idempotency_keys(&self, tenant: &str, kept: i64) -> Result<()> {
        let sql = "SELECT created_at FROM idempotency_keys WHERE tenant = $1
                   ORDER BY created_at DESC LIMIT 1 OFFSET $2";
        let query = sqlx::query_scalar::<_, i64>(sql).bind(tenant).bind(kept);
        if let Some(time) = query.fetch_optional(&self.readers).await? {
            let sql = "DELETE FROM idempotency_keys WHERE tenant = $1 AND created_at <= $2";
            sqlx::query(sql).bind(tenant).bind(time).execute(&self.writer).await?;
        }
        Ok(())
    }

    pub async fn forget_idempotency_keys(&self, before: DateTime<Utc>) -> Result<()> {
        let query = sqlx::query("DELETE FROM idempotency_keys WHERE created_at < $1");
        query.bind(before.timestamp_millis()).execute(&self.writer).await?;
        Ok(())
    }
}
