//! Secrets, whose values are sealed under the master key.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Store, decode_all};
use crate::id::Id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    pub name: String,
    pub sealed: String,
    pub hosts: Vec<String>,
    pub methods: Option<Vec<String>>,
    pub paths: Option<Vec<String>>,
    pub temporary: bool,
    pub revision: u32,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

impl Store {
    pub async fn save_secret(&self, record: &SecretRecord) -> Result<()> {
        let sql = "INSERT INTO secrets VALUES ($1, $2, $3, $4)
                   ON CONFLICT (tenant, name) DO UPDATE SET id = $1, record = $4";
        let query = sqlx::query(sql).bind(record.id.to_string()).bind(&record.tenant);
        query.bind(&record.name).bind(serde_json::to_string(record)?).execute(&self.writer).await?;
        self.flush().await
    }

    pub async fn delete_secret(&self, id: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM secrets WHERE id = $1").bind(id.to_string());
        delete.execute(&self.writer).await?;
        self.flush().await
    }

    pub async fn all_secrets(&self) -> Result<Vec<SecretRecord>> {
        decode_all(sqlx::query_scalar("SELECT record FROM secrets").fetch_all(&self.readers).await?)
    }
}
