//! `blastwall exec`.

use anyhow::Result;

use crate::connection::Connection;
use crate::options::CommandOptions;
use crate::process::{self, Owner};
use crate::signals::Signals;

const HELP: &str = "\
Examples:
  blastwall exec ID -- ls -l
  blastwall exec ID -c 'make 2>&1 | tail'

Exit codes are those of `blastwall run`. Signals go to the command, and the sandbox stays.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    #[command(flatten)]
    command: CommandOptions,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let exec = args.command.request()?;
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    process::run(&client, &id, exec, &args.command, Owner::Other, &mut Signals::catch()?).await
}
