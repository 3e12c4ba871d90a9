//! Takes a run from its request to its result: source, template, shared steps, cells.
//!
//! Each stage looks at the record first and does only what is missing. So the same code starts a
//! run and carries on one that an earlier daemon left.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{
    CacheOutcome, Cause, CreateSandbox, RunDescription, RunEvent, RunReason, RunResult, RunState,
    RunWhen, StepState,
};
use chrono::Utc;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::oneshot;

use super::cache::Key;
use super::failure::{Failure, Outcome, passed};
use super::job::Job;
use super::lane::{Lane, SHARED};
use super::{fetch, plan};
use crate::sandbox::{Caller, Error, FileTarget};

const DEFAULT_PARALLEL: u32 = 4;
const DRAIN_POLL: Duration = Duration::from_millis(250);
/// Where commands start, and for an image whose user cannot write there, a place where all can.
const DIRECTORIES: [&str; 2] = ["project", "/tmp/project"];

impl Job {
    pub async fn drive(&self, turn: oneshot::Receiver<()>) -> RunResult {
        let revoked = |detail: String| *Failure::user(RunReason::KeyRevoked, detail).0;
        let Some(key) = self.service.keys.by_id(&self.read(|record| record.key.clone())) else {
            return revoked("the key that started it no longer works".into());
        };
        let caller = key.for_work(self.id);
        tokio::select! {
            biased;
            error = caller.lapsed() => revoked(error.to_string()),
            outcome = self.stages(&caller, turn) => outcome.unwrap_or_else(|failure| *failure.0),
        }
    }

    async fn stages(&self, caller: &Caller, turn: oneshot::Receiver<()>) -> Outcome<RunResult> {
        turn.await.ok();
        if self.read(|record| record.run.state) == RunState::Queued {
            while self.service.draining.load(Ordering::Relaxed) {
                tokio::time::sleep(DRAIN_POLL).await;
            }
            let _turn = self.turn.lock().await;
            if self.left.is_cancelled() {
                return Err(Error::Moved.into());
            }
            let started = (RunState::Running, Some(Utc::now()));
            self.update(|record| (record.run.state, record.run.started_at) = started).await?;
        } else {
            self.log.note(None, "the daemon was restarted, and the run carries on");
        }
        if let Some(git) = &self.request.source.git
            && self.read(|record| record.source_bytes.is_none())
        {
            fetch::fetch(self, caller, git).await?;
        }
        let plan = self.read(|record| record.plan.clone()).context("the run has no description")?;
        if !self.read(|record| record.lanes[0].done) {
            self.shared_steps(caller, &plan).await?;
        }
        if let Some(snapshot) = self.read(|record| record.fork.clone()) {
            self.destroy(Some(SHARED)).await?;
            self.cells(caller, &plan, &snapshot).await;
        }
        // A test that failed says more than a cell that was lost.
        Ok(self.read(|record| {
            let failures = || record.lanes.iter().filter_map(|lane| lane.failure.as_ref());
            let judged = failures().find(|failure| failure.cause == Some(Cause::Workload));
            judged.or(failures().next()).cloned().unwrap_or_else(passed)
        }))
    }

    async fn shared_steps(&self, caller: &Caller, plan: &RunDescription) -> Outcome {
        // Held, so that it can be replaced or deleted while the run waits for room.
        let mut held = None;
        let is_new = self.read(|record| record.lanes[0].sandbox.is_none());
        if is_new {
            let progress = |text: &str| self.log.note(None, text);
            let (template, image) = (plan.template.as_deref(), plan.image.as_deref());
            let found = self.runs.builds.resolve(caller, template, image, &progress).await?;
            self.edit(|record| {
                record.run.template = Some(found.name.clone());
                record.template = Some((found.template.clone(), found.digest.clone()));
            });
            held = Some(found);
        }
        let keys = self.cache_keys(caller, plan).await?;
        if is_new {
            self.first_sandbox(caller, plan, &keys).await?;
        }
        drop(held);
        let lane = Lane::new(self, caller, plan, None);
        let usable = lane.run(&keys).await;
        let failed = self.read(|record| record.lanes[0].failure.is_some());
        let forked = &plan.steps[plan::shared_steps(plan)..];
        let mut fork = None;
        if usable && forked.iter().any(|step| !failed || step.when != RunWhen::Success) {
            lane.send_source().await?;
            fork = Some(self.snapshot(caller, &lane.sandbox, None).await?.id);
        }
        Ok(self.update(|record| (record.lanes[0].done, record.fork) = (true, fork)).await?)
    }

