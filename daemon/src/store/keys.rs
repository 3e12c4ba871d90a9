//! API keys, of which only hashes are kept.

use std::collections::BTreeSet;

use anyhow::Result;
use blastwall_protocol::rest::{Policy, Scope};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Paging, Store, decode_all};
use crate::id::Id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    pub hash: String,
    pub scopes: BTreeSet<Scope>,
    pub secrets: BTreeSet<String>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub sandbox_id: Option<Id>,
    /// Its maker's, and then its own.
    #[serde(default)]
    pub ceilings: Vec<Policy>,
    /// It works only while that key does. `None` for `admin.key`.
    pub made_by: Option<Id>,
}

impl Store {
    pub async fn add_key(&self, record: &KeyRecord) -> Result<()> {
        sqlx::query(
            "INSERT INTO api_keys (id, tenant, hash, record, sandbox_id)
             VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(record.id.to_string())
        .bind(&record.tenant)
        .bind(&record.hash)
        .bind(serde_json::to_string(record)?)
        .bind(record.sandbox_id.map(String::from))
        .execute(&self.writer)
        .await?;
        self.flush().await
    }

    /// In the same transaction, rewrites the keys that have been given another maker.
    pub async fn delete_keys(&self, ids: &[Id], adopted: &[KeyRecord]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for record in adopted {
            let update = sqlx::query("UPDATE api_keys SET record = $2 WHERE id = $1");
            let update = update.bind(record.id.to_string()).bind(serde_json::to_string(record)?);
            update.execute(&mut *tx).await?;
        }
        // Last, so that other nodes learn of the new maker before the old one goes.
        for id in ids {
            let delete = sqlx::query("DELETE FROM api_keys WHERE id = $1").bind(id.to_string());
            delete.execute(&mut *tx).await?;
        }
        tx.commit().await?;
        self.flush().await
    }

    /// With `tenant` or `sandbox`, only its keys.
    pub async fn keys(
        &self,
        tenant: Option<&str>,
        sandbox: Option<Id>,
        paging: Paging,
    ) -> Result<Vec<KeyRecord>> {
        let (filter, value) = match (sandbox, tenant) {
            (Some(sandbox), _) => ("sandbox_id = $1", sandbox.to_string()),
            (None, Some(tenant)) => ("tenant = $1", tenant.to_owned()),
            (None, None) => ("$1 = ''", String::new()),
        };
        let sql = format!(
            "SELECT record FROM api_keys WHERE {filter} AND id < $2 ORDER BY id DESC LIMIT $3"
        );
        let query = sqlx::query_scalar(&sql).bind(value).bind(paging.bound());
        decode_all(query.bind(i64::from(paging.limit)).fetch_all(&self.readers).await?)
    }

    pub async fn all_keys(&self) -> Result<Vec<KeyRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM api_keys");
        decode_all(query.fetch_all(&self.readers).await?)
    }

    /// Those that are limited to a sandbox whose record is gone.
    pub async fn keys_without_sandbox(&self) -> Result<Vec<Id>> {
        let sql = "SELECT id FROM api_keys k WHERE sandbox_id IS NOT NULL
                   AND NOT EXISTS (SELECT 1 FROM sandboxes s WHERE s.id = k.sandbox_id)";
        let ids: Vec<String> = sqlx::query_scalar(sql).fetch_all(&self.readers).await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }
}
