//! The virtual machine monitors, behind one trait.
//!
//! A driver keeps no state: each call connects to the VMM anew, so an adopted machine is driven
//! like any other. Every jail has the same file names inside, so a snapshot loads in any of them.

pub mod firecracker;
mod jail;
mod private_pages;
pub mod qemu;
mod qmp;

pub use jail::Jail;

use std::path::Path;
use std::time::Duration;

use blastwall_protocol::guest::Medium;
use blastwall_protocol::rest::Isolation;
use futures::future::BoxFuture;

use crate::config::{Shape, VmmKind};

/// Names in a jail, beside those of a manifest's parts.
pub mod file {
    pub const DISK: &str = "disk";
    pub const MEMORY: &str = "memory";
    pub const STATE: &str = "state";
    /// Written by `Driver::save`.
    pub const SAVED_STATE: &str = "saved-state";
    /// The changed pages that no snapshot has taken yet. A save writes over what is there.
    pub const SAVED_MEMORY: &str = "saved-memory";
    pub const AGENT_SOCKET: &str = "agent.sock";
}

/// A VMM can hang, so every request to one has a deadline.
const PATIENCE: Duration = Duration::from_secs(60);
const SAVE_PATIENCE: Duration = Duration::from_secs(900);

pub type Outcome<'a> = BoxFuture<'a, anyhow::Result<()>>;

/// For the writable disk. 0 is no limit, to both VMMs.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct DiskRates {
    pub bytes_per_second: u64,
    pub ops_per_second: u64,
}

pub trait Driver: Send + Sync {
    fn isolation(&self) -> Isolation;
    fn medium(&self) -> Medium;
    /// The mode that a snapshot's memory file needs for this VMM to map it.
    fn memory_file_mode(&self) -> u32;
    /// Whether a save holds only the pages changed since the save before it.
    fn forgets_saved_changes(&self) -> bool;
    /// Whether a snapshot brings its disk's rates to whoever restores it.
    fn saves_disk_rates(&self) -> bool;

    /// Does what can be done before it is known what the machine will run.
    fn stand_by<'a>(&self, jail: &'a Jail) -> Outcome<'a>;
    fn boot<'a>(&self, jail: &'a Jail, shape: Shape) -> Outcome<'a>;
    /// Loads the snapshot in the jail, whose state file is also at `state`, and lets it run.
    fn restore<'a>(&self, jail: &'a Jail, shape: Shape, state: &'a Path) -> Outcome<'a>;
    /// Stops the vCPUs.
    fn freeze<'a>(&self, jail: &'a Jail) -> Outcome<'a>;
    /// Harmless for a machine that is running.
    fn thaw<'a>(&self, jail: &'a Jail) -> Outcome<'a>;
    /// Saves a frozen machine: its changed pages, or with `whole` all of them.
    fn save<'a>(&self, jail: &'a Jail, whole: bool) -> Outcome<'a>;
    /// Tells the guest that its disk's file has grown to this size.
    fn disk_grown<'a>(&self, jail: &'a Jail, bytes: u64) -> Outcome<'a>;
    fn limit_disk<'a>(&self, jail: &'a Jail, rates: DiskRates) -> Outcome<'a>;
}

pub fn driver(kind: VmmKind) -> &'static dyn Driver {
    match kind {
        VmmKind::Firecracker => &firecracker::Firecracker,
        VmmKind::Qemu => &qemu::Qemu,
    }
}

/// What both VMMs tell the guest's kernel. A panic ends the VMM, after its message is printed.
/// The lockup detector and proactive compaction would each keep waking an idle guest.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 pci=off random.trust_cpu=on \
                           i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
                           nowatchdog sysctl.vm.compaction_proactiveness=0";

fn guest_mac() -> String {
    blastwall_protocol::guest::addresses::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}
