//! Delivers the log to each of `[[webhooks]]`, in order and at least once.
//!
//! Each has a task and a stored cursor of its own, so a dead receiver holds up no other, and the log
//! itself is its backlog.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{AuditEntry, WebhookState};
use chrono::Utc;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::Audit;
use crate::config::WebhookTarget;
use crate::metrics::METRICS;
use crate::store::AuditFilter;
use crate::webhook::Endpoint;

const ROWS_PER_READ: u32 = 500;
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const OUTCOMES: [&str; 3] = ["delivered", "failed", "abandoned"];

pub struct Courier {
    state: Arc<Mutex<WebhookState>>,
    _task: AbortOnDropHandle<()>,
}

struct Route {
    audit: Arc<Audit>,
    name: String,
    target: WebhookTarget,
    endpoint: Endpoint,
    state: Arc<Mutex<WebhookState>>,
}

impl Courier {
    pub fn state(&self) -> WebhookState {
        self.state.lock().clone()
    }
}

impl Audit {
    /// Each takes up its stored cursor, and tries at once what was waiting out a pause.
    pub(super) fn replace_couriers(self: &Arc<Self>, targets: &[WebhookTarget]) -> Result<()> {
        let route = |target: &WebhookTarget| {
            let (name, url) = (target.name(), crate::config::web_url(&target.url.0)?);
            let origin = url.origin().ascii_serialization();
            let state = WebhookState { name: name.clone(), origin, ..WebhookState::default() };
            let endpoint = Endpoint::new(url, &target.secret, &self.roots)?;
            let (audit, target, state) = (self.clone(), target.clone(), Arc::new(state.into()));
            anyhow::Ok(Route { audit, name, target, endpoint, state })
        };
        let routes =
            targets.iter().map(route).collect::<Result<Vec<_>>>().context("[[webhooks]]")?;
        let now = self.cursor();
        let mut couriers = self.couriers.lock();
        couriers.clear();
        METRICS.webhook_lag_seconds.reset();
        couriers.extend(routes.into_iter().map(|route| Courier {
            state: route.state.clone(),
            _task: AbortOnDropHandle::new(tokio::spawn(route.run(now.clone()))),
        }));
        Ok(())
    }
}

impl Route {
    /// A webhook that has no cursor yet starts after `now`.
    async fn run(self, now: String) {
        // A counter that starts at 1 shows no increase.
        OUTCOMES.iter().for_each(|outcome| self.count(outcome, 0));
        self.waiting_for(None);
        let mut leads = self.audit.leads.subscribe();
        while leads.wait_for(|leads| *leads).await.is_ok() {
            let deposed = async {
                leads.wait_for(|leads| !leads).await.ok();
            };
            let outcome = tokio::select! {
                outcome = self.follow(&now) => outcome,
                () = deposed => {
                    self.waiting_for(None);
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                tracing::warn!(webhook = self.name, "cannot read the audit log: {error:#}");
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }

    async fn follow(&self, now: &str) -> Result<()> {
        let (store, mut stored) = (&self.audit.store, self.audit.stored.subscribe());
        let after = store.webhook_cursor(&self.name, now).await?;
        let (mut filter, mut passed_over) = (AuditFilter { after, ..AuditFilter::default() }, 0);
        loop {
            let rows = store.audit_rows(&filter, ROWS_PER_READ).await?;
            if rows.is_empty() {
                self.waiting_for(None);
                stored.changed().await?;
            }
            for row in rows {
                let wanted = self.target.wants(&row.tenant, &row.kind);
                // A row that the daemon did not write must not get its signature.
                if wanted && let Some(entry) = self.audit.seal.authentic(&row) {
                    self.deliver(&entry).await;
                }
                passed_over += 1;
                if wanted || passed_over >= ROWS_PER_READ {
                    // If this fails, a restart delivers the entry again.
                    store.save_webhook_cursor(&self.name, &row.id).await.ok();
                    passed_over = 0;
                }
                filter.after = row.id;
            }
        }
    }

    async fn deliver(&self, entry: &AuditEntry) {
        let body = json!({"type": entry.kind, "timestamp": entry.at, "data": entry}).to_string();
        let mut pause = FIRST_PAUSE;
        loop {
            let age = self.waiting_for(Some(entry));
            let posted =
                tokio::time::timeout(ANSWER_PATIENCE, self.endpoint.tell(&entry.id, &body));
            let Err(error) = posted.await.context("it did not answer in time").flatten() else {
                let mut state = self.state.lock();
                (state.failures, state.last_error) = (0, None);
                state.last_delivered_at = Some(Utc::now());
                return self.count("delivered", 1);
            };
            let error = format!("{error:#}");
            tracing::warn!(webhook = self.name, entry = entry.id, "a delivery failed: {error}");
            {
                let mut state = self.state.lock();
                (state.failures, state.last_error) = (state.failures + 1, Some(error));
            }
            if age >= self.target.give_up_seconds {
                return self.count("abandoned", 1);
            }
            self.count("failed", 1);
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Shows which entry is being delivered, and gives its age in seconds.
    fn waiting_for(&self, entry: Option<&AuditEntry>) -> u64 {
        self.state.lock().pending_since = entry.map(|entry| entry.at);
        let age = entry.map_or(0, |entry| (Utc::now() - entry.at).num_seconds().max(0));
        METRICS.webhook_lag_seconds.with_label_values(&[&self.name]).set(age);
        age as u64
    }

    fn count(&self, outcome: &str, times: u64) {
        METRICS.webhook_deliveries.with_label_values(&[self.name.as_str(), outcome]).inc_by(times);
    }
}
