//! `blastwall fork`. The children that started are printed, whatever became of the others.

use anyhow::Result;
use blastwall_protocol::rest::{Fork, ForkChild, ForkResult, Forked};

use super::lifecycle::mention_boot;
use crate::client::ApiError;
use crate::connection::Connection;
use crate::options::{self, Pair, Ttl};
use crate::{console, failure};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// How many children to make
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// The children's deadline, such as 1h, or `none` [default: as long as the source's was]
    #[arg(long, value_name = "DURATION", value_parser = options::ttl)]
    ttl: Option<Ttl>,
    /// Label each child, on top of the source's labels (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Vec<Pair>,
    /// Print a JSON array with a `sandbox` or an `error` for each child
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let mut request = Fork { ttl_seconds: args.ttl.map(|ttl| ttl.0), ..Fork::default() };
    if args.label.is_empty() {
        request.count = Some(args.count.into());
    } else {
        let child = ForkChild { labels: args.label.into_iter().collect(), ..ForkChild::default() };
        request.children = Some(vec![child; args.count.into()]);
    }
    let Forked { items } = client.post(&format!("sandboxes/{id}/fork"), &request).await?;
    if args.json {
        console::print_json(&items)?;
    }
    let mut failed = false;
    for (number, item) in (1..).zip(items) {
        match item {
            ForkResult::Sandbox(child) => {
                mention_boot(&child);
                if !args.json {
                    console::print(&child.id)?;
                }
            }
            ForkResult::Error(problem) => {
                let error = anyhow::Error::from(ApiError::Refused(problem.into()));
                failure::report(&error.context(format!("child {number} did not start")));
                failed = true;
            }
        }
    }
    Ok(failed.into())
}
