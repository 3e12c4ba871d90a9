//! Copies a state directory into one file while its daemon runs, and fills a new one from that.
//!
//! Root handles only root's own files. All that is under `data` is read and written by a child
//! with the API process's user id, so a link that is planted there leads nowhere new.

mod capture;
mod child;
mod format;
mod migrate;
mod restore;
mod take;

pub use format::Header;
pub use migrate::migrate;
pub use restore::{check, restore};
pub use take::{Taken, take};

const KEYS: [&str; 2] = ["admin.key", "master.key"];
const VMM_BUILDS: &str = "vmm";

fn require_root(what: &str) -> anyhow::Result<()> {
    anyhow::ensure!(rustix::process::geteuid().is_root(), "only root can {what}: use sudo");
    Ok(())
}
