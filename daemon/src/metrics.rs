//! Prometheus metrics. No label takes a value that a tenant or a guest chooses.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};
use serde::Serialize;

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the metrics' names are valid and distinct"));

pub struct Metrics {
    registry: Registry,
    pub pool_idle: IntGaugeVec,
    pub sandboxes: IntGaugeVec,
    pub machines: IntGauge,
    pub queued: IntGauge,
    pub creates: IntCounterVec,
    pub create_seconds: Histogram,
    pub frozen_seconds: Histogram,
    pub endings: IntCounterVec,
    pub snapshot_builds: IntCounter,
    pub egress_blocked: IntCounterVec,
    pub violations: IntCounterVec,
    pub events_dropped: IntCounterVec,
    pub http_requests: IntCounterVec,
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        fn add<M: Collector + Clone + 'static>(to: &Registry, metric: M) -> prometheus::Result<M> {
            to.register(Box::new(metric.clone())).map(|()| metric)
        }
        let registry = Registry::new_custom(Some("blastwall".into()), None)?;
        let r = &registry;
        let gauges = |name, help, labels| add(r, IntGaugeVec::new(Opts::new(name, help), labels)?);
        let counters =
            |name, help, labels| add(r, IntCounterVec::new(Opts::new(name, help), labels)?);
        let buckets = prometheus::exponential_buckets(0.001, 2.0, 16)?;
        let seconds = |name: &str, help: &str| {
            add(r, Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.clone()))?)
        };
        Ok(Self {
            pool_idle: gauges("pool_idle", "Warm machines waiting for an owner", &["template"])?,
            sandboxes: gauges("sandboxes", "Sandboxes that have not ended", &["state"])?,
            machines: add(
                r,
                IntGauge::new("machines", "Jails on this host, spare ones included")?,
            )?,
            queued: add(r, IntGauge::new("queued", "Requests waiting for room on the host")?)?,
            creates: counters("creates_total", "Sandboxes created", &["started_from"])?,
            create_seconds: seconds("create_seconds", "Time to create a sandbox")?,
            frozen_seconds: seconds(
                "frozen_seconds",
                "Time for which a snapshot or fork stops its source",
            )?,
            endings: counters("endings_total", "Sandboxes ended", &["reason"])?,
            snapshot_builds: add(
                r,
                IntCounter::new("snapshot_builds_total", "Template snapshots built")?,
            )?,
            egress_blocked: counters(
                "egress_blocked_total",
                "Lookups and connections refused",
                &["protocol", "reason"],
            )?,
            violations: counters("violations_total", "Violations raised", &["kind", "reaction"])?,
            events_dropped: counters(
                "events_dropped_total",
                "Events that a sandbox's limits kept out of its journal",
                &["class"],
            )?,
            http_requests: counters(
                "http_requests_total",
                "API requests answered",
                &["method", "route", "status"],
            )?,
            registry,
        })
    }

    pub fn render(&self) -> prometheus::Result<String> {
        prometheus::TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// An enum's value as the API spells it.
pub fn label(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => "unknown".into(),
    }
}
