//! The task that owns a sandbox. It takes one request or event at a time.
//!
//! A change is stored before it is shown, and a machine is let go only after the record no longer
//! names it. So after a crash at any point, the record names a whole sandbox.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use blastwall_protocol::rest::{self, Cause, EndReason, Ended, OnExpiry, State};
use chrono::Utc;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::handle::{Job, Sandbox};
use super::quota::{Room, Wait};
use super::state::{Request, Verdict, decide};
use super::watchdog::{self, Alarm};
use super::{Caller, Result, Service, deadline};
use crate::fault;
use crate::machine::{Halt, Machine, for_tenant};
use crate::metrics::{METRICS, label};
use crate::snapshot::Pinned;
use crate::store::{Owned, ProcessRecord, SandboxRecord};

const PAUSE_RETRY: Duration = Duration::from_secs(30);
const STORE_RETRY: Duration = Duration::from_secs(5);

pub struct Owner {
    pub service: Arc<Service>,
    pub sandbox: Arc<Sandbox>,
    /// Mirrors the record's `origin`.
    pub origin: Pinned,
    pub running: Option<Running>,
    pub ending_unstored: bool,
    /// The stored record may differ from the one that is shown.
    pub change_unstored: AtomicBool,
    /// After a pause that nobody asked for has failed, the next is not tried before this.
    pub undisturbed_until: Instant,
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
    Unstored,
    Left,
}

impl Owner {
    pub async fn run(mut self, mut mailbox: mpsc::Receiver<Job>) {
        // Its tenant's terms may have changed while it could not be found.
        if let Err(error) = self.obey_tenant().await {
            tracing::warn!(sandbox = %self.sandbox.id, "cannot apply its tenant's terms: {error}");
        }
        while self.record().state != State::Ended {
            match self.next_event(&mut mailbox).await {
                Event::Job(job) => for_tenant(self.sandbox.tenant.clone(), job(&mut self)).await,
                Event::Halted(halt) => self.halted(halt).await,
                Event::Left => return,
                Event::Unstored => self.announce(self.record().state).await,
                Event::Alarm(Alarm::Unresponsive) if self.was_fenced() => self.watch(),
                Event::Alarm(Alarm::Unresponsive) => {
                    let detail =
                        format!("no answer for {} s", self.service.current().agent_timeout_seconds);
                    self.end_for(EndReason::AgentUnresponsive, Some(detail)).await;
                }
                Event::Alarm(Alarm::Idle) if Instant::now() < self.undisturbed_until => {
                    self.watch()
                }
                Event::Alarm(Alarm::Idle) => self.rest().await,
                Event::Expired => self.expire().await,
            }
        }
        drop(mailbox);
        if self.ending_unstored {
            let record = self.record();
            super::upkeep::persist(|| self.service.store.save_sandbox(&record, &[])).await;
        }
        self.service.forget(self.sandbox.id);
    }

