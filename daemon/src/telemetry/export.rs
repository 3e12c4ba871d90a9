//! Sends spans to the collector over OTLP/HTTP, from a bounded queue that drops what does not fit.

use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::{Request, Response};
use opentelemetry::KeyValue;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanProcessor};
use rustls::pki_types::CertificateDer;
use tokio::runtime::Handle;

use super::traces::BATCHES;
use crate::config::Config;
use crate::metrics::METRICS;

const PATIENCE: Duration = Duration::from_secs(10);
const LAST_EXPORT_PATIENCE: Duration = Duration::from_secs(3);

/// The exporter's thread has no runtime, so its requests run on the daemon's.
#[derive(Debug)]
struct Collector(reqwest::Client, Handle);

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (client, request) = (self.0.clone(), reqwest::Request::try_from(request)?);
        let answer = self.1.spawn(async move { client.execute(request).await }).await?;
        let status = answer.map(|answer| answer.status()).map_err(reqwest::Error::without_url);
        if !status.as_ref().is_ok_and(|status| status.is_success()) {
            tracing::warn!("the trace collector did not take a batch: {status:?}");
            METRICS.trace_export_failures.inc();
        }
        Ok(Response::builder().status(status?).body(Bytes::new())?)
    }
}

/// Called once in the API process, inside its runtime.
pub fn start_traces(config: &Config, roots: &[CertificateDer<'static>]) -> anyhow::Result<()> {
    let settings = &config.traces;
    let Some(url) = settings.url()? else { return Ok(()) };
    let mut client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_built_in_root_certs(false)
        .timeout(PATIENCE);
    // One root that cannot be parsed would fail them all.
    for root in roots.iter().filter(|&it| rustls::RootCertStore::empty().add(it.clone()).is_ok()) {
        client = client.add_root_certificate(reqwest::Certificate::from_der(root)?);
    }
    let headers = settings.headers.iter().map(|(name, value)| (name.clone(), value.0.clone()));
    let exporter = SpanExporter::builder()
        .with_http()
        .with_http_client(Collector(client.build()?, Handle::current()))
        .with_protocol(Protocol::HttpBinary)
        .with_endpoint(url)
        .with_timeout(PATIENCE)
        .with_headers(headers.collect())
        .build()
        .context("[traces]")?;
    let resource = Resource::builder()
        .with_service_name(settings.service_name.clone())
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let mut batches = BatchSpanProcessor::builder(exporter).build();
    batches.set_resource(&resource.build());
    BATCHES.set(batches).ok();
    Ok(())
}

pub async fn shut_down() {
    if let Some(batches) = BATCHES.get() {
        let last = || batches.shutdown_with_timeout(LAST_EXPORT_PATIENCE);
        tokio::task::spawn_blocking(last).await.ok();
    }
}
