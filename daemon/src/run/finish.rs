//! The one way that a run ends, whatever ended it. Safe to repeat: until the last write the record
//! is unfinished, and the next daemon comes back here.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Receipt, RunEvent, RunState, StepState};
use chrono::Utc;
use serde_json::json;

use super::failure::state_after;
use super::job::Job;
use super::{RECEIPTS, SCRATCH, remove_tree};
use crate::metrics::label;
use crate::store::{Owned, RunRecord};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

impl Job {
    pub async fn finish(&self) {
        self.making.close();
        self.making.wait().await;
        for attempt in 0..ATTEMPTS {
            let Err(error) = self.clean_up().await else { break };
            tracing::warn!(run = %self.id, "cannot clean up after a run: {error:#}");
            tokio::time::sleep(FIRST_PAUSE * (1 << attempt)).await;
        }
        self.runs.queue.leave(&self.tenant, self.id);
        // Before its end is shown, so that whoever sees that can get its files from any node.
        let push = || self.service.push_files(Owned::Run, self.id, self.dir.clone());
        let pushed = tokio::select! {
            biased;
            pushed = self.service.outlast(push) => pushed,
            () = self.runs.closing.cancelled() => return,
        };
        let retention = Duration::from_secs(self.service.config.runs.retention_seconds);
        let mut cut_short = Vec::new();
        let stored = self.update(|record| cut_short = close(record, retention)).await;
        cut_short.iter().for_each(|event| _ = self.log.write(event));
        let run = self.read(|record| record.run.clone());
        let detail = json!({"state": run.state, "result": run.result, "trusted": run.trusted});
        self.service.audit.note(&self.tenant, "run.ended", &run.id, detail);
        tracing::info!(run = run.id, state = label(run.state), "run ended");
        match stored {
            Ok(()) => _ = self.runs.live.lock().remove(&self.id),
            // Clients are answered from memory until the next daemon has stored it.
            Err(error) => tracing::error!(run = run.id, "cannot store a run's end: {error:#}"),
        }
        self.log.close();
        if pushed.is_err() || !cut_short.is_empty() {
            self.service.push_files_later(Owned::Run, self.id, self.dir.clone());
        }
        self.ended.cancel();
    }

    async fn clean_up(&self) -> Result<()> {
        self.destroy(None).await?;
        self.sort_snapshots().await?;
        remove_tree(self.dir.join(SCRATCH)).await?;
        let artifacts: u64 = self.read(|it| it.artifacts.iter().map(|it| it.size_bytes).sum());
        // The artifacts were within the quota. A log is kept even if it is not.
        for bytes in [artifacts + self.log.bytes(), artifacts] {
            if self.service.charge_storage(&self.tenant, self.id, bytes).await.is_ok() {
                break;
            }
        }
        let (json, dir) = (serde_json::to_vec(&self.receipts().await)?, self.dir.clone());
        let write = move || {
            let partial = dir.join("receipts.partial");
            let mut file = std::fs::File::create(&partial)?;
            file.write_all(&json).and_then(|()| file.sync_data())?;
            std::fs::rename(partial, dir.join(RECEIPTS))
        };
        tokio::task::spawn_blocking(write).await?.context("cannot keep the receipts")
    }

    /// Finds them by their sandboxes, so that none is missed that a crash left unrecorded.
    async fn sort_snapshots(&self) -> Result<()> {
        let (store, mut kept) = (&self.service.store, Vec::new());
        let cached = store.warm_entries(Some(&self.tenant)).await?;
        for sandbox in self.read(|record| record.run.sandbox_ids.clone()) {
            for snapshot in store.snapshots_of(&self.tenant, &sandbox).await? {
                let id = snapshot.id.to_string();
                if let Some(name) = snapshot.name {
                    kept.push(name);
                } else if !cached.iter().any(|entry| entry.snapshot_id == id) {
                    self.service.delete_snapshot(&self.janitor(), &id).await?;
                }
            }
        }
        self.edit(|record| record.run.snapshots = kept);
        Ok(())
    }

    /// Of the sandboxes whose records are still kept.
    pub async fn receipts(&self) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        for sandbox in self.read(|record| record.run.sandbox_ids.clone()) {
            receipts.extend(self.service.receipt(&self.janitor(), &sandbox).await);
        }
        receipts
    }
}

/// Gives the events of the steps that had not ended.
fn close(record: &mut RunRecord, retention: Duration) -> Vec<RunEvent> {
    let (run, now) = (&mut record.run, Utc::now());
    run.state = record.ending.as_ref().map_or(RunState::Errored, state_after);
    run.result = record.ending.clone();
    (run.ended_at, run.expires_at) = (Some(now), Some(now + retention));
    let mut events = Vec::new();
    for step in &mut run.steps {
        step.state = match step.state {
            StepState::Pending => StepState::Skipped,
            StepState::Running => StepState::Cancelled,
            _ => continue,
        };
        events.push(RunEvent::StepEnded { step: Box::new(step.clone()) });
    }
    events
}
