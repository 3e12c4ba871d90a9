//! The three ways to come by a machine: boot it, restore it, or adopt it from an earlier daemon.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use blastwall_protocol::guest::{self, Client, Identity, Request};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::slot::Slot;
use super::{CLOCK_TOLERANCE, Machine, Machines, START_PATIENCE, unix_nanos};
use crate::config::Shape;
use crate::egress::Gate;
use crate::id::{self, Id};
use crate::snapshot::{GuestImage, Manifest, VmmBuild, sparse};
use crate::vmm::{self, file};
use crate::{fault, host};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restore {
    /// A new guest, with an identity of its own.
    Clone,
    /// The same guest, carrying on.
    Resume,
}

pub struct Boot<'a> {
    pub guest: &'a GuestImage,
    pub shape: Shape,
    pub disk: Disk,
    pub trusted_pem: &'a str,
}

pub enum Disk {
    Empty { mib: u32 },
    CopyOf(PathBuf),
}

impl Machines {
    pub async fn boot(self: &Arc<Self>, boot: Boot<'_>) -> anyhow::Result<Machine> {
        self.blobs.verify(boot.guest.blobs())?;
        let slot = self.slot(&self.platform.vmm).await?;
        match boot.disk {
            Disk::Empty { mib } => format_disk(&slot, mib).await?,
            Disk::CopyOf(source) => copy_disk(&slot, source).await?,
        }
        slot.own_file(file::MEMORY)?.set_len(u64::from(boot.shape.memory_mib) << 20)?;
        slot.equip(&boot.guest.blobs(), &[file::DISK, file::MEMORY], Some(boot.shape)).await?;
        slot.supervise(vmm::driver(slot.jail.build.kind).boot(&slot.jail, boot.shape)).await?;
        let machine = Machine::connect(slot).await.context("the guest did not boot")?;
        machine.prepare(Restore::Clone).await?;
        machine.tell(&Request::Trust { certificates_pem: boot.trusted_pem.into() }).await?;
        Ok(machine)
    }

    /// The caller keeps the manifest pinned for as long as the machine lives. With `opens_soon`, the
    /// guest's traffic waits for its gate to be opened.
    pub async fn restore(
        self: &Arc<Self>,
        manifest: &Manifest,
        kind: Restore,
        opens_soon: bool,
    ) -> anyhow::Result<Machine> {
        ensure!(
            manifest.version <= Manifest::VERSION,
            "the snapshot is from a newer release of Blastwall"
        );
        self.blobs.verify(manifest.blobs())?;
        let _turn = self.starting.take().await?;
        let driver = vmm::driver(manifest.platform.vmm.kind);
        let (slot, memory) = tokio::join!(
            async {
                let slot = self.slot(&manifest.platform.vmm).await?;
                copy_disk(&slot, self.blobs.path(&manifest.disk)).await.map(|()| slot)
            },
            self.flats.of(&self.blobs, manifest, driver.memory_file_mode(), kind == Restore::Clone)
        );
        let (slot, memory) = (slot?, memory.context("cannot put the memory together")?);
        slot.gate.iter().filter(|_| opens_soon).for_each(Gate::hold);
        let GuestImage { root, modules, .. } = &manifest.guest;
        let blobs = [
            ("root", root),
            ("modules", modules),
            (file::MEMORY, &memory.blob),
            (file::STATE, &manifest.state),
        ];
        slot.equip(&blobs, &[file::DISK], Some(manifest.shape)).await?;
        fault::step("restore.equipped")?;
        let state = self.blobs.path(&manifest.state);
        slot.supervise(driver.restore(&slot.jail, manifest.shape, &state)).await?;
        fault::step("restore.loaded")?;
        let machine = Machine::connect(slot).await?;
        machine.prepare(kind).await?;
        fault::step("restore.ready")?;
        Ok(machine)
    }

