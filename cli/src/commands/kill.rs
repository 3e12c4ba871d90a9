//! `blastwall kill`.

use anyhow::Result;
use blastwall_protocol::rest::{SendSignal, Signal};
use reqwest::Method;

use crate::client::process_route;
use crate::connection::Connection;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// The process's id, or a unique start or end of it
    process: String,
    /// A name such as KILL or SIGINT, or a number
    #[arg(short, long, default_value = "TERM")]
    signal: String,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let route = process_route(&id, &client.process(&id, &args.process).await?.id, "signal");
    let request = client.request(Method::POST, &route);
    client.once(request.json(&SendSignal { signal: Signal::Name(args.signal) })).await?;
    Ok(0)
}
