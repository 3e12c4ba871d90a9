//! Steps that follow one another in one sandbox: the shared ones, or a cell's.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{
    Cause, Exec, Policy, RunDescription, RunEvent, RunReason, RunStep, RunWhen, StepState,
};
use chrono::{DateTime, Utc};
use tokio_util::io::ReaderStream;

use super::cache::Key;
use super::failure::{Failure, Outcome};
use super::job::Job;
use super::services::Services;
use crate::sandbox::process::Reader;
use crate::sandbox::{Caller, Error, FileTarget};

/// The part of a run that comes before the matrix.
pub const SHARED: &str = "steps";
/// The guest enforces the deadline, so that artifacts can be kept. This much later the host does.
const GRACE: Duration = Duration::from_secs(120);
const VIOLATION_POLL: Duration = Duration::from_secs(1);
const CHUNK_BYTES: usize = 256 * 1024;

pub struct Lane<'a> {
    pub job: &'a Job,
    pub caller: &'a Caller,
    pub plan: &'a RunDescription,
    pub cell: Option<u32>,
    /// Its place among the record's lanes.
    pub index: usize,
    pub sandbox: String,
    /// The source tree's place in the guest.
    pub directory: String,
    deadline: DateTime<Utc>,
}

/// A step, and the places of its description and of its result.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub step: &'a RunStep,
    pub position: usize,
    pub slot: usize,
}

impl<'a> Lane<'a> {
    /// For a lane whose record has its sandbox.
    pub fn new(
        job: &'a Job,
        caller: &'a Caller,
        plan: &'a RunDescription,
        cell: Option<u32>,
    ) -> Self {
        let index = cell.unwrap_or(0) as usize;
        job.read(|record| Self {
            job,
            caller,
            plan,
            cell,
            index,
            sandbox: record.lanes[index].sandbox.clone().unwrap_or_default(),
            directory: record.run.directory.clone().unwrap_or_default(),
            deadline: record.deadline.unwrap_or_default(),
        })
    }

    /// Leaves the results in the record, and says whether more steps could follow.
    pub async fn run(&self, keys: &[Key]) -> bool {
        let outcome = tokio::select! {
            outcome = self.steps(keys) => outcome,
            failure = self.detained() => Err(failure),
            () = tokio::time::sleep(self.time_left() + GRACE) => Err(Failure::out_of_time()),
        };
        let Err(failure) = outcome else { return true };
        let failure = self.explain(failure).await;
        match self.next_turn() {
            Some(turn) if self.state(turn) == StepState::Running => {
                self.conclude(turn, Some(failure)).await.ok();
            }
            _ => self.blame(None, failure),
        }
        false
    }

    async fn steps(&self, keys: &[Key]) -> Outcome {
        let mut services = Services::adopt(self).await?;
        while let Some(turn) = self.next_turn() {
            let failed = self.job.read(|record| record.lanes[self.index].failure.is_some());
            let due = match turn.step.when {
                RunWhen::Success => !failed,
                RunWhen::Failure => failed,
                RunWhen::Always => true,
            };
            if due {
                self.step(turn, keys.get(turn.position), &mut services).await?;
            } else {
                self.end(turn, StepState::Skipped).await?;
            }
        }
        // Cells start their own, and need the data on disk whole.
        let forks = self.cell.is_none() && self.job.read(|record| record.lanes.len() > 1);
        services.stop_all(forks).await
    }

