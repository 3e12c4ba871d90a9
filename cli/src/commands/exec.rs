//! `blastwall exec`.

use anyhow::Result;
use blastwall_protocol::rest::ExitReason;

use crate::connection::Connection;
use crate::console;
use crate::held::Watch;
use crate::options::{CommandOptions, FilesystemOptions};
use crate::process::{self, Owner};
use crate::signals::Signals;

const HELP: &str = "\
Examples:
  blastwall exec ID -- ls -l
  blastwall exec ID -c 'make 2>&1 | tail'
  blastwall exec ID -it -- vim notes.txt
  blastwall exec ID --detach -- python3 -m http.server

Exit codes are those of `blastwall run`. Signals go to the command, and the sandbox stays.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Start it in the background and print its process id; with -i its input stays open
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    command: CommandOptions,
    #[command(flatten)]
    filesystem: FilesystemOptions,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let mut exec = args.command.request()?;
    exec.filesystem = args.filesystem.rules();
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    if !args.detach {
        let (streams, mut signals) = (args.command.streams(), Signals::catch()?);
        let outcome = process::run(&client, &id, exec, streams, Owner::Other, &mut signals).await?;
        return Ok(outcome.code());
    }
    exec.open_stdin = args.command.interactive;
    let process = Watch::new(&client, &id, &exec, false).during(client.spawn(&id, &exec)).await?;
    let failure = process.exit.as_ref().filter(|exit| exit.reason == ExitReason::FailedToStart);
    if args.command.json {
        console::print_json(&process)?;
    } else if failure.is_none() {
        console::print(&process.id)?;
    }
    Ok(failure.map_or(0, |exit| process::conclude(exit, &exec, Owner::Other)))
}
