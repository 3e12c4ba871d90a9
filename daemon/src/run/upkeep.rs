//! Deletes runs: when asked, when they expire, and with their tenant.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::RunReason;

use super::failure::Failure;
use super::{Runs, remove_tree};
use crate::id::Id;
use crate::sandbox::{Caller, Error};
use crate::store::{Owned, Paging, RunFilter, RunRecord};

const LONGEST_INTERVAL_SECONDS: u64 = 60;

impl Runs {
    /// The record goes last, so that a crash leaves something to try again from.
    pub(super) async fn remove(&self, record: &RunRecord) -> Result<()> {
        for name in &record.run.snapshots {
            match self.service.delete_snapshot(&Caller::admin(&record.tenant), name).await {
                // One that somebody has protected is theirs now.
                Ok(()) | Err(Error::SnapshotNotFound(_) | Error::SnapshotProtected) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.discard(record.id).await
    }

    pub(super) async fn discard(&self, id: Id) -> Result<()> {
        self.service.release_storage(id).await?;
        self.service.store.delete_run(id).await?;
        self.live.lock().remove(&id);
        remove_tree(self.directory(id)).await
    }

    /// Removes the directories of runs that a crash left half made or half deleted, or that another node has.
    pub(super) async fn reclaim(&self) -> Result<()> {
        for entry in std::fs::read_dir(&self.dir)? {
            let id = entry?.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(id) = id else { continue };
            if !self.service.store.run_exists(id).await? {
                self.discard(id).await?;
            } else if !self.service.store.is_own(Owned::Run, id).await? {
                remove_tree(self.directory(id)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn keep_up(self: Arc<Self>) {
        let config = &self.service.config.runs;
        let shortest = config.retention_seconds.min(config.cache_idle_seconds);
        let interval = Duration::from_secs(shortest.min(LONGEST_INTERVAL_SECONDS));
        loop {
            if let Err(error) = self.expire().await {
                tracing::warn!("cannot delete old runs: {error:#}");
            }
            if self.closing.run_until_cancelled(tokio::time::sleep(interval)).await.is_none() {
                return;
            }
        }
    }

    async fn expire(&self) -> Result<()> {
        self.trim_cache(None).await?;
        while !self.closing.is_cancelled() {
            let records = self.service.store.expired_runs().await?;
            if records.is_empty() {
                break;
            }
            for record in &records {
                self.remove(record).await?;
            }
        }
        Ok(())
    }

    /// Stops and removes all that the tenant has here.
    pub async fn forget_tenant(&self, tenant: &str) -> Result<()> {
        let jobs = {
            let _admitted = self.service.turn_for("runs", tenant).await;
            self.select(|job| job.tenant == tenant)
        };
        for job in &jobs {
            job.stop(*Failure::user(RunReason::Cancelled, "its tenant is being deleted").0).await;
        }
        for job in &jobs {
            let ended = self.closing.run_until_cancelled(job.ended.cancelled()).await;
            ended.ok_or(Error::ShuttingDown)?;
        }
        let store = &self.service.store;
        for entry in store.warm_entries(Some(tenant)).await? {
            self.evict(&entry).await?;
        }
        loop {
            let paging = Paging { limit: 100, before: None };
            let (records, more) = store.runs(tenant, &RunFilter::default(), paging).await?;
            for record in &records {
                self.remove(record).await?;
            }
            if !more {
                return Ok(());
            }
        }
    }
}
