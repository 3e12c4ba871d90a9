//! The task that owns a sandbox. It takes one request or event at a time.
//!
//! A change is stored before it is shown, and a machine is let go only after the record no longer
//! names it. So after a crash at any point, the record names a whole sandbox.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{self, Cause, EndReason, Ended, State};
use chrono::{TimeDelta, Utc};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::handle::{Job, Sandbox};
use super::state::{Request, Verdict, decide};
use super::watchdog::{self, Alarm};
use super::{Result, Service};
use crate::fault;
use crate::machine::{Halt, Machine};
use crate::metrics::{METRICS, label};
use crate::pool::Room;
use crate::snapshot::Pinned;
use crate::store::{Deadline, ProcessRecord, SandboxRecord};

pub struct Owner {
    pub service: Arc<Service>,
    pub sandbox: Arc<Sandbox>,
    /// Mirrors the record's `origin`.
    pub origin: Pinned,
    pub running: Option<Running>,
    pub ending_unstored: bool,
}

pub struct Running {
    pub machine: Machine,
    pub room: Room,
    watchdog: AbortOnDropHandle<Alarm>,
}

enum Event {
    Job(Job),
    Halted(Halt),
    Alarm(Alarm),
    Expired,
}

impl Owner {
    pub async fn run(mut self, mut mailbox: mpsc::Receiver<Job>) {
        while self.record().state != State::Ended {
            match self.next_event(&mut mailbox).await {
                Event::Job(job) => job(&mut self).await,
                Event::Halted(Halt { reason, detail }) => self.end_for(reason, Some(detail)).await,
                Event::Alarm(Alarm::Unresponsive) => {
                    let detail =
                        format!("no answer for {} s", self.service.config.agent_timeout_seconds);
                    self.end_for(EndReason::AgentUnresponsive, Some(detail)).await;
                }
                Event::Alarm(Alarm::Idle) => self.watch(),
                Event::Expired => self.end_for(EndReason::Expired, None).await,
            }
        }
        drop(mailbox);
        if self.ending_unstored {
            super::upkeep::store_ending(&self.service, &self.record()).await;
        }
        self.service.forget(self.sandbox.id);
    }

    async fn next_event(&mut self, mailbox: &mut mpsc::Receiver<Job>) -> Event {
        let deadline = self.sandbox.record.borrow().deadline;
        let guest = async {
            let Some(Running { machine, watchdog, .. }) = &mut self.running else {
                return pending().await;
            };
            tokio::select! {
                biased;
                halt = machine.halted() => Event::Halted(halt),
                Ok(alarm) = watchdog => Event::Alarm(alarm),
            }
        };
        tokio::select! {
            biased;
            event = guest => event,
            () = passed(deadline) => Event::Expired,
            Some(job) = mailbox.recv() => Event::Job(job),
        }
    }

    pub fn record(&self) -> SandboxRecord {
        self.sandbox.record.borrow().clone()
    }

    /// The state to show while the request is carried out, or `None` if there is nothing to do.
    pub fn admit(&self, request: Request) -> Result<Option<State>> {
        let state = self.sandbox.record.borrow().state;
        match decide(state, request) {
            Verdict::Begin(state) => Ok(Some(state)),
            Verdict::AlreadyDone => Ok(None),
            Verdict::Wait | Verdict::Refuse => Err(self.sandbox.gone()),
        }
    }

    pub async fn commit(&self, record: SandboxRecord, inherited: &[ProcessRecord]) -> Result<()> {
        self.service.store.save_sandbox(&record, inherited).await?;
        self.show(record);
        Ok(())
    }

    pub fn show(&self, record: SandboxRecord) {
        count(record.state, 1);
        count(self.sandbox.record.send_replace(record).state, -1);
    }

