//! Gives a paused sandbox to another node, takes one up, and empties a node that drains.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use blastwall_protocol::rest::State;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::cluster::{Call, Cluster, Need, Node};
use crate::fault;
use crate::id::Id;
use crate::machine::back_off;
use crate::metrics::METRICS;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::owner::{self, Owner};
use crate::sandbox::{Caller, Error, Result, Service, approval, process};
use crate::store::{Mover, Owned, SandboxRecord};

/// Each writes and uploads a guest's memory.
const MOVES_AT_ONCE: usize = 4;
/// How long a drain waits for a moment in which no client is waiting on the sandbox.
const COURTESY: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);
const DRAIN_RETRY: Duration = Duration::from_secs(2);
const WAKE_ATTEMPTS: u32 = 5;

impl Service {
    /// Whether the sandbox is here, once any move that it is in has ended.
    pub async fn has_settled(&self, id: Id) -> bool {
        let Some(sandbox) = self.live_by_id(id) else { return false };
        sandbox.moving.transfers_done().await;
        !sandbox.left.is_cancelled()
    }

    /// For a request that may wake it: moves a paused sandbox that cannot run here now, or not with
    /// its memory, to a node where it can.
    pub async fn rehome(&self, caller: &Caller, id: Id) {
        let (Some(cluster), Some(sandbox)) = (&self.cluster, self.live_by_id(id)) else { return };
        let record = sandbox.record.borrow().clone();
        if record.state != State::Paused || record.tenant != caller.tenant || !caller.sees(id) {
            return;
        }
        let (here, need) = (Node::here(&cluster.id, cluster.record()), need(&record));
        if !here.fits(need)
            && record.settings.work.is_none()
            && let Some(to) = cluster.directory().place(&here, need)
            && let Err(error) = self.detach(sandbox.move_to(to, false)).await
        {
            tracing::warn!(sandbox = %id, "cannot move it to a node with room: {error}");
        }
    }

    pub(super) async fn move_while_draining(self: Arc<Self>, cluster: Arc<Cluster>) {
        let mut beats = cluster.view.subscribe();
        while beats.changed().await.is_ok() {
            if self.draining.load(Ordering::Relaxed) && !self.closing.is_cancelled() {
                for (id, why) in self.move_all().await {
                    tracing::warn!(sandbox = id, "cannot move it yet: {why}");
                }
                sleep(DRAIN_RETRY).await;
            }
        }
    }

    /// Those that a drain has yet to move: not a run's or a build's, and with somewhere to go.
    pub fn movable(&self) -> Vec<Arc<Sandbox>> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let directory = cluster.directory();
        self.select(|record| {
            let has_place = || directory.shelter(&cluster.id, need(record).platform).is_some();
            record.settings.work.is_none() && record.ended.is_none() && has_place()
        })
    }

    /// Gives the reason for each that could not be moved.
    pub async fn move_all(&self) -> BTreeMap<String, String> {
        let Some(cluster) = &self.cluster else { return BTreeMap::new() };
        let (_turn, mut moves) = (self.turn_for("drain", "").await, Vec::new());
        let patient_until = Instant::now() + COURTESY;
        let mut sandboxes = self.movable();
        sandboxes.sort_by_key(|sandbox| sandbox.activity.is_held());
        for sandbox in sandboxes {
            moves.push(async move {
                while sandbox.activity.is_held() && Instant::now() < patient_until {
                    sleep(POLL).await;
                }
                let (record, directory) = (sandbox.record.borrow().clone(), cluster.directory());
                let to = match record.state {
                    State::Paused => directory.shelter(&cluster.id, need(&record).platform),
                    _ => directory.place(&Node::here(&cluster.id, cluster.record()), need(&record)),
                };
                let to = to.filter(|_| self.draining.load(Ordering::Relaxed))?;
                match self.detach(sandbox.move_to(to, true)).await {
                    Ok(()) | Err(Error::Ended(_) | Error::Moved) => None,
                    Err(error) => Some((record.id.to_string(), error.to_string())),
                }
            });
        }
        let outcomes: Vec<_> = stream::iter(moves).buffer_unordered(MOVES_AT_ONCE).collect().await;
        outcomes.into_iter().flatten().collect()
    }

    pub(in crate::sandbox) async fn receive_for_sure(self: Arc<Self>, id: Id) {
        let mut pause = Duration::ZERO;
        while let Err(error) = self.receive(id).await {
            tracing::warn!(sandbox = %id, "cannot take it up yet: {error}");
            pause = back_off(pause);
            sleep(pause).await;
        }
    }

    /// Takes up a paused sandbox, if it is this node's and has no owner yet.
    pub async fn receive(&self, id: Id) -> Result<()> {
        let this = self.shared()?;
        let take_up = async move {
            let _turn = this.turn_for("move", &id.to_string()).await;
            let record = this.store.own_sandbox(id).await?;
            let is_new =
                |record: &SandboxRecord| record.machine.is_none() && this.live_by_id(id).is_none();
            let Some(mut record) = record.filter(is_new) else { return Ok(()) };
            // The last daemon may have died as it began to resume it.
            let was_resuming = std::mem::replace(&mut record.state, State::Paused) != State::Paused;
            let Some(origin) = record.origin.as_ref().map(|origin| this.at_rest(origin)) else {
                return Ok(());
            };
            this.pull_files(Owned::Sandbox, id, this.directory(id)).await?;
            let approvals = this.store.approvals_in_effect(Some(id)).await?;
            let policy = this.compile_or_close(&format!("sandbox {id}"), &record.settings.policy);
            let _journal = this.journals.take_up(&record).await?;
            let (owner, mailbox) = this.assemble(record, origin, policy)?;
            if let Err(error) = process::take_up(&this, &owner.sandbox).await {
                owner.sandbox.left.cancel();
                return Err(error.into());
            }
            approval::take_up(&owner.sandbox, approvals).await;
            this.enrol(&owner.sandbox);
            if was_resuming {
                owner.announce(State::Paused).await;
            }
            tokio::spawn(owner.run(mailbox));
            Ok(())
        };
        // Apart from the caller, which may leave. Unlike `detach`, a shutdown need not wait for it.
        tokio::spawn(take_up).await.map_err(anyhow::Error::from)?
    }

    /// For a sandbox that was running on the node that has just given it to this one.
    pub async fn wake_received(&self, id: Id) -> Result<()> {
        let Some(sandbox) = self.live_by_id(id) else { return Ok(()) };
        self.detach(async move { sandbox.reach().await.map(drop) }).await
    }
}

