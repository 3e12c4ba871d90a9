//! Starts the daemon, runs it until it is told to stop, and shuts it down.

mod split;
mod wire;

pub use split::{Unprivileged, split};
pub(crate) use wire::assemble;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{self, Api};
use crate::build::Builds;
use crate::config::{Config, OnShutdown};
use crate::host::images;
use crate::host::layout::DataDir;
use crate::run::Runs;
use crate::sandbox::Service;
use crate::telemetry;

/// Past this, what is unfinished is left to the next daemon, as after a crash.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Service,
    /// For one client: prints its URL once ready, and exits when its standard input has closed
    /// and the sandboxes that it made have ended.
    Private,
}

/// Needs root and a process without threads. Returns only on failure; otherwise exits.
pub fn run(mut config: Config, agent: &[u8], mode: Mode) -> anyhow::Result<Infallible> {
    telemetry::start_logs(&config, mode == Mode::Private);
    if mode == Mode::Private {
        config.listen.set_port(0);
        config.listen.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        (config.metrics_listen, config.preview_listen, config.spare_slots) = (None, None, 0);
        config.pool.clear();
    }
    let unprivileged = split(config, agent)?;
    // Never dropped: that would tear down the machines, which must outlive the daemon.
    let runtime = Box::leak(Box::new(tokio::runtime::Runtime::new()?));
    runtime.block_on(serve(unprivileged, mode))?;
    std::process::exit(0)
}

/// Builds the guest images, so that a first start need not.
pub fn build_images(config: &Config) -> anyhow::Result<()> {
    split::require_root()?;
    images::build_all(&config.image_dir())
}

async fn serve(mut unprivileged: Unprivileged, mode: Mode) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listeners = std::mem::take(&mut unprivileged.listeners);
    let (url, admin_key) = (unprivileged.url.clone(), std::mem::take(&mut unprivileged.admin_key));
    let preview_url = unprivileged.preview_url.clone();
    let (data, roots) = (DataDir(unprivileged.data.0.clone()), unprivileged.roots.clone());
    telemetry::start_traces(&unprivileged.config, &roots)?;
    let (service, helper, _locks) = assemble(unprivileged).await?;
    service.load_keys(&admin_key).await?;
    let builds = Builds::open(service.clone(), &data, &roots).await?;
    let runs = Runs::open(service.clone(), builds.clone(), &data).await?;
    let api = Arc::new(Api {
        builds,
        runs,
        service: service.clone(),
        tickets: Default::default(),
        preview_url,
        ready: AtomicBool::new(false),
    });
    for (role, listener) in listeners {
        let router = match role {
            split::Role::Api => api::router(api.clone())?,
            split::Role::Previews => api::preview_router(api.clone()),
            split::Role::Metrics => api::metrics_router(),
        };
        tokio::spawn(api::serve(TcpListener::from_std(listener)?, router));
    }
    tracing::info!(url, vmm = service.config.vmm.name(), "listening");

    let work = async {
        let started = chrono::Utc::now();
        service.machines.keep_spares(service.config.spare_slots);
        service.pool.start().await?;
        api.ready.store(true, Ordering::Relaxed);
        tracing::info!("ready");
        match mode {
            Mode::Service => std::future::pending().await,
            Mode::Private => serve_one_client(&service, &url, started).await,
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = helper.gone() => bail!("the root helper has exited; the sandboxes run on for the next daemon"),
    };
    api.ready.store(false, Ordering::Relaxed);
    let drain =
        service.config.on_shutdown == OnShutdown::Drain && outcome.is_ok() && mode == Mode::Service;
    tracing::info!(drain, "shutting down");
    let shut_down = async {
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

async fn serve_one_client(
    service: &Service,
    url: &str,
    started: chrono::DateTime<chrono::Utc>,
) -> anyhow::Result<()> {
    use std::io::Write;
    writeln!(std::io::stdout(), "{url}").context("the client has gone")?;
    tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()))
        .await??;
    while service.runs_any_since(started) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
