//! What the service does only in a cluster.
//!
//! A sandbox that has not ended is one node's, which alone has its owner. Only a paused one changes
//! node, in one write that counts its epoch up.

mod chores;
mod feed;
mod fence;
mod keep;
mod lost;
mod moves;
mod outage;
mod place;

pub use feed::Feed;

use std::sync::Arc;

use super::Service;

impl Service {
    /// Call it once the keys are loaded. On a single host it does nothing.
    pub fn serve_cluster(self: &Arc<Self>) {
        let Some(cluster) = &self.cluster else { return };
        tokio::spawn(self.clone().follow_changes(cluster.clone()));
        tokio::spawn(self.clone().keep_fence(cluster.clone()));
        tokio::spawn(self.clone().clear_lost_nodes(cluster.clone()));
        tokio::spawn(self.clone().move_while_draining(cluster.clone()));
        tokio::spawn(self.clone().do_chores(cluster.clone()));
    }
}
