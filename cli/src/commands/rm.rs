//! `blastwall rm`. Neither a failure nor a closed stdout spares the remaining sandboxes.

use anyhow::{Context, Result};
use futures::StreamExt;

use crate::client::Client;
use crate::connection::Connection;
use crate::options::{self, Pair};
use crate::{console, failure};

const AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Sandbox ids, or unique starts or ends of them
    #[arg(value_name = "ID", required_unless_present = "label", conflicts_with = "label")]
    ids: Vec<String>,
    /// Destroy every sandbox with this label (repeatable; all must match)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Vec<Pair>,
    /// Print the destroyed ids as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    // All are resolved first, so that one removal cannot make an ambiguous id unique.
    let mut targets = Vec::new();
    for given in &args.ids {
        targets.push(client.resolve(given).await);
    }
    if !args.label.is_empty() {
        let labelled = client.list(&Client::LIVE_STATES, &args.label, usize::MAX).await?;
        if labelled.is_empty() {
            console::note("note", "no live sandbox matches");
        }
        targets.extend(labelled.into_iter().map(|sandbox| Ok(sandbox.id)));
    }
    let removals = futures::stream::iter(targets).map(async |id: Result<String>| {
        let id = id?;
        client.destroy(&id).await.with_context(|| format!("cannot destroy {id}"))?;
        Ok(id)
    });
    let results: Vec<Result<String>> = removals.buffered(AT_ONCE).collect().await;
    results.iter().filter_map(|result| result.as_ref().err()).for_each(failure::report);
    let destroyed: Vec<_> = results.iter().flatten().collect();
    if args.json {
        console::print_json(&destroyed)?;
    } else {
        destroyed.iter().try_for_each(|id| console::print(id))?;
    }
    Ok(u8::from(destroyed.len() < results.len()))
}
