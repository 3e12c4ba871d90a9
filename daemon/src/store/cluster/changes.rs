//! The list of changed rows that triggers keep, and the rows that it names.

use anyhow::Result;
use serde::de::DeserializeOwned;

use crate::store::{KeyRecord, SecretRecord, Store, TenantRecord, decode};

const PAGE: i64 = 500;

#[derive(Debug, sqlx::FromRow)]
pub struct Change {
    pub serial: i64,
    /// The table.
    pub kind: String,
    pub tenant: String,
    pub name: String,
    /// The only node that it concerns, if there is one.
    pub node: Option<String>,
}

impl Store {
    pub async fn last_change(&self) -> Result<i64> {
        let query = sqlx::query_scalar("SELECT COALESCE(MAX(serial), 0) FROM changes");
        Ok(query.fetch_one(&self.readers).await?)
    }

    /// The next few, oldest first, and whether those are all.
    pub async fn changes_after(&self, serial: i64) -> Result<(Vec<Change>, bool)> {
        let query =
            sqlx::query_as("SELECT * FROM changes WHERE serial > $1 ORDER BY serial LIMIT $2");
        let changes = query.bind(serial).bind(PAGE).fetch_all(&self.readers).await?;
        let are_all = changes.len() < PAGE as usize;
        Ok((changes, are_all))
    }

    pub async fn changed_tenant(&self, change: &Change) -> Result<Option<TenantRecord>> {
        self.changed("tenants WHERE name = $1 AND name = $2", change).await
    }

    pub async fn changed_key(&self, change: &Change) -> Result<Option<KeyRecord>> {
        self.changed("api_keys WHERE tenant = $1 AND id = $2", change).await
    }

    pub async fn changed_secret(&self, change: &Change) -> Result<Option<SecretRecord>> {
        self.changed("secrets WHERE tenant = $1 AND name = $2", change).await
    }

    async fn changed<T: DeserializeOwned>(&self, from: &str, change: &Change) -> Result<Option<T>> {
        let sql = format!("SELECT record FROM {from}");
        let query = sqlx::query_scalar(&sql).bind(&change.tenant).bind(&change.name);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }
}
