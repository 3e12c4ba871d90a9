//! Turns a running machine into a snapshot.
//!
//! The guest is frozen only while its changed pages and its disk are written. Those pages become
//! a layer over the memory that it had before. Nothing that fails here harms it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use blastwall_protocol::guest::Request;
use tokio::task::spawn_blocking;

use super::layers::Layers;
use super::{Machine, Machines};
use crate::config::Shape;
use crate::fault;
use crate::id::Id;
use crate::metrics::METRICS;
use crate::snapshot::{Draft, GuestImage, Manifest, Pinned, Platform, TemplateInfo, sparse};
use crate::vmm::file;

/// A guest that cannot sync in time is captured all the same: its memory has the unwritten data.
const SYNC_PATIENCE: Duration = Duration::from_secs(10);

/// A snapshot's disk is only ever copied. It keeps the mode that a thawed VMM needs.
const DISK_MODE: u32 = 0o660;
const HEADROOM_BYTES: u64 = 16 << 20;
/// In a machine's directory: the pages saved so far were discarded, so the next save needs them all.
const CHANGES_LOST: &str = "changes-lost";

pub struct Capture<'a> {
    pub template: &'a TemplateInfo,
    pub guest: &'a GuestImage,
    pub shape: Shape,
    /// The snapshot that the machine was restored from. A booted one has none.
    pub base: Option<&'a Manifest>,
    pub keep: Keep,
    /// Asked while the guest is frozen, so it covers every address that the guest has seen.
    pub names: &'a (dyn Fn() -> Vec<String> + Sync),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Running,
    /// Runs on too, and the snapshot is not flushed, since it serves only machines that run from it.
    /// After a power failure those come back from their own disks.
    Forking,
    /// The machine stays frozen and the snapshot takes over its disk, with no copy. The caller
    /// must destroy the machine, or drop the snapshot and thaw it.
    Frozen,
}

struct Saved {
    names: Vec<String>,
    /// All of memory was written, and not just what has changed.
    whole: bool,
}

impl Machines {
    pub async fn capture(&self, machine: &Machine, capture: Capture<'_>) -> anyhow::Result<Pinned> {
        self.check_room(machine, &capture)?;
        let drafts = ["disk", "memory", "state"].map(|part| self.blobs.draft(part));
        let paths = drafts.each_ref().map(|draft| draft.path.clone());
        tokio::time::timeout(SYNC_PATIENCE, machine.agent.call(&Request::Sync)).await.ok();

        let frozen = Instant::now();
        let mut outcome = self.save(machine, &capture, &drafts[0]).await;
        let thaw_early = capture.keep != Keep::Frozen || outcome.is_err();
        if thaw_early {
            let thawed = machine.driver().thaw(&machine.slot.jail).await;
            METRICS.frozen_seconds.observe(frozen.elapsed().as_secs_f64());
            if thawed.is_ok() {
                machine.catch_up().await;
            }
            outcome = outcome.and_then(|saved| thawed.map(|()| saved));
        }
        let outcome = async { self.finish(machine, &capture, drafts, outcome?).await }.await;
        if outcome.is_err() {
            // At once, since a full disk is the likeliest cause.
            paths.iter().for_each(|path| drop(fs::remove_file(path)));
            discard_changes(&machine.slot.jail.dir).ok();
            if !thaw_early {
                machine.thaw().await?;
            }
        }
        outcome
    }

    /// Refuses a snapshot that cannot fit before the guest is touched and the disk is filled.
    fn check_room(&self, machine: &Machine, capture: &Capture<'_>) -> anyhow::Result<()> {
        let dir = &machine.slot.jail.dir;
        let disk = (capture.keep != Keep::Frozen).then(|| dir.join(file::DISK));
        let disk = disk.and_then(|disk| disk.metadata().ok());
        let needed = HEADROOM_BYTES + disk.map_or(0, |file| file.blocks() * 512);
        let fs = rustix::fs::statvfs(dir)?;
        let (needed_mib, free_mib) = (needed >> 20, fs.f_bavail.saturating_mul(fs.f_frsize) >> 20);
        if free_mib < needed_mib {
            let problem = format!(
                "the snapshot needs at least {needed_mib} MiB, and {free_mib} MiB are free"
            );
            return Err(anyhow::Error::from(std::io::Error::from_raw_os_error(libc::ENOSPC))
                .context(problem));
        }
        Ok(())
    }

    /// Makes a snapshot of the disk of a machine whose VMM is gone, and with it its memory.
    pub async fn salvage(
        &self,
        machine: Id,
        origin: &Manifest,
        why: &str,
        names: Vec<String>,
    ) -> anyhow::Result<Pinned> {
        let (draft, blobs) = (self.blobs.draft("disk"), self.blobs.clone());
        fs::hard_link(self.disk_of(machine), &draft.path)?;
        let seal = move || {
            draft.seal(DISK_MODE).and_then(|disk| blobs.flush([&disk]).map(|()| (disk, draft)))
        };
        let (disk, _pin) = spawn_blocking(seal).await??;
        Ok(self.hold_new(Manifest { disk, memory_lost: Some(why.into()), names, ..origin.clone() }))
    }

