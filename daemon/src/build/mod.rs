//! Builds templates.
//!
//! A build is recorded before it starts, runs in a task of its own, and changes what its name means
//! only once it has succeeded. One that the daemon's end cuts short is failed, never taken up again.

mod dockerfile;
mod failure;
mod image;
mod job;
mod order;
mod queue;
mod read;
mod records;
mod resolve;
mod shared;
mod work;

pub use failure::internal;
pub use job::{Base, Built, Job};

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use blastwall_oci::LayerCache;
use blastwall_protocol::rest::{
    self, BuildFailure, BuildFailureReason, CreateTemplate, TemplateState,
};
use chrono::Utc;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::job::Log;
use self::order::{Order, Source};
use self::queue::Queue;
use crate::host::layout::DataDir;
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Idempotency, Result, Scope, Service, check};
use crate::store::{RECORD_VERSION, TemplateRecord};

/// In a job's directory: the archive, or the Dockerfile's context.
const UPLOAD: &str = "upload";

pub struct Builds {
    service: Arc<Service>,
    /// Holds `ID.log` for each record, and a directory `ID` for each pending build.
    dir: PathBuf,
    layers: LayerCache,
    roots: Vec<CertificateDer<'static>>,
    /// A Dockerfile waits for its images, so the two never share a queue.
    images: Queue,
    dockerfiles: Queue,
    pending: Mutex<HashMap<Id, Pending>>,
    tasks: TaskTracker,
    closing: CancellationToken,
    tidy: Notify,
}

struct Pending {
    tenant: String,
    fingerprint: String,
    log: Arc<Log>,
    stop: CancellationToken,
    stopped_for: Arc<OnceLock<BuildFailure>>,
    /// Cancelled when the build's ending is stored.
    done: CancellationToken,
    _done: DropGuard,
}

