//! `blastwall ls`.

use std::num::NonZeroUsize;

use anyhow::Result;
use blastwall_protocol::rest::Sandbox;
use chrono::Utc;

use crate::client::Client;
use crate::connection::Connection;
use crate::console::{self, roughly, wire_name};
use crate::options::{self, Pair};

#[derive(clap::Args)]
pub struct Args {
    /// Include sandboxes that have ended
    #[arg(short, long, conflicts_with = "state")]
    all: bool,
    /// Only those in this state (repeatable)
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = ["starting", "running", "pausing", "paused", "resuming", "ended"])]
    state: Vec<String>,
    /// Only those with this label (repeatable; all must match)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Vec<Pair>,
    /// Show at most this many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let mut states: Vec<_> = args.state.iter().map(String::as_str).collect();
    if states.is_empty() && !args.all {
        states.extend(Client::LIVE_STATES);
    }
    let limit = args.limit.map_or(usize::MAX, NonZeroUsize::get);
    let sandboxes = args.connection.client().await?.list(&states, &args.label, limit).await?;
    if args.json {
        console::print_json(&sandboxes)?;
    } else if args.quiet {
        sandboxes.iter().try_for_each(|sandbox| console::print(&sandbox.id))?;
    } else {
        let header = ["ID", "STATE", "TEMPLATE", "VCPUS", "MEMORY", "AGE", "EXPIRES", "LABELS"];
        let rows = [header.map(String::from)].into_iter().chain(sandboxes.iter().map(row));
        console::print_table(&rows.collect::<Vec<_>>())?;
    }
    Ok(0)
}

fn row(sandbox: &Sandbox) -> [String; 8] {
    let now = Utc::now();
    let expires = sandbox.expires_at.filter(|_| sandbox.ended.is_none());
    [
        sandbox.id.clone(),
        match &sandbox.ended {
            Some(ended) => format!("ended ({})", wire_name(ended.reason)),
            None => wire_name(sandbox.state),
        },
        sandbox.template.clone(),
        sandbox.vcpus.to_string(),
        format!("{} MiB", sandbox.memory_mib),
        roughly(now - sandbox.created_at),
        expires.map_or("-".to_owned(), |at| format!("in {}", roughly(at - now))),
        options::show_labels(&sandbox.labels),
    ]
}
