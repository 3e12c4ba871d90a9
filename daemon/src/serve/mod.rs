//! Starts the daemon, runs it until it is told to stop, and shuts it down.

mod join;
mod listeners;
mod reader;
mod reload;
mod split;
mod systemd;
pub(crate) mod tls;
mod wire;

pub use split::{Unprivileged, split};
pub(crate) use wire::assemble;

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use parking_lot::RwLock;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use self::listeners::{Listener, Listeners, Role};
use self::reader::Reader;
use self::reload::Reloader;
use crate::api::{self, Api};
use crate::build::Builds;
use crate::cluster::Standing;
use crate::config::{Config, File, OnShutdown};
use crate::host::images;
use crate::host::layout::DataDir;
use crate::run::Runs;
use crate::{sys, telemetry};

/// Past this, what is unfinished is left to the next daemon, as after a crash.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Service,
    /// For one client: prints its URL once ready, and exits when its standard input has closed
    /// and the work that it took has ended.
    Private,
}

/// What the API process needs in order to reload.
struct Settings {
    file: File,
    /// A private daemon has none.
    reader: Option<UnixStream>,
    /// For the API, and for previews.
    tls: Option<[Arc<ServerConfig>; 2]>,
}

/// `config` is `file` with the flags laid over it. Needs root and a process without threads.
/// Returns only on failure; otherwise exits.
pub fn run(mut config: Config, file: File, agent: &[u8], mode: Mode) -> anyhow::Result<Infallible> {
    telemetry::start_logs(&config, mode == Mode::Private);
    if mode == Mode::Private {
        ensure!(
            config.cluster.is_none(),
            "this host is a node of a cluster, so start its daemon first"
        );
        config.listen.set_port(0);
        config.listen.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        (config.metrics_listen, config.preview_listen, config.spare_slots) = (None, None, 0);
        config.pool.clear();
        config.tls = None;
    }
    config.check()?;
    config.check_cluster_is_whole()?;
    split::require_root()?;
    let tls = config.tls.as_ref().map(|tls| tls::Pems::read(tls)?.servers()).transpose()?;
    // SIGHUP asks the API process to reload. It must not end a start, or the root processes.
    sys::ignore_hangup();
    // Before the split, so that it holds no lock and no listener.
    let reader = (mode == Mode::Service).then(|| reader::start(file.path.clone())).transpose()?;
    let unprivileged = split(config, agent)?;
    // Never dropped: that would tear down the machines, which must outlive the daemon.
    let runtime = Box::leak(Box::new(tokio::runtime::Runtime::new()?));
    runtime.block_on(serve(unprivileged, Settings { file, reader, tls }, mode))?;
    std::process::exit(0)
}

/// Builds the guest images, so that a first start need not.
pub fn build_images(config: &Config) -> anyhow::Result<()> {
    split::require_root()?;
    images::build_all(&config.image_dir())
}

async fn serve(
    mut unprivileged: Unprivileged,
    settings: Settings,
    mode: Mode,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = signal(SignalKind::hangup())?;
    let Listeners { all: listeners, url, preview_url } =
        std::mem::take(&mut unprivileged.listeners);
    let admin_key = unprivileged.admin_key.clone();
    let (data, roots) = (DataDir(unprivileged.data.0.clone()), unprivileged.roots.clone());
    telemetry::start_traces(&unprivileged.config, &roots)?;
    let (service, helper, _locks) = assemble(unprivileged).await?;
    service.load_keys(&admin_key).await?;
    service.serve_cluster();
    let builds = Builds::open(service.clone(), &data, &roots).await?;
    let runs = Runs::open(service.clone(), builds.clone(), &data).await?;
    let (reloads, reload_requests) = mpsc::channel(1);
    let api = Arc::new(Api {
        builds,
        runs,
        service: service.clone(),
        tickets: Default::default(),
        e2b: Default::default(),
        preview_url,
        ready: AtomicBool::new(false),
        origins: RwLock::new(service.config.allowed_origins()?),
        reloads,
    });
    let tls = settings.tls.map(|servers| servers.map(watch::Sender::new));
    for listener in listeners {
        listen(&api, listener, tls.as_ref())?;
    }
    if let Some(cluster) = &service.cluster {
        let api = api.clone();
        cluster.measure_with(move |record| api.measure(record));
    }
    match settings.reader.map(Reader::new).transpose()? {
        Some(reader) => {
            let reloader = Reloader::new(api.clone(), reader, tls, settings.file);
            tokio::spawn(reloader.run(hangup, reload_requests));
        }
        None => drop(reload_requests),
    }
    tracing::info!(url, vmm = service.config.vmm.name(), "listening");
    if mode == Mode::Service {
        systemd::notify("READY=1");
    }

    let work = async {
        let started = chrono::Utc::now();
        service.machines.keep_spares(service.config.spare_slots);
        service.pool.start().await?;
        api.ready.store(true, Ordering::Relaxed);
        if let Some(cluster) = &service.cluster {
            cluster.report().await;
        }
        tracing::info!("ready");
        match mode {
            Mode::Service => std::future::pending().await,
            Mode::Private => serve_one_client(&api, &url, started).await,
        }
    };
    let lost = async {
        match &service.cluster {
            Some(cluster) => cluster.reaches(Standing::Lost).await,
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = lost => {
            service.abandon().await;
            bail!("this node's lease has passed on, and its sandboxes with it; it rejoins at its next start")
        }
        () = helper.gone() => bail!("the root helper has exited; the sandboxes run on for the next daemon"),
    };
    api.ready.store(false, Ordering::Relaxed);
    let drain =
        service.config.on_shutdown == OnShutdown::Drain && outcome.is_ok() && mode == Mode::Service;
    tracing::info!(drain, "shutting down");
    let shut_down = async {
        if let Some(cluster) = &service.cluster {
            cluster.sign_off().await;
        }
        tokio::join!(api.runs.shut_down(), api.builds.shut_down());
        service.shut_down(drain).await;
        service.audit.shut_down().await;
        telemetry::shut_down().await;
    };
    if tokio::time::timeout(SHUTDOWN_PATIENCE, shut_down).await.is_err() {
        tracing::warn!("some work did not finish in time; the next start will clean up after it");
    }
    outcome
}

fn listen(
    api: &Arc<Api>,
    Listener { role, address, socket }: Listener,
    tls: Option<&[watch::Sender<Arc<ServerConfig>>; 2]>,
) -> std::io::Result<()> {
    let (router, tls) = match role {
        Role::Api => (api::router(api.clone()), tls.map(|[own, _]| own.subscribe())),
        Role::LocalApi => (api::router(api.clone()), None),
        Role::Previews => (api::preview_router(api.clone()), tls.map(|[_, own]| own.subscribe())),
        Role::Metrics => (api::metrics_router(), None),
        Role::Link => {
            let cluster = api.service.cluster.as_ref().ok_or(std::io::ErrorKind::Unsupported)?;
            (api::link_router(api.clone()), Some(watch::channel(cluster.link.server.clone()).1))
        }
    };
    if role == Role::Api && tls.is_some() {
        tracing::info!(url = format!("https://{address}"), "listening with TLS");
    }
    tokio::spawn(api::serve(TcpListener::from_std(socket)?, router, tls));
    Ok(())
}

async fn serve_one_client(
    api: &Api,
    url: &str,
    started: chrono::DateTime<chrono::Utc>,
) -> anyhow::Result<()> {
    use std::io::Write;
    writeln!(std::io::stdout(), "{url}").context("the client has gone")?;
    tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()))
        .await??;
    while api.service.runs_any_since(started) || api.runs.busy() || api.builds.busy() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
