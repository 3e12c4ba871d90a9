//! Logs and traces.

mod export;
mod lines;
mod traces;

pub use export::{shut_down, start_traces};
pub use traces::join_trace;

use std::sync::OnceLock;

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Registry, reload};

use crate::config::{Config, LogLevel};

/// The target of a request's span, which is on at any level so that every line has the request's id.
pub const REQUEST: &str = "blastwall::request";

/// Not set in a private daemon, whose log is its client's terminal.
static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// Called before the daemon forks, so it starts no thread.
pub fn start_logs(config: &Config, private: bool) {
    let (filter, handle) = reload::Layer::new(filter((!private).then_some(config.log.level)));
    if !private {
        FILTER.set(handle).ok();
        lines::set_format(config.log.format);
    }
    let traces = traces::layer(&config.traces);
    Registry::default().with(filter).with(lines::Lines { private }).with(traces).init();
}

pub fn reload(config: &Config) -> anyhow::Result<()> {
    if let Some(handle) = FILTER.get() {
        handle.reload(filter(Some(config.log.level)))?;
        lines::set_format(config.log.format);
    }
    Ok(())
}

fn filter(level: Option<LogLevel>) -> EnvFilter {
    let ours = match level {
        None => "warn,progress=info",
        Some(LogLevel::Error) => "error",
        Some(LogLevel::Warn) => "warn",
        Some(LogLevel::Info) => "warn,progress=info,blastwall=info",
        Some(LogLevel::Debug) => "warn,progress=debug,blastwall=debug",
        Some(LogLevel::Trace) => "warn,progress=trace,blastwall=trace",
    };
    // Both complain about what is harmless here: newer kernels' attributes, and a slow disk.
    // rmcp would log each mistake of a tenant's MCP client, in that client's words.
    let default = format!("{ours},netlink_packet_route=error,sqlx=error,rmcp=off");
    let given = std::env::var("BLASTWALL_LOG").ok().filter(|it| EnvFilter::try_new(it).is_ok());
    EnvFilter::new(format!("{},{REQUEST}=info", given.unwrap_or(default)))
}
