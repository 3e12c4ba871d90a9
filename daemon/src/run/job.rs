//! A run that has not ended, as its task and its clients share it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use blastwall_protocol::rest::{CreateRun, RunResult, RunState};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Runs;
use super::log::Log;
use crate::id::Id;
use crate::sandbox::{Caller, Idempotency, Result, Service};
use crate::store::RunRecord;

pub struct Job {
    pub runs: Arc<Runs>,
    pub service: Arc<Service>,
    pub id: Id,
    pub tenant: String,
    pub request: CreateRun,
    pub dir: PathBuf,
    pub log: Arc<Log>,
    record: Mutex<RunRecord>,
    /// Cancelled once its ending is decided.
    pub stopped: CancellationToken,
    /// Cancelled once it has been cleaned up after, and its ending is stored.
    pub ended: CancellationToken,
    /// Cancelled once it has been given to another node.
    pub left: CancellationToken,
    /// Held while it is started, stopped or given away.
    pub turn: tokio::sync::Mutex<()>,
    /// Work that leaves something behind, and so must finish before the cleaning up.
    pub making: TaskTracker,
}

impl Job {
    pub fn new(runs: Arc<Runs>, record: RunRecord, log: Log) -> Self {
        let stopped = CancellationToken::new();
        if record.ending.is_some() {
            stopped.cancel();
        }
        Self {
            service: runs.service.clone(),
            id: record.id,
            tenant: record.tenant.clone(),
            request: record.request.clone(),
            dir: runs.directory(record.id),
            runs,
            log: Arc::new(log),
            record: Mutex::new(record),
            stopped,
            ended: CancellationToken::new(),
            left: CancellationToken::new(),
            turn: Default::default(),
            making: TaskTracker::new(),
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(&RunRecord) -> T) -> T {
        look(&self.record.lock())
    }

    /// Stored with the next `update`.
    pub fn edit<T>(&self, change: impl FnOnce(&mut RunRecord) -> T) -> T {
        change(&mut self.record.lock())
    }

    pub async fn update(&self, change: impl FnOnce(&mut RunRecord)) -> Result<()> {
        let record = self.edit(|record| {
            change(record);
            record.revision += 1;
            record.clone()
        });
        self.service.outlast(|| self.service.store.save_run(&record)).await
    }

    /// Whether it could still go to another node.
    pub fn is_waiting(&self) -> bool {
        let is_queued = self.read(|record| record.run.state == RunState::Queued);
        is_queued && !self.stopped.is_cancelled() && !self.left.is_cancelled()
    }

    /// The first ending stands.
    pub async fn stop(&self, ending: RunResult) {
        let _turn = self.turn.lock().await;
        let decide = |record: &mut RunRecord| {
            record.ending.get_or_insert(ending);
            self.stopped.cancel();
        };
        if let Err(error) = self.update(decide).await {
            tracing::warn!(run = %self.id, "cannot store why a run ends: {error:#}");
        }
    }

    /// Goes on even if the run is stopped meanwhile.
    pub async fn make<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.making.spawn(work).await.map_err(anyhow::Error::from)?
    }

    /// Makes a request give what it gave an earlier daemon. A client's keys are ASCII, so none can
    /// take this one's place.
    pub fn once(&self, what: String) -> Option<Idempotency> {
        let key = format!("§run {} {} {what}", self.id, self.read(|record| record.retries));
        Some(Idempotency { key, fingerprint: String::new() })
    }

    /// For cleaning up, which must work after the run's key has gone.
    pub fn janitor(&self) -> Caller {
        Caller::admin(&self.tenant).for_work(self.id)
    }

    /// On each of its sandboxes. `part` is `fetch`, `steps` or `cell-N`.
    pub fn labels(&self, part: Option<&str>) -> BTreeMap<String, String> {
        let part = part.map(|part| ("blastwall.run.part".into(), part.into()));
        [("blastwall.run".into(), self.id.into())].into_iter().chain(part).collect()
    }

    /// Destroys the sandboxes of one part, or of all.
    pub async fn destroy(&self, part: Option<&str>) -> Result<()> {
        let labels = self.labels(part).into_iter().map(|(name, value)| (name, Some(value)));
        self.service.destroy_group(&self.janitor(), &Vec::from_iter(labels)).await
    }

    pub fn source(&self) -> PathBuf {
        self.dir.join(super::SOURCE)
    }

    /// The archive of what the cached step at this position gets to see.
    pub fn inputs(&self, step: usize) -> PathBuf {
        self.dir.join(super::SCRATCH).join(format!("inputs.{step}.tar"))
    }
}
