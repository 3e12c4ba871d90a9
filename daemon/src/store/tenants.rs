//! Tenants, and the bytes that are charged to them.

use anyhow::Result;
use blastwall_protocol::rest::{Policy, Quota, TenantState};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{RECORD_VERSION, Store, decode_all};
use crate::id::Id;

/// All else that a tenant has goes with its sandboxes, or is its builds' and its runs'.
const OWNED: [&str; 6] =
    ["api_keys", "snapshots", "secrets", "policies", "idempotency_keys", "stored_objects"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantRecord {
    pub version: u32,
    /// Tells a repeated request from another one for the same name.
    pub id: Id,
    pub name: String,
    pub state: TenantState,
    pub quota: Quota,
    pub policy: Option<Policy>,
    pub default_policy: Option<Policy>,
    pub created_at: DateTime<Utc>,
    /// Lasting approvals from before this were given under another ceiling.
    pub policy_since: DateTime<Utc>,
    /// When its last suspension ended.
    pub active_since: DateTime<Utc>,
}

impl TenantRecord {
    /// With no limits.
    pub fn new(id: Id, name: String) -> Self {
        Self {
            version: RECORD_VERSION,
            id,
            name,
            state: TenantState::Active,
            quota: Quota::default(),
            policy: None,
            default_policy: None,
            created_at: Utc::now(),
            policy_since: DateTime::UNIX_EPOCH,
            active_since: DateTime::UNIX_EPOCH,
        }
    }
}

impl Store {
    pub async fn save_tenant(&self, record: &TenantRecord) -> Result<()> {
        let sql = "INSERT INTO tenants VALUES ($1, $2, $3)
                   ON CONFLICT (name) DO UPDATE SET record = $3";
        let query = sqlx::query(sql).bind(&record.name).bind(record.created_at.timestamp_millis());
        query.bind(serde_json::to_string(record)?).execute(&self.writer).await?;
        self.flush().await
    }

    /// Nodes that start together agree on one record.
    pub async fn add_default_tenant(&self) -> Result<()> {
        let record = TenantRecord::new(Id::generate(), super::DEFAULT_TENANT.into());
        let query = sqlx::query("INSERT INTO tenants VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        let query = query.bind(&record.name).bind(record.created_at.timestamp_millis());
        query.bind(serde_json::to_string(&record)?).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn all_tenants(&self) -> Result<Vec<TenantRecord>> {
        decode_all(sqlx::query_scalar("SELECT record FROM tenants").fetch_all(&self.readers).await?)
    }

    /// Some of the tenant's sandboxes, in any state.
    pub async fn some_sandboxes_of(&self, tenant: &str) -> Result<Vec<Id>> {
        let query = sqlx::query_scalar("SELECT id FROM sandboxes WHERE tenant = $1 LIMIT 500");
        let ids: Vec<String> = query.bind(tenant).fetch_all(&self.readers).await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }

    /// The name is free only once its rows are gone.
    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for table in OWNED {
            let sql = format!("DELETE FROM {table} WHERE tenant = $1");
            sqlx::query(&sql).bind(name).execute(&mut *tx).await?;
        }
        sqlx::query("DELETE FROM tenants WHERE name = $1").bind(name).execute(&mut *tx).await?;
        tx.commit().await?;
        self.flush().await
    }

    pub async fn save_charge(&self, tenant: &str, object: Id, bytes: u64) -> Result<()> {
        let sql = "INSERT INTO stored_objects VALUES ($1, $2, $3)
                   ON CONFLICT (id) DO UPDATE SET bytes = $3";
        let query = sqlx::query(sql).bind(object.to_string()).bind(tenant);
        query.bind(i64::try_from(bytes)?).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn delete_charge(&self, object: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM stored_objects WHERE id = $1");
        delete.bind(object.to_string()).execute(&self.writer).await?;
        Ok(())
    }

    /// Each one's tenant, object and bytes.
    pub async fn charges(&self) -> Result<Vec<(String, Id, u64)>> {
        let query = sqlx::query_as("SELECT tenant, id, bytes FROM stored_objects");
        let rows: Vec<(String, String, i64)> = query.fetch_all(&self.readers).await?;
        let parse = |(tenant, id, bytes): (String, String, i64)| -> Result<(String, Id, u64)> {
            Ok((tenant, id.parse()?, bytes.try_into()?))
        };
        rows.into_iter().map(parse).collect()
    }
}
