//! The audit log, the meter of what tenants use, and the webhooks that follow the log.
//!
//! Recording changes memory alone. One task chains and stores the entries, in batches, so no request
//! waits for the disk. Readers and webhooks see only what is stored.

mod chain;
mod deliver;
mod meter;
mod queue;
mod read;
mod repeats;
mod retain;
mod shared;
#[cfg(test)]
mod tests;
mod usage;
mod verify;
mod writer;

pub use queue::{Draft, bound_at};
pub use usage::{Period, UsageQuery};

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use blastwall_protocol::rest::WebhookState;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot, watch};

use self::chain::Seal;
use self::deliver::Courier;
use self::meter::Meter;
use self::queue::Queue;
use self::repeats::Repeats;
use crate::config::{self, Config};
use crate::id::Id;
use crate::metrics::METRICS;
use crate::store::{Account, DEFAULT_TENANT, Store};
use crate::vault::Vault;

/// Stands for the tenant of what belongs to none. No tenant can have this name.
pub const HOST: &str = "@host";

pub struct Audit {
    store: Store,
    seal: Seal,
    roots: Vec<CertificateDer<'static>>,
    settings: Mutex<config::Audit>,
    queue: Mutex<Queue>,
    repeats: Mutex<Repeats>,
    meter: Mutex<Meter>,
    storage: OnceLock<usage::StorageGauge>,
    wake: Notify,
    flushes: mpsc::Sender<oneshot::Sender<()>>,
    /// Signalled whenever entries have been stored. In a cluster it holds the newest that was seen.
    stored: watch::Sender<Option<Id>>,
    couriers: Mutex<Vec<Courier>>,
    /// Open follows and exports, by tenant.
    streams: Mutex<HashMap<String, Arc<()>>>,
    /// Verifications take turns, page by page, so that together they use one core.
    verifying: Semaphore,
    /// Other nodes write the log too.
    is_shared: bool,
    /// Whether this node is the one that delivers and prunes it.
    leads: watch::Sender<bool>,
}

impl Audit {
    pub async fn open(
        config: &Config,
        store: Store,
        vault: &Vault,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Arc<Self>> {
        let (flushes, requests) = mpsc::channel(64);
        let this = Arc::new(Self {
            seal: Seal::new(vault),
            roots: roots.into(),
            settings: Mutex::new(config.audit.clone()),
            queue: Mutex::new(Queue::open(&store).await?),
            repeats: Mutex::default(),
            meter: Mutex::new(Meter::new(store.metered_until_ms().await?, meter::now_ms())),
            storage: OnceLock::new(),
            wake: Notify::new(),
            flushes,
            stored: watch::Sender::new(None),
            couriers: Mutex::default(),
            streams: Mutex::default(),
            verifying: Semaphore::new(1),
            is_shared: config.cluster.is_some(),
            leads: watch::Sender::new(config.cluster.is_none()),
            store,
        });
        this.reload(config)?;
        for tenant in this.store.all_tenants().await? {
            this.meet(&tenant.name, tenant.created_at);
        }
        let clean = this.stopped_cleanly().await?;
        let detail = json!({"version": env!("CARGO_PKG_VERSION"), "after_clean_stop": clean});
        this.note(HOST, "daemon.started", this.own_node(), detail);
        tokio::spawn(this.clone().write_for_ever(requests));
        Ok(this)
    }

    /// Never blocks.
    pub fn record(&self, draft: Draft) {
        self.queue.lock().push(draft);
        self.wake.notify_one();
    }

    /// For what a stranger or a stuck client can repeat without end. Past a few each minute, those
    /// with the same tenant, key and `reason` are only counted.
    pub fn record_repeatable(&self, reason: &'static str, draft: Draft) {
        let admitted = self.repeats.lock().admit(reason, &draft);
        if admitted {
            self.record(draft);
        }
    }

    /// For what no request and no sandbox's journal tells, such as `run.ended`. Never blocks.
    ///
    /// `tenant.created` starts a new chain. The `state` of an ending becomes a metric's label.
    pub fn note(&self, tenant: &str, kind: &'static str, object: &str, detail: Value) {
        let state = detail["state"].as_str().unwrap_or("unknown");
        match kind {
            "run.ended" => METRICS.runs.with_label_values(&[state]).inc(),
            "build.ended" => METRICS.builds.with_label_values(&[state]).inc(),
            _ => {}
        }
        let object = Some(object.to_owned()).filter(|object| !object.is_empty());
        let draft = Draft::new(tenant, kind, detail);
        match kind {
            "preview.visited" => {
                self.record_repeatable("visits", Draft { sandbox: object, ..draft })
            }
            _ => self.record(Draft { object, ..draft }),
        }
    }

    /// The tenant that now has this name.
    pub fn account(&self, tenant: &str) -> Account {
        self.queue.lock().account(tenant)
    }

    /// Starts the chain of a tenant whose `tenant.created` a killed daemon did not store.
    fn meet(&self, tenant: &str, created_at: DateTime<Utc>) {
        let is_older = self.account(tenant).chain < bound_at(created_at);
        if is_older && tenant != DEFAULT_TENANT && created_at <= Utc::now() {
            self.note(tenant, queue::NEW_TENANT, tenant, json!({}));
        }
    }

    /// Takes up the settings that can change while the daemon runs, all of them or none.
    pub fn reload(self: &Arc<Self>, config: &Config) -> anyhow::Result<()> {
        self.replace_couriers(&config.webhooks)?;
        *self.settings.lock() = config.audit.clone();
        Ok(())
    }

    pub fn webhooks(&self) -> Vec<WebhookState> {
        self.couriers.lock().iter().map(Courier::state).collect()
    }

    /// Returns when all that was recorded before has been stored, or has failed to be.
    pub async fn flush(&self) {
        if !self.queue.lock().is_empty() {
            self.write_now().await;
        }
    }

    async fn write_now(&self) {
        let (done, flushed) = oneshot::channel();
        self.flushes.send(done).await.ok();
        flushed.await.ok();
    }

    pub async fn shut_down(&self) {
        self.report_repeats();
        self.note(HOST, "daemon.stopped", self.own_node(), json!({}));
        self.sample_storage();
        self.meter.lock().make_due();
        self.write_now().await;
        self.store.flush_audit().await.ok();
    }

    fn report_repeats(&self) {
        let summaries = self.repeats.lock().close_window();
        summaries.into_iter().for_each(|summary| self.record(summary));
    }
}
