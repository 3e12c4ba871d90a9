//! `blastwall create`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::OnExpiry;

use super::lifecycle::mention_boot;
use crate::connection::Connection;
use crate::options::{self, ImageOptions, Pair, SandboxOptions, Ttl};
use crate::plan::PolicyOptions;
use crate::{console, image, text_file};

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
    /// Read variables from a file of NAME=VALUE lines (repeatable)
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Print the whole sandbox as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    image: ImageOptions,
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
    request.env = text_file::env::merged(&args.env_file, &args.env)?;
    let mut plan = args.policy.plan(request)?;
    let (wanted, client) = (args.image.request().await?, args.connection.client().await?);
    if let Some((reference, request)) = &wanted {
        plan.use_template(image::ensure_with(&client, reference, request).await?.name);
    }
    let sandbox = plan.create(&client).await?.sandbox;
    mention_boot(&sandbox);
    if args.json { console::print_json(&sandbox) } else { console::print(&sandbox.id) }?;
    Ok(0)
}
