//! Keeps this node's lease, and takes those of nodes that have fallen silent.
//!
//! A node fences itself two thirds of a lease after it sent its last beat that was answered. Another
//! takes that lease only after watching a whole lease go by, on its own clock, with no new beat. So
//! the fence comes first; and after an outage of the database, everybody's time starts anew.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Cluster, Directory};
use crate::metrics::METRICS;
use crate::store::{NodeRow, Pulse};

const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_BEAT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Standing {
    Held,
    /// The database does not answer, or its changes cannot be read, so requests are refused.
    Cut,
    /// That has lasted so long that the lease may pass on soon.
    Fenced,
    /// It has.
    Lost,
}

pub(super) struct Lease {
    /// When the last beat that was answered was sent.
    renewed: Instant,
    is_failing: bool,
    /// When the fence last came down.
    unfenced: Option<Instant>,
}

impl Lease {
    pub fn new(renewed: Instant) -> Self {
        Self { renewed, is_failing: false, unfenced: None }
    }
}

/// Each node's beats, and since when this node has seen them stand there.
#[derive(Default)]
struct Vigil(HashMap<String, (i64, Instant)>);

impl Vigil {
    /// Gives the nodes whose lease has run out, with their beats.
    fn observe(&mut self, nodes: &[NodeRow], now: Instant) -> Vec<(String, i64)> {
        let (before, mut silent) = (std::mem::take(&mut self.0), Vec::new());
        for node in nodes.iter().filter(|node| !node.lost) {
            let same = before.get(&node.id).filter(|(beats, _)| *beats == node.beats);
            let since = same.map_or(now, |(_, since)| *since);
            if now - since >= Duration::from_secs(node.record.lease_seconds) {
                silent.push((node.id.clone(), node.beats));
            }
            self.0.insert(node.id.clone(), (node.beats, since));
        }
        silent
    }
}

impl Cluster {
    pub fn is_served(&self) -> bool {
        *self.standing.borrow() == Standing::Held
    }

    pub async fn reaches(&self, standing: Standing) {
        self.standing.subscribe().wait_for(|now| *now >= standing).await.ok();
    }

    /// Whether guests have been frozen at any moment of this last while.
    pub fn was_fenced_within(&self, time: Duration) -> bool {
        *self.standing.borrow() >= Standing::Fenced
            || self.lease.lock().unfenced.is_some_and(|at| at.elapsed() < time)
    }

    /// For when this node may have missed a revocation. It then serves nothing.
    pub fn fell_behind(&self) {
        self.sink_to(Standing::Cut);
    }

    /// For when this node has taken up all that changed meanwhile. It then serves again.
    pub fn caught_up(&self) {
        let mut lease = self.lease.lock();
        if lease.is_failing || Instant::now() >= lease.renewed + self.fence_after() {
            return;
        }
        self.standing.send_if_modified(|standing| {
            if *standing == Standing::Fenced {
                lease.unfenced = Some(Instant::now());
            }
            let recovers = matches!(standing, Standing::Cut | Standing::Fenced);
            if recovers {
                tracing::info!("the database answers again");
                *standing = Standing::Held;
            }
            recovers
        });
    }

    fn fence_after(&self) -> Duration {
        Duration::from_secs(self.record.lock().lease_seconds) * 2 / 3
    }

    fn sink_to(&self, worse: Standing) -> bool {
        self.standing.send_if_modified(|standing| {
            let sinks = *standing < worse;
            if sinks {
                *standing = worse;
            }
            sinks
        })
    }

    pub(super) async fn keep_lease(self: Arc<Self>, pulse: Pulse) {
        let fence = async {
            loop {
                let due = self.lease.lock().renewed + self.fence_after();
                if Instant::now() >= due && self.sink_to(Standing::Fenced) {
                    tracing::error!("the lease is running out, so the sandboxes here are frozen");
                }
                sleep_until(due.max(Instant::now() + RETRY)).await;
            }
        };
        tokio::select! {
            () = self.beat_until_lost(pulse) => drop(self.sink_to(Standing::Lost)),
            never = fence => never,
        }
    }

    async fn beat_until_lost(&self, mut pulse: Pulse) {
        let interval = LONGEST_INTERVAL.min(self.fence_after() / 8);
        let patience = LONGEST_BEAT.min(self.fence_after() / 2);
        let (mut vigil, mut silent) = (Vigil::default(), Vec::new());
        loop {
            let (sent, record) = (Instant::now(), self.record());
            let beat = timeout(patience, pulse.beat(&record, &silent)).await;
            match beat.unwrap_or_else(|late| Err(late.into())) {
                Ok(None) => return,
                Ok(Some(nodes)) => {
                    for node in nodes.iter().filter(|node| node.lost) {
                        if silent.contains(&(node.id.clone(), node.beats)) {
                            tracing::warn!(node = node.record.name, "a node's lease has run out");
                        }
                    }
                    silent = vigil.observe(&nodes, Instant::now());
                    {
                        let mut lease = self.lease.lock();
                        (lease.renewed, lease.is_failing) = (sent, false);
                    }
                    self.show(Directory::new(nodes));
                    timeout(interval, self.beat_now.notified()).await.ok();
                }
                Err(error) => {
                    (vigil, silent) = Default::default();
                    self.lease.lock().is_failing = true;
                    if self.sink_to(Standing::Cut) {
                        tracing::warn!("cannot renew this node's lease: {error:#}");
                    }
                    sleep(RETRY).await;
                }
            }
        }
    }

    fn show(&self, directory: Directory) {
        METRICS.nodes.reset();
        for node in directory.nodes() {
            METRICS.nodes.with_label_values(&[&crate::metrics::label(node.state())]).inc();
        }
        self.view.send_replace(Arc::new(directory));
    }
}

#[cfg(test)]
mod tests {
    use super::super::directory::tests::row;
    use super::*;

    #[test]
    fn a_lease_runs_out_only_after_a_whole_one_was_watched_without_a_beat() {
        let (start, mut vigil) = (Instant::now(), Vigil::default());
        // The database's clock has no say.
        let at = |beats| [NodeRow { beats, silent_ms: 1_000_000, ..row(0) }];
        let mut silent =
            |beats, second| vigil.observe(&at(beats), start + Duration::from_secs(second));
        assert_eq!([silent(5, 0), silent(5, 59), silent(6, 60), silent(6, 119)].concat(), []);
        assert_eq!(silent(6, 120), [(row(0).id, 6)]);
    }
}
