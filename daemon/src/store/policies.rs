//! Policies that are stored under a name.

use anyhow::Result;
use blastwall_protocol::rest::Policy;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Store, decode, decode_all};
use crate::id::Id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyRecord {
    pub version: u32,
    /// Tells a repeated request from another one for the same name.
    pub id: Id,
    pub tenant: String,
    pub name: String,
    pub policy: Policy,
    pub updated_at: DateTime<Utc>,
}

impl Store {
    pub async fn save_policy(&self, record: &PolicyRecord) -> Result<()> {
        let sql = "INSERT INTO policies VALUES ($1, $2, $3)
                   ON CONFLICT (tenant, name) DO UPDATE SET record = $3";
        let query = sqlx::query(sql).bind(&record.tenant).bind(&record.name);
        query.bind(serde_json::to_string(record)?).execute(&self.writer).await?;
        self.flush().await
    }

    /// False if there was none.
    pub async fn delete_policy(&self, tenant: &str, name: &str) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM policies WHERE tenant = $1 AND name = $2");
        let deleted = delete.bind(tenant).bind(name).execute(&self.writer).await?;
        self.flush().await.map(|()| deleted.rows_affected() == 1)
    }

    pub async fn policy(&self, tenant: &str, name: &str) -> Result<Option<PolicyRecord>> {
        let sql = "SELECT record FROM policies WHERE tenant = $1 AND name = $2";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(name);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    /// In the order of their names.
    pub async fn policies(
        &self,
        tenant: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<PolicyRecord>> {
        let sql =
            "SELECT record FROM policies WHERE tenant = $1 AND name > $2 ORDER BY name LIMIT $3";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(after).bind(i64::from(limit));
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn count_policies(&self, tenant: &str) -> Result<usize> {
        let query = sqlx::query_scalar("SELECT COUNT(*) FROM policies WHERE tenant = $1");
        let count: i64 = query.bind(tenant).fetch_one(&self.readers).await?;
        Ok(count.try_into()?)
    }
}
