//! `blastwall restore`.
#![cfg(feature = "daemon")]

use std::path::PathBuf;

use anyhow::Result;
use blastwall_daemon::backup;

use crate::console;
use crate::serve::{StateArgs, report};

#[derive(clap::Args)]
#[command(after_help = "Needs root. Start the daemon afterwards; the old keys work as before.")]
pub struct Args {
    /// What `blastwall backup` wrote
    file: PathBuf,
    /// Only check that the backup is whole, and that this release can restore it
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    state: StateArgs,
}

pub fn main(args: Args) -> Result<u8> {
    if args.check {
        let taken = console::time(backup::check(&args.file)?.created_at);
        console::say(format!("The backup of {taken} is whole"));
        return Ok(0);
    }
    let state_dir = match args.state.load() {
        Ok((config, _)) => config.state_dir,
        Err(error) => return Ok(report(&error)),
    };
    let taken = console::time(backup::restore(&args.file, &state_dir)?.created_at);
    console::say(format!("Restored the backup of {taken} into {}", state_dir.display()));
    Ok(0)
}
