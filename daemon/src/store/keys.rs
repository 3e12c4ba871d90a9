//! API keys, of which only hashes are kept.

use std::collections::BTreeSet;

use anyhow::Result;
use blastwall_protocol::rest::Scope;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Paging, Store, decode, decode_all};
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
}

impl Store {
    pub async fn add_key(&self, record: &KeyRecord) -> Result<()> {
        sqlx::query("INSERT INTO api_keys VALUES ($1, $2, $3, $4)")
            .bind(record.id.to_string())
            .bind(&record.tenant)
            .bind(&record.hash)
            .bind(serde_json::to_string(record)?)
            .execute(&self.writer)
            .await?;
        self.flush().await
    }

    pub async fn delete_key(&self, id: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM api_keys WHERE id = $1").bind(id.to_string());
        delete.execute(&self.writer).await?;
        self.flush().await
    }

    pub async fn key(&self, tenant: &str, id: Id) -> Result<Option<KeyRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM api_keys WHERE tenant = $1 AND id = $2");
        let query = query.bind(tenant).bind(id.to_string());
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    pub async fn keys(&self, tenant: &str, paging: Paging) -> Result<Vec<KeyRecord>> {
        let sql =
            "SELECT record FROM api_keys WHERE tenant = $1 AND id < $2 ORDER BY id DESC LIMIT $3";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(paging.bound());
        decode_all(query.bind(i64::from(paging.limit)).fetch_all(&self.readers).await?)
    }

    pub async fn all_keys(&self) -> Result<Vec<KeyRecord>> {
        let query = sqlx::query_scalar("SELECT record FROM api_keys");
        decode_all(query.fetch_all(&self.readers).await?)
    }
}
