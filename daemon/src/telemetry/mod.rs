//! Logs and traces.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

use crate::config::Config;

/// Called once in the API process, inside its runtime.
pub fn start_traces(
    _: &Config,
    _roots: &[rustls::pki_types::CertificateDer<'static>],
) -> anyhow::Result<()> {
    Ok(())
}

pub fn reload(_: &Config) -> anyhow::Result<()> {
    Ok(())
}

pub async fn shut_down() {}

/// Called before the daemon forks, so it starts no thread.
pub fn start_logs(_: &Config, private: bool) {
    let default = if private { "warn,progress=info" } else { "warn,progress=info,blastwall=info" };
    // Both complain about what is harmless here: newer kernels' attributes, and a slow disk.
    let default = format!("{default},netlink_packet_route=error,sqlx=error");
    let filter = EnvFilter::try_from_env("BLASTWALL_LOG").unwrap_or_else(|_| default.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // A client that has gone takes the pipe to standard error with it.
    let logs = logs
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    match private {
        false => logs.init(),
        true => logs.without_time().with_level(false).init(),
    }
}
