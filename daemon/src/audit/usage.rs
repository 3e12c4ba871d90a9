//! Feeds the meter, stores its counts, and answers for any period.

use anyhow::Result;
use blastwall_protocol::rest::{Page, TenantUsage};
use chrono::{DateTime, Utc};

use super::Audit;
use super::meter::{HOUR_MS, now_ms};
use crate::store::{SandboxRecord, UsageFilter, UsageRow, Used};

pub(super) type StorageGauge = Box<dyn Fn() -> Vec<(String, u64)> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Hour,
    Day,
    Total,
}

pub struct UsageQuery {
    pub tenant: Option<String>,
    pub chain: Option<String>,
    /// Both are moved outward to a whole hour.
    pub since: DateTime<Utc>,
    pub until: DateTime<Utc>,
    pub period: Period,
    /// The tenant and slot that the last page ended with.
    pub after: Option<(String, i64)>,
    pub limit: u32,
}

impl Audit {
    /// Call it whenever a sandbox's record changes. It runs for as long as that names a machine.
    pub fn meter(&self, record: &SandboxRecord) {
        let shape = record.machine.as_ref().map(|_| record.shape);
        let account = self.account(&record.tenant);
        let mut meter = self.meter.lock();
        match shape {
            _ if meter.runs(record.id) == shape => return,
            Some(shape) => meter.start(record.id, account, shape, now_ms()),
            None => meter.stop(record.id, now_ms()),
        }
        self.wake.notify_one();
    }

    /// For a sandbox that ran on while no daemon did.
    pub fn meter_adopted(&self, record: &SandboxRecord) {
        let (account, created) = (self.account(&record.tenant), record.created_at);
        self.meter.lock().adopt(record.id, account, record.shape, created.timestamp_millis());
    }

    pub fn count(&self, tenant: &str, used: Used) {
        let account = self.account(tenant);
        self.meter.lock().add(account, used, now_ms());
    }

    /// `held` gives each tenant's stored bytes, and is asked every few seconds.
    pub fn meter_storage(&self, held: impl Fn() -> Vec<(String, u64)> + Send + Sync + 'static) {
        self.storage.set(Box::new(held)).ok();
    }

    pub(super) fn sample_storage(&self) {
        let Some(held) = self.storage.get() else { return };
        let held = held().iter().map(|(tenant, bytes)| (self.account(tenant), *bytes)).collect();
        self.meter.lock().held(held, now_ms());
    }

    pub(super) async fn write_usage(&self) -> Result<()> {
        let now = now_ms();
        let Some(hours) = self.meter.lock().take(now) else { return Ok(()) };
        self.store.add_usage(&hours, now).await.inspect_err(|_| self.meter.lock().give_back(hours))
    }

    /// Sandboxes that still run are counted up to now. A period with no use has no item.
    pub async fn usage(&self, query: UsageQuery) -> Result<Page<TenantUsage>> {
        self.sample_storage();
        self.meter.lock().make_due();
        self.write_now().await;
        let hour_of = |time: DateTime<Utc>, up| (time.timestamp_millis().max(0) + up) / HOUR_MS;
        let hours = hour_of(query.since, 0)..hour_of(query.until, HOUR_MS - 1);
        let span = match query.period {
            Period::Hour => 1,
            Period::Day => 24,
            Period::Total => hours.end.max(1),
        };
        let filter = UsageFilter {
            tenant: query.tenant,
            chain: query.chain,
            hours: hours.clone(),
            span,
            after: query.after.unwrap_or_default(),
            limit: query.limit + 1,
        };
        let mut rows = self.store.usage(&filter).await?;
        let has_more = rows.len() > query.limit as usize;
        rows.truncate(query.limit as usize);
        let last = rows.last().filter(|_| has_more);
        let next_cursor = last.map(|row| format!("{}.{}", row.slot, row.tenant));
        let time = |hour: i64| {
            DateTime::from_timestamp_millis(hour.max(hours.start).min(hours.end) * HOUR_MS)
        };
        let items = rows.into_iter().map(|UsageRow { tenant, slot, used }| TenantUsage {
            tenant,
            start: time(slot * span).unwrap_or(query.since),
            end: time((slot + 1) * span).unwrap_or(query.until),
            vcpu_seconds: used.vcpu_ms as f64 / 1000.0,
            memory_mib_seconds: used.memory_mib_ms as f64 / 1000.0,
            storage_mib_seconds: used.storage_mib_ms as f64 / 1000.0,
            sent_bytes: used.sent_bytes as u64,
            received_bytes: used.received_bytes as u64,
            sandboxes_started: used.sandboxes_started as u64,
        });
        Ok(Page { items: items.collect(), next_cursor })
    }
}
