//! The part of a start that needs root, ending in the split into helper and API process.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustls::pki_types::CertificateDer;

use super::listeners::Listeners;
use crate::config::{Config, VmmKind};
use crate::egress::Egress;
use crate::host::checks::{self, QEMU_POINTER, Status};
use crate::host::layout::{DaemonLock, DataDir, HelperLock, Layout};
use crate::host::{self, hardening, images, vmm_build};
use crate::metrics::{METRICS, label};
use crate::snapshot::{GuestImage, Platform};
use crate::vault::Vault;
use crate::{helper, sys, trust};

/// All that the API process takes along when it gives up root.
pub struct Unprivileged {
    pub(super) config: Config,
    pub(super) installation: String,
    pub(super) data: DataDir,
    pub(super) locks: (DaemonLock, HelperLock),
    pub(super) helper: OwnedFd,
    pub(super) listeners: Listeners,
    pub(super) link_port: u16,
    pub(super) admin_key: String,
    pub(super) vault: Vault,
    pub(super) egress: Arc<Egress>,
    pub(super) roots: Vec<CertificateDer<'static>>,
    pub(super) platform: Platform,
    pub(super) builds: Vec<String>,
    pub(super) base: GuestImage,
}

pub fn require_root() -> anyhow::Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "the daemon must be started as root: use sudo, or `blastwall setup`");
    Ok(())
}

/// Returns in the API process only.
pub fn split(mut config: Config, agent: &[u8]) -> anyhow::Result<Unprivileged> {
    config.check()?;
    require_root()?;
    refuse_unfit_host(&config)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    host::raise_descriptor_limit()?;
    config.state_dir = std::path::absolute(&config.state_dir)?;
    let (layout, daemon_lock, helper_lock) = Layout::claim(&config.state_dir)?;

    let listeners = Listeners::bind(&config)?;
    let roots = trust::host_roots(&config.egress.ca_files)?;
    let egress = Egress::new(&config.egress, listeners.addresses(), |protocol, reason| {
        METRICS.egress_blocked.with_label_values(&[&label(protocol), &label(reason)]).inc();
    })?;
    let platform = Platform::here(vmm_build::install(&config, &layout)?);
    let own_agent = config
        .guest
        .agent
        .as_ref()
        .map(std::fs::read)
        .transpose()
        .context("cannot read `guest.agent`")?;
    let image_dir = std::path::absolute(config.image_dir())?;
    let base = images::base_guest(&image_dir, &layout, own_agent.as_deref().unwrap_or(agent))?;

    let (ours, theirs) = helper::socket_pair()?;
    if sys::fork()?.is_none() {
        drop((ours, listeners, daemon_lock));
        let outcome = helper::run(theirs, layout, image_dir)
            .inspect_err(|error| tracing::error!("the root helper failed: {error:#}"));
        std::process::exit(outcome.is_err().into());
    }
    let (admin_key, vault) =
        (layout.key("admin.key", "bw_")?, Vault::new(&layout.key("master.key", "")?));
    layout.publish_address(&listeners.url)?;
    Ok(Unprivileged {
        builds: vmm_build::installed(&layout)?,
        data: layout.drop_root().context("cannot give up root")?,
        installation: layout.installation.node().into(),
        locks: (daemon_lock, helper_lock),
        helper: ours,
        link_port: listeners.link_port(),
        config,
        listeners,
        admin_key,
        vault,
        egress,
        roots,
        platform,
        base,
    })
}

fn refuse_unfit_host(config: &Config) -> anyhow::Result<()> {
    let mut checks = checks::all(config);
    checks.push(hardening::exposure(config));
    let with = |status| {
        let found = checks.iter().filter(move |check| check.status == status);
        found.map(|check| format!("{}. {}", check.detail, check.fix.as_deref().unwrap_or_default()))
    };
    let failures: String = with(Status::Failed).map(|line| format!("\n  - {line}")).collect();
    match (failures.is_empty(), config.vmm) {
        (false, VmmKind::Firecracker) => {
            bail!("this host cannot run Firecracker:{failures}\n{QEMU_POINTER}")
        }
        (false, VmmKind::Qemu) => bail!("this host cannot run QEMU:{failures}"),
        (true, _) => with(Status::Warning).for_each(|line| tracing::warn!("{line}")),
    }
    if config.vmm == VmmKind::Qemu {
        tracing::info!("guests are emulated by QEMU, which is not a security boundary");
    }
    Ok(())
}
