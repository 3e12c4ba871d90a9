//! A template is an image that is booted once, warmed, and snapshotted for each shape.
//!
//! A snapshot is keyed by all that went into it, so a new agent, kernel, VMM or CA gets a new one.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use blastwall_protocol::guest::{Ending, Program};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::config::{MIN_DISK_MIB, Shape};
use crate::id;
use crate::machine::{Boot, Capture, Disk, Keep, Machines};
use crate::metrics::METRICS;
use crate::snapshot::{GuestImage, Pin, Pinned, TemplateInfo};
use crate::store::Store;

pub const BASE: &str = "base";
/// Leaves what most commands need in the guest's page cache, which all clones then share.
const WARM_BASE: &str =
    "python3 -c 'import json, re' && git --version && curl --version && sudo true";
/// Raised by any change to how guests are booted that their files do not show.
const BOOT_RECIPE: u32 = 1;

pub struct Templates {
    machines: Arc<Machines>,
    store: Store,
    /// The certificates that guests trust, on top of their image's.
    pub trusted_pem: String,
    default_disk_mib: u32,
    templates: HashMap<String, Arc<Template>>,
    snapshots: Mutex<HashMap<Variant, Arc<OnceCell<Pinned>>>>,
}

pub struct Template {
    info: TemplateInfo,
    guest: GuestImage,
    /// The digest of all that its snapshots have in common.
    lineage: String,
    _pin: Pin,
}

/// Names one of a template's snapshots.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub template: String,
    pub shape: Shape,
    disk_mib: u32,
}

impl Templates {
    pub async fn open(
        machines: Arc<Machines>,
        store: Store,
        base: GuestImage,
        trusted_pem: String,
        config: &crate::config::Config,
    ) -> anyhow::Result<Arc<Self>> {
        let info = TemplateInfo {
            name: BASE.into(),
            user: "user".into(),
            cwd: None,
            env: Default::default(),
        };
        let inputs = (BOOT_RECIPE, WARM_BASE, &machines.platform, &info, &base, &trusted_pem);
        let lineage = id::sha256(&serde_json::to_vec(&inputs)?);
        store.forget_template_snapshots(BASE, &lineage).await?;
        let _pin = machines.blobs.pin(base.blobs().map(|(_, blob)| &blob.id));
        let templates =
            [(BASE.into(), Arc::new(Template { info, guest: base, lineage, _pin }))].into();
        Ok(Arc::new(Self {
            machines,
            store,
            trusted_pem,
            default_disk_mib: config.defaults.disk_mib,
            templates,
            snapshots: Mutex::default(),
        }))
    }

    pub fn names(&self) -> Vec<&str> {
        self.templates.keys().map(String::as_str).collect()
    }

    /// The snapshot to clone for this size, or `None` if there is no such template.
    ///
    /// A disk can grow but not shrink, and growing takes time. So the default size has a snapshot
    /// of its own, which larger disks start from, and smaller ones start from the smallest.
    pub fn variant(&self, template: &str, shape: Shape, disk_mib: u32) -> Option<Variant> {
        let disk_mib =
            if disk_mib >= self.default_disk_mib { self.default_disk_mib } else { MIN_DISK_MIB };
        self.templates.contains_key(template).then(|| Variant {
            template: template.into(),
            shape,
            disk_mib,
        })
    }

    /// Builds the snapshot if need be. Callers that ask at the same time share one build.
    pub async fn snapshot(&self, variant: &Variant) -> anyhow::Result<Pinned> {
        let cell = {
            let mut snapshots = self.snapshots.lock();
            let cell = snapshots.entry(variant.clone()).or_default();
            if cell
                .get()
                .is_some_and(|snapshot| self.machines.blobs.verify(snapshot.blobs()).is_err())
            {
                *cell = Arc::default();
            }
            cell.clone()
        };
        let snapshot = cell.get_or_try_init(|| self.load_or_build(variant)).await;
        snapshot
            .cloned()
            .with_context(|| format!("cannot prepare the template `{}`", variant.template))
    }

    async fn load_or_build(&self, variant: &Variant) -> anyhow::Result<Pinned> {
        let template = self.templates.get(&variant.template).context("it does not exist")?;
        let (blobs, Shape { vcpus, memory_mib }) = (&self.machines.blobs, variant.shape);
        let size = format!("{vcpus}x{memory_mib}x{}", variant.disk_mib);
        if let Some(stored) = self.store.template_snapshot(&variant.template, &size).await? {
            let stored = blobs.hold(stored);
            match blobs.verify(stored.blobs()) {
                Ok(()) => return Ok(stored),
                Err(damage) => {
                    tracing::warn!(template = variant.template, "rebuilding a snapshot: {damage}")
                }
            }
        }
        tracing::info!(target: crate::PROGRESS, parent: None, "Booting `{}` with {vcpus} vCPU and {memory_mib} MiB for its snapshot; this happens once", variant.template);
        let snapshot = self.build(template, variant).await?;
        self.store.save_template_snapshot(&size, &template.lineage, &snapshot).await?;
        METRICS.snapshot_builds.inc();
        Ok(snapshot)
    }

    async fn build(&self, template: &Template, variant: &Variant) -> anyhow::Result<Pinned> {
        let (guest, shape) = (&template.guest, variant.shape);
        let disk = Disk::Empty { mib: variant.disk_mib };
        let machine =
            self.machines.boot(Boot { guest, shape, disk, trusted_pem: &self.trusted_pem }).await?;
        let ending = machine.run(&template.info.user, Program::Shell(WARM_BASE.into())).await?;
        ensure!(ending == Ending::Exited { code: 0 }, "its first command failed: {ending:?}");
        let capture = Capture {
            template: &template.info,
            guest,
            shape,
            base: None,
            keep: Keep::Frozen,
            names: &Vec::new,
        };
        let snapshot = self.machines.capture(&machine, capture).await;
        machine.destroy().await;
        snapshot
    }
}
