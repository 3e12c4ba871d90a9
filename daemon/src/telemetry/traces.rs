//! Turns the daemon's spans into OpenTelemetry's. Without a collector, none of this is installed.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use hyper::HeaderMap;
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{
    self, BatchSpanProcessor, Sampler, SdkTracerProvider, SpanData, SpanProcessor,
};
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use crate::config::Traces;

/// It has a thread, so it is made only after the fork.
pub(super) static BATCHES: OnceLock<BatchSpanProcessor> = OnceLock::new();

/// Stands in for `BATCHES` in the layer, which is made before the fork.
#[derive(Debug)]
struct Deferred;

impl SpanProcessor for Deferred {
    fn on_start(&self, _: &mut trace::Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if let Some(batches) = BATCHES.get() {
            batches.on_end(span);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        BATCHES.get().map_or(Ok(()), SpanProcessor::force_flush)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        BATCHES.get().map_or(Ok(()), |batches| batches.shutdown_with_timeout(timeout))
    }
}

pub fn layer<S>(settings: &Traces) -> Option<impl Layer<S> + use<S>>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    settings.endpoint.as_ref()?;
    let sampler = Sampler::ParentBased(Sampler::TraceIdRatioBased(settings.sample_ratio).into());
    let provider = SdkTracerProvider::builder().with_sampler(sampler).with_span_processor(Deferred);
    let layer = tracing_opentelemetry::layer().with_tracer(provider.build().tracer("blastwall"));
    let layer = layer.with_location(false).with_threads(false).with_tracked_inactivity(false);
    // Libraries' spans would include those of the export itself.
    Some(layer.with_filter(filter_fn(|of| of.target().starts_with("blastwall"))))
}

/// Makes a span that has not been entered part of the client's trace, and fills in its `trace_id`.
pub fn join_trace(span: &Span, headers: &HeaderMap) {
    if BATCHES.get().is_none() {
        return;
    }
    let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let carried: HashMap<_, _> =
        ["traceparent", "tracestate"].into_iter().flat_map(header).collect();
    let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carried);
    span.set_parent(parent).ok();
    span.record("trace_id", span.context().span().span_context().trace_id().to_string());
}
