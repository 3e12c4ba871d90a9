//! The index of the bucket.

use std::collections::HashSet;

use anyhow::Result;
use futures::TryStreamExt;

use crate::snapshot::Manifest;
use crate::store::outage::surely;
use crate::store::{
    Lineage, SandboxRecord, SnapshotRecord, Store, TemplateRecord, decode, decode_all,
};

/// The names in `$1`, a JSON array.
const LISTED: &str = "(SELECT json_array_elements_text(CAST($1 AS JSON)))";

impl Store {
    pub async fn object_location(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT location FROM objects WHERE name = $1");
        Ok(query.bind(name).fetch_optional(&self.readers).await?)
    }

    pub async fn save_object(&self, name: &str, location: &str) -> Result<()> {
        let sql = "INSERT INTO objects VALUES ($1, $2, $3, now_ms()) ON CONFLICT (name)
                   DO UPDATE SET location = $2, node = $3, touched_at = now_ms()";
        let save = || async {
            let query = sqlx::query(sql).bind(name).bind(location).bind(&self.node);
            Ok(query.execute(&self.writer).await.map(drop)?)
        };
        surely(save).await
    }

    /// Those of `names` that are stored. None of them is collected for a while.
    pub async fn touch_objects(&self, names: &[String]) -> Result<HashSet<String>> {
        // In order, so that two nodes never wait for each other.
        let sql = format!(
            "UPDATE objects SET touched_at = now_ms() WHERE name IN
             (SELECT name FROM objects WHERE name IN {LISTED} ORDER BY name FOR UPDATE) RETURNING name"
        );
        surely(|| self.listed(&sql, names)).await
    }

    pub async fn stored_objects_among(&self, names: &[String]) -> Result<HashSet<String>> {
        self.listed(&format!("SELECT name FROM objects WHERE name IN {LISTED}"), names).await
    }

    pub async fn locations_among(&self, locations: &[String]) -> Result<HashSet<String>> {
        let sql = format!("SELECT location FROM objects WHERE location IN {LISTED}");
        self.listed(&sql, locations).await
    }

    async fn listed(&self, sql: &str, list: &[String]) -> Result<HashSet<String>> {
        let query = sqlx::query_scalar(sql).bind(serde_json::to_string(list)?);
        Ok(query.fetch_all(&self.writer).await?.into_iter().collect())
    }

    /// Drops the objects that nothing names, and that nobody has touched for this long. Whoever is
    /// about to name a blob touches it first.
    pub async fn forget_objects(&self, idle_ms: i64) -> Result<()> {
        let cutoff = sqlx::query_scalar::<_, i64>("SELECT now_ms() - $1").bind(idle_ms);
        let cutoff = cutoff.fetch_one(&self.readers).await?;
        for table in ["sandboxes", "runs", "templates", "uploads"] {
            let sql = format!(
                "DELETE FROM objects WHERE name LIKE '{table}/%' AND touched_at < $1
                 AND NOT EXISTS (SELECT 1 FROM {table} WHERE id = split_part(objects.name, '/', 2))"
            );
            sqlx::query(&sql).bind(cutoff).execute(&self.writer).await?;
        }
        let named: Vec<_> = self.named_blobs().await?.into_iter().collect();
        let sql = format!(
            "DELETE FROM objects WHERE name LIKE 'blobs/%' AND touched_at < $2
             AND NOT EXISTS (SELECT 1 FROM {LISTED} AS named (id) WHERE 'blobs/' || id = name)"
        );
        let delete = sqlx::query(&sql).bind(serde_json::to_string(&named)?).bind(cutoff);
        Ok(delete.execute(&self.writer).await.map(drop)?)
    }

    /// On all nodes.
    async fn named_blobs(&self) -> Result<HashSet<String>> {
        let sql = "SELECT 1, record FROM sandboxes WHERE ended_at IS NULL
                   UNION ALL SELECT 2, record FROM snapshots
                   UNION ALL SELECT 3, manifest FROM template_snapshots
                   UNION ALL SELECT 4, record FROM templates WHERE state = 'ready'";
        let (mut rows, mut ids) = (sqlx::query_as(sql).fetch(&self.readers), HashSet::new());
        while let Some((table, json)) = rows.try_next().await? {
            let manifest = match table {
                1_i32 => decode::<SandboxRecord>(json)?.origin,
                2 => Some(decode::<SnapshotRecord>(json)?.manifest),
                3 => Some(decode(json)?),
                _ => {
                    ids.extend(decode::<TemplateRecord>(json)?.root.map(|root| root.id));
                    None
                }
            };
            ids.extend(manifest.iter().flat_map(Manifest::blobs).map(|(_, blob)| blob.id.clone()));
        }
        Ok(ids)
    }

    /// A few that any node has made, this node's first.
    pub async fn shared_template_snapshots(
        &self,
        of: &Lineage,
        size: &str,
    ) -> Result<Vec<Manifest>> {
        let sql = "SELECT manifest FROM template_snapshots WHERE tenant = $1 AND lineage = $2
                   AND size = $3 ORDER BY node = $4 DESC LIMIT 3";
        let query = sqlx::query_scalar(sql).bind(&of.tenant).bind(&of.digest).bind(size);
        decode_all(query.bind(&self.node).fetch_all(&self.readers).await?)
    }
}
