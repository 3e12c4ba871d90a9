//! Takes up a changed configuration, on SIGHUP or a request: all that can change, or nothing.

use std::sync::Arc;

use blastwall_protocol::rest::Reloaded;
use rustls::ServerConfig;
use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, watch};

use super::reader::{Reader, Reading};
use crate::api::{Api, ReloadRequest};
use crate::config::{self, Config, File};
use crate::egress::Egress;
use crate::telemetry;

pub struct Reloader {
    api: Arc<Api>,
    reader: Reader,
    /// For the API, and for previews.
    tls: Option<[watch::Sender<Arc<ServerConfig>>; 2]>,
    first: File,
    last: File,
    in_effect: Arc<Config>,
}

impl Reloader {
    pub fn new(
        api: Arc<Api>,
        reader: Reader,
        tls: Option<[watch::Sender<Arc<ServerConfig>>; 2]>,
        file: File,
    ) -> Self {
        let in_effect = Arc::new(api.service.config.clone());
        Self { api, reader, tls, first: file.clone(), last: file, in_effect }
    }

    pub async fn run(mut self, mut hangup: Signal, mut requests: mpsc::Receiver<ReloadRequest>) {
        loop {
            let request = tokio::select! {
                Some(request) = requests.recv() => Some(request),
                Some(()) = hangup.recv() => None,
                else => return,
            };
            let outcome = self.reload().await;
            match &outcome {
                Ok(reloaded @ Reloaded { applied, needs_restart, .. }) => {
                    let detail = serde_json::json!(reloaded);
                    self.api.service.audit.note("@host", "daemon.reloaded", "", detail);
                    tracing::info!(?applied, "reloaded the configuration");
                    if !needs_restart.is_empty() {
                        tracing::warn!(keys = ?needs_restart, "these changes need a restart");
                    }
                }
                Err(error) => tracing::error!("nothing was reloaded: {error:#}"),
            }
            if let Some(request) = request {
                request.send(outcome).ok();
            }
        }
    }

    async fn reload(&mut self) -> anyhow::Result<Reloaded> {
        let Reading { file, pems } = self.reader.read().await?;
        // All of it is checked, so that a file that reloads is one that the next start takes.
        let written: Config = file.parse()?;
        written.check()?;
        Egress::new(&written.egress, Vec::new(), |_, _| ())?;
        let servers = pems.map(|pems| pems.servers()).transpose()?;
        let config = Arc::new(self.in_effect.reloaded_from(&written));
        config.check()?;

        let renews_tls = self.tls.is_some() && servers.is_some();
        let mut applied = config::changed_keys(&self.last, &file)?;
        applied.retain(|key| config::is_reloadable(key, renews_tls));
        let mut needs_restart = config::changed_keys(&self.first, &file)?;
        needs_restart.retain(|key| !config::is_reloadable(key, renews_tls));

        if let Err(error) = self.apply(&config) {
            self.apply(&self.in_effect)?;
            return Err(error);
        }
        for (listener, server) in self.tls.iter().flatten().zip(servers.into_iter().flatten()) {
            listener.send_replace(server);
        }
        (self.last, self.in_effect) = (file, config);
        Ok(Reloaded { applied, needs_restart, certificates: renews_tls })
    }

    fn apply(&self, config: &Arc<Config>) -> anyhow::Result<()> {
        let origins = config.allowed_origins()?;
        telemetry::reload(config)?;
        self.api.service.audit.reload(config)?;
        self.api.service.reload(config.clone())?;
        *self.api.origins.write() = origins;
        Ok(())
    }
}
