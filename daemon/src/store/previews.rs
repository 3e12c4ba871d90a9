//! Preview URLs, by the hash of their token.

use anyhow::Result;
use chrono::{DateTime, Utc};

use super::Store;
use crate::id::Id;

pub struct PreviewRecord {
    pub tenant: String,
    /// It works only while this key does.
    pub key: String,
    pub sandbox_id: Id,
    pub port: u16,
    pub expires_at: DateTime<Utc>,
}

impl Store {
    /// One that exists stays as it is.
    pub async fn add_preview(&self, hash: &str, record: &PreviewRecord) -> Result<()> {
        let insert = sqlx::query(
            "INSERT INTO previews (hash, tenant, sandbox_id, port, expires_at, key_id)
             VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(hash).bind(&record.tenant).bind(record.sandbox_id.to_string());
        insert
            .bind(i64::from(record.port))
            .bind(record.expires_at.timestamp_millis())
            .bind(&record.key)
            .execute(&self.writer)
            .await?;
        self.flush().await
    }

    pub async fn preview(&self, hash: &str) -> Result<Option<PreviewRecord>> {
        let query = sqlx::query_as(
            "SELECT tenant, key_id, sandbox_id, port, expires_at FROM previews WHERE hash = $1",
        );
        let row: Option<(String, String, String, i64, i64)> =
            query.bind(hash).fetch_optional(&self.readers).await?;
        let Some((tenant, key, sandbox_id, port, expires_at)) = row else { return Ok(None) };
        let expires_at = DateTime::from_timestamp_millis(expires_at).unwrap_or_default();
        Ok(Some(PreviewRecord {
            tenant,
            key,
            sandbox_id: sandbox_id.parse()?,
            port: port.try_into()?,
            expires_at,
        }))
    }

    pub async fn forget_previews(&self, expired_before: DateTime<Utc>) -> Result<()> {
        let delete = sqlx::query("DELETE FROM previews WHERE expires_at < $1");
        delete.bind(expired_before.timestamp_millis()).execute(&self.writer).await?;
        Ok(())
    }
}
