//! `blastwall ps`.

use std::num::NonZeroUsize;

use anyhow::Result;
use blastwall_protocol::rest::{ExitReason, Process};
use chrono::Utc;

use crate::connection::Connection;
use crate::console::{self, roughly, shell_quote, wire_name};

const COMMAND_WIDTH: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Leave out those that have exited
    #[arg(long)]
    running: bool,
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
    let client = args.connection.client().await?;
    let route = format!("sandboxes/{}/processes?limit=100", client.resolve(&args.id).await?);
    let limit = args.limit.map_or(usize::MAX, NonZeroUsize::get);
    let wanted = |process: &Process| !args.running || process.exit.is_none();
    let processes = client.collect(&route, limit, wanted).await?;
    if args.json {
        console::print_json(&processes)?;
    } else if args.quiet {
        processes.iter().try_for_each(|process| console::print(&process.id))?;
    } else {
        let header = ["ID", "PID", "STATE", "USER", "TTY", "AGE", "COMMAND"];
        let rows = [header.map(String::from)].into_iter().chain(processes.iter().map(row));
        console::print_table(&rows.collect::<Vec<_>>())?;
    }
    Ok(0)
}

fn row(process: &Process) -> [String; 7] {
    let state = process.exit.as_ref().map_or("running".to_owned(), |exit| {
        match (exit.reason, exit.exit_code, exit.signal) {
            (ExitReason::Exited, Some(number), _) | (ExitReason::Signaled, _, Some(number)) => {
                format!("{} ({number})", wire_name(exit.reason))
            }
            _ => wire_name(exit.reason),
        }
    });
    let mut command = process.command.clone().unwrap_or_else(|| {
        process.argv.iter().flatten().map(|word| shell_quote(word)).collect::<Vec<_>>().join(" ")
    });
    if let Some((cut, _)) = command.char_indices().nth(COMMAND_WIDTH) {
        command.replace_range(cut.., "...");
    }
    [
        process.id.clone(),
        process.pid.map_or("-".to_owned(), |pid| pid.to_string()),
        state,
        process.user.clone(),
        if process.pty { "yes" } else { "no" }.to_owned(),
        roughly(Utc::now() - process.started_at),
        command,
    ]
}
