//! A sandbox's unfinished processes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Process;
use super::pump::{Launch, Pump};
use super::retention::Retention;
use crate::id::Id;
use crate::sandbox::Service;
use crate::sandbox::handle::Sandbox;
use crate::snapshot::archive::sync_tree;
use crate::store::ProcessRecord;

type Seen = Mutex<BTreeMap<Id, ProcessRecord>>;

#[derive(Default)]
pub struct Table {
    running: Mutex<HashMap<Id, Arc<Process>>>,
    era: Mutex<Arc<Era>>,
    witness: Mutex<Weak<Seen>>,
    exited: Mutex<Retention>,
}

/// The pumps of one generation of the sandbox, which all end together.
#[derive(Default)]
pub struct Era {
    pub over: CancellationToken,
    pub why: OnceLock<String>,
    pumps: TaskTracker,
}

/// Notes every process that runs at any moment while it is held.
pub struct Witness(Arc<Seen>);

impl Table {
    pub(super) fn get(&self, id: Id) -> Option<Arc<Process>> {
        self.running.lock().get(&id).cloned()
    }

    pub(super) fn running(&self) -> Vec<ProcessRecord> {
        self.running.lock().values().map(|process| process.record()).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.running.lock().len()
    }

    fn insert(&self, process: Arc<Process>) {
        let id = process.state.borrow().record.id;
        self.running.lock().insert(id, process.clone());
        if let Some(seen) = self.witness.lock().upgrade() {
            seen.lock().insert(id, process.record());
        }
    }

    /// For one that has exited. Gives the older ones whose output must now be deleted.
    pub(super) fn retire(&self, process: &Process) -> Vec<Id> {
        let id = process.state.borrow().record.id;
        self.running.lock().remove(&id);
        self.exited.lock().exited(id, process.held_bytes())
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.running.lock().values().map(|process| process.held_bytes()).sum()
    }

    pub(super) fn era(&self) -> Arc<Era> {
        self.era.lock().clone()
    }

    pub fn records(&self) -> Vec<ProcessRecord> {
        self.witness().records()
    }

    pub fn witness(&self) -> Witness {
        let seen = Arc::<Seen>::default();
        *self.witness.lock() = Arc::downgrade(&seen);
        let running: Vec<_> =
            self.running.lock().iter().map(|(&id, process)| (id, process.record())).collect();
        seen.lock().extend(running);
        Witness(seen)
    }

    /// Gives every unfinished process an exit that says `why`, and waits until readers can see it.
    pub async fn end_all(&self, why: String) {
        let era = self.era();
        era.why.set(why).ok();
        era.over.cancel();
        era.pumps.close();
        era.pumps.wait().await;
    }

    /// As `end_all`, and then takes new processes again.
    pub async fn replace(&self, why: String) {
        self.end_all(why).await;
        *self.era.lock() = Arc::default();
    }
}

impl Witness {
    /// Oldest first.
    pub fn records(self) -> Vec<ProcessRecord> {
        self.0.lock().values().cloned().collect()
    }
}

/// Starts copying a process's output. With `launch`, starts the process too.
pub(super) fn follow(
    service: &Arc<Service>,
    sandbox: &Arc<Sandbox>,
    era: Arc<Era>,
    process: Arc<Process>,
    launch: Option<Launch>,
) {
    sandbox.processes.insert(process.clone());
    let pumps = era.pumps.clone();
    pumps.spawn(Pump::new(service.clone(), sandbox.clone(), process, launch).run(era));
}

/// Follows the processes that came with a clone's memory.
pub fn inherit(service: &Arc<Service>, sandbox: &Arc<Sandbox>, records: Vec<ProcessRecord>) {
    for record in records {
        sandbox.journal.found_running(&record);
        follow(service, sandbox, sandbox.processes.era(), Process::new(record, &sandbox.dir), None);
    }
}

/// Follows the processes that the store has as running in the sandbox's present generation.
pub async fn take_up(service: &Arc<Service>, sandbox: &Arc<Sandbox>) -> anyhow::Result<()> {
    let generation = sandbox.record.borrow().generation;
    let current = |record: &ProcessRecord| record.generation == generation;
    let mut running = service.store.unfinished_processes(sandbox.id).await?;
    running.retain(current);
    let ids: Vec<_> = running.iter().map(|record| record.id).collect();
    *sandbox.processes.exited.lock() = Retention::load(&sandbox.dir, &ids)?;
    for record in running {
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

/// Makes the sandbox's output outlast a power failure, as its snapshot is about to. Output that
/// arrives later has not been acknowledged in the snapshot, so the agent will send it again.
pub async fn flush(service: &Service, sandbox: &Sandbox) -> anyhow::Result<()> {
    for record in sandbox.processes.records() {
        service.store.save_process(&sandbox.tenant, sandbox.id, &record).await?;
    }
    let dir = sandbox.dir.clone();
    Ok(tokio::task::spawn_blocking(move || sync_tree(&dir)).await??)
}