pub(super) fn need(record: &SandboxRecord) -> Need<'_> {
    let with_memory =
        record.origin.as_ref().filter(|it| record.machine.is_some() || it.memory_lost.is_none());
    Need { shape: record.shape, template: None, platform: with_memory.map(|it| &it.platform) }
}

impl Sandbox {
    /// With `running_too`, one that runs is paused for it, and resumed there. New requests wait meanwhile.
    async fn move_to(self: Arc<Self>, to: Arc<Node>, running_too: bool) -> Result<()> {
        let (_moving, node) = (self.moving.transfer(), to.id.clone());
        let wake = self.ask(move |owner| Box::pin(owner.leave(node, running_too))).await?;
        let Some(cluster) = &self.service.cluster else { return Ok(()) };
        let mut pause = Duration::ZERO;
        for _ in 0..WAKE_ATTEMPTS {
            match cluster.call(&to, &Call::Receive { sandbox: self.id, wake }).await {
                Err(error) if wake => {
                    tracing::warn!(sandbox = %self.id, "it has moved, and is still paused: {error}")
                }
                _ => break,
            }
            pause = back_off(pause);
            sleep(pause).await;
        }
        Ok(())
    }
}

impl Owner {
    /// Says whether it was running. If it fails, such a one runs on here.
    async fn leave(&mut self, to: String, running_too: bool) -> Result<bool> {
        let was_running = self.running.is_some();
        if was_running && !running_too {
            return Err(Error::Interrupted);
        }
        self.pause().await?;
        let left = self.hand_to(&to).await;
        if left.is_err() && was_running {
            self.wake(None).await.ok();
        }
        left.map(|()| was_running)
    }

    async fn hand_to(&mut self, to: &str) -> Result<()> {
        let (service, id) = (self.service.clone(), self.sandbox.id);
        let _turn = service.turn_for("move", &id.to_string()).await;
        let (store, from) = (&service.store, service.store.own_node());
        process::flush(&service, &self.sandbox).await?;
        service.push_files(Owned::Sandbox, id, service.directory(id)).await?;
        service.journals.flush().await;
        fault::step("move.uploaded").map_err(anyhow::Error::from)?;
        let record = SandboxRecord { epoch: self.record().epoch + 1, ..self.record() };
        let moved = store.move_sandbox(Mover { from, to }, State::Paused, &record).await;
        if !matches!(moved, Ok(true)) {
            // The write may have landed all the same, or may yet. This one waits for it, and undoes
            // nothing: it either fails or puts the epoch out of its reach.
            let mut pause = Duration::ZERO;
            let stayed = loop {
                match store.save_sandbox(&record, &[]).await {
                    Err(error) if crate::store::is_outage(&error) => pause = back_off(pause),
                    outcome => break outcome.is_ok(),
                }
                sleep(pause).await;
            };
            if stayed {
                self.sandbox.record.send_replace(record);
                return Err(moved.err().map_or(Error::Interrupted, Error::from));
            }
        }
        fault::step("move.recorded").ok();
        self.sandbox.left.cancel();
        service.forget(id);
        owner::count(State::Paused, -1);
        self.sandbox.account.meter.record(id, 0);
        service.remove_directory(id).await.ok();
        METRICS.moves.inc();
        tracing::info!(sandbox = %id, node = to, "moved");
        Ok(())
    }
}
