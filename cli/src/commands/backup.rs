//! `blastwall backup`.
#![cfg(feature = "daemon")]

use std::path::PathBuf;

use anyhow::Result;

use crate::console::{self, note};
use crate::serve::{StateArgs, report};

const HELP: &str = "\
Needs root. The backup holds the master key and every tenant's data, unencrypted.
Paused sandboxes are kept whole. Running ones are not: `blastwall drain --pause` pauses them.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// A new file, or a directory to make one in
    #[arg(value_name = "FILE|DIR")]
    target: PathBuf,
    /// Print the file's path and contents as JSON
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
    let taken = blastwall_daemon::backup::take(&config.state_dir, &args.target)?;
    let (paused, running) = (taken.contents.paused_sandboxes, &taken.contents.running_sandboxes);
    let size = indicatif::HumanBytes(taken.size_bytes);
    console::say(format!("Wrote {size}. Paused sandboxes in it: {paused}."));
    if !running.is_empty() {
        let count = running.len();
        let fate = "a restore has their records and output, and shows them as ended";
        note("warning", format!("running sandboxes ({count}) are not in it: {fate}"));
    }
    for blob in &taken.contents.damaged_blobs {
        note("warning", format!("data/blobs/{blob} is missing or damaged, in the backup too"));
    }
    match args.json {
        true => console::print_json(&taken)?,
        false => console::print(&taken.path.display().to_string())?,
    }
    Ok(0)
}
