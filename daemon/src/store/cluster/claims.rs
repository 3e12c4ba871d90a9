//! What nodes claim from one another: turns, and shares of tenants' quotas.

use anyhow::Result;
use sqlx::AnyConnection;

use super::Lock;
use crate::config::Shape;
use crate::id::Id;
use crate::store::Store;
use crate::store::outage::surely;

#[derive(Clone)]
pub struct ShareRow {
    pub token: Id,
    pub tenant: String,
    pub sandbox: Id,
    pub shape: Shape,
}

/// What a tenant has in use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub stored_bytes: u64,
}

/// Whether one more fits beside all the others.
type Admits<'a> = &'a (dyn Fn(&Tally) -> bool + Sync);

impl Store {
    /// False while another has it. Safe to repeat.
    pub async fn take_turn(&self, name: &str, token: Id) -> Result<bool> {
        let sql = "INSERT INTO turns VALUES ($1, $2, $3)
                   ON CONFLICT (name) DO UPDATE SET token = $3 WHERE turns.token = $3";
        let take = || async {
            let query = sqlx::query(sql).bind(name).bind(&self.node).bind(token.to_string());
            Ok(query.execute(&self.writer).await?.rows_affected() == 1)
        };
        surely(take).await
    }

    /// Gives back a turn or a share. Safe to repeat.
    pub async fn release_claim(&self, token: Id) -> Result<()> {
        let sql =
            "WITH turn AS (DELETE FROM turns WHERE token = $1) DELETE FROM shares WHERE token = $1";
        Ok(sqlx::query(sql).bind(token.to_string()).execute(&self.writer).await.map(drop)?)
    }

    /// Gives the others' tally if `admits` refuses it. Without `admits`, nothing is counted.
    pub async fn take_share(
        &self,
        row: &ShareRow,
        admits: Option<Admits<'_>>,
    ) -> Result<Option<Tally>> {
        let take = || async {
            let Some(admits) = admits else {
                return self
                    .add_share(&mut *self.writer.acquire().await?, row)
                    .await
                    .map(|()| None);
            };
            let mut tx = self.alone(Lock::Quota, &row.tenant).await?;
            let others = running(&mut tx, &row.tenant, &row.sandbox.to_string()).await?;
            if !admits(&others) {
                return Ok(Some(others));
            }
            self.add_share(&mut tx, row).await?;
            Ok(tx.commit().await.map(|()| None)?)
        };
        surely(take).await
    }

    /// At a start: this node's shares are now these.
    pub async fn reset_shares(&self, rows: &[ShareRow]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        sqlx::query("DELETE FROM shares WHERE node = $1")
            .bind(&self.node)
            .execute(&mut *tx)
            .await?;
        for row in rows {
            self.add_share(&mut tx, row).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn add_share(&self, db: &mut AnyConnection, row: &ShareRow) -> Result<()> {
        let sql = "INSERT INTO shares VALUES ($1, $2, $3, $4, $5, $6)
                   ON CONFLICT (token) DO UPDATE SET node = $3";
        let insert = sqlx::query(sql).bind(row.token.to_string()).bind(&row.tenant);
        let insert = insert.bind(&self.node).bind(row.sandbox.to_string());
        let insert = insert.bind(i64::from(row.shape.vcpus)).bind(i64::from(row.shape.memory_mib));
        Ok(insert.execute(db).await.map(drop)?)
    }

    /// As `save_charge`, unless that is an increase which `admits` refuses. It then gives the others' tally.
    pub async fn charge_if(
        &self,
        tenant: &str,
        object: Id,
        bytes: u64,
        admits: Admits<'_>,
    ) -> Result<Option<Tally>> {
        let (mut tx, id) = (self.alone(Lock::Quota, tenant).await?, object.to_string());
        let others =
            Tally { stored_bytes: stored(&mut tx, tenant, &id).await?, ..Tally::default() };
        let sql = match admits(&others) {
            true => {
                "INSERT INTO stored_objects VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET bytes = $3"
            }
            false => {
                "UPDATE stored_objects SET bytes = $3 WHERE id = $1 AND tenant = $2 AND bytes >= $3"
            }
        };
        let write = sqlx::query(sql).bind(&id).bind(tenant).bind(i64::try_from(bytes)?);
        let refused = write.execute(&mut *tx).await?.rows_affected() == 0;
        Ok(tx.commit().await.map(|()| refused.then_some(others))?)
    }

    pub async fn tally(&self, tenant: &str) -> Result<Tally> {
        let db = &mut *self.readers.acquire().await?;
        Ok(Tally { stored_bytes: stored(db, tenant, "").await?, ..running(db, tenant, "").await? })
    }

    pub async fn stored_bytes_by_tenant(&self) -> Result<Vec<(String, u64)>> {
        let sql = "SELECT tenant, CAST(SUM(bytes) AS BIGINT) FROM stored_objects GROUP BY tenant";
        let rows: Vec<(String, i64)> = sqlx::query_as(sql).fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(tenant, bytes)| (tenant, bytes.cast_unsigned())).collect())
    }
}

async fn running(db: &mut AnyConnection, tenant: &str, except: &str) -> Result<Tally> {
    let sql = "SELECT COUNT(*), CAST(COALESCE(SUM(vcpus), 0) AS BIGINT),
                      CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT)
               FROM (SELECT DISTINCT sandbox_id, vcpus, memory_mib FROM shares
                     WHERE tenant = $1 AND sandbox_id <> $2) AS others";
    let sums: (i64, i64, i64) = sqlx::query_as(sql).bind(tenant).bind(except).fetch_one(db).await?;
    let [sandboxes, vcpus, memory_mib] = <[i64; 3]>::from(sums).map(i64::cast_unsigned);
    Ok(Tally { sandboxes, vcpus, memory_mib, stored_bytes: 0 })
}

async fn stored(db: &mut AnyConnection, tenant: &str, except: &str) -> Result<u64> {
    let sql = "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM stored_objects
               WHERE tenant = $1 AND id <> $2";
    let bytes: i64 = sqlx::query_scalar(sql).bind(tenant).bind(except).fetch_one(db).await?;
    Ok(bytes.cast_unsigned())
}