    async fn first_sandbox(&self, caller: &Caller, plan: &RunDescription, keys: &[Key]) -> Outcome {
        let seconds = plan.timeout_seconds.unwrap_or_default();
        let (sandbox, directory, hits) = match self.restore(caller, keys, seconds).await? {
            Some(hit) => (hit.sandbox, hit.directory, hit.steps),
            None => {
                let request = CreateSandbox {
                    template: self.read(|record| record.template.clone()).map(|(id, _)| id),
                    vcpus: plan.vcpus,
                    memory_mib: plan.memory_mib,
                    disk_mib: plan.disk_mib,
                    env: self.environment(plan),
                    ..Default::default()
                };
                let sandbox = self.sandbox(caller, SHARED, seconds, request).await?;
                let directory = self.make_directory(caller, &sandbox).await?;
                (sandbox, directory, 0)
            }
        };
        self.update(|record| {
            (record.lanes[0].sandbox, record.run.directory) = (Some(sandbox), Some(directory));
            record.deadline = Some(Utc::now() + Duration::from_secs(seconds));
            for step in &mut record.run.steps[..hits] {
                (step.state, step.cache) = (StepState::Passed, Some(CacheOutcome::Hit));
            }
        })
        .await?;
        for step in self.read(|record| record.run.steps[..hits].to_vec()) {
            self.log.write(&RunEvent::StepEnded { step: Box::new(step) });
        }
        Ok(())
    }

    async fn make_directory(&self, caller: &Caller, sandbox: &str) -> Outcome<String> {
        let mut refusal = String::new();
        for path in DIRECTORIES {
            let target = FileTarget::new(caller, sandbox, GuestPath::new(path), None);
            match self.service.file_entry(target, FileOp::MakeDir { mode: None }).await {
                Ok(made) => return Ok(made.path),
                Err(error @ Error::Guest(_)) => refusal = error.to_string(),
                Err(error) => return Err(error.into()),
            }
        }
        Err(Failure::user(RunReason::TemplateFailed, refusal))
    }

    /// What every command gets, cached or not.
    pub fn environment(&self, plan: &RunDescription) -> BTreeMap<String, String> {
        let marks = ["CI", "BLASTWALL"].map(|name| (name.into(), "true".into()));
        marks.into_iter().chain(plan.env.clone()).chain(self.request.env.clone()).collect()
    }

    /// The shared sandbox has gone by now, so a quota of one sandbox is enough.
    async fn cells(&self, caller: &Caller, plan: &RunDescription, snapshot: &str) {
        let width =
            plan.steps.iter().find_map(|step| step.max_parallel).unwrap_or(DEFAULT_PARALLEL);
        let mut running = FuturesUnordered::new();
        for cell in 1..self.read(|record| record.lanes.len()) {
            if self.read(|record| record.lanes[cell].done) {
                continue;
            }
            if running.len() == width as usize {
                running.next().await;
            }
            running.push(self.cell(caller, plan, snapshot, cell));
        }
        while running.next().await.is_some() {}
    }

    async fn cell(&self, caller: &Caller, plan: &RunDescription, snapshot: &str, cell: usize) {
        let (part, number) = (format!("cell-{cell}"), Some(cell as u32));
        let started = self.cell_sandbox(caller, plan, snapshot, cell, &part).await;
        if started.is_ok() {
            Lane::new(self, caller, plan, number).run(&[]).await;
        }
        let stored = self.update(|record| {
            let lane = &mut record.lanes[cell];
            if let Err(Failure(failure)) = started {
                lane.failure = Some(RunResult { cell: number, ..*failure });
            }
            lane.done = true;
            record.run.cells[cell - 1].result = Some(lane.failure.clone().unwrap_or_else(passed));
        });
        // The run's end does both again.
        stored.await.ok();
        self.destroy(Some(&part)).await.ok();
    }

    async fn cell_sandbox(
        &self,
        caller: &Caller,
        plan: &RunDescription,
        snapshot: &str,
        cell: usize,
        part: &str,
    ) -> Outcome {
        if self.read(|record| record.lanes[cell].sandbox.is_some()) {
            return Ok(());
        }
        if self.read(|record| record.deadline.is_some_and(|deadline| deadline <= Utc::now())) {
            return Err(Failure::out_of_time());
        }
        let env = self.read(|record| record.run.cells[cell - 1].variables.clone());
        let request =
            CreateSandbox { snapshot_id: Some(snapshot.into()), env, ..Default::default() };
        let seconds = plan.timeout_seconds.unwrap_or_default();
        let sandbox = self.sandbox(caller, part, seconds, request).await?;
        let stored = self.update(|record| {
            let failure = record.lanes[0].failure.clone();
            let lane = &mut record.lanes[cell];
            (lane.sandbox, lane.has_source, lane.failure) = (Some(sandbox), true, failure);
        });
        Ok(stored.await?)
    }
}
