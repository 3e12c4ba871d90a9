//! This node among others: its lease, its view of them, its link to them, and its claims.
//!
//! Nodes are equal. They agree through the database alone, and never on the time of day.

mod claims;
mod directory;
mod lease;
mod link;

pub use claims::Held;
pub use directory::{Directory, Need, Node};
pub use lease::Standing;
pub use link::{Call, LINK_HEADER, Link, Listener, Passage, Unconnected, Unreachable};

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::bucket::Bucket;
use crate::store::{NodeRecord, Phase, Store};

/// How long a change waits for a node. One that misses it finds it at its next beat.
const ANNOUNCEMENT_PATIENCE: Duration = Duration::from_secs(10);

type Gauge = Box<dyn Fn(&mut NodeRecord) + Send + Sync>;

pub struct Cluster {
    pub id: String,
    pub bucket: Arc<Bucket>,
    pub link: Link,
    store: Store,
    record: Mutex<NodeRecord>,
    gauge: OnceLock<Gauge>,
    /// Replaced at each beat.
    pub view: watch::Sender<Arc<Directory>>,
    pub standing: watch::Sender<Standing>,
    lease: Mutex<lease::Lease>,
    beat_now: Notify,
    /// Signalled when this node has been given a run.
    pub runs_given: Notify,
}

impl Cluster {
    /// Takes a lease, and keeps it from now on.
    pub async fn join(
        store: Store,
        record: NodeRecord,
        link: Link,
        bucket: Arc<Bucket>,
    ) -> anyhow::Result<Arc<Self>> {
        let began = Instant::now();
        let pulse = store.join(&record).await?;
        let this = Arc::new(Self {
            id: store.own_node().into(),
            view: watch::Sender::default(),
            standing: watch::Sender::new(Standing::Held),
            lease: Mutex::new(lease::Lease::new(began)),
            record: Mutex::new(record),
            gauge: OnceLock::new(),
            beat_now: Notify::new(),
            runs_given: Notify::new(),
            bucket,
            link,
            store,
        });
        tokio::spawn(this.clone().keep_lease(pulse));
        Ok(this)
    }

    /// From now on, `gauge` brings what this node tells the others up to date.
    pub fn measure_with(&self, gauge: impl Fn(&mut NodeRecord) + Send + Sync + 'static) {
        self.gauge.set(Box::new(gauge)).ok();
    }

    /// This node as it is now.
    pub fn record(&self) -> NodeRecord {
        let mut record = self.record.lock().clone();
        if let Some(gauge) = self.gauge.get().filter(|_| record.phase != Phase::Stopped) {
            gauge(&mut record);
        }
        record
    }

    pub fn name(&self) -> String {
        self.record.lock().name.clone()
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.view.borrow().clone()
    }

    /// Whether the chores that one node does for all are this one's. Each is harmless done twice.
    pub fn leads(&self) -> bool {
        self.is_served() && self.directory().leader().is_some_and(|node| node.id == self.id)
    }

    /// By its id, also if it has joined since the last beat.
    pub async fn node(&self, id: &str) -> anyhow::Result<Option<Arc<Node>>> {
        match self.directory().get(id).filter(|node| node.is_present()) {
            Some(node) => Ok(Some(node.clone())),
            None => Ok(self.store.node(id).await?.map(|row| Arc::new(Node::from(row)))),
        }
    }

    /// Tells the others how this node is, and looks at how they are, without waiting for a beat.
    pub async fn report(&self) {
        // The first of these may have been under way.
        for _ in 0..2 {
            let mut view = self.view.subscribe();
            self.beat_now.notify_one();
            tokio::time::timeout(Duration::from_secs(2), view.changed()).await.ok();
        }
    }

    /// The lease runs on, for the next daemon.
    pub async fn sign_off(&self) {
        self.record.lock().phase = Phase::Stopped;
        self.report().await;
    }

    /// Gives up once the node is lost. A connection to one that is cut off would take a quarter of an
    /// hour to fail.
    pub async fn unless_lost<T>(
        &self,
        node: &Node,
        exchange: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut view = self.view.subscribe();
        let is_lost =
            |nodes: &Arc<Directory>| nodes.get(&node.id).is_some_and(|it| it.lost && !node.lost);
        tokio::select! {
            outcome = exchange => outcome,
            _ = view.wait_for(is_lost) => Err(Unreachable("its lease has run out".into()).into()),
        }
    }

    pub async fn call(&self, node: &Node, call: &Call) -> anyhow::Result<Option<String>> {
        self.unless_lost(node, self.link.call(node, call)).await
    }

    /// Gives each other node's answer, as far as it comes in time.
    pub async fn call_all(&self, call: &Call) -> Vec<Option<String>> {
        let directory = self.directory();
        let mut calls = Vec::new();
        for node in directory.nodes().filter(|node| node.id != self.id && node.is_serving()) {
            calls.push(tokio::time::timeout(ANNOUNCEMENT_PATIENCE, self.link.call(node, call)));
        }
        join_all(calls).await.into_iter().flatten().flatten().collect()
    }
}