    fn next_turn(&self) -> Option<Turn<'a>> {
        let (slot, name) = self.job.read(|record| {
            let open = |state| matches!(state, StepState::Pending | StepState::Running);
            let mut results = record.run.steps.iter().enumerate();
            let (slot, result) = results.find(|(_, it)| it.cell == self.cell && open(it.state))?;
            Some((slot, result.name.clone()))
        })?;
        let position = self.plan.steps.iter().position(|step| step.name == name)?;
        Some(Turn { step: &self.plan.steps[position], position, slot })
    }

    pub fn state(&self, turn: Turn) -> StepState {
        self.job.read(|record| record.run.steps[turn.slot].state)
    }

    pub fn time_left(&self) -> Duration {
        (self.deadline - Utc::now()).to_std().unwrap_or_default()
    }

    pub fn note(&self, text: impl AsRef<str>) {
        self.job.log.note(self.cell, text);
    }

    /// Whether the failure makes the lane fail.
    pub fn counts(turn: Turn, failure: &Failure) -> bool {
        !(turn.step.allow_failure && failure.is_local())
    }

    pub async fn conclude(&self, turn: Turn<'_>, failure: Option<Failure>) -> Outcome {
        let Some(failure) = failure else { return self.end(turn, StepState::Passed).await };
        self.job.edit(|record| record.run.steps[turn.slot].reason = Some(failure.0.reason));
        if Self::counts(turn, &failure) {
            self.blame(Some(turn), failure);
        }
        self.end(turn, StepState::Failed).await
    }

    fn blame(&self, turn: Option<Turn>, Failure(mut failure): Failure) {
        (failure.step, failure.cell) = (turn.map(|turn| turn.step.name.clone()), self.cell);
        self.job.edit(|record| {
            record.lanes[self.index].failure.get_or_insert(*failure);
        });
    }

    async fn end(&self, turn: Turn<'_>, state: StepState) -> Outcome {
        self.job.update(|record| record.run.steps[turn.slot].state = state).await?;
        let step = self.job.read(|record| Box::new(record.run.steps[turn.slot].clone()));
        self.job.log.write(&RunEvent::StepEnded { step });
        Ok(())
    }

    /// A request that a sandbox's end cut short does not say why it ended, but the sandbox does.
    pub async fn explain(&self, failure: Failure) -> Failure {
        if failure.0.reason != RunReason::PlatformError {
            return failure;
        }
        // Behind the owner's other work, so an ending that is under way has been recorded.
        match self.job.service.metrics(self.caller, &self.sandbox).await {
            Err(Error::Ended(ended)) => ended.into(),
            _ => {
                let sandbox = self.job.service.inspect(self.caller, &self.sandbox).await;
                sandbox.ok().and_then(|it| it.ended).map_or(failure, Failure::from)
            }
        }
    }

    /// Nobody can resume a run's sandbox, so a violation that pauses it ends the lane.
    async fn detained(&self) -> Failure {
        loop {
            tokio::time::sleep(VIOLATION_POLL).await;
            let sandbox = self.job.service.inspect(self.caller, &self.sandbox).await;
            if let Some(kind) = sandbox.ok().and_then(|sandbox| sandbox.paused_for) {
                return Error::Detained(kind).into();
            }
        }
    }

    /// Returns once the connections that it forbids are cut.
    pub async fn enforce(&self, policy: Policy) -> Outcome {
        let service = &self.job.service;
        if service.inspect(self.caller, &self.sandbox).await?.policy != policy {
            service
                .outlast(|| service.replace_policy(self.caller, &self.sandbox, policy.clone()))
                .await?;
        }
        Ok(())
    }

    /// Starts the command that `what` names, unless an earlier daemon has.
    pub async fn start(&self, exec: Exec, what: String) -> Outcome<Reader> {
        let Self { job, caller, sandbox, .. } = self;
        let start = || job.service.exec(caller, sandbox, exec.clone(), job.once(what.clone()));
        Ok(job.service.outlast(start).await?)
    }

    /// Lays the whole tree over what the cached steps made.
    pub async fn send_source(&self) -> Outcome {
        let (bytes, sent) = self.job.read(|it| (it.source_bytes, it.lanes[self.index].has_source));
        if let Some(bytes) = bytes.filter(|_| !sent) {
            // It is not synced, so a power failure can cut it short.
            if self.job.source().metadata().map(|file| file.len()).ok() != Some(bytes) {
                let detail = "the host has lost the source";
                return Err(Failure::new(RunReason::PlatformError, Cause::Platform, detail));
            }
            self.unpack(&self.job.source()).await?;
            self.job.edit(|record| record.lanes[self.index].has_source = true);
        }
        Ok(())
    }

    pub async fn unpack(&self, archive: &Path) -> Outcome {
        let file = tokio::fs::File::open(archive).await.context("cannot read the source")?;
        let body = ReaderStream::with_capacity(file, CHUNK_BYTES);
        let target = self.target(Path::new(""), None);
        match self.job.service.upload(target, FileOp::Unpack, body).await {
            Err(error @ Error::Guest(_)) => Err(Failure::source(error.to_string())),
            sent => Ok(sent?),
        }
    }

    /// A path in the source tree.
    pub fn target(&self, path: &Path, user: Option<String>) -> FileTarget<'_> {
        // Without the slash that an empty path would leave, which would follow a link.
        let path: PathBuf = Path::new(&self.directory).join(path).components().collect();
        let path = GuestPath::new(path);
        FileTarget::new(self.caller, &self.sandbox, path, user)
    }
}
