//! What clients can ask about a run, or do to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use blastwall_protocol::rest::{Page, Run, RunArtifact, RunEvent, RunReason, RunReceipt};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::failure::Failure;
use super::job::Job;
use super::{ARTIFACTS, Error, LOG, RECEIPTS, Result, Runs};
use crate::limits;
use crate::logbook::Logbook;
use crate::sandbox::{self, Caller, Scope, check, excerpt};
use crate::store::{Owned, Paging, RunFilter, RunRecord};

const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

impl Runs {
    /// With its job, unless it has ended. Another tenant's run does not exist.
    async fn find(&self, caller: &Caller, id: &str) -> Result<(RunRecord, Option<Arc<Job>>)> {
        may_read(caller)?;
        let missing = || Error::NotFound(excerpt(id));
        let id = id.parse().map_err(|_| missing())?;
        let live = || self.live.lock().get(&id).filter(|job| job.tenant == caller.tenant).cloned();
        if let Some(job) = live() {
            return Ok((job.read(RunRecord::clone), Some(job)));
        }
        let record = self.service.store.run(&caller.tenant, id).await?.ok_or_else(missing)?;
        if record.run.result.is_some() {
            return Ok((record, None));
        }
        // A list can show a new run in the moment between its being stored and launched.
        let _launched = self.service.turn_for("runs", &caller.tenant).await;
        match (live(), &self.service.cluster) {
            // It has just left this node, or has just been given to it.
            (None, Some(cluster)) => {
                cluster.runs_given.notify_one();
                Err(sandbox::Error::Moved.into())
            }
            (job, _) => Ok((record, job)),
        }
    }

    /// As `find`, and its files are on this node.
    async fn find_files(&self, caller: &Caller, id: &str) -> Result<(RunRecord, Option<Arc<Job>>)> {
        let (record, job) = self.find(caller, id).await?;
        if job.is_none() {
            self.service.pull_ended(Owned::Run, record.id, self.directory(record.id)).await?;
        }
        Ok((record, job))
    }

    /// Waits up to `wait_seconds` for its end.
    pub async fn inspect(&self, caller: &Caller, id: &str, wait_seconds: u64) -> Result<Run> {
        let most = limits::WAIT_SECONDS;
        check::require(wait_seconds <= most, || {
            format!("`wait_seconds` must be from 0 to {most}")
        })?;
        match self.find(caller, id).await? {
            (_, Some(job)) => after_end(&job, Duration::from_secs(wait_seconds)).await,
            (record, None) => Ok(record.run),
        }
    }

    pub async fn list(
        &self,
        caller: &Caller,
        filter: &RunFilter,
        paging: Paging,
    ) -> Result<Page<Run>> {
        may_read(caller)?;
        let most = limits::LABEL_FILTERS;
        check::require(filter.facts.len() <= most, || {
            format!("there are more than {most} filters")
        })?;
        let (records, more) = self.service.store.runs(&caller.tenant, filter, paging).await?;
        let next_cursor = records.last().filter(|_| more).map(|last| last.id.into());
        Ok(Page { items: records.into_iter().map(|record| record.run).collect(), next_cursor })
    }

    /// For a change. A key that cannot start a trusted run cannot take one away either.
    async fn find_own(&self, caller: &Caller, id: &str) -> Result<(RunRecord, Option<Arc<Job>>)> {
        caller.need(Scope::Runs)?;
        let found = self.find(caller, id).await?;
        caller.need_ceilings_in(&found.0.ceilings)?;
        if found.0.run.trusted {
            caller.need(Scope::TrustedRuns)?;
        }
        Ok(found)
    }

