//! A template's snapshots: one for each size, made when that size is first asked for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use blastwall_protocol::guest::{Ending, Program};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::startup::{self, Sink};
use super::{BuiltIn, Fault, Template, Templates};
use crate::config::{MIN_DISK_MIB, Shape};
use crate::machine::{Boot, Capture, Disk, Keep, Machine, Restore};
use crate::metrics::METRICS;
use crate::snapshot::Pinned;

/// By shape and size of disk.
pub(super) type Cells = Mutex<HashMap<(Shape, u32), Arc<OnceCell<Pinned>>>>;

/// Names one of a template's snapshots.
#[derive(Clone)]
pub struct Variant {
    pub template: Arc<Template>,
    pub shape: Shape,
    disk_mib: u32,
}

impl PartialEq for Variant {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.template, &other.template)
            && (self.shape, self.disk_mib) == (other.shape, other.disk_mib)
    }
}

impl Templates {
    /// The snapshot to clone for this size.
    ///
    /// A disk can grow but not shrink, and growing takes time. So the default size has a snapshot
    /// of its own, which larger disks start from, and smaller ones start from the smallest.
    pub fn variant(&self, template: Arc<Template>, shape: Shape, disk_mib: Option<u32>) -> Variant {
        let small = disk_mib.is_some_and(|mib| mib < self.default_disk_mib);
        let disk_mib = if small { MIN_DISK_MIB } else { self.default_disk_mib };
        Variant { template, shape, disk_mib }
    }

    /// Builds the snapshot if need be. Callers that ask at the same time share one build.
    pub async fn snapshot(
        &self,
        variant: &Variant,
        log: Option<Sink<'_>>,
    ) -> Result<Pinned, Fault> {
        let cell = {
            let mut cells = variant.template.snapshots.lock();
            let cell = cells.entry((variant.shape, variant.disk_mib)).or_default();
            let blobs = &self.machines.blobs;
            if cell.get().is_some_and(|snapshot| blobs.verify(snapshot.blobs()).is_err()) {
                *cell = Arc::default();
            }
            cell.clone()
        };
        let snapshot = cell.get_or_try_init(|| self.load_or_build(variant, log)).await;
        let what = format!("cannot prepare the template `{}`", variant.template.info.name);
        snapshot.cloned().map_err(|fault| match fault {
            Fault::Template(why) => Fault::Template(format!("{what}: {why}")),
            Fault::Host(error) => Fault::Host(error.context(what)),
        })
    }

    /// A new guest from the snapshot, on which `after_clone` has run.
    pub async fn clone_of(
        &self,
        variant: &Variant,
        log: Option<Sink<'_>>,
    ) -> Result<(Machine, Pinned), Fault> {
        let snapshot = self.snapshot(variant, log).await?;
        let machine = self.machines.restore(&snapshot, Restore::Clone, false).await?;
        startup::after_clone(&machine, &snapshot.template, log).await?;
        Ok((machine, snapshot))
    }

    /// The host disk space that its root and its snapshots take.
    pub async fn space(&self, template: &Template) -> anyhow::Result<u64> {
        let snapshots = self.store.template_snapshots(&template.lineage).await?;
        let snapshots = snapshots.iter().map(|snapshot| self.machines.blobs.space(snapshot));
        Ok(template.root().bytes + snapshots.sum::<u64>())
    }

    pub async fn drop_snapshots(&self, template: &Template) -> anyhow::Result<()> {
        self.store.forget_template_snapshots(template.id(), "").await?;
        template.snapshots.lock().clear();
        Ok(())
    }

    /// For a template that has lost its name. Whoever still holds it can go on using it.
    pub async fn retire(&self, template: &Template) -> anyhow::Result<()> {
        template.retired.store(true, Ordering::SeqCst);
        self.store.forget_template_snapshots(template.id(), "").await
    }

    async fn load_or_build(
        &self,
        variant: &Variant,
        log: Option<Sink<'_>>,
    ) -> Result<Pinned, Fault> {
        let Variant { template, shape: Shape { vcpus, memory_mib }, disk_mib } = variant;
        let (blobs, name) = (&self.machines.blobs, &template.info.name);
        let size = format!("{vcpus}x{memory_mib}x{disk_mib}");
        let whole = self.stored_snapshot(template, &size).await?.filter(|stored| {
            let verified = blobs.verify(stored.blobs());
            verified.inspect_err(|damage| tracing::warn!("rebuilding a snapshot: {damage}")).is_ok()
        });
        let snapshot = match whole {
            Some(stored) => stored,
            None => {
                if log.is_none() {
                    tracing::info!(target: crate::PROGRESS, parent: None, "Booting `{name}` with {vcpus} vCPU and {memory_mib} MiB for its snapshot; this happens once");
                }
                let built = self.build(variant, log).await?;
                METRICS.snapshot_builds.inc();
                built
            }
        };
        self.store.save_template_snapshot(&template.lineage, &size, &snapshot).await?;
        self.share_snapshot(snapshot.clone());
        template.grown.store(true, Ordering::SeqCst);
        if template.retired.load(Ordering::SeqCst) {
            self.retire(template).await?;
        }
        Ok(snapshot)
    }

    async fn build(&self, variant: &Variant, log: Option<Sink<'_>>) -> Result<Pinned, Fault> {
        let (template, shape) = (&variant.template, variant.shape);
        let (guest, info) = (&template.guest, &template.info);
        let disk = Disk::Empty { mib: variant.disk_mib };
        let machine =
            self.machines.boot(Boot { guest, shape, disk, trusted_pem: &self.trusted_pem }).await?;
        if let Some(built_in) = BuiltIn::named(template.id()) {
            let ending = machine.run(&info.user, Program::Shell(built_in.warm_up.into())).await?;
            let worked = (ending == Ending::Exited { code: 0 }).then_some(());
            worked.with_context(|| format!("its first command failed: {ending:?}"))?;
        } else {
            startup::make_usable(&machine, info).await?;
            startup::warm(&machine, info).await?;
        }
        startup::start(&machine, info, log).await?;
        let capture = Capture {
            template: info,
            guest,
            shape,
            base: None,
            keep: Keep::Frozen,
            names: &Vec::new,
        };
        let snapshot = self.machines.capture(&machine, capture).await;
        machine.destroy().await;
        Ok(snapshot?)
    }
}
