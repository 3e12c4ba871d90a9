//! In a cluster: gives queued runs to nodes with a free place, takes up those that this node is
//! given, and starts the runs of lost nodes over.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Cause, RunReason, RunResult, RunState};

use super::failure::Failure;
use super::job::Job;
use super::{Runs, plan, remove_tree};
use crate::cluster::{Call, Cluster, Node};
use crate::id::Id;
use crate::machine::back_off;
use crate::store::{Mover, Owned, RunRecord};

/// A run may be what kills its nodes.
const RETRIES: u32 = 2;

impl Runs {
    pub(super) fn serve_cluster(self: &Arc<Self>) {
        let Some(cluster) = self.service.cluster.clone() else { return };
        tokio::spawn(self.service.clone().tend_strays(Owned::Run, self.dir.clone()));
        let (this, its) = (self.clone(), cluster.clone());
        tokio::spawn(async move {
            this.service.for_lost_nodes(|node| this.retry_all(&its, node)).await
        });
        let this = self.clone();
        tokio::spawn(async move {
            let (mut beats, mut is_given) = (cluster.view.subscribe(), false);
            while !this.closing.is_cancelled() {
                tokio::select! {
                    () = cluster.runs_given.notified() => is_given = true,
                    _ = beats.changed() => this.give_away(&cluster).await,
                }
                if is_given {
                    let taken = this.take_up_given().await;
                    is_given = taken
                        .inspect_err(|error| tracing::warn!("cannot take up a run yet: {error:#}"))
                        .is_err();
                }
            }
        });
    }

    /// Below 0, so many are queued.
    pub fn free_places(&self) -> i64 {
        self.queue.free_places()
    }

    /// Another node for a new run, if one has more free places.
    pub fn place(&self) -> Option<Arc<Node>> {
        let cluster = self.service.cluster.as_ref()?;
        let draining = self.service.draining.load(Ordering::Relaxed);
        cluster
            .directory()
            .place_run(&cluster.id, if draining { i64::MIN } else { self.free_places() })
    }

    async fn give_away(&self, cluster: &Cluster) {
        let draining = self.service.draining.load(Ordering::Relaxed);
        let mut queued = self.select(|job| job.is_waiting());
        queued.sort_by_key(|job| job.id);
        for job in queued.into_iter().filter(|_| draining || self.free_places() < 0) {
            let to =
                cluster.directory().place_run(&cluster.id, if draining { i64::MIN } else { 0 });
            let Some(to) = to else { return };
            if let Err(error) = self.give(&job, &to.id).await {
                tracing::warn!(run = %job.id, "cannot give it to another node: {error:#}");
            }
        }
    }

    async fn give(&self, job: &Job, to: &str) -> Result<()> {
        let _admitting = self.service.turn_for("runs", &job.tenant).await;
        let (_turn, store) = (job.turn.lock().await, &self.service.store);
        if !job.is_waiting() {
            return Ok(());
        }
        let record = job.edit(|record| {
            record.revision += 1;
            record.clone()
        });
        let moved = store.move_run(Mover { from: store.own_node(), to }, &record).await;
        if !matches!(moved, Ok(true)) {
            // It may have landed all the same, or may yet. After a later write it no longer can.
            let mut pause = Duration::ZERO;
            let place = loop {
                let located = async {
                    job.update(|_| ()).await?;
                    store.locate(Owned::Run, job.id).await
                };
                match located.await {
                    Ok(place) => break place,
                    Err(_) => pause = back_off(pause),
                }
                tokio::time::sleep(pause).await;
            };
            if place.is_some_and(|(node, _)| node == store.own_node()) {
                return moved.map(drop);
            }
        }
        job.left.cancel();
        self.live.lock().remove(&job.id);
        self.queue.leave(&job.tenant, job.id);
        job.log.close();
        remove_tree(job.dir.clone()).await
    }

    pub(super) async fn take_up_given(self: &Arc<Self>) -> Result<()> {
        let (service, is_live) = (&self.service, |id| self.live.lock().contains_key(&id));
        for RunRecord { id, tenant, .. } in service.store.unfinished_runs().await? {
            if is_live(id) {
                continue;
            }
            // A new one is stored a moment before it is launched.
            let _turn = service.turn_for("runs", &tenant).await;
            let is_own = |(node, ended): (String, bool)| node == service.store.own_node() && !ended;
            if !is_live(id)
                && service.store.locate(Owned::Run, id).await?.is_some_and(is_own)
                && let Some(record) = service.store.run(&tenant, id).await?
            {
                self.take_up(record).await?;
            }
        }
        Ok(())
    }

    async fn retry_all(&self, cluster: &Cluster, from: String) -> Result<()> {
        let store = &self.service.store;
        for mut record in store.unended::<RunRecord>(Owned::Run, &from).await? {
            start_over(&mut record);
            let to = cluster.directory().place_run(&from, i64::MIN);
            let to = to.as_ref().map_or(&cluster.id, |node| &node.id);
            store.move_run(Mover { from: &from, to }, &record).await?;
        }
        store.take_ended(Owned::Run, &from).await
    }

    /// On whichever node has it. In a cluster it keeps trying, in the background, until one has.
    pub(super) async fn stop_anywhere(self: &Arc<Self>, run: Id, ending: RunResult) {
        let stopped = self.stop_here(run, ending.clone()).await;
        let Some(cluster) = self.service.cluster.clone().filter(|_| stopped.is_err()) else {
            return;
        };
        let (store, call) =
            (self.service.store.clone(), Call::StopRun { run, ending: ending.into() });
        tokio::spawn(async move {
            let attempt = || async {
                let Some((node, false)) = store.locate(Owned::Run, run).await? else {
                    return Ok(());
                };
                cluster
                    .call(&*cluster.node(&node).await?.context("its node has left")?, &call)
                    .await
                    .map(drop)
            };
            let mut pause = Duration::ZERO;
            while let Err(error) = attempt().await {
                tracing::warn!(%run, "cannot stop it yet: {error:#}");
                pause = back_off(pause);
                tokio::time::sleep(pause).await;
            }
        });
    }

    pub async fn stop_here(&self, run: Id, ending: RunResult) -> crate::sandbox::Result<()> {
        let job = self.live.lock().get(&run).cloned();
        let job = job.ok_or(crate::sandbox::Error::Moved)?;
        job.stop(ending).await;
        if job.left.is_cancelled() { Err(crate::sandbox::Error::Moved) } else { Ok(()) }
    }
}

/// All that it made is gone with its node, so even a verdict that was not yet shown is reached anew.
fn start_over(record: &mut RunRecord) {
    record.revision += 1;
    record.artifacts.clear();
    record.ending.take_if(|ending| ending.cause != Some(Cause::User));
    if record.ending.is_some() || record.run.state == RunState::Queued {
        return;
    }
    if record.retries >= RETRIES {
        let detail = format!("the nodes of all its {} attempts were lost", RETRIES + 1);
        record.ending = Some(*Failure::new(RunReason::PlatformError, Cause::Platform, detail).0);
        return;
    }
    record.retries += 1;
    (record.run.state, record.run.started_at, record.run.directory) =
        (RunState::Queued, None, None);
    (record.deadline, record.fork) = (None, None);
    record.run.cells.clear();
    if record.request.source.git.is_some() {
        record.source_bytes = None;
    }
    if let Some(description) = record.plan.take() {
        plan::adopt(record, description);
    }
}
