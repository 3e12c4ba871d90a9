//! The sandboxes of this host, by id.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blastwall_protocol::rest::{self, Cause, EndReason, Ended, State};
use chrono::Utc;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::cluster::Feed;
use super::handle::{Job, Sandbox};
use super::idempotency::InFlight;
use super::keys::Keys;
use super::oversee::Oversight;
use super::owner::{self, Owner};
use super::policy::Compiled;
use super::secrets::Shelf;
use super::tenants::Tenants;
use super::{Caller, Error, Result, check, view};
use crate::audit::Audit;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::egress::Egress;
use crate::id::Id;
use crate::journal::Journals;
use crate::machine::Machines;
use crate::pool::Pool;
use crate::snapshot::Pinned;
use crate::store::{SandboxRecord, Settings, Store};
use crate::template::Templates;
use crate::vault::Vault;
use crate::webhook::Webhook;

/// How long a shutdown waits for the files of what has ended.
const UPLOAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

pub struct Parts {
    pub config: Config,
    pub store: Store,
    pub machines: Arc<Machines>,
    pub templates: Arc<Templates>,
    pub pool: Arc<Pool>,
    pub egress: Arc<Egress>,
    pub vault: Vault,
    pub audit: Arc<Audit>,
    pub uploads: super::Uploads,
    pub webhook: Option<Webhook>,
    /// `None` on a single host.
    pub cluster: Option<Arc<Cluster>>,
    /// Holds a directory for each sandbox that has something to keep.
    pub dir: PathBuf,
}

pub struct Service {
    parts: Parts,
    /// `config`, with what has been reloaded since.
    current: Mutex<Arc<Config>>,
    pub keys: Keys,
    pub(super) tenants: Tenants,
    pub(super) secrets: Shelf,
    pub(super) in_flight: InFlight,
    pub(super) journals: Arc<Journals>,
    live: Mutex<HashMap<Id, Arc<Sandbox>>>,
    changes: TaskTracker,
    pub(super) feed: Feed,
    /// The files of what has ended, on their way to the bucket.
    pub uploading: TaskTracker,
    pub closing: CancellationToken,
    /// While set, no sandbox, run or build is started for a client.
    pub draining: AtomicBool,
}

impl std::ops::Deref for Service {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

pub(super) enum Found {
    Live(Arc<Sandbox>),
    Ended(Box<SandboxRecord>),
}

impl Found {
    pub fn id(&self) -> Id {
        match self {
            Self::Live(sandbox) => sandbox.id,
            Self::Ended(record) => record.id,
        }
    }

    pub fn view(&self) -> rest::Sandbox {
        match self {
            Self::Live(sandbox) => view::sandbox(&sandbox.record.borrow()),
            Self::Ended(record) => view::sandbox(record),
        }
    }

    pub fn settings(&self) -> Settings {
        match self {
            Self::Live(sandbox) => sandbox.record.borrow().settings.clone(),
            Self::Ended(record) => record.settings.clone(),
        }
    }

    /// Cancelled once another node has it.
    pub fn left(&self) -> CancellationToken {
        match self {
            Self::Live(sandbox) => sandbox.left.clone(),
            Self::Ended(_) => CancellationToken::new(),
        }
    }

    pub fn live(self) -> Result<Arc<Sandbox>> {
        match self {
            Self::Live(sandbox) => Ok(sandbox),
            Self::Ended(record) => Err(record.ended.map_or(Error::Interrupted, Error::Ended)),
        }
    }
}

impl Service {
    pub fn new(parts: Parts) -> Arc<Self> {
        let tenants = Tenants::default();
        Arc::new_cyclic(|this| Self {
            feed: Feed::new(this.clone()),
            uploading: TaskTracker::new(),
            current: Mutex::new(Arc::new(parts.config.clone())),
            journals: Journals::start_audited(parts.store.clone(), parts.audit.clone()),
            parts,
            keys: Keys::new(tenants.clone()),
            tenants,
            secrets: Shelf::default(),
            in_flight: InFlight::default(),
            live: Mutex::default(),
            changes: TaskTracker::new(),
            closing: CancellationToken::new(),
            draining: AtomicBool::new(false),
        })
    }