    /// Lets requests and traffic through to a machine that the record names.
    pub fn install(&mut self, machine: Machine, room: Room) {
        machine.gate().open(self.sandbox.egress.clone());
        self.sandbox.agent.send_replace(Some(machine.agent.clone()));
        self.running = Some(Running { watchdog: self.watchdog(&machine), machine, room });
    }

    /// Starts the watch over again, as after the guest was frozen.
    pub fn watch(&mut self) {
        if let Some(running) = self.running.take() {
            self.running = Some(Running { watchdog: self.watchdog(&running.machine), ..running });
        }
    }

    fn watchdog(&self, machine: &Machine) -> AbortOnDropHandle<Alarm> {
        let patience = Duration::from_secs(self.service.config.agent_timeout_seconds);
        let watch = watchdog::watch(self.sandbox.clone(), machine.agent.clone(), patience);
        AbortOnDropHandle::new(tokio::spawn(watch))
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.admit(Request::Resume).map(drop)
    }

    pub async fn update(&mut self, change: rest::UpdateSandbox) -> Result<()> {
        self.admit(Request::Update)?;
        let mut record = self.record();
        if let Some(labels) = change.labels {
            record.settings.labels = labels;
        }
        if let Some(ttl_seconds) = change.ttl_seconds {
            record.settings.ttl_seconds = ttl_seconds;
            record.deadline = deadline_after(ttl_seconds);
        }
        self.commit(record, &[]).await
    }

    pub async fn end_for(&mut self, reason: EndReason, detail: Option<String>) {
        let cause = match reason {
            EndReason::Destroyed | EndReason::Expired => Cause::User,
            EndReason::VmmCrashed
            | EndReason::StartFailed
            | EndReason::NodeLost
            | EndReason::Unknown => Cause::Platform,
            EndReason::GuestShutdown
            | EndReason::GuestPanic
            | EndReason::AgentUnresponsive
            | EndReason::PolicyViolation => Cause::Workload,
        };
        self.end(Ended { reason, cause, at: Utc::now(), detail }).await;
    }

    /// The one way out. It cannot fail: ending a sandbox is how a full disk gets room again.
    pub async fn end(&mut self, ended: Ended) {
        let Ok(Some(state)) = self.admit(Request::End) else { return };
        let (before, reason) = (self.record(), label(ended.reason));
        tracing::info!(sandbox = %before.id, reason, detail = ended.detail, "ended");
        METRICS.endings.with_label_values(&[&reason]).inc();
        let mut record =
            SandboxRecord { state, machine: None, origin: None, ended: Some(ended), ..before };
        record.settings.env.clear();

        fault::step("end.begun").ok();
        let stored = self.service.store.save_sandbox(&record, &[]).await;
        fault::step("end.recorded").ok();
        self.show(record.clone());
        self.sandbox.agent.send_replace(None);
        let machine = self.running.take().map(|running| running.machine);
        if let Some(machine) = &machine {
            machine.agent.close();
        }
        drop(machine);
        if let Err(error) = stored {
            tracing::warn!(sandbox = %record.id, "cannot record an ending yet: {error:#}");
            self.ending_unstored = true;
        }
        self.sandbox.processes.end_all(self.sandbox.gone().to_string()).await;
    }
}

pub fn deadline_after(ttl_seconds: Option<u64>) -> Deadline {
    ttl_seconds
        .map_or(Deadline::Never, |ttl| Deadline::At(Utc::now() + TimeDelta::seconds(ttl as i64)))
}

/// Keeps the gauge of sandboxes by state.
pub fn count(state: State, change: i64) {
    if state != State::Ended {
        METRICS.sandboxes.with_label_values(&[&label(state)]).add(change);
    }
}

async fn passed(deadline: Deadline) {
    let Deadline::At(time) = deadline else { return pending().await };
    // In steps, because the wall clock can jump, and a timer does not count a suspended host's time.
    while let Ok(left) = (time - Utc::now()).to_std() {
        tokio::time::sleep(left.min(Duration::from_secs(30))).await;
    }
}
