//! Templates' snapshots. A built-in template's belong to the default tenant.

use anyhow::Result;

use super::{Store, decode, decode_all};
use crate::snapshot::Manifest;

/// Names the snapshots of one template.
pub struct Lineage {
    pub tenant: String,
    /// The template's id.
    pub template: String,
    /// Of all that its snapshots have in common.
    pub digest: String,
}

impl Store {
    /// Any of the tenant's with that lineage, so that a rebuild which changes nothing boots nothing.
    pub async fn template_snapshot(&self, of: &Lineage, size: &str) -> Result<Option<Manifest>> {
        let sql = "SELECT manifest FROM template_snapshots WHERE tenant = $1 AND node = $2 AND lineage = $3 AND size = $4
                   ORDER BY template = $5 DESC LIMIT 1";
        let query = sqlx::query_scalar(sql).bind(&of.tenant).bind(&self.node).bind(&of.digest);
        let query = query.bind(size).bind(&of.template);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    pub async fn template_snapshots(&self, of: &Lineage) -> Result<Vec<Manifest>> {
        let sql = "SELECT manifest FROM template_snapshots WHERE tenant = $1 AND node = $2 AND template = $3";
        let query = sqlx::query_scalar(sql).bind(&of.tenant).bind(&self.node).bind(&of.template);
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn save_template_snapshot(
        &self,
        of: &Lineage,
        size: &str,
        manifest: &Manifest,
    ) -> Result<()> {
        let saved = sqlx::query(
            "INSERT INTO template_snapshots VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (tenant, node, template, size) DO UPDATE SET lineage = $5, manifest = $6
             WHERE template_snapshots.lineage <> $5 OR template_snapshots.manifest <> $6",
        )
        .bind(&of.tenant)
        .bind(&self.node)
        .bind(&of.template)
        .bind(size)
        .bind(&of.digest)
        .bind(serde_json::to_string(manifest)?)
        .execute(&self.writer)
        .await?;
        if saved.rows_affected() > 0 { self.flush().await } else { Ok(()) }
    }

    /// Forgets the template's snapshots, but for those of the lineage `kept`.
    pub async fn forget_template_snapshots(&self, template: &str, kept: &str) -> Result<()> {
        let sql =
            "DELETE FROM template_snapshots WHERE node = $1 AND template = $2 AND lineage <> $3";
        sqlx::query(sql).bind(&self.node).bind(template).bind(kept).execute(&self.writer).await?;
        Ok(())
    }

    /// The ids of the templates that have snapshots here.
    pub async fn snapshotted_templates(&self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT template FROM template_snapshots WHERE node = $1";
        Ok(sqlx::query_scalar(sql).bind(&self.node).fetch_all(&self.readers).await?)
    }

    /// Every manifest that something stored depends on. See also `template_roots`.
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
