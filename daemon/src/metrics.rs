//! Prometheus metrics. No label takes a value that a tenant or a guest chooses.

use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry,
};
use serde::Serialize;

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the metrics' names are valid and distinct"));

const PREFIX: &str = "blastwall";

pub struct Metrics {
    catalogue: Catalogue,
    /// A directory on the disk whose free space is shown.
    pub disk: OnceLock<PathBuf>,
    disk_bytes: IntGaugeVec,
    memory_bytes: IntGaugeVec,
    pub pool_idle: IntGaugeVec,
    pub pool_target: IntGaugeVec,
    pub pool_memory_bytes: IntGaugeVec,
    pub sandboxes: IntGaugeVec,
    pub machines: IntGauge,
    pub queued: IntGauge,
    pub queue_wait_seconds: Histogram,
    pub creates: IntCounterVec,
    pub create_seconds: Histogram,
    pub operation_seconds: HistogramVec,
    pub frozen_seconds: Histogram,
    pub endings: IntCounterVec,
    pub snapshot_builds: IntCounter,
    pub builds: IntCounterVec,
    pub runs: IntCounterVec,
    pub egress_blocked: IntCounterVec,
    pub denials: IntCounterVec,
    pub violations: IntCounterVec,
    pub events_dropped: IntCounterVec,
    pub http_requests: IntCounterVec,
    pub http_request_seconds: HistogramVec,
    pub audit_entries: IntCounter,
    pub audit_dropped: IntCounter,
    pub audit_unwritten: IntGauge,
    pub audit_write_failures: IntCounter,
    pub audit_flaws: IntCounter,
    pub webhook_deliveries: IntCounterVec,
    pub webhook_lag_seconds: IntGaugeVec,
    pub trace_export_failures: IntCounter,
    pub nodes: IntGaugeVec,
    pub fenced: IntGauge,
    pub forwarded: IntCounter,
    pub placement_seconds: Histogram,
    pub moves: IntCounter,
    pub bucket_bytes: IntCounterVec,
}

struct Catalogue {
    registry: Registry,
    /// Each metric's full name and its type.
    declared: Vec<(String, &'static str)>,
}

type Made<T> = prometheus::Result<T>;

impl Catalogue {
    fn add<M: Collector + Clone + 'static>(&mut self, kind: &'static str, metric: M) -> Made<M> {
        let names = metric.desc().into_iter().map(|desc| format!("{PREFIX}_{}", desc.fq_name));
        self.declared.extend(names.map(|name| (name, kind)));
        self.registry.register(Box::new(metric.clone())).map(|()| metric)
    }

    fn gauge(&mut self, name: &str, help: &str) -> Made<IntGauge> {
        self.add("gauge", IntGauge::new(name, help)?)
    }

    fn gauges(&mut self, name: &str, help: &str, labels: &[&str]) -> Made<IntGaugeVec> {
        self.add("gauge", IntGaugeVec::new(Opts::new(name, help), labels)?)
    }

    fn counter(&mut self, name: &str, help: &str) -> Made<IntCounter> {
        self.add("counter", IntCounter::new(name, help)?)
    }