    pub fn current(&self) -> Arc<Config> {
        self.current.lock().clone()
    }

    /// Takes up the settings that are read through `current`.
    pub fn reload(&self, config: Arc<Config>) -> anyhow::Result<()> {
        *self.current.lock() = config;
        Ok(())
    }

    /// Runs and builds that are under way go on making sandboxes.
    pub fn refuse_if_draining(&self, caller: &Caller) -> Result<()> {
        let refused = caller.work.is_none() && self.draining.load(Ordering::Relaxed);
        if refused { Err(Error::Draining) } else { Ok(()) }
    }

    /// Runs a change to its end even if the caller leaves.
    pub async fn detach<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        self.changes.spawn(change.in_current_span()).await.map_err(anyhow::Error::from)?
    }

    /// Makes a sandbox's handle and owner, which nobody can find until `enrol`.
    pub(super) fn assemble(
        self: &Arc<Self>,
        record: SandboxRecord,
        origin: Pinned,
        policy: Compiled,
    ) -> anyhow::Result<(Owner, mpsc::Receiver<Job>)> {
        let dir = self.dir.join(record.id.to_string());
        let account = self.tenants.get(&record.tenant)?;
        let policy = self.stack(&account, &record.settings.ceilings, policy);
        let journal = self.journals.open(&record);
        let oversight =
            Arc::new(Oversight { journal: journal.clone(), sandbox: Default::default() });
        let session = || {
            let layers = policy.layers();
            let names = dir.join("names");
            self.egress.session(&record.tenant, layers, names, &origin.names, oversight.clone())
        };
        // The file is not synced as it grows. After a power failure the snapshot's list stands in.
        let egress = match session() {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                std::fs::remove_file(dir.join("names"))?;
                session()?
            }
            session => session?,
        };
        egress.limit_rate(record.settings.rates.network_bytes_per_second);
        let (mailbox, jobs) = mpsc::channel(16);
        let sandbox = Arc::new(Sandbox {
            service: self.clone(),
            id: record.id,
            tenant: record.tenant.clone(),
            account,
            dir,
            record: watch::Sender::new(record),
            agent: watch::Sender::new(None),
            egress,
            journal,
            activity: Default::default(),
            processes: Default::default(),
            mailbox,
            policy: watch::Sender::new(policy),
            restacking: Default::default(),
            condemned: Default::default(),
            left: CancellationToken::new(),
            moving: Default::default(),
            desk: Default::default(),
        });
        sandbox.answer_violations();
        oversight.sandbox.get_or_init(|| Arc::downgrade(&sandbox));
        Ok((
            Owner {
                service: self.clone(),
                sandbox,
                origin,
                running: None,
                ending_unstored: false,
                change_unstored: AtomicBool::new(false),
                undisturbed_until: tokio::time::Instant::now(),
            },
            jobs,
        ))
    }

    pub(super) fn enrol(&self, sandbox: &Arc<Sandbox>) {
        owner::count(sandbox.record.borrow().state, 1);
        self.live.lock().insert(sandbox.id, sandbox.clone());
        // Last, so that a change to a secret or a ceiling comes before this or finds the sandbox.
        drop(sandbox.restack(None));
        self.attach_secrets(sandbox);
    }

    pub(super) fn live_by_id(&self, id: Id) -> Option<Arc<Sandbox>> {
        self.live.lock().get(&id).cloned()
    }

    pub(super) fn forget(&self, id: Id) {
        self.live.lock().remove(&id);
    }

    /// Another tenant's sandbox does not exist. Nor does any other, for a one-sandbox key.
    pub(super) async fn find(&self, caller: &Caller, id: &str) -> Result<Found> {
        let missing = || Error::SandboxNotFound(check::excerpt(id));
        let id = id.parse().ok().filter(|id| caller.sees(*id)).ok_or_else(missing)?;
        let live =
            || self.live.lock().get(&id).filter(|sandbox| sandbox.tenant == caller.tenant).cloned();
        if let Some(sandbox) = live() {
            return Ok(Found::Live(sandbox));
        }
        let record = self.store.sandbox(&caller.tenant, id).await?.ok_or_else(missing)?;
        if record.ended.is_some() {
            return Ok(Found::Ended(record.into()));
        }
        if self.cluster.is_some() {
            self.store.own_sandbox(id).await?.ok_or(Error::Moved)?;
            self.receive(id).await?;
        }
        // A list can show a new sandbox in the moment between its being stored and enrolled.
        for _ in 0..200 {
            match live() {
                Some(sandbox) => return Ok(Found::Live(sandbox)),
                None => tokio::time::sleep(std::time::Duration::from_millis(25)).await,
            }
        }
        Err(missing())
    }

    /// As `find`, on whichever node it is.
    pub(super) async fn record_of(&self, caller: &Caller, id: &str) -> Result<SandboxRecord> {
        let missing = || Error::SandboxNotFound(check::excerpt(id));
        let id = id.parse().ok().filter(|id| caller.sees(*id)).ok_or_else(missing)?;
        match self.live_by_id(id).filter(|sandbox| sandbox.tenant == caller.tenant) {
            Some(sandbox) => Ok(sandbox.record.borrow().clone()),
            None => self.store.sandbox(&caller.tenant, id).await?.ok_or_else(missing),
        }
    }

    /// As `find`, to use or change it.
    pub(super) async fn control(&self, caller: &Caller, id: &str) -> Result<Found> {
        let found = self.find(caller, id).await?;
        match &found {
            Found::Live(sandbox) => caller.need_control_of(&sandbox.record.borrow().settings)?,
            Found::Ended(record) => caller.need_ceilings_in(&record.settings.ceilings)?,
        }
        Ok(found)
    }

    /// To use or change it.
    pub(super) async fn live(&self, caller: &Caller, id: &str) -> Result<Arc<Sandbox>> {
        self.control(caller, id).await?.live()
    }

    pub(super) fn select(&self, wanted: impl Fn(&SandboxRecord) -> bool) -> Vec<Arc<Sandbox>> {
        self.live
            .lock()
            .values()
            .filter(|sandbox| wanted(&sandbox.record.borrow()))
            .cloned()
            .collect()
    }

    /// The tenant and the run or build of each live sandbox whose `label` holds that work's id.
    pub fn work_labelled(&self, label: &str) -> Vec<(String, Id)> {
        let work_of = |sandbox: &Arc<Sandbox>| {
            let record = sandbox.record.borrow();
            let work = record.settings.work?;
            let is_labelled = *record.settings.labels.get(label)? == work.to_string();
            is_labelled.then(|| (record.tenant.clone(), work))
        };
        self.live.lock().values().filter_map(work_of).collect()
    }

    /// Whether a sandbox that was created after this time is running, or being created.
    pub fn runs_any_since(&self, time: chrono::DateTime<Utc>) -> bool {
        let runs =
            |record: &SandboxRecord| record.created_at >= time && record.state != State::Paused;
        !self.changes.is_empty() || !self.select(runs).is_empty()
    }

    /// Refuses new changes and finishes those under way. With `drain`, ends what is running.
    pub async fn shut_down(&self, drain: bool) {
        self.closing.cancel();
        self.changes.close();
        tokio::join!(self.changes.wait(), self.pool.close());
        if drain {
            let running = self.select(|record| record.state != State::Paused);
            let detail = || Some("the daemon was shut down with `on_shutdown = \"drain\"`".into());
            join_all(running.iter().map(|sandbox| end(sandbox, Cause::Platform, detail()))).await;
        }
        let running = self.select(|record| record.machine.is_some());
        join_all(running.iter().map(|sandbox| sandbox.hand_over())).await;
        self.machines.shut_down().await;
        self.journals.shut_down().await;
        self.uploading.close();
        tokio::time::timeout(UPLOAD_PATIENCE, self.uploading.wait()).await.ok();
    }
}

pub(super) async fn end(sandbox: &Sandbox, cause: Cause, detail: Option<String>) -> Result<()> {
    let ended = sandbox.ask(move |owner| {
        Box::pin(async move {
            owner.end(Ended { reason: EndReason::Destroyed, cause, at: Utc::now(), detail }).await;
            Ok(())
        })
    });
    match ended.await {
        Err(Error::Ended(_)) => Ok(()),
        outcome => outcome,
    }
}
