//! Restored, warmed machines waiting for a first owner.
//!
//! A machine leaves the pool once and never returns: its memory then holds a tenant's data.

mod capacity;
mod shelf;

pub use capacity::{Capacity, NoRoom, Room};

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::rest::StartedFrom;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::shelf::Shelf;
use crate::config::Config;
use crate::machine::{Machine, Machines, Restore};
use crate::snapshot::Pinned;
use crate::template::{Templates, Variant};

pub struct Pool {
    machines: Arc<Machines>,
    templates: Arc<Templates>,
    shelves: HashMap<Variant, Arc<Shelf>>,
    closed: CancellationToken,
    tenders: TaskTracker,
}

/// A machine that nobody has used, and the snapshot that it came from.
pub struct Fresh {
    pub machine: Machine,
    pub snapshot: Pinned,
}

impl Pool {
    pub fn new(
        config: &Config,
        machines: Arc<Machines>,
        templates: Arc<Templates>,
    ) -> anyhow::Result<Arc<Self>> {
        let mut shelves = HashMap::new();
        for (name, pool) in &config.pool {
            let shape = config.shape(pool.vcpus, pool.memory_mib).map_err(anyhow::Error::msg)?;
            let variant = templates.variant(name, shape, config.defaults.disk_mib);
            let variant =
                variant.with_context(|| format!("[pool.{name}]: there is no such template"))?;
            shelves.insert(variant.clone(), Arc::new(Shelf::new(variant, pool.bounds())));
        }
        Ok(Arc::new(Self {
            machines,
            templates,
            shelves,
            closed: CancellationToken::new(),
            tenders: TaskTracker::new(),
        }))
    }

    /// Builds the pooled templates' snapshots, then keeps the pool filled in the background.
    pub async fn start(self: &Arc<Self>) -> anyhow::Result<()> {
        for (variant, shelf) in &self.shelves {
            self.templates.snapshot(variant).await?;
            self.tenders.spawn(shelf.clone().tend(self.clone()));
        }
        Ok(())
    }

    /// A warm machine if there is one, and otherwise one restored now.
    pub async fn take(&self, variant: &Variant) -> anyhow::Result<(Fresh, StartedFrom)> {
        match self.shelves.get(variant).and_then(|shelf| shelf.take()) {
            Some(fresh) => Ok((fresh, StartedFrom::Pool)),
            None => Ok((self.restore(variant).await?, StartedFrom::Restore)),
        }
    }

    async fn restore(&self, variant: &Variant) -> anyhow::Result<Fresh> {
        let snapshot = self.templates.snapshot(variant).await?;
        Ok(Fresh { machine: self.machines.restore(&snapshot, Restore::Clone).await?, snapshot })
    }

    /// Stops refilling, and lets go of the idle machines.
    pub async fn close(&self) {
        self.closed.cancel();
        self.tenders.close();
        self.tenders.wait().await;
    }
}
