//! `blastwall usage`.

use anyhow::Result;
use blastwall_protocol::rest::TenantUsage;
use chrono::{DateTime, Utc};
use indicatif::HumanBytes;

use super::audit::{moment, parameter};
use crate::connection::Connection;
use crate::console;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  blastwall usage --since 2026-11-01 --until 2026-12-01 --by day"
)]
pub struct Args {
    /// Only this tenant's, for an operator
    #[arg(long)]
    tenant: Option<String>,
    /// From this time or date on, or from so long ago [default: the start of the month]
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<DateTime<Utc>>,
    /// Before this time [default: now]
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<DateTime<Utc>>,
    /// One row for each such period
    #[arg(long, value_parser = ["hour", "day", "total"], default_value = "total", ignore_case = true)]
    by: String,
    /// Print a JSON array, with the amounts in seconds and bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

const HEADER: [&str; 9] = [
    "TENANT",
    "FROM",
    "TO",
    "STARTED",
    "VCPU-HOURS",
    "MEMORY GIB-HOURS",
    "STORAGE GIB-HOURS",
    "SENT",
    "RECEIVED",
];

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let mut route = format!("usage?limit=1000&period={}", args.by.to_lowercase());
    route += &parameter("tenant", args.tenant);
    route += &(parameter("since", args.since) + &parameter("until", args.until));
    let items: Vec<TenantUsage> = client.collect(&route, usize::MAX, |_| true).await?;
    if args.json {
        console::print_json(&items)?;
    } else {
        let rows = [HEADER.map(String::from)].into_iter().chain(items.into_iter().map(row));
        console::print_table(&rows.collect::<Vec<_>>())?;
    }
    Ok(0)
}

fn row(used: TenantUsage) -> [String; 9] {
    let hours = |seconds: f64| format!("{:.3}", seconds / 3600.0);
    [
        used.tenant,
        console::time(used.start),
        console::time(used.end),
        used.sandboxes_started.to_string(),
        hours(used.vcpu_seconds),
        hours(used.memory_mib_seconds / 1024.0),
        hours(used.storage_mib_seconds / 1024.0),
        HumanBytes(used.sent_bytes).to_string(),
        HumanBytes(used.received_bytes).to_string(),
    ]
}
