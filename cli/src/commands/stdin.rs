//! `blastwall stdin`.

use std::io::IsTerminal;

use anyhow::Result;

use crate::client::process_route;
use crate::connection::Connection;
use crate::failure::hinted;
use crate::process::input;

const HELP: &str = "\
Example:
  process=$(blastwall exec ID --detach -i -- sort)
  blastwall stdin ID $process < first.txt
  blastwall stdin ID $process --close < last.txt";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// The process's id, or a unique start or end of it
    process: String,
    /// End the process's input afterwards; a terminal is then not read
    #[arg(long)]
    close: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let route = process_route(&id, &client.process(&id, &args.process).await?.id, "stdin");
    let only_close = args.close && std::io::stdin().is_terminal();
    if !only_close && !input::feed(&client, &route).await? {
        return Err(hinted(
            "the process has exited, or its standard input is closed",
            "`blastwall exec --detach -i` starts one that takes input",
        ));
    }
    if args.close {
        input::close(&client, &route).await?;
    }
    Ok(0)
}
