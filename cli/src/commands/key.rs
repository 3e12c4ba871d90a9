//! `blastwall key`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{CreateKey, Key, Scope};
use chrono::Utc;

use super::listing::{List, Remove};
use crate::client::Client;
use crate::connection::Connection;
use crate::console::{self, note, roughly, wire_name};
use crate::failure::hinted;
use crate::options;
use crate::policy_file::Source;

const HELP: &str = "\
Examples:
  agent=$(blastwall key create --secret github)
  reviewer=$(blastwall key create --scope read,approve)
  blastwall key create --tenant acme --policy ceiling.toml --expires 30d
  blastwall key create --sandbox 3f2a --expires 1h";

const SCOPES: [&str; 11] = [
    "read",
    "use",
    "sandboxes",
    "policy",
    "secrets",
    "templates",
    "runs",
    "trusted_runs",
    "approve",
    "keys",
    "operator",
];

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
    /// Revoke keys and those that they made, by their ids or a unique start or end of each
    Rm(Remove),
}

#[derive(clap::Args)]
struct Create {
    /// The tenant that it is for [default: your own]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// What it may do (repeatable) [default: read,use,sandboxes,runs; with --sandbox: read,use]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = SCOPES)]
    scope: Vec<String>,
    /// A stored secret that it may attach to sandboxes (repeatable)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Vec<String>,
    /// Limit it to this sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// A ceiling on its sandboxes: a policy file, or a stored policy's name
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// How long it works, such as 12h or 30d [default: as long as your own key]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    expires: Option<Duration>,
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
            args.print(
                &keys,
                ["ID", "TENANT", "SCOPES", "SECRETS", "LIMITED TO", "AGE", "EXPIRES"],
                row,
            )?;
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
    let source = args.policy.as_deref().map(Source::of).transpose()?;
    let client = args.connection.client().await?;
    let tenant = args.tenant.map(|name| name.trim().to_owned());
    let sandbox_id = match args.sandbox {
        // Another tenant's sandboxes are not in the list that completes an id.
        Some(given) if tenant.is_none() => Some(client.resolve(&given).await?),
        given => given.map(|id| id.trim().to_lowercase()),
    };
    let policy = match &source {
        Some(Source::File(file)) => Some(file.policy.clone()),
        Some(Source::Stored(name)) => Some(client.stored_policy(name).await?.policy),
        None => None,
    };
    let expires_in_seconds = args.expires.map(options::whole_seconds);
    let request = CreateKey {
        tenant,
        scopes: scopes.transpose()?,
        sandbox_id,
        secrets,
        policy,
        expires_in_seconds,
    };
    let file = source.as_ref().and_then(Source::file);
    let made: Key = client.post("keys", &request).await.map_err(|error| match file {
        Some(file) => file.locate(error),
        None => error,
    })?;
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

fn row(key: &Key) -> [String; 7] {
    let bound = (!key.ceilings.is_empty()).then_some("a policy");
    let limits: Vec<_> = key.sandbox_id.as_deref().into_iter().chain(bound).collect();
    let secrets: Vec<_> = key.secrets.iter().map(String::as_str).collect();
    [
        key.id.clone(),
        key.tenant.clone(),
        key.scopes.iter().map(wire_name).collect::<Vec<_>>().join(","),
        if secrets.is_empty() { "-".to_owned() } else { secrets.join(",") },
        if limits.is_empty() { "-".to_owned() } else { limits.join(", ") },
        roughly(Utc::now() - key.created_at),
        key.expires_at.map_or("never".to_owned(), console::time),
    ]
}
