//! `blastwall migrate`.
#![cfg(feature = "daemon")]

use anyhow::Result;

use crate::console;
use crate::serve::{StateArgs, report};

const HELP: &str = "\
Needs root, an empty database, and a daemon that is stopped. Its sandboxes run on meanwhile.
Set `database_url` in the configuration first, and start the daemon afterwards.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Print the number of rows in each table as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
}

pub fn main(args: Args) -> Result<u8> {
    let config = match args.state.load() {
        Ok((config, _)) => config,
        Err(error) => return Ok(report(&error)),
    };
    let rows = blastwall_daemon::backup::migrate(&config)?;
    console::say(format!("Moved {} rows to PostgreSQL", rows.values().sum::<i64>()));
    if args.json {
        console::print_json(&rows)?;
    }
    Ok(0)
}
