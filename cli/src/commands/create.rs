//! `blastwall create`.

use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::OnExpiry;

use super::lifecycle::mention_boot;
use crate::connection::Connection;
use crate::console;
use crate::options::{self, Pair, SandboxOptions, Ttl};
use crate::plan::PolicyOptions;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  id=$(blastwall create --ttl 1h --allow example.com)")]
pub struct Args {
    /// The deadline, such as 1h, or `none` [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = options::ttl)]
    ttl: Option<Ttl>,
    /// What happens at the deadline [default: destroy]
    #[arg(long, value_name = "ACTION", ignore_case = true)]
    on_expiry: Option<Expiry>,
    /// Pause after this long without requests, traffic or CPU use; any request resumes it
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    idle_pause: Option<Duration>,
    /// Set a variable for every command; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// Print the whole sandbox as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, clap::ValueEnum)]
enum Expiry {
    Destroy,
    Pause,
}

pub async fn main(args: Args) -> Result<u8> {
    let mut request = args.sandbox.request();
    request.ttl_seconds = args.ttl.map(|ttl| ttl.0);
    request.on_expiry = args.on_expiry.map(|action| match action {
        Expiry::Destroy => OnExpiry::Destroy,
        Expiry::Pause => OnExpiry::Pause,
    });
    request.idle_pause_seconds = args.idle_pause.map(options::whole_seconds);
    request.env = args.env.into_iter().collect();
    let plan = args.policy.plan(request)?;
    let sandbox = plan.create(&args.connection.client().await?).await?.sandbox;
    mention_boot(&sandbox);
    if args.json { console::print_json(&sandbox) } else { console::print(&sandbox.id) }?;
    Ok(0)
}
