//! `blastwall preview`.

use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{CreatePreview, Preview};

use crate::connection::Connection;
use crate::{console, options};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// The port of an HTTP server in the sandbox
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// How long the URL works, such as 10m [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    expires: Option<Duration>,
    /// Print the URL, port and expiry as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let route = format!("sandboxes/{}/previews", client.resolve(&args.id).await?);
    let expires_in_seconds = args.expires.map(options::whole_seconds);
    let request = CreatePreview { port: args.port, expires_in_seconds };
    let preview: Preview = client.post(&route, &request).await?;
    if args.json {
        console::print_json(&preview)?;
    } else {
        console::print(&preview.url)?;
        let until = console::time(preview.expires_at);
        console::note("note", format!("whoever has this URL can reach the port until {until}"));
    }
    Ok(0)
}
