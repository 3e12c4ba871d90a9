//! Runs: a source and a description in; a result, a log, artifacts and a receipt out.
//!
//! One task drives each run, through the sandbox service and with the rights of the key that
//! started it. The task can be dropped at any await: its record says how far it came, and what it
//! made carries the run's id. A cancellation then cleans up, and a restart carries on.

mod artifacts;
mod cache;
mod drive;
mod error;
mod failure;
mod fetch;
mod finish;
mod git;
mod inputs;
mod job;
mod junit;
mod lane;
mod log;
mod moves;
mod patterns;
mod plan;
mod queue;
mod requests;
mod room;
mod services;
mod step;
mod submit;
mod upkeep;

pub use error::{Error, Result};

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use blastwall_protocol::rest::RunState;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::job::Job;
use self::log::Log;
use self::queue::Queue;
use crate::build::Builds;
use crate::host::layout::DataDir;
use crate::id::Id;
use crate::sandbox::Service;
use crate::store::{Owned, RunRecord};

// In a run's directory. Each `1` is a format's version, and the scratch goes when the run ends.
const LOG: &str = "log.1";
const RECEIPTS: &str = "receipts.1";
const ARTIFACTS: &str = "artifacts";
const SCRATCH: &str = "scratch";
const SOURCE: &str = "scratch/source.tar";

pub struct Runs {
    service: Arc<Service>,
    builds: Arc<Builds>,
    dir: PathBuf,
    queue: Queue,
    live: Mutex<HashMap<Id, Arc<Job>>>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Runs {
    /// Takes up the runs that the last daemon left unfinished.
    pub async fn open(
        service: Arc<Service>,
        builds: Arc<Builds>,
        data: &DataDir,
    ) -> anyhow::Result<Arc<Self>> {
        let this = Arc::new(Self {
            queue: Queue::new(service.config.runs.concurrency as usize),
            service,
            builds,
            dir: data.runs(),
            live: Mutex::default(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
        });
        this.reclaim().await.context("cannot tidy the runs' directory")?;
        let mut records = this.service.store.unfinished_runs().await?;
        records.sort_by_key(|record| record.run.state == RunState::Queued);
        for record in records {
            match (this.take_up(record).await, &this.service.cluster) {
                (Err(_), Some(cluster)) => cluster.runs_given.notify_one(),
                (outcome, _) => outcome?,
            }
        }
        this.serve_cluster();
        this.tasks.spawn(this.clone().keep_up());
        Ok(this)
    }

    /// Whether any is under way, for a drain or a private daemon to wait for.
    pub fn busy(&self) -> bool {
        let queue_moves = !self.service.draining.load(Ordering::Relaxed);
        let active = |job: &Job| match job.read(|record| record.run.state) {
            RunState::Queued => queue_moves,
            state => state == RunState::Running,
        };
        !self.select(active).is_empty()
    }

    /// Leaves unfinished runs to the next daemon. Called before the sandbox service shuts down.
    pub async fn shut_down(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.select(|_| true).iter().for_each(|job| job.log.close());
    }

    fn directory(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    /// Also makes the run's directories.
    async fn open_log(&self, id: Id) -> anyhow::Result<Log> {
        let dir = self.directory(id);
        for part in [SCRATCH, ARTIFACTS] {
            std::fs::create_dir_all(dir.join(part)).context("cannot make a run's directory")?;
        }
        let full_at = u64::from(self.service.config.runs.log_mib) << 20;
        Log::open(dir.join(LOG), full_at).await.context("cannot open a run's log")
    }

    fn select(&self, wanted: impl Fn(&Job) -> bool) -> Vec<Arc<Job>> {
        self.live.lock().values().filter(|job| wanted(job)).cloned().collect()
    }

    /// For a run that an earlier daemon or another node has left.
    async fn take_up(self: &Arc<Self>, record: RunRecord) -> anyhow::Result<()> {
        let dir = self.directory(record.id);
        if !dir.exists() {
            self.service.pull_files(Owned::Run, record.id, dir).await?;
        }
        let log = self.open_log(record.id).await?;
        if record.retries > 0 && log.bytes() == 0 {
            log.note(None, "the run's node was lost, so it starts over");
        }
        self.launch(record, log);
        Ok(())
    }

    fn launch(self: &Arc<Self>, record: RunRecord, log: Log) {
        let started = record.run.state != RunState::Queued;
        let turn = self.queue.join(&record.tenant, record.id, started);
        let job = Arc::new(Job::new(self.clone(), record, log));
        self.live.lock().insert(job.id, job.clone());
        let span = tracing::info_span!(parent: None, "run", run = %job.id);
        let task = async move {
            tokio::select! {
                biased;
                () = job.runs.closing.cancelled() => return,
                () = job.left.cancelled() => return,
                () = job.stopped.cancelled() => {}
                result = job.drive(turn) => job.stop(result).await,
            }
            if !job.left.is_cancelled() {
                job.finish().await;
            }
        };
        self.tasks.spawn(task.instrument(span));
    }
}

async fn remove_tree(path: PathBuf) -> anyhow::Result<()> {
    match tokio::fs::remove_dir_all(&path).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
