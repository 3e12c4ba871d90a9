//! What each tenant has used, hour by hour.

use std::collections::HashMap;

use anyhow::Result;

use super::Store;

/// One tenant, as against others that have had its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    pub tenant: String,
    pub chain: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, sqlx::FromRow)]
pub struct Used {
    pub vcpu_ms: i64,
    pub memory_mib_ms: i64,
    pub storage_mib_ms: i64,
    pub sent_bytes: i64,
    pub received_bytes: i64,
    pub sandboxes_started: i64,
}

/// By account, and by hour since the Unix epoch.
pub type UsedHours = HashMap<(Account, i64), Used>;

#[derive(Clone, Debug, Default)]
pub struct UsageFilter {
    pub tenant: Option<String>,
    pub chain: Option<String>,
    pub hours: std::ops::Range<i64>,
    /// So many hours are summed in each row, whose `slot` is their number divided by this.
    pub span: i64,
    /// A row's tenant and slot.
    pub after: (String, i64),
    pub limit: u32,
}

#[derive(sqlx::FromRow)]
pub struct UsageRow {
    pub tenant: String,
    pub slot: i64,
    #[sqlx(flatten)]
    pub used: Used,
}

const AMOUNTS: [&str; 6] = [
    "vcpu_ms",
    "memory_mib_ms",
    "storage_mib_ms",
    "sent_bytes",
    "received_bytes",
    "sandboxes_started",
];

impl std::ops::AddAssign for Used {
    fn add_assign(&mut self, more: Self) {
        self.vcpu_ms += more.vcpu_ms;
        self.memory_mib_ms += more.memory_mib_ms;
        self.storage_mib_ms += more.storage_mib_ms;
        self.sent_bytes += more.sent_bytes;
        self.received_bytes += more.received_bytes;
        self.sandboxes_started += more.sandboxes_started;
    }
}

impl Store {
    /// Also records, in the same write, that running time is now counted up to `until_ms`.
    pub async fn add_usage(&self, hours: &UsedHours, until_ms: i64) -> Result<()> {
        let sums = AMOUNTS.map(|name| format!("{name} = usage_hours.{name} + excluded.{name}"));
        let sql = format!(
            "INSERT INTO usage_hours VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (tenant, hour, chain) DO UPDATE SET {}",
            sums.join(", ")
        );
        // In order, so that two nodes never wait for each other.
        let mut hours = Vec::from_iter(hours);
        hours.sort_by_key(|((account, hour), _)| (&account.tenant, *hour, &account.chain));
        let mut tx = self.writer.begin().await?;
        for ((account, hour), used) in hours {
            let add = sqlx::query(&sql).bind(&account.tenant).bind(&account.chain).bind(hour);
            let add = add.bind(used.vcpu_ms).bind(used.memory_mib_ms).bind(used.storage_mib_ms);
            let add = add.bind(used.sent_bytes).bind(used.received_bytes);
            add.bind(used.sandboxes_started).execute(&mut *tx).await?;
        }
        let mark = sqlx::query(
            "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2",
        );
        mark.bind(self.usage_mark()).bind(until_ms.to_string()).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    pub async fn metered_until_ms(&self) -> Result<Option<i64>> {
        let mark = self.setting_if_any(&self.usage_mark()).await?;
        Ok(mark.and_then(|mark| mark.parse().ok()))
    }

    fn usage_mark(&self) -> String {
        format!("metered_until_ms.1 {}", self.node)
    }

    /// By tenant, then by time.
    pub async fn usage(&self, filter: &UsageFilter) -> Result<Vec<UsageRow>> {
        let sums = AMOUNTS.map(|name| format!("CAST(SUM({name}) AS BIGINT) AS {name}")).join(", ");
        let whose = if filter.tenant.is_some() { "tenant = $7" } else { "tenant >= $7" };
        let sql = format!(
            "SELECT tenant, hour / $1 AS slot, {sums} FROM usage_hours
             WHERE hour >= $2 AND hour < $3 AND (tenant, hour / $1) > ($4, $5)
             AND chain = COALESCE($6, chain) AND {whose}
             GROUP BY tenant, slot ORDER BY tenant, slot LIMIT $8"
        );
        let query = sqlx::query_as(&sql).bind(filter.span);
        let query = query.bind(filter.hours.start).bind(filter.hours.end);
        let query = query.bind(&filter.after.0).bind(filter.after.1).bind(&filter.chain);
        let query = query.bind(filter.tenant.as_ref().unwrap_or(&filter.after.0));
        Ok(query.bind(i64::from(filter.limit)).fetch_all(&self.readers).await?)
    }

    pub async fn forget_usage_before(&self, hour: i64) -> Result<()> {
        let delete = sqlx::query("DELETE FROM usage_hours WHERE hour < $1");
        delete.bind(hour).execute(&self.writer).await?;
        Ok(())
    }
}
