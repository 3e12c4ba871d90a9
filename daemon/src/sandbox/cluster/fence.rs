//! Keeps this node's guests from acting while its lease may pass on.
//!
//! It goes past the sandboxes' owners, any of which may be waiting for the database.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use crate::cluster::{Cluster, Standing};
use crate::metrics::METRICS;
use crate::sandbox::Service;

/// A machine that was being started may have come since.
const AGAIN: Duration = Duration::from_secs(1);
const LAST_WORDS: Duration = Duration::from_secs(5);

impl Service {
    pub(super) async fn keep_fence(self: Arc<Self>, cluster: Arc<Cluster>) {
        let (mut standing, mut may_be_stopped) = (cluster.standing.subscribe(), false);
        loop {
            let fenced = *standing.borrow_and_update() >= Standing::Fenced;
            self.egress.fenced.store(fenced, Ordering::SeqCst);
            if fenced || may_be_stopped {
                let outcome = self.machines.fence(fenced).await;
                let outcome = outcome.inspect_err(|error| tracing::error!(fenced, "{error:#}"));
                may_be_stopped = fenced || outcome.is_err();
            }
            METRICS.fenced.set(fenced.into());
            timeout(if may_be_stopped { AGAIN } else { Duration::MAX }, standing.changed())
                .await
                .ok();
        }
    }

    /// For a node whose lease has passed on: its guests are copies of what has ended or moved.
    pub async fn abandon(&self) {
        self.egress.fenced.store(true, Ordering::SeqCst);
        self.machines.fence(true).await.ok();
        self.closing.cancel();
        let (all, mut removals) = (self.select(|_| true), Vec::new());
        for sandbox in &all {
            sandbox.left.cancel();
            let machine = sandbox.record.borrow().machine.as_ref().map(|machine| machine.id);
            removals.extend(machine.map(|machine| self.machines.remove(machine)));
        }
        // What the guests did before the fence belongs in the log.
        let _ = tokio::join!(join_all(removals), timeout(LAST_WORDS, self.audit.flush()));
    }
}
