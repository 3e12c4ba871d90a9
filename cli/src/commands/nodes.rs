//! `blastwall nodes`.

use anyhow::Result;
use blastwall_protocol::rest::Node;

use crate::connection::Connection;
use crate::console;

#[derive(clap::Args)]
#[command(after_help = "Needs an operator's key. BLASTWALL_NODE sends any command to one of them.")]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

const HEADER: [&str; 8] =
    ["NAME", "STATE", "RUNNING", "WARM", "FREE MIB", "VMM", "RELEASE", "ADDRESS"];

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let items: Vec<Node> = client.collect("nodes?limit=1000", usize::MAX, |_| true).await?;
    if args.json {
        return console::print_json(&items).map(|()| 0);
    }
    let rows = [HEADER.map(String::from)].into_iter().chain(items.into_iter().map(row));
    console::print_table(&rows.collect::<Vec<_>>()).map(|()| 0)
}

fn row(node: Node) -> [String; 8] {
    [
        node.name,
        console::wire_name(node.state),
        node.running_sandboxes.to_string(),
        node.pool_idle.values().sum::<u64>().to_string(),
        node.free_memory_mib.to_string(),
        node.vmm,
        node.release,
        node.address.unwrap_or_default(),
    ]
}
