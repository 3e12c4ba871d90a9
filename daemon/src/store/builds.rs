//! Tenants' templates: one record for each build, whatever has come of it.

use anyhow::Result;
use blastwall_protocol::rest::{BuildFailure, ImageConfig, TemplateSource, TemplateState};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Paging, Store, decode, decode_all};
use crate::id::Id;
use crate::metrics::label;
use crate::snapshot::{Blob, Commands};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    pub name: String,
    pub state: TemplateState,
    pub source: TemplateSource,
    pub reference: Option<String>,
    pub image_digest: Option<String>,
    /// Holds nothing of Blastwall's, so it outlasts upgrades.
    pub root: Option<Blob>,
    pub config: ImageConfig,
    pub commands: Commands,
    pub created_at: DateTime<Utc>,
    pub finished_at: Option<DateTime<Utc>>,
    pub failure: Option<BuildFailure>,
}

impl Store {
    /// Saves all of the records, in order, or none.
    pub async fn save_templates(&self, records: &[&TemplateRecord]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for record in records {
            sqlx::query(
                "INSERT INTO templates VALUES ($1, $2, $3, $4, $5, $6)
                 ON CONFLICT (id) DO UPDATE SET state = $5, record = $6",
            )
            .bind(record.id.to_string())
            .bind(&record.tenant)
            .bind(&self.node)
            .bind(&record.name)
            .bind(label(record.state))
            .bind(serde_json::to_string(record)?)
            .execute(&mut *tx)
            .await?;
        }
        tx.commit().await?;
        self.flush().await
    }

    pub async fn delete_template(&self, id: Id) -> Result<()> {
        let delete = sqlx::query("DELETE FROM templates WHERE id = $1").bind(id.to_string());
        delete.execute(&self.writer).await?;
        self.flush().await
    }

    /// The one with this id, or all with this name. Newest first.
    pub async fn templates_called(
        &self,
        tenant: &str,
        reference: &str,
    ) -> Result<Vec<TemplateRecord>> {
        let column = if reference.parse::<Id>().is_ok() { "id" } else { "name" };
        let sql = format!(
            "SELECT record FROM templates WHERE tenant = $1 AND {column} = $2 ORDER BY id DESC"
        );
        let query = sqlx::query_scalar(&sql).bind(tenant).bind(reference);
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn ready_template(&self, tenant: &str, name: &str) -> Result<Option<TemplateRecord>> {
        let sql =
            "SELECT record FROM templates WHERE tenant = $1 AND name = $2 AND state = 'ready'";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(name);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    pub async fn count_ready_templates(&self, tenant: &str) -> Result<usize> {
        let sql = "SELECT COUNT(*) FROM templates WHERE tenant = $1 AND state = 'ready'";
        let count: i64 = sqlx::query_scalar(sql).bind(tenant).fetch_one(&self.readers).await?;
        Ok(count.try_into()?)
    }

    /// Without `all`, those that are ready or pending.
    pub async fn templates(
        &self,
        tenant: &str,
        all: bool,
        paging: Paging,
    ) -> Result<Vec<TemplateRecord>> {
        let sql = "SELECT record FROM templates WHERE tenant = $1 AND id < $2
                   AND ($3 = 1 OR state NOT IN ('failed', 'replaced')) ORDER BY id DESC LIMIT $4";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(paging.bound());
        let query = query.bind(i64::from(all)).bind(i64::from(paging.limit));
        decode_all(query.fetch_all(&self.readers).await?)
    }

    /// Newest first.
    pub async fn templates_on_node(&self, states: &[TemplateState]) -> Result<Vec<TemplateRecord>> {
        let states: Vec<_> = states.iter().map(|state| format!("'{}'", label(*state))).collect();
        let sql = format!(
            "SELECT record FROM templates WHERE node = $1 AND state IN ({}) ORDER BY id DESC",
            states.join(", ")
        );
        decode_all(sqlx::query_scalar(&sql).bind(&self.node).fetch_all(&self.readers).await?)
    }

    /// The blobs that stored templates need, even where no snapshot of theirs is left.
    pub async fn template_roots(&self) -> Result<Vec<Blob>> {
        let ready = self.templates_on_node(&[TemplateState::Ready]).await?;
        Ok(ready.into_iter().filter_map(|record| record.root).collect())
    }
}
