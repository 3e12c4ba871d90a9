//! `blastwall key`.

use anyhow::Result;
use blastwall_protocol::rest::{CreateKey, Key, Scope};
use chrono::Utc;

use super::listing::{List, Remove};
use crate::client::Client;
use crate::connection::Connection;
use crate::console::{self, note, roughly, wire_name};
use crate::failure::hinted;

const HELP: &str = "\
Examples:
  agent=$(blastwall key create --secret github)
  reviewer=$(blastwall key create --scope read,approve)";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make a key and print it; it is not shown again
    Create(Create),
    /// List keys
    #[command(visible_alias = "list")]
    Ls(List),
    /// Revoke keys, by their ids or a unique start or end of each
    Rm(Remove),
}

#[derive(clap::Args)]
struct Create {
    /// What it may do (repeatable) [default: read,use,sandboxes]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = ["read", "use", "sandboxes", "policy", "secrets", "approve", "keys", "operator"])]
    scope: Vec<String>,
    /// A stored secret that it may attach to sandboxes (repeatable)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Vec<String>,
    /// Print the key and its id as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Create(args) => create(args).await?,
        Verb::Ls(args) => {
            let keys = args.connection.client().await?.all("keys").await?;
            args.print(&keys, ["ID", "TENANT", "SCOPES", "SECRETS", "AGE"], row)?;
        }
        Verb::Rm(args) => {
            let find =
                async |client: &Client, given: &str| client.resolve_among("key", given).await;
            return args.run("keys", find).await;
        }
    }
    Ok(0)
}

async fn create(args: Create) -> Result<()> {
    let scope = |name: &String| serde_json::from_value::<Scope>(name.to_lowercase().into());
    let scopes = (!args.scope.is_empty()).then(|| args.scope.iter().map(scope).collect());
    let secrets = args.secret.iter().map(|name| name.trim().to_owned()).collect();
    let request = CreateKey { scopes: scopes.transpose()?, secrets };
    let made: Key = args.connection.client().await?.post("keys", &request).await?;
    let Some(key) = &made.key else {
        return Err(hinted(
            "the key was made, but the only answer that held it was lost",
            format!("revoke it with `blastwall key rm {}`, and make another", made.id),
        ));
    };
    if args.json {
        return console::print_json(&made);
    }
    note("note", format!("its id is {}; the key is not shown again", made.id));
    console::print(key)
}

fn row(key: &Key) -> [String; 5] {
    let secrets: Vec<_> = key.secrets.iter().map(String::as_str).collect();
    [
        key.id.clone(),
        key.tenant.clone(),
        key.scopes.iter().map(wire_name).collect::<Vec<_>>().join(","),
        if secrets.is_empty() { "-".to_owned() } else { secrets.join(",") },
        roughly(Utc::now() - key.created_at),
    ]
}