    async fn next_event(&mut self, mailbox: &mut mpsc::Receiver<Job>) -> Event {
        let (deadline, on_expiry) = {
            let record = self.sandbox.record.borrow();
            (record.deadline, record.settings.on_expiry)
        };
        let paused_seconds = self.service.current().retention.paused_seconds;
        let due = self.sandbox.account.terms().due(deadline, paused_seconds);
        let not_before = (on_expiry == OnExpiry::Pause).then_some(self.undisturbed_until);
        let expired = async {
            deadline::reached(due).await;
            if let Some(time) = not_before {
                tokio::time::sleep_until(time).await;
            }
        };
        let is_unstored = self.change_unstored.load(Ordering::Relaxed);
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
            () = self.sandbox.left.cancelled() => Event::Left,
            event = guest => event,
            () = expired => Event::Expired,
            Some(job) = mailbox.recv() => Event::Job(job),
            () = tokio::time::sleep(STORE_RETRY), if is_unstored => Event::Unstored,
        }
    }

    /// A guest that stood frozen is not to blame for its silence.
    fn was_fenced(&self) -> bool {
        let patience = Duration::from_secs(self.service.current().agent_timeout_seconds);
        self.service.cluster.as_ref().is_some_and(|cluster| cluster.was_fenced_within(patience))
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
        if let Err(error) = self.save(&record, inherited).await {
            // The write may have landed all the same, so it is taken back, under its own epoch.
            let before = SandboxRecord { epoch: record.epoch, ..self.record() };
            self.save(&before, &[]).await.ok();
            self.show(before);
            return Err(error.into());
        }
        self.show(record);
        Ok(())
    }

    /// Shows a state that changes nothing else. Lists should have it, but nothing depends on that.
    pub async fn announce(&self, state: State) {
        let record = SandboxRecord { state, ..self.record() };
        self.save(&record, &[]).await.ok();
        self.show(record);
    }

    async fn save(
        &self,
        record: &SandboxRecord,
        inherited: &[ProcessRecord],
    ) -> anyhow::Result<()> {
        let saved = self.service.store.save_sandbox(record, inherited).await;
        self.change_unstored.store(saved.is_err(), Ordering::Relaxed);
        saved
    }

    /// The room that a request brought, or else any that is free now. The owner never queues for
    /// room, since a request to destroy the sandbox would then wait too.
    pub async fn room(&self, brought: Option<Room>) -> Result<Room> {
        let Sandbox { account, id, .. } = &*self.sandbox;
        account.terms().need_active()?;
        let size = (self.origin.shape, self.sandbox.record.borrow().disk_mib);
        match brought {
            Some(room) => Ok(room),
            None => self.service.admit(account, *id, size, Wait::default()).await,
        }
    }

    pub fn machine(&self) -> Result<&Machine> {
        self.running.as_ref().map(|running| &running.machine).ok_or_else(|| self.sandbox.gone())
    }

    fn show(&self, record: SandboxRecord) {
        self.service.audit.meter(&record);
        self.count_storage(&record);
        count(record.state, 1);
        count(self.sandbox.record.send_replace(record).state, -1);
    }

    /// A sandbox counts as stored for as long as its record names a snapshot and no machine.
    pub fn count_storage(&self, record: &SandboxRecord) {
        let paused_in = record.origin.as_ref().filter(|_| record.machine.is_none());
        let bytes = paused_in.map_or(0, |snapshot| self.service.machines.blobs.space(snapshot));
        self.sandbox.account.meter.record(record.id, bytes);
    }

    /// Lets requests and traffic through to a machine that the record names.
    pub fn install(&mut self, machine: Machine, room: Room) {
        self.sandbox.activity.touch();
        self.sandbox.condemned.store(false, Ordering::SeqCst);
        self.sandbox.egress.suspend(!self.sandbox.account.terms().is_active());
        machine.open_gate(self.sandbox.egress.clone());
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
        let patience = Duration::from_secs(self.service.current().agent_timeout_seconds);
        let watch = watchdog::watch(self.sandbox.clone(), machine.agent.clone(), patience);
        AbortOnDropHandle::new(tokio::spawn(watch))
    }

    /// Pauses a sandbox that is still idle. If that fails it runs on, and is tried again later.
    async fn rest(&mut self) {
        let limit = self.record().settings.idle_pause_seconds.map(Duration::from_secs);
        if limit.is_some_and(|limit| self.sandbox.activity.idle_for() >= limit)
            && let Err(error) = self.pause().await
        {
            tracing::warn!(sandbox = %self.sandbox.id, "cannot pause an idle sandbox: {error}");
            self.undisturbed_until = Instant::now() + PAUSE_RETRY;
        }
        self.watch();
    }

    async fn expire(&mut self) {
        let record = self.record();
        if record.state == State::Paused {
            self.end_for(
                EndReason::Expired,
                Some("it was paused for longer than the operator keeps sandboxes".into()),
            )
            .await;
        } else if record.settings.on_expiry == OnExpiry::Destroy {
            self.end_for(EndReason::Expired, None).await;
        } else if let Err(error) = self.pause().await {
            tracing::warn!(sandbox = %record.id, "cannot pause an expired sandbox, so it runs on: {error}");
            self.undisturbed_until = Instant::now() + PAUSE_RETRY;
        }
    }

    pub async fn update(&mut self, caller: Caller, change: rest::UpdateSandbox) -> Result<()> {
        self.admit(Request::Update)?;
        let mut record = self.record();
        if let Some(labels) = change.labels {
            record.settings.labels = labels;
        }
        if let Some(ttl_seconds) = change.ttl_seconds {
            let terms = self.sandbox.account.terms();
            terms.check_ttl(&caller, Some(ttl_seconds), Some(&record))?;
            record.settings.ttl_seconds = ttl_seconds;
            record.deadline = record.deadline.reset(ttl_seconds);
            terms.cap(&mut record);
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
        let Ok(Some(_)) = self.admit(Request::End) else { return };
        let (before, reason) = (self.record(), label(ended.reason));
        tracing::info!(sandbox = %before.id, reason, detail = ended.detail, "ended");
        METRICS.endings.with_label_values(&[&reason]).inc();
        let record = before.ended_as(ended.clone());
        fault::step("end.begun").ok();
        let measured = async {
            match ended.cause {
                Cause::User => self.sandbox.measure_with_guest().await,
                _ => self.sandbox.measure().await,
            }
        };
        let (stored, ()) = tokio::join!(self.service.store.save_sandbox(&record, &[]), measured);
        fault::step("end.recorded").ok();
        self.show(record.clone());
        self.sandbox.agent.send_replace(None);
        if let Some(Running { machine, room, .. }) = self.running.take() {
            machine.agent.close();
            drop(machine);
            room.release().await;
        }
        if let Err(error) = stored {
            tracing::warn!(sandbox = %record.id, "cannot record an ending yet: {error:#}");
            self.ending_unstored = true;
        }
        self.sandbox.processes.end_all(self.sandbox.gone().to_string()).await;
        self.sandbox.traffic_reported().await;
        self.sandbox.journal.end(ended);
        self.service.push_files_later(Owned::Sandbox, record.id, self.sandbox.dir.clone());
    }
}

/// Keeps the gauge of sandboxes by state.
pub fn count(state: State, change: i64) {
    if state != State::Ended {
        METRICS.sandboxes.with_label_values(&[&label(state)]).add(change);
    }
}
