//! A tenant's cached steps: internal snapshots, labelled with their key and their last use.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use blastwall_protocol::rest::{CreateSnapshot, UpdateSnapshot};
use chrono::{DateTime, TimeDelta, Utc};

use crate::build::Job;
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Result, Service};
use crate::store::{STEP_LABEL, SnapshotRecord};

const USED_LABEL: &str = "blastwall.used";

/// Recording a use costs a flush, so it is recorded no more exactly than this.
const USE_PRECISION: TimeDelta = TimeDelta::minutes(10);

/// The snapshots that one build may start from, by key.
pub struct Cache<'a> {
    job: &'a Job,
    snapshots: HashMap<String, String>,
}

impl<'a> Cache<'a> {
    pub fn empty(job: &'a Job) -> Self {
        Self { job, snapshots: HashMap::new() }
    }

    /// Finds those of `keys` that are cached, and counts them as used.
    pub async fn load(&mut self, mut keys: HashSet<&str>) -> Result<()> {
        let Job { service, caller, .. } = self.job;
        for record in service.store.cached_steps(&caller.tenant).await?.into_iter().rev() {
            let (key, id) = (&record.labels[STEP_LABEL], record.id.to_string());
            if !keys.remove(key.as_str()) {
                continue;
            }
            let found = if Utc::now() - used_at(&record) > USE_PRECISION {
                let change = UpdateSnapshot { labels: Some(labels(key)), ..Default::default() };
                service.update_snapshot(caller, &id, change).await
            } else {
                service.inspect_snapshot(caller, &id).await
            };
            // An agent that boots from a used disk cannot tell its own files from the steps'.
            if found.is_ok_and(|snapshot| snapshot.boot_reason.is_none()) {
                self.snapshots.insert(key.clone(), id);
            }
        }
        Ok(())
    }

    pub fn snapshot(&self, key: &str) -> Option<String> {
        self.snapshots.get(key).cloned()
    }

    pub fn forget(&mut self, key: &str) {
        self.snapshots.remove(key);
    }

    /// A build goes on without it, as when the tenant has no storage left.
    pub async fn store(&mut self, key: &str, sandbox: &str) {
        let request = CreateSnapshot { labels: labels(key), ..Default::default() };
        match self.job.service.snapshot(&self.job.caller, sandbox, request, None).await {
            Ok(snapshot) => drop(self.snapshots.insert(key.into(), snapshot.id)),
            Err(Error::Internal(error)) => {
                tracing::warn!(build = %self.job.id, "cannot cache a step: {error:#}");
                self.job.step("the step is not cached: its snapshot failed");
            }
            Err(error) => self.job.step(format!("the step is not cached: {error}")),
        }
    }
}

fn labels(key: &str) -> BTreeMap<String, String> {
    [(STEP_LABEL.into(), key.into()), (USED_LABEL.into(), Utc::now().to_rfc3339())].into()
}

fn used_at(record: &SnapshotRecord) -> DateTime<Utc> {
    record.labels.get(USED_LABEL).and_then(|time| time.parse().ok()).unwrap_or(record.created_at)
}

/// For the tenants that build nothing, whose steps no build would evict.
pub async fn evict_idle_steps(service: &Arc<Service>) -> Result<()> {
    for tenant in service.store.tenants_with_cached_steps().await? {
        evict(service, &Caller::admin(&tenant).for_work(Id::generate())).await?;
    }
    Ok(())
}

pub async fn evict(service: &Arc<Service>, caller: &Caller) -> Result<()> {
    let records = service.store.cached_steps(&caller.tenant).await?;
    let entries = records.iter().map(|record| Entry {
        id: record.id,
        key: &record.labels[STEP_LABEL],
        used_at: used_at(record),
        bytes: service.machines.blobs.space(&record.manifest),
    });
    let entries: Vec<_> = entries.collect();
    // The tenant cannot delete these, so they leave half of its room for what it can.
    let held: u64 = entries.iter().map(|entry| entry.bytes).sum();
    let left = service.storage_left(&caller.tenant).await?.unwrap_or(u64::MAX);
    let most_bytes = limits::CACHED_STEP_BYTES.min(left.saturating_add(held) / 2);
    for id in surplus(entries, most_bytes, Utc::now()) {
        match service.delete_snapshot(caller, &id.to_string()).await {
            Ok(()) | Err(Error::SnapshotNotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct Entry<'a> {
    id: Id,
    key: &'a str,
    used_at: DateTime<Utc>,
    bytes: u64,
}

/// Those that a newer one has replaced, those left unused too long, and the least recently used
/// that do not fit.
fn surplus(mut entries: Vec<Entry>, most_bytes: u64, now: DateTime<Utc>) -> Vec<Id> {
    let mut newest = HashMap::new();
    for entry in &entries {
        let id = newest.entry(entry.key).or_insert(entry.id);
        *id = entry.id.max(*id);
    }
    entries.sort_by_key(|entry| std::cmp::Reverse((entry.used_at, entry.id)));
    let (mut count, mut bytes) = (0, 0);
    entries.retain(|entry| {
        let stays = newest[entry.key] == entry.id
            && now - entry.used_at <= TimeDelta::days(limits::CACHED_STEP_IDLE_DAYS)
            && count < limits::CACHED_STEPS
            && bytes + entry.bytes <= most_bytes;
        if stays {
            (count, bytes) = (count + 1, bytes + entry.bytes);
        }
        !stays
    });
    entries.into_iter().map(|entry| entry.id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_replaced_the_idle_and_the_least_recently_used_go() {
        let (now, mut last) = (Utc::now(), None);
        let table = [("idle", 8), ("twice", 0), ("older", 2), ("newer", 1), ("twice", 0)];
        let entries = table.map(|(key, days)| {
            let id = Id::after(last);
            last = Some(id);
            Entry { id, key, used_at: now - TimeDelta::days(days), bytes: 10 }
        });
        let ids = entries.each_ref().map(|entry| entry.id);
        assert_eq!(surplus(entries.into(), 25, now), [ids[1], ids[2], ids[0]]);
    }
}