    /// Takes over an earlier daemon's machine. `None` if its VMM is gone; its disk then stays.
    pub async fn adopt(
        self: &Arc<Self>,
        id: Id,
        build: &VmmBuild,
    ) -> anyhow::Result<Option<Adopted>> {
        let slot = self
            .adopt_slot(id, build)
            .await
            .with_context(|| format!("cannot adopt machine {id}"))?;
        slot.iter().flat_map(|slot| &slot.gate).for_each(Gate::hold);
        Ok(slot.map(|slot| Adopted(slot, self.clone())))
    }

    /// The disk of a machine that has not been removed.
    pub fn disk_of(&self, machine: Id) -> PathBuf {
        self.dir.join(machine.to_string()).join(file::DISK)
    }
}

/// An earlier daemon's machine whose VMM is alive, and whose guest has not been heard from yet.
/// Dropping it leaves the machine running, so a start that fails harms nothing.
pub struct Adopted(Slot, Arc<Machines>);

impl Adopted {
    /// Lets the guest run, in case the earlier daemon had frozen it, and reaches its agent.
    pub async fn reconnect(self) -> anyhow::Result<Machine> {
        let Self(mut slot, machines) = self;
        slot.claim(&machines);
        vmm::driver(slot.jail.build.kind).thaw(&slot.jail).await?;
        let machine = Machine::connect(slot).await?;
        machine.set_clock().await?;
        Ok(machine)
    }
}

impl Machine {
    async fn connect(slot: Slot) -> anyhow::Result<Self> {
        let medium = vmm::driver(slot.jail.build.kind).medium();
        let connect =
            Client::connect(medium, slot.jail.connector(file::AGENT_SOCKET), START_PATIENCE);
        let agent =
            slot.supervise(async { connect.await.context("cannot reach the agent") }).await?;
        ensure!(
            agent.version() <= guest::VERSION,
            "the agent is from a newer release of Blastwall"
        );
        Ok(Self { slot, agent })
    }

    async fn prepare(&self, kind: Restore) -> anyhow::Result<()> {
        let identity = (kind == Restore::Clone).then(|| {
            let boot_id = uuid::Builder::from_random_bytes(id::random()).into_uuid().to_string();
            let hostname = format!("sandbox-{}", hex::encode(id::random::<5>()));
            Identity { hostname, machine_id: hex::encode(id::random::<16>()), boot_id }
        });
        let sent = Instant::now();
        self.tell(&Request::Prepare { unix_nanos: unix_nanos(), entropy: id::random(), identity })
            .await?;
        if sent.elapsed() > CLOCK_TOLERANCE {
            self.set_clock().await?;
        }
        Ok(())
    }
}

async fn copy_disk(slot: &Slot, source: PathBuf) -> anyhow::Result<()> {
    let target = slot.jail.dir.join(file::DISK);
    spawn_blocking(move || sparse::copy(&source, &target))
        .await?
        .context("cannot copy the disk")?;
    Ok(())
}

async fn format_disk(slot: &Slot, mib: u32) -> anyhow::Result<()> {
    // Named in full, since hosts' defaults differ. Debian 13's `orphan_file` alone writes 2 MiB.
    const FEATURES: &str = "none,has_journal,extent,64bit,flex_bg,sparse_super,large_file,\
                            huge_file,filetype,dir_index,dir_nlink,ext_attr,extra_isize,metadata_csum";
    slot.own_file(file::DISK)?.set_len(u64::from(mib) << 20)?;
    let mke2fs = host::find_program("mke2fs").context("mke2fs is not installed")?;
    let output = tokio::process::Command::new(mke2fs)
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-i", "16384", "-I", "256", "-m", "0"])
        // Every clone copies what is written here, so nothing is written that can be left out.
        .args(["-O", FEATURES, "-E", "lazy_itable_init=1,lazy_journal_init=1"])
        .arg(slot.jail.dir.join(file::DISK))
        .output()
        .await
        .context("cannot run mke2fs")?;
    ensure!(
        output.status.success(),
        "mke2fs failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
