//! A template is an image that is booted once, warmed, and snapshotted for each shape.
//!
//! A snapshot is keyed by all that went into it, so a new agent, kernel, VMM or CA gets a new one.
//! A `Template` never changes. Replacing one puts another under its name, and sandboxes pin the
//! blobs that they came from, so none of them notices.

mod built_in;
mod shared;
mod snapshots;
pub mod startup;

pub use built_in::{BASE, BUILT_IN, BuiltIn, INTERPRETER_PORT, starts_interpreter};
pub use snapshots::Variant;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Context;
use blastwall_protocol::rest::{ImageConfig, TemplateState};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::bucket::Bucket;
use crate::id;
use crate::machine::Machines;
use crate::snapshot::{Blob, Commands, GuestImage, Pin, TemplateInfo};
use crate::store::{DEFAULT_TENANT, Lineage, Store, TemplateRecord};

/// Raised by any change to how guests are booted that their files do not show.
const BOOT_RECIPE: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The template's image or one of its commands is to blame. It may quote the guest.
    #[error("{0}")]
    Template(String),
    #[error("{0:#}")]
    Host(#[from] anyhow::Error),
}

pub struct Templates {
    machines: Arc<Machines>,
    store: Store,
    /// `None` on a single host.
    bucket: Option<Arc<Bucket>>,
    /// The certificates that guests trust, on top of their image's.
    pub trusted_pem: String,
    default_disk_mib: u32,
    /// Every template shares its kernel, agent and modules.
    base: GuestImage,
    index: Mutex<Index>,
    preparing: Mutex<HashMap<&'static str, built_in::Preparing>>,
    /// Signalled when a name comes to mean another template, or none.
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct Index {
    /// By tenant and name.
    named: BTreeMap<(String, String), Arc<Template>>,
    /// A replaced template keeps its id for as long as some work holds on to it.
    by_id: HashMap<String, Weak<Template>>,
}

pub struct Template {
    pub lineage: Lineage,
    pub info: TemplateInfo,
    pub config: ImageConfig,
    guest: GuestImage,
    snapshots: snapshots::Cells,
    /// It has been replaced or deleted, so nothing more is stored for it.
    retired: AtomicBool,
    /// It has a snapshot that its tenant has not been charged for.
    pub grown: AtomicBool,
    /// When it was last looked up.
    used: Mutex<Instant>,
    _pin: Pin,
}

impl Template {
    pub fn id(&self) -> &str {
        &self.lineage.template
    }

    pub fn root(&self) -> &Blob {
        &self.guest.root
    }

    pub fn digest(&self) -> String {
        digest(self.root(), &self.config, &self.info.commands)
    }
}

/// Of all that a template holds, and of nothing that an upgrade changes.
pub fn digest(root: &Blob, config: &ImageConfig, commands: &Commands) -> String {
    let contents = serde_json::json!([root.id, config, commands]);
    format!("sha256:{}", id::sha256(contents.to_string().as_bytes()))
}

impl Templates {
    pub async fn open(
        machines: Arc<Machines>,
        store: Store,
        bucket: Option<Arc<Bucket>>,
        base: GuestImage,
        trusted_pem: String,
        config: &crate::config::Config,
    ) -> anyhow::Result<Arc<Self>> {
        let this = Self {
            machines,
            store,
            bucket,
            trusted_pem,
            default_disk_mib: config.defaults.disk_mib,
            base,
            index: Mutex::default(),
            preparing: Mutex::default(),
            changed: watch::Sender::new(()),
        };
        this.install(this.built_in(&built_in::FIRST, this.base.root.clone()));
        if this.bucket.is_none() {
            for record in this.store.templates_on_node(&[TemplateState::Ready]).await? {
                this.install(this.assemble(&record)?);
            }
        }
        for id in this.store.snapshotted_templates().await? {
            let template = this.index.lock().by_id.get(&id).and_then(Weak::upgrade);
            match template {
                Some(it) => this.store.forget_template_snapshots(&id, &it.lineage.digest).await?,
                None if this.is_unprepared(&id) || this.bucket.is_some() => {}
                None => this.store.forget_template_snapshots(&id, "").await?,
            }
        }
        Ok(Arc::new(this))
    }

