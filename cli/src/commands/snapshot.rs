//! `blastwall snapshot`. A snapshot goes by its name or its whole id: a part of an id could be
//! mistaken for a name.

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CreateSnapshot, Snapshot, UpdateSnapshot};
use chrono::Utc;
use indicatif::HumanBytes;
use reqwest::Method;

use crate::client::encode;
use crate::connection::Connection;
use crate::console::{self, roughly};
use crate::failure;
use crate::options::{self, Pair, show_labels};

const HELP: &str = "\
Examples:
  blastwall snapshot ID --name deps-installed
  blastwall create --snapshot deps-installed
  blastwall rollback ID deps-installed";

#[derive(clap::Args)]
#[command(after_help = HELP, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    create: Create,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Snapshot a sandbox and print the snapshot's id; `create` may be left out
    Create(Create),
    /// List snapshots
    #[command(visible_alias = "list")]
    Ls(List),
    /// Show a snapshot
    Inspect(One),
    /// Delete snapshots; sandboxes that were made from them are not disturbed
    Rm(Remove),
    /// Keep a snapshot from being deleted
    Protect(One),
    /// Let a snapshot be deleted again
    Unprotect(One),
}

#[derive(clap::Args)]
struct Create {
    /// The sandbox's id, or a unique start or end of it
    #[arg(required = true)]
    id: Option<String>,
    /// A name to use in place of the snapshot's id
    #[arg(long)]
    name: Option<String>,
    /// Keep it from being deleted
    #[arg(long)]
    protect: bool,
    /// Label the snapshot (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Vec<Pair>,
    /// Print the whole snapshot as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct List {
    /// Only those taken from this sandbox
    #[arg(value_name = "ID")]
    sandbox: Option<String>,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct One {
    /// The snapshot's name or id
    snapshot: String,
    /// Print the whole snapshot as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Remove {
    /// Names or ids
    #[arg(value_name = "SNAPSHOT", required = true)]
    snapshots: Vec<String>,
    /// Print the deleted ids as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb.unwrap_or(Verb::Create(args.create)) {
        Verb::Create(args) => create(args).await?,
        Verb::Ls(args) => list(args).await?,
        Verb::Inspect(args) => inspect(args).await?,
        Verb::Protect(args) => protect(args, true).await?,
        Verb::Unprotect(args) => protect(args, false).await?,
        Verb::Rm(args) => return remove(args).await,
    }
    Ok(0)
}

fn route(snapshot: &str) -> String {
    format!("snapshots/{}", encode(snapshot.trim()))
}

fn print(snapshot: &Snapshot, json: bool) -> Result<()> {
    if json { console::print_json(snapshot) } else { console::print(&snapshot.id) }
}

async fn create(args: Create) -> Result<()> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id.unwrap_or_default()).await?;
    let labels = args.label.into_iter().collect();
    let request = CreateSnapshot { name: args.name, protected: args.protect, labels };
    print(&client.post(&format!("sandboxes/{id}/snapshots"), &request).await?, args.json)
}

async fn protect(args: One, protected: bool) -> Result<()> {
    let client = args.connection.client().await?;
    let change = UpdateSnapshot { protected: Some(protected), labels: None };
    print(&client.patch(&route(&args.snapshot), &change).await?, args.json)
}

async fn list(args: List) -> Result<()> {
    let client = args.connection.client().await?;
    let mut route = "snapshots?limit=100".to_owned();
    if let Some(given) = &args.sandbox {
        route += &format!("&sandbox_id={}", client.resolve(given).await?);
    }
    let snapshots: Vec<Snapshot> = client.collect(&route, usize::MAX, |_| true).await?;
    if args.json {
        return console::print_json(&snapshots);
    }
    if args.quiet {
        return snapshots.iter().try_for_each(|snapshot| console::print(&snapshot.id));
    }
    let header = ["ID", "NAME", "SANDBOX", "SIZE", "AGE", "PROTECTED", "LABELS"];
    let rows = snapshots.into_iter().map(|snapshot| {
        [
            snapshot.id,
            snapshot.name.unwrap_or("-".to_owned()),
            snapshot.sandbox_id,
            HumanBytes(snapshot.size_bytes).to_string(),
            roughly(Utc::now() - snapshot.created_at),
            if snapshot.protected { "yes" } else { "no" }.to_owned(),
            show_labels(&snapshot.labels),
        ]
    });
    console::print_table(&[header.map(String::from)].into_iter().chain(rows).collect::<Vec<_>>())
}

async fn inspect(args: One) -> Result<()> {
    let snapshot: Snapshot = args.connection.client().await?.get(&route(&args.snapshot)).await?;
    if args.json {
        return console::print_json(&snapshot);
    }
    console::print_fields([
        ("Id", snapshot.id),
        ("Name", snapshot.name.unwrap_or_default()),
        ("Sandbox", snapshot.sandbox_id),
        ("Template", snapshot.template),
        ("vCPUs", snapshot.vcpus.to_string()),
        ("Memory", format!("{} MiB", snapshot.memory_mib)),
        ("Disk", format!("{} MiB", snapshot.disk_mib)),
        ("Size", HumanBytes(snapshot.size_bytes).to_string()),
        ("Created", console::time(snapshot.created_at)),
        ("Protected", if snapshot.protected { "yes" } else { "no" }.to_owned()),
        ("Labels", show_labels(&snapshot.labels)),
        ("Boots because", snapshot.boot_reason.unwrap_or_default()),
    ])
}

async fn remove(args: Remove) -> Result<u8> {
    let client = args.connection.client().await?;
    let remove = async |given: &str| -> Result<String> {
        // By id, since a retry by name could meet a new snapshot of that name.
        let Snapshot { id, .. } = client.get(&route(given)).await?;
        match client.call(|| client.bounded(Method::DELETE, &route(&id))).await {
            Err(error) if !error.is("snapshot_not_found") => Err(error.into()),
            _ => Ok(id),
        }
    };
    let mut deleted = Vec::new();
    for given in &args.snapshots {
        match remove(given).await.with_context(|| format!("cannot delete {given}")) {
            Ok(id) => deleted.push(id),
            Err(error) => failure::report(&error),
        }
    }
    if args.json {
        console::print_json(&deleted)?;
    } else {
        deleted.iter().try_for_each(|id| console::print(id))?;
    }
    Ok(u8::from(deleted.len() < args.snapshots.len()))
}
