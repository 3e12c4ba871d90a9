//! `blastwall logs`. It reads what the host holds, so it wakes no sandbox and outlives it.

use anyhow::Result;
use blastwall_protocol::rest::{ExitReason, OutputEvent};

use crate::client::Output;
use crate::connection::Connection;
use crate::console;
use crate::failure::hinted;
use crate::process::Sink;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// The process's id, or a unique start or end of it [default: the newest]
    process: Option<String>,
    /// Keep reading until the process exits
    #[arg(short, long)]
    follow: bool,
    /// Start at this byte of standard output
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    stdout_offset: u64,
    /// Start at this byte of standard error
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    stderr_offset: u64,
    /// Start this many bytes before the end of each stream
    #[arg(long, value_name = "BYTES", conflicts_with_all = ["stdout_offset", "stderr_offset"])]
    tail_bytes: Option<u64>,
    /// Print the API's events, one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let process = match &args.process {
        Some(given) => client.process(&id, given).await?,
        None => client.processes(&id, 1).await?.pop().ok_or_else(|| {
            hinted("nothing has run in this sandbox", "`blastwall exec --detach` starts a process")
        })?,
    };
    let offsets = args.tail_bytes.map_or([args.stdout_offset, args.stderr_offset], |tail| {
        [process.stdout_bytes, process.stderr_bytes].map(|end| end.saturating_sub(tail))
    });
    let mut output = Output::read(&client, &id, &process.id, offsets, args.follow);
    while let Some(event) = output.next().await? {
        match event {
            OutputEvent::Keepalive | OutputEvent::Unknown => {}
            event if args.json => console::print_json_line(&event)?,
            OutputEvent::Exit(exit) if exit.reason == ExitReason::Exited => {}
            OutputEvent::Exit(exit) => {
                let detail = exit.error.map(|error| format!(": {error}")).unwrap_or_default();
                let reason = console::wire_name(exit.reason);
                console::note("note", format!("the process ended ({reason}){detail}"));
            }
            event => Sink::Direct.take(event).await?,
        }
    }
    Ok(0)
}
