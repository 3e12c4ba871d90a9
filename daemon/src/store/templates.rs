//! Templates' snapshots.

use anyhow::Result;

use super::{DEFAULT_TENANT, Store, decode, decode_all};
use crate::snapshot::Manifest;

impl Store {
    pub async fn template_snapshot(&self, template: &str, size: &str) -> Result<Option<Manifest>> {
        let sql = "SELECT manifest FROM template_snapshots WHERE tenant = $1 AND node = $2 AND template = $3 AND size = $4";
        let query =
            sqlx::query_scalar(sql).bind(DEFAULT_TENANT).bind(&self.node).bind(template).bind(size);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    pub async fn save_template_snapshot(
        &self,
        size: &str,
        lineage: &str,
        manifest: &Manifest,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO template_snapshots VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (tenant, node, template, size) DO UPDATE SET lineage = $5, manifest = $6",
        )
        .bind(DEFAULT_TENANT)
        .bind(&self.node)
        .bind(&manifest.template.name)
        .bind(size)
        .bind(lineage)
        .bind(serde_json::to_string(manifest)?)
        .execute(&self.writer)
        .await?;
        self.flush().await
    }

    /// Forgets the template's snapshots of every other lineage.
    pub async fn forget_template_snapshots(&self, template: &str, lineage: &str) -> Result<()> {
        let sql = "DELETE FROM template_snapshots WHERE tenant = $1 AND node = $2 AND template = $3 AND lineage <> $4";
        let query =
            sqlx::query(sql).bind(DEFAULT_TENANT).bind(&self.node).bind(template).bind(lineage);
        query.execute(&self.writer).await?;
        Ok(())
    }

    /// Every manifest that something stored depends on.
    pub async fn manifests(&self) -> Result<Vec<Manifest>> {
        let query = sqlx::query_scalar("SELECT manifest FROM template_snapshots WHERE node = $1");
        let mut manifests = decode_all(query.bind(&self.node).fetch_all(&self.readers).await?)?;
        manifests
            .extend(self.live_sandboxes().await?.into_iter().filter_map(|sandbox| sandbox.origin));
        manifests
            .extend(self.snapshots_on_node().await?.into_iter().map(|snapshot| snapshot.manifest));
        Ok(manifests)
    }
}
