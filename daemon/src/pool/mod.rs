//! Restored, warmed machines waiting for a first owner.
//!
//! A machine leaves the pool once and never returns: its memory then holds a tenant's data.

mod capacity;
mod demand;
mod shelf;

pub use capacity::{Capacity, NoRoom, Pressure, Room, Size};
pub use demand::Demand;

use std::collections::HashMap;
use std::sync::Arc;

use blastwall_protocol::rest::StartedFrom;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::shelf::Shelf;
use crate::config::Config;
use crate::machine::{Machine, Machines};
use crate::snapshot::Pinned;
use crate::store::{DEFAULT_TENANT, Vacancy};
use crate::template::{self, Fault, Templates, Variant};

pub struct Pool {
    pub capacity: Arc<Capacity>,
    machines: Arc<Machines>,
    templates: Arc<Templates>,
    /// By the name of a built-in template, or of one of the default tenant's.
    shelves: HashMap<String, Arc<Shelf>>,
    budget_bytes: u64,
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
            let memory_mib = pool.memory_mib.or(template::BuiltIn::memory_mib(name, config));
            let shape = config.shape(pool.vcpus, memory_mib).map_err(anyhow::Error::msg)?;
            shelves.insert(name.clone(), Arc::new(Shelf::new(name, shape, pool.bounds())));
        }
        let budget_mib = config.capacity.pool_memory_mib.unwrap_or(crate::host::memory_mib() / 10);
        Ok(Arc::new(Self {
            budget_bytes: u64::from(budget_mib) << 20,
            capacity: Capacity::of_host(config)?,
            machines,
            templates,
            shelves,
            closed: CancellationToken::new(),
            tenders: TaskTracker::new(),
        }))
    }

    /// Builds the snapshot of `base` if that is pooled, then fills the pool in the background.
    pub async fn start(self: &Arc<Self>) -> anyhow::Result<()> {
        if let Some(shelf) = self.shelves.get(template::BASE) {
            shelf.aim(self).await?;
        }
        for (name, shelf) in &self.shelves {
            if !self.templates.is_unprepared(name)
                && matches!(self.templates.find(DEFAULT_TENANT, name).await, Ok(None))
            {
                tracing::warn!("[pool.{name}] stays empty until the operator builds that template");
            }
            self.tenders.spawn(shelf.clone().tend(self.clone()));
        }
        Ok(())
    }

    /// A warm machine if there is one, and otherwise one restored now.
    pub async fn take(&self, variant: &Variant) -> Result<(Fresh, StartedFrom), Fault> {
        let shelf = self.shelves.get(&variant.template.info.name);
        match shelf.and_then(|shelf| shelf.take(variant)) {
            Some(fresh) => Ok((fresh, StartedFrom::Pool)),
            None => Ok((self.restore(variant).await?, StartedFrom::Restore)),
        }
    }

    async fn restore(&self, variant: &Variant) -> Result<Fresh, Fault> {
        let (machine, snapshot) = self.templates.clone_of(variant, None).await?;
        Ok(Fresh { machine, snapshot })
    }

    pub fn vacancy(&self) -> Vacancy {
        let warm = self.shelves.values().map(|shelf| shelf.offer()).collect();
        Vacancy { warm, ..self.capacity.vacancy() }
    }

    fn unspent_bytes(&self) -> u64 {
        self.budget_bytes.saturating_sub(self.shelves.values().map(|shelf| shelf.bytes()).sum())
    }

    /// Lets go of the idle machines for their memory's sake, and says whether there were any.
    pub fn give_way(&self) -> bool {
        self.shelves.values().map(|shelf| shelf.empty()).sum::<usize>() > 0
    }

    /// Stops refilling, and lets go of the idle machines.
    pub async fn close(&self) {
        self.closed.cancel();
        self.tenders.close();
        self.tenders.wait().await;
    }
}
