//! `blastwall reload`.

use anyhow::Result;
use blastwall_protocol::rest::Reloaded;
use reqwest::Method;

use crate::client::{ApiError, decode};
use crate::connection::Connection;
use crate::console;

#[derive(clap::Args)]
#[command(after_help = "Needs an operator's key. A file with a mistake changes nothing.")]
pub struct Args {
    /// Print what changed as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let reloaded: Reloaded = match client.call(|| client.bounded(Method::POST, "reload")).await {
        // It points into the file over several lines.
        Err(error @ ApiError::Refused(_)) if error.is("invalid_configuration") => {
            format!("error: nothing was reloaded: {error}").lines().for_each(console::say);
            return Ok(1);
        }
        answer => decode(answer?).await?,
    };
    if !reloaded.needs_restart.is_empty() {
        let keys = reloaded.needs_restart.join(", ");
        console::note("warning", format!("these changes need a restart: {keys}"));
    }
    if args.json {
        return console::print_json(&reloaded).map(|()| 0);
    }
    let mut taken = reloaded.applied;
    taken.extend(reloaded.certificates.then(|| "the certificates".to_owned()));
    console::say(match taken.is_empty() {
        true => "Nothing that a reload takes up has changed".to_owned(),
        false => format!("Reloaded {}", taken.join(", ")),
    });
    Ok(0)
}