    /// Safe to repeat.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<Run> {
        let (record, job) = self.find_own(caller, id).await?;
        let Some(job) = job else { return Ok(record.run) };
        let ending =
            Failure::user(RunReason::Cancelled, format!("key {} cancelled it", caller.key));
        let stop = async move {
            job.stop(*ending.0).await;
            Ok(job)
        };
        after_end(&*self.service.detach(stop).await?, CANCEL_PATIENCE).await
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        let (record, job) = self.find_own(caller, id).await?;
        record.run.result.as_ref().ok_or(Error::NotEnded)?;
        if let Some(job) = job {
            job.ended.cancelled().await;
        }
        let this = self.clone();
        Ok(self.service.detach(async move { Ok(this.remove(&record).await?) }).await?)
    }

    /// The entries after the first `skip`, and then, if the run has ended, the run.
    pub async fn log(
        &self,
        caller: &Caller,
        id: &str,
        skip: u64,
        follow: bool,
    ) -> Result<impl Stream<Item = sandbox::Result<RunEvent>> + use<>> {
        let (record, job) = self.find_files(caller, id).await?;
        caller.need_ceilings_in(&record.ceilings)?;
        let job = job.filter(|_| follow || record.run.result.is_some());
        let entries = match job.as_ref().and_then(|job| job.log.follow(skip)) {
            Some(live) => live.boxed(),
            None => Logbook::read(self.directory(record.id).join(LOG), skip).boxed(),
        };
        let last = async move {
            let run = job.map_or(record.run, |job| job.read(|record| record.run.clone()));
            stream::iter(run.result.is_some().then(|| Ok(RunEvent::Ended { run: Box::new(run) })))
        };
        let entries = entries.map_err(|error| sandbox::Error::Internal(error.into()));
        Ok(entries.chain(stream::once(last).flatten()))
    }

    pub async fn artifacts(&self, caller: &Caller, id: &str) -> Result<Page<RunArtifact>> {
        let mut items = self.find(caller, id).await?.0.artifacts;
        items.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Page { items, next_cursor: None })
    }

    pub async fn artifact(
        &self,
        caller: &Caller,
        id: &str,
        artifact: &str,
    ) -> Result<(RunArtifact, tokio::fs::File)> {
        let (record, _) = self.find_files(caller, id).await?;
        caller.need_ceilings_in(&record.ceilings)?;
        let found = record.artifacts.into_iter().find(|found| found.id == artifact);
        let found = found.ok_or_else(|| Error::ArtifactNotFound(excerpt(artifact)))?;
        let path = self.directory(record.id).join(ARTIFACTS).join(&found.id);
        Ok((found, tokio::fs::File::open(path).await.context("cannot read the artifact")?))
    }

    pub async fn receipt(&self, caller: &Caller, id: &str) -> Result<RunReceipt> {
        let (record, job) = self.find_files(caller, id).await?;
        let sandboxes = match job {
            Some(job) => job.receipts().await,
            None => {
                let json = tokio::fs::read(self.directory(record.id).join(RECEIPTS)).await;
                let json = json.context("cannot read the run's receipts")?;
                serde_json::from_slice(&json).context("the run's receipts are damaged")?
            }
        };
        Ok(RunReceipt {
            run: record.run,
            key_id: record.key,
            template_digest: record.template.map(|(_, digest)| digest),
            description_from: record.origin,
            file: record.request.file,
            description: record.plan,
            sandboxes,
        })
    }

    /// All of the tenant's, or one repository's.
    pub async fn clear_cache(
        self: &Arc<Self>,
        caller: &Caller,
        repository: Option<String>,
    ) -> Result<()> {
        caller.need(Scope::TrustedRuns)?;
        let mut entries = self.service.store.warm_entries(Some(&caller.tenant)).await?;
        entries.retain(|entry| repository.as_ref().is_none_or(|name| *name == entry.repository));
        let this = self.clone();
        let evict = async move {
            for entry in &entries {
                this.evict(entry).await?;
            }
            Ok(())
        };
        Ok(self.service.detach(evict).await?)
    }
}

fn may_read(caller: &Caller) -> sandbox::Result<()> {
    caller.need(Scope::Runs).or_else(|_| caller.need(Scope::Read))
}

async fn after_end(job: &Job, patience: Duration) -> Result<Run> {
    tokio::time::timeout(patience, job.left.run_until_cancelled(job.ended.cancelled())).await.ok();
    if job.left.is_cancelled() {
        return Err(sandbox::Error::Moved.into());
    }
    Ok(job.read(|record| record.run.clone()))
}