    fn hold_new(&self, manifest: Manifest) -> Pinned {
        self.blobs.hold(Manifest { space_bytes: self.blobs.space(&manifest), ..manifest })
    }

    /// The part for which the guest is frozen.
    async fn save(
        &self,
        machine: &Machine,
        capture: &Capture<'_>,
        disk: &Draft,
    ) -> anyhow::Result<Saved> {
        let (slot, driver) = (&machine.slot, machine.driver());
        slot.own_file(file::SAVED_MEMORY)?.set_len(u64::from(capture.shape.memory_mib) << 20)?;
        slot.own_file(file::SAVED_STATE)?.set_len(0)?;
        slot.equip(&[], &[file::SAVED_MEMORY, file::SAVED_STATE], None).await?;
        driver.freeze(&slot.jail).await?;
        fault::step("capture.frozen")?;
        let marker = slot.jail.dir.join(CHANGES_LOST);
        let lost = marker.exists();
        let whole = !self.diffs_work || (lost && driver.forgets_saved_changes());
        driver.save(&slot.jail, whole).await?;
        if lost {
            fs::remove_file(marker)?;
        }
        fault::step("capture.saved")?;
        let (from, to, keep) = (slot.jail.dir.join(file::DISK), disk.path.clone(), capture.keep);
        let take_disk = move || match keep {
            Keep::Running | Keep::Forking => sparse::copy(&from, &to).map(drop),
            Keep::Frozen => fs::hard_link(from, to),
        };
        spawn_blocking(take_disk).await?.context("cannot save the disk")?;
        Ok(Saved { names: (capture.names)(), whole })
    }

    async fn finish(
        &self,
        machine: &Machine,
        capture: &Capture<'_>,
        drafts: [Draft; 3],
        Saved { names, whole }: Saved,
    ) -> anyhow::Result<Pinned> {
        let (dir, blobs) = (machine.slot.jail.dir.clone(), self.blobs.clone());
        let base =
            capture.base.map(|base| Layers::new(&blobs, base.memory.clone(), base.changes.clone()));
        let (driver, keep) = (machine.driver(), capture.keep);
        let write = move || {
            let [disk, memory, state] = &drafts;
            let saved = dir.join(file::SAVED_MEMORY);
            let layers = match Layers::recall(&blobs, &dir)?.or(base).filter(|_| !whole) {
                Some(before) => before.and(&blobs, &saved, memory)?,
                None => {
                    sparse::copy(&saved, &memory.path)?;
                    Layers::new(&blobs, memory.seal(driver.memory_file_mode())?, Vec::new())
                }
            };
            sparse::copy(&dir.join(file::SAVED_STATE), &state.path)?;
            let sealed = [disk.seal(DISK_MODE)?, state.seal(0o444)?];
            if keep != Keep::Forking {
                blobs.flush(sealed.iter().chain(layers.blobs()))?;
            }
            // A frozen machine that is thawed after all adds to the pages that it has saved.
            if keep != Keep::Frozen {
                if driver.forgets_saved_changes() {
                    layers.remember(&blobs, &dir)?;
                }
                File::create(saved)?;
            }
            std::io::Result::Ok((sealed, layers, drafts))
        };
        let ([disk, state], layers, _pins) =
            spawn_blocking(write).await?.context("cannot write the snapshot")?;
        fault::step("capture.written")?;
        let vmm = machine.slot.jail.build.clone();
        Ok(self.hold_new(Manifest {
            version: Manifest::VERSION,
            platform: Platform { host: self.hosts[vmm.kind.name()].clone(), vmm },
            template: capture.template.clone(),
            guest: capture.guest.clone(),
            agent_protocol: machine.agent.version(),
            shape: capture.shape,
            disk,
            memory: layers.memory.clone(),
            changes: layers.changes.clone(),
            state,
            memory_lost: None,
            names,
            space_bytes: 0,
        }))
    }
}

/// Gives back the space of a failed save. The rename needs none, and cannot happen by halves.
fn discard_changes(dir: &Path) -> std::io::Result<()> {
    fs::rename(dir.join(file::SAVED_MEMORY), dir.join(CHANGES_LOST))?;
    File::create(dir.join(CHANGES_LOST)).map(drop)
}

impl Machine {
    pub async fn thaw(&self) -> anyhow::Result<()> {
        self.driver().thaw(&self.slot.jail).await?;
        self.catch_up().await;
        Ok(())
    }

    async fn catch_up(&self) {
        // A snapshot resets the guest's vsock connections without telling the host's end.
        self.agent.redial();
        // The clock stood still. A guest that does not answer is the liveness check's concern.
        tokio::time::timeout(SYNC_PATIENCE, self.set_clock()).await.ok();
    }
}
