//! From the initramfs to a usable system. Runs once, before any other thread or process exists.

mod cmdline;
mod devices;
pub mod mounts;
mod network;
mod root;
mod run;

use std::fs::{self, File};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, setrlimit};

pub use cmdline::Cmdline;

use crate::disk::Disk;

const DEVICE_POLL: Duration = Duration::from_millis(2);
const DEVICE_POLLS: u32 = 10_000;

/// The kernel's command line, or nothing when this is not the first process of a Blastwall guest.
pub fn guest_cmdline() -> Option<String> {
    if std::process::id() != 1 {
        return None;
    }
    // This mount stays, hidden, after the change of root. The kernel lets a user namespace mount
    // proc only while one mount of it has nothing on top, and the visible one has `boot_id`.
    if fs::metadata("/proc/cmdline").is_err() {
        mounts::mount("proc", "/proc", "proc", mounts::INERT, c"").ok()?;
    }
    fs::read_to_string("/proc/cmdline").ok().filter(|text| Cmdline::is_ours(text))
}

/// Returns the root's two layers: the writable disk and the image.
pub fn bring_up(cmdline: &Cmdline) -> anyhow::Result<(Disk, File)> {
    let layers = root::enter(cmdline)?;
    network::configure().context("configure the network")?;
    set_inherited_limits().context("set resource limits")?;
    // As on a container host, memory is judged when it is touched. Running out then has one
    // outcome, a kill that the agent can name, and a large process can still fork.
    fs::write("/proc/sys/vm/overcommit_memory", "1").context("allow overcommit")?;
    Ok(layers)
}

/// Set once here, so that starting a process need not.
fn set_inherited_limits() -> rustix::io::Result<()> {
    rustix::process::umask(0o022.into());
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1_048_576) })?;
    // Cgroups limit processes instead: one count per user would let a fork bomb lock its user out.
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })
}

/// Drivers announce their devices a moment after they have loaded.
pub fn wait_for<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    for _ in 0..DEVICE_POLLS {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(DEVICE_POLL);
    }
    anyhow::bail!("{what} did not appear")
}