impl Builds {
    pub async fn open(
        service: Arc<Service>,
        data: &DataDir,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Arc<Self>> {
        let this = Arc::new(Self {
            dir: data.builds(),
            layers: LayerCache::open(&data.layers())?,
            roots: roots.to_vec(),
            images: Queue::new(&service.config.templates),
            dockerfiles: Queue::new(&service.config.templates),
            pending: Mutex::default(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            tidy: Notify::new(),
            service,
        });
        this.recover().await?;
        tokio::spawn(this.clone().keep_tidy());
        tokio::spawn(this.clone().destroy_strays());
        this.serve_cluster();
        Ok(this)
    }

    /// Starts a build, or gives the one that has done or is doing the same.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateTemplate,
        once: Option<Idempotency>,
    ) -> Result<rest::Template> {
        let order = Order::check(caller, request)?;
        self.service.clear_template_commands(caller, &order.commands).await?;
        let reserved = self.service.reserve(caller, once, 1).await?;
        let id = reserved.ids[0];
        if reserved.repeated
            && let Some(record) = self.record(&caller.tenant, &id.to_string()).await?
        {
            return Ok(read::view(record));
        }
        let (this, caller) = (self.clone(), caller.clone());
        let admitting = async move {
            let _held = (reserved, this.service.turn_for("templates", &caller.tenant).await);
            let admitted = this.admit(&caller, id, order).await;
            if !admitted.as_ref().is_ok_and(|record| record.id == id) {
                this.remove_files(id).await.ok();
            }
            admitted
        };
        self.service.detach(admitting).await.map(read::view)
    }

    async fn admit(
        self: &Arc<Self>,
        caller: &Caller,
        id: Id,
        mut order: Order,
    ) -> Result<TemplateRecord> {
        let (service, tenant) = (&self.service, &caller.tenant);
        caller.check()?;
        let upload = self.take_upload(caller, id, &mut order).await?;
        let name = order.name(id);
        let current = service.store.ready_template(tenant, &name).await?;
        let again = order.pull && matches!(order.source, Source::Image(_));
        if let Some(record) = current.clone().filter(|_| order.is_reusable() && !again) {
            return Ok(record);
        }
        let fingerprint = order.fingerprint(caller, upload.as_deref());
        let (twin, pending) = {
            let pending = self.pending.lock();
            let own = || pending.iter().filter(|(_, build)| build.tenant == *tenant);
            let same =
                |build: &Pending| build.fingerprint == fingerprint && !build.stop.is_cancelled();
            (own().find(|(_, build)| same(build)).map(|(id, _)| id.to_string()), own().count())
        };
        if let Some(twin) = twin
            && let Some(record) = self.record(tenant, &twin).await?
            && record.state.is_pending()
        {
            return Ok(record);
        }
        match &order.source {
            Source::Archive(archive) if upload.is_none() => {
                return Err(Error::UploadNotFound(archive.sha256.clone().unwrap_or_default()));
            }
            Source::Template(name) => drop(self.look_up(caller, name).await?),
            _ => {}
        }
        service.refuse_if_draining(caller)?;
        let ready = service.store.count_ready_templates(tenant).await?;
        if pending >= limits::PENDING_BUILDS {
            let most = limits::PENDING_BUILDS;
            return Err(Error::TooMany(format!("a tenant may have {most} builds pending")));
        }
        if current.is_none() && ready + pending >= limits::TEMPLATES {
            let most = limits::TEMPLATES;
            return Err(Error::TooMany(format!("a tenant may have {most} templates; delete some")));
        }
        let record = TemplateRecord {
            version: RECORD_VERSION,
            id,
            tenant: tenant.clone(),
            name,
            state: TemplateState::Queued,
            source: order.source.kind(),
            reference: order.source.reference(),
            image_digest: None,
            root: None,
            config: Default::default(),
            commands: order.commands.clone(),
            created_at: Utc::now(),
            finished_at: None,
            failure: None,
        };
        let job = self.job(caller, id, &order).await?;
        service.store.save_templates(&[&record]).await?;
        self.spawn(job, order, record.clone(), fingerprint);
        Ok(record)
    }

    /// Links the order's upload into the build's directory, and gives its hash.
    async fn take_upload(
        &self,
        caller: &Caller,
        id: Id,
        order: &mut Order,
    ) -> Result<Option<String>> {
        let Some(upload) = order.source.upload() else { return Ok(None) };
        std::fs::create_dir_all(self.scratch(id)).map_err(anyhow::Error::from)?;
        let hash =
            self.service.link_upload(caller, upload, &self.scratch(id).join(UPLOAD)).await?.sha256;
        if let Source::Archive(archive) = &mut order.source {
            check::require(*archive.sha256.get_or_insert(hash.clone()) == hash, || {
                format!("`archive.sha256` is not the upload's, which is {hash}")
            })?;
        }
        Ok(Some(hash))
    }

    async fn job(self: &Arc<Self>, caller: &Caller, id: Id, order: &Order) -> anyhow::Result<Job> {
        let most = u64::from(self.service.config.templates.max_image_mib) << 20;
        let room = self.service.storage_left(&caller.tenant).await?;
        std::fs::create_dir_all(self.scratch(id))?;
        Ok(Job {
            id,
            service: self.service.clone(),
            caller: caller.for_work(id),
            dir: self.scratch(id),
            stop: self.closing.child_token(),
            pull: order.pull,
            builds: self.clone(),
            logins: order.logins.clone(),
            max_image_bytes: room.map_or(most, |room| room.min(most)),
            log: Arc::new(Log::open(self.log_path(id))?),
            stopped_for: Arc::default(),
            bases: Mutex::default(),
            _secrets: self.service.claim_secrets(&caller.tenant, order.source.secrets()),
        })
    }

    fn spawn(&self, job: Job, order: Order, record: TemplateRecord, fingerprint: String) {
        let done = CancellationToken::new();
        let pending = Pending {
            tenant: record.tenant.clone(),
            fingerprint,
            log: job.log.clone(),
            stop: job.stop.clone(),
            stopped_for: job.stopped_for.clone(),
            _done: done.clone().drop_guard(),
            done,
        };
        self.pending.lock().insert(job.id, pending);
        self.tasks.spawn(job.run(order, record));
    }

    /// Stops the builds that have this id or name, and waits for their end. Safe to repeat.
    pub async fn cancel(&self, caller: &Caller, reference: &str) -> Result<rest::Template> {
        caller.need(Scope::Templates)?;
        let records = self.own_records(caller, reference).await?;
        self.stop_all(&records).await;
        let latest = records.iter().find(|it| it.state.is_pending()).or(records.first());
        self.look_up(caller, &latest.map(|it| it.id.to_string()).unwrap_or_default()).await
    }

    async fn stop_all(&self, records: &[TemplateRecord]) {
        let stop = |build: &Pending| {
            let failure = || BuildFailure::user(BuildFailureReason::Cancelled, "it was cancelled");
            build.stopped_for.get_or_init(failure);
            build.stop.cancel();
            build.done.clone().cancelled_owned()
        };
        let endings: Vec<_> = records
            .iter()
            .filter_map(|record| self.pending.lock().get(&record.id).map(stop))
            .collect();
        futures::future::join_all(endings).await;
    }

    /// Whether any is under way, for a drain or a private daemon to wait for.
    pub fn busy(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Called before the sandbox service shuts down.
    pub async fn shut_down(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn scratch(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    fn log_path(&self, id: Id) -> PathBuf {
        self.dir.join(format!("{id}.log"))
    }
}
