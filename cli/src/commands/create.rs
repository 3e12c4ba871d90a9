//! `blastwall create`.

use anyhow::Result;

use crate::connection::Connection;
use crate::console;
use crate::options::{self, Pair, SandboxOptions};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  id=$(blastwall create --ttl 1h --allow example.com)")]
pub struct Args {
    /// Destroy the sandbox after this long, such as 1h, or `none` [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = ttl)]
    ttl: Option<Ttl>,
    /// Set a variable for every command; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// Print the whole sandbox as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    connection: Connection,
}

/// Seconds, or no deadline.
#[derive(Clone)]
struct Ttl(Option<u64>);

fn ttl(text: &str) -> Result<Ttl, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Ttl(None));
    }
    options::duration(text).map(|ttl| Ttl(Some(ttl.as_secs_f64().ceil() as u64)))
}

pub async fn main(args: Args) -> Result<u8> {
    let mut request = args.sandbox.request()?;
    request.ttl_seconds = args.ttl.map(|ttl| ttl.0);
    request.env = args.env.into_iter().collect();
    let sandbox = args.connection.client().await?.create(&request).await?;
    if args.json { console::print_json(&sandbox) } else { console::print(&sandbox.id) }?;
    Ok(0)
}