    fn counters(&mut self, name: &str, help: &str, labels: &[&str]) -> Made<IntCounterVec> {
        self.add("counter", IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    fn timer(&mut self, name: &str, help: &str) -> Made<Histogram> {
        self.add("histogram", Histogram::with_opts(seconds(name, help)?)?)
    }

    fn timers(&mut self, name: &str, help: &str, labels: &[&str]) -> Made<HistogramVec> {
        self.add("histogram", HistogramVec::new(seconds(name, help)?, labels)?)
    }
}

fn seconds(name: &str, help: &str) -> Made<HistogramOpts> {
    Ok(HistogramOpts::new(name, help).buckets(prometheus::exponential_buckets(0.001, 2.0, 16)?))
}

impl Metrics {
    #[rustfmt::skip]
    fn new() -> Made<Self> {
        let registry = Registry::new_custom(Some(PREFIX.into()), None)?;
        let mut c = Catalogue { registry, declared: Vec::new() };
        let build = c.gauges("build_info", "The daemon's release", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        c.gauge("start_time_seconds", "When the daemon started")?.set(chrono::Utc::now().timestamp());
        Ok(Self {
            disk: OnceLock::new(),
            disk_bytes: c.gauges("host_disk_bytes", "The state directory's disk", &["kind"])?,
            memory_bytes: c.gauges("host_memory_bytes", "The host's memory", &["kind"])?,
            pool_idle: c.gauges("pool_idle", "Warm machines waiting for an owner", &["template"])?,
            pool_target: c.gauges("pool_target", "The size that demand asks for", &["template"])?,
            pool_memory_bytes: c.gauges("pool_memory_bytes", "What warm machines take", &["template"])?,
            sandboxes: c.gauges("sandboxes", "Sandboxes that have not ended", &["state"])?,
            machines: c.gauge("machines", "Jails on this host, spare ones included")?,
            queued: c.gauge("queued", "Requests waiting for room on the host")?,
            queue_wait_seconds: c.timer("queue_wait_seconds", "Time spent in the queue for room")?,
            creates: c.counters("creates_total", "Sandboxes created", &["started_from"])?,
            create_seconds: c.timer("create_seconds", "Time to create a sandbox")?,
            operation_seconds: c.timers("operation_seconds", "Time of operations that succeeded", &["operation"])?,
            frozen_seconds: c.timer("frozen_seconds", "Time for which a snapshot or fork stops its source")?,
            endings: c.counters("endings_total", "Sandboxes ended", &["reason"])?,
            snapshot_builds: c.counter("snapshot_builds_total", "Template snapshots built")?,
            builds: c.counters("builds_total", "Template builds ended", &["state"])?,
            runs: c.counters("runs_total", "Runs ended", &["state"])?,
            egress_blocked: c.counters("egress_blocked_total", "Lookups and connections refused", &["protocol", "reason"])?,
            denials: c.counters("denials_total", "API requests refused", &["status", "code"])?,
            violations: c.counters("violations_total", "Violations raised", &["kind", "reaction"])?,
            events_dropped: c.counters("events_dropped_total", "Events that a sandbox's limits kept out of its journal", &["class"])?,
            http_requests: c.counters("http_requests_total", "API requests answered", &["method", "route", "status"])?,
            http_request_seconds: c.timers("http_request_seconds", "Time to the head of an answer", &["method", "route"])?,
            audit_entries: c.counter("audit_entries_total", "Audit entries stored")?,
            audit_dropped: c.counter("audit_dropped_total", "Audit entries lost to a full queue")?,
            audit_unwritten: c.gauge("audit_unwritten", "Audit entries waiting to be stored")?,
            audit_write_failures: c.counter("audit_write_failures_total", "Failed writes of the audit log")?,
            audit_flaws: c.counter("audit_flaws_total", "Times that the audit log was found changed")?,
            webhook_deliveries: c.counters("webhook_deliveries_total", "Attempts to deliver an entry", &["webhook", "outcome"])?,
            webhook_lag_seconds: c.gauges("webhook_lag_seconds", "Age of the entry being delivered", &["webhook"])?,
            trace_export_failures: c.counter("trace_export_failures_total", "Failed requests to the trace collector")?,
            nodes: c.gauges("nodes", "The cluster's nodes, as this one sees them", &["state"])?,
            fenced: c.gauge("fenced", "1 while this node's sandboxes are frozen for want of its database")?,
            forwarded: c.counter("forwarded_total", "Requests passed on to another node")?,
            placement_seconds: c.timer("placement_seconds", "Time to choose a node for a sandbox")?,
            moves: c.counter("moves_total", "Sandboxes that this node has given to another")?,
            bucket_bytes: c.counters("bucket_bytes_total", "Bytes moved, as compressed", &["direction"])?,
            catalogue: c,
        })
    }

    /// A metric that has no series yet is still declared, so that its name can be checked.
    pub fn render(&self) -> prometheus::Result<String> {
        self.measure_host();
        let families = self.catalogue.registry.gather();
        let mut text = prometheus::TextEncoder::new().encode_to_string(&families)?;
        for (name, kind) in &self.catalogue.declared {
            if !families.iter().any(|family| family.name() == name) {
                text.push_str(&format!("# TYPE {name} {kind}\n"));
            }
        }
        Ok(text)
    }

    fn measure_host(&self) {
        if let Some(disk) = self.disk.get().and_then(|path| rustix::fs::statvfs(path).ok()) {
            for (kind, blocks) in [("total", disk.f_blocks), ("available", disk.f_bavail)] {
                self.disk_bytes.with_label_values(&[kind]).set((blocks * disk.f_frsize) as i64);
            }
        }
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        for (kind, field) in [("total", "MemTotal:"), ("available", "MemAvailable:")] {
            let value = memory.lines().find_map(|line| line.strip_prefix(field));
            let kib = value.and_then(|value| value.split_whitespace().next()?.parse::<i64>().ok());
            if let Some(kib) = kib {
                self.memory_bytes.with_label_values(&[kind]).set(kib << 10);
            }
        }
    }
}

/// An enum's value as the API spells it.
pub fn label(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => "unknown".into(),
    }
}
