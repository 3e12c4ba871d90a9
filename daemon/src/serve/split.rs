//! The part of a start that needs root, ending in the split into helper and API process.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustix::process::{Resource, Rlimit};
use rustls::pki_types::CertificateDer;

use crate::config::{Config, VmmKind};
use crate::egress::Egress;
use crate::host::checks::{self, QEMU_POINTER, Status};
use crate::host::layout::{DaemonLock, DataDir, HelperLock, Layout};
use crate::host::{images, vmm_build};
use crate::metrics::{METRICS, label};
use crate::snapshot::{GuestImage, Platform};
use crate::vault::Vault;
use crate::{helper, sys, trust};

pub enum Role {
    Api,
    Previews,
    Metrics,
}

/// All that the API process takes along when it gives up root.
pub struct Unprivileged {
    pub(super) config: Config,
    pub(super) installation: String,
    pub(super) data: DataDir,
    pub(super) locks: (DaemonLock, HelperLock),
    pub(super) helper: OwnedFd,
    pub(super) listeners: Vec<(Role, TcpListener)>,
    pub(super) url: String,
    pub(super) preview_url: String,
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
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    config.state_dir = std::path::absolute(&config.state_dir)?;
    let (layout, daemon_lock, helper_lock) = Layout::claim(&config.state_dir)?;

    let listeners = bind(&config)?;
    let addresses = listeners
        .iter()
        .map(|(_, listener)| listener.local_addr())
        .collect::<Result<Vec<_>, _>>()?;
    let url = url_of(addresses[0]);
    let on_localhost = format!("http://*.localhost:{}", addresses[1].port());
    let preview_url = format!(
        "{}/",
        config.preview_url.as_ref().unwrap_or(&on_localhost).trim().trim_end_matches('/')
    );
    let roots = trust::host_roots(&config.egress.ca_files)?;
    let egress = Egress::new(&config.egress, addresses, |protocol, reason| {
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
    layout.publish_address(&url)?;
    Ok(Unprivileged {
        builds: vmm_build::installed(&layout)?,
        data: layout.drop_root().context("cannot give up root")?,
        installation: layout.installation.id,
        locks: (daemon_lock, helper_lock),
        helper: ours,
        config,
        listeners,
        url,
        preview_url,
        admin_key,
        vault,
        egress,
        roots,
        platform,
        base,
    })
}

fn refuse_unfit_host(config: &Config) -> anyhow::Result<()> {
    let checks = checks::all(config);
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

/// The API's listener comes first, and that for previews second.
fn bind(config: &Config) -> anyhow::Result<Vec<(Role, TcpListener)>> {
    let bind = |key: &str, address: SocketAddr| {
        let listener = TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address} (`{key}`)"))?;
        listener.set_nonblocking(true)?;
        anyhow::Ok(listener)
    };
    let api = bind("listen", config.listen)?;
    let metrics =
        config.metrics_listen.map(|address| bind("metrics_listen", address)).transpose()?;
    let on_port = |port| bind("preview_listen", SocketAddr::new(config.listen.ip(), port));
    let previews = match (config.preview_listen, config.listen.port()) {
        (Some(address), _) => bind("preview_listen", address)?,
        (None, 0) => on_port(0)?,
        (None, port) => on_port(port.wrapping_add(1)).or_else(|_| on_port(0))?,
    };
    let metrics = metrics.map(|listener| (Role::Metrics, listener));
    Ok([(Role::Api, api), (Role::Previews, previews)].into_iter().chain(metrics).collect())
}

fn url_of(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}