    /// The template of a record that has its root. Nobody can find it until it is installed.
    pub fn assemble(&self, record: &TemplateRecord) -> anyhow::Result<Arc<Template>> {
        let root = record.root.clone().context("a stored template has no root")?;
        let (config, commands) = (record.config.clone(), record.commands.clone());
        let info = TemplateInfo {
            name: record.name.clone(),
            user: config.user.clone().unwrap_or("root".into()),
            cwd: Some(
                std::path::Path::new("/")
                    .join(config.workdir.as_deref().unwrap_or("/"))
                    .display()
                    .to_string(),
            ),
            env: config.env.clone(),
            commands,
        };
        Ok(self.template(&record.tenant, record.id.to_string(), root, info, config))
    }

    fn template(
        &self,
        tenant: &str,
        id: String,
        root: Blob,
        info: TemplateInfo,
        config: ImageConfig,
    ) -> Arc<Template> {
        let guest = GuestImage { root, ..self.base.clone() };
        // The guest never learns its template's name.
        let nameless = TemplateInfo { name: String::new(), ..info.clone() };
        let warm = BuiltIn::named(&id).map(|built_in| built_in.warm_up);
        let platform = &self.machines.platform;
        let inputs =
            serde_json::json!([BOOT_RECIPE, warm, platform, nameless, guest, self.trusted_pem]);
        let digest = id::sha256(inputs.to_string().as_bytes());
        Arc::new(Template {
            lineage: Lineage { tenant: tenant.into(), template: id, digest },
            _pin: self.machines.blobs.pin(guest.blobs().map(|(_, blob)| &blob.id)),
            info,
            config,
            guest,
            snapshots: Mutex::default(),
            retired: AtomicBool::new(false),
            grown: AtomicBool::new(false),
            used: Mutex::new(Instant::now()),
        })
    }

    /// Gives the template that had its name.
    pub fn install(&self, template: Arc<Template>) -> Option<Arc<Template>> {
        let mut index = self.index.lock();
        index.by_id.retain(|_, template| template.strong_count() > 0);
        index.by_id.insert(template.id().into(), Arc::downgrade(&template));
        let name = (template.lineage.tenant.clone(), template.info.name.clone());
        let replaced = index.named.insert(name, template);
        self.changed.send_replace(());
        replaced
    }

    pub fn uninstall(&self, id: &str) -> Option<Arc<Template>> {
        let mut index = self.index.lock();
        let template = index.by_id.remove(id)?.upgrade()?;
        index.named.retain(|_, other| other.id() != id);
        self.changed.send_replace(());
        Some(template)
    }

    /// By name or id. It does not find a built-in template that [is unprepared](Self::is_unprepared).
    pub fn get(&self, tenant: &str, reference: &str) -> Option<Arc<Template>> {
        let tenant = if BuiltIn::named(reference).is_some() { DEFAULT_TENANT } else { tenant };
        let index = self.index.lock();
        let named = index.named.get(&(tenant.into(), reference.into())).cloned();
        let template = named.or_else(|| index.by_id.get(reference)?.upgrade())?;
        *template.used.lock() = Instant::now();
        (template.lineage.tenant == tenant).then_some(template)
    }

    /// As `get`, but a built-in template's image is built, and another node's template fetched, if need be.
    pub async fn find(
        self: &Arc<Self>,
        tenant: &str,
        reference: &str,
    ) -> anyhow::Result<Option<Arc<Template>>> {
        if let Some(built_in) = BuiltIn::named(reference).filter(|_| self.is_unprepared(reference))
        {
            self.prepare(built_in).await?;
        } else if let Some(bucket) =
            self.bucket.as_ref().filter(|_| BuiltIn::named(reference).is_none())
        {
            self.fetch(bucket, tenant, reference).await?;
        }
        Ok(self.get(tenant, reference))
    }

    /// Those that tenants have built, and that `wanted` picks.
    pub fn select(&self, wanted: impl Fn(&Template) -> bool) -> Vec<Arc<Template>> {
        let index = self.index.lock();
        let built = index.named.values().filter(|template| BuiltIn::named(template.id()).is_none());
        built.filter(|template| wanted(template)).cloned().collect()
    }
}
