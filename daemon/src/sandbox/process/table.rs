//! A sandbox's unfinished processes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use blastwall_protocol::guest::Spawn;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Process;
use super::pump::Pump;
use crate::id::Id;
use crate::sandbox::Service;
use crate::sandbox::handle::Sandbox;
use crate::store::ProcessRecord;

#[derive(Default)]
pub struct Table {
    running: Mutex<HashMap<Id, Arc<Process>>>,
    era: Mutex<Arc<Era>>,
}

/// The pumps of one generation of the sandbox, which all end together.
#[derive(Default)]
pub struct Era {
    pub over: CancellationToken,
    pub why: OnceLock<String>,
    pumps: TaskTracker,
}

impl Table {
    pub(super) fn get(&self, id: Id) -> Option<Arc<Process>> {
        self.running.lock().get(&id).cloned()
    }

    pub(super) fn count(&self) -> usize {
        self.running.lock().len()
    }

    pub(super) fn remove(&self, id: Id) {
        self.running.lock().remove(&id);
    }

    pub(super) fn era(&self) -> Arc<Era> {
        self.era.lock().clone()
    }

    /// Gives every unfinished process an exit that says `why`, and waits until readers can see it.
    pub async fn end_all(&self, why: String) {
        let era = self.era();
        era.why.set(why).ok();
        era.over.cancel();
        era.pumps.close();
        era.pumps.wait().await;
    }
}

/// Starts copying a process's output. With `spawn`, starts the process too.
pub(super) fn follow(
    service: &Arc<Service>,
    sandbox: &Arc<Sandbox>,
    era: Arc<Era>,
    process: Arc<Process>,
    spawn: Option<Spawn>,
) {
    sandbox.processes.running.lock().insert(process.state.borrow().record.id, process.clone());
    let pumps = era.pumps.clone();
    pumps.spawn(Pump::new(service.clone(), sandbox.clone(), process, spawn).run(era));
}

/// Follows the processes that the store has as running in the sandbox's present generation.
pub async fn take_up(service: &Arc<Service>, sandbox: &Arc<Sandbox>) -> anyhow::Result<()> {
    let generation = sandbox.record.borrow().generation;
    let current = |record: &ProcessRecord| record.generation == generation;
    for record in service.store.unfinished_processes(sandbox.id).await?.into_iter().filter(current)
    {
        follow(
            service,
            sandbox,
            sandbox.processes.era(),
            Process::load(record, &sandbox.dir)?,
            None,
        );
    }
    Ok(())
}
