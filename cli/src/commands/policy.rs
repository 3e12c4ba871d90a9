//! `blastwall policy`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use blastwall_protocol::rest::{
    Approval, ApprovalState, Policy, ProposePolicy, Sandbox, StoredPolicy,
};
use chrono::Utc;

use super::check;
use super::listing::{List, Remove, by_name};
use crate::client::{Client, named};
use crate::connection::Connection;
use crate::console::{self, note, roughly, wire_name};
use crate::policy_file::{self, PolicyFile, Source};
use crate::{options, plan};

const POLL: Duration = Duration::from_millis(500);

const HELP: &str = "\
Examples:
  blastwall policy check policy.toml --url https://api.example.com/v1/items --method DELETE
  blastwall policy set ci policy.toml
  blastwall run --policy ci -- make test
  blastwall policy suggest ID > policy.toml";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the stored policies
    #[command(visible_alias = "list")]
    Ls(List),
    /// Print a stored policy, or a sandbox's, as a policy file
    Show(Show),
    /// Store a policy under a name, or replace it; sandboxes that exist keep their copy
    Set(Set),
    /// Delete stored policies by name
    Rm(Remove),
    /// Replace a sandbox's policy, and cut the connections that the new one forbids
    Apply(Change),
    /// Ask for a sandbox's policy to be replaced, and print the approval's id
    Propose(Propose),
    /// Print the narrowest policy that allows what a sandbox has done
    Suggest(Suggest),
    /// Explain what a policy decides, and warn of rules that are too wide
    Check(Box<check::Args>),
}

#[derive(clap::Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Show {
    /// The stored policy's name
    #[arg(required_unless_present = "sandbox")]
    name: Option<String>,
    /// This sandbox's policy, in place of a stored one
    #[arg(long, value_name = "ID", conflicts_with = "name")]
    sandbox: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
struct Set {
    /// The name to store it under
    name: String,
    /// A policy file in TOML or JSON, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
struct Change {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// A policy file, - for standard input, or a stored policy's name
    #[arg(value_name = "FILE|NAME")]
    policy: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
struct Propose {
    /// Why it is needed, for whoever answers
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Wait for the answer, and fail unless it is a yes
    #[arg(long)]
    wait: bool,
    /// How long it waits for an answer [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    expires: Option<Duration>,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
struct Suggest {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    #[command(flatten)]
    format: Format,
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Ls(args) => {
            let policies = args.connection.client().await?.all("policies").await?;
            args.print(&policies, ["NAME", "EGRESS", "COMMANDS", "WRITABLE", "CHANGED"], row)?;
        }
        Verb::Show(args) => show(args).await?,
        Verb::Set(args) => set(args).await?,
        Verb::Rm(args) => return args.run("policies", by_name).await,
        Verb::Apply(args) => apply(args).await?,
        Verb::Propose(args) => propose(args).await?,
        Verb::Suggest(Suggest { id, format }) => {
            let client = format.connection.client().await?;
            print(&suggested(&client, &client.resolve(&id).await?).await?, format.json)?;
        }
        Verb::Check(args) => return check::main(*args).await,
    }
    Ok(0)
}

pub async fn suggested(client: &Client, sandbox: &str) -> Result<Policy> {
    let mut policy = client.get(&format!("sandboxes/{sandbox}/suggested-policy")).await?;
    plan::drop_temporary(&mut policy);
    Ok(policy)
}

fn print(policy: &Policy, json: bool) -> Result<()> {
    if json {
        return console::print_json(policy);
    }
    console::print_lines(&policy_file::to_toml(policy)?)
}

fn row(StoredPolicy { name, policy, built_in, updated_at }: &StoredPolicy) -> [String; 5] {
    let Policy { egress, commands, filesystem, .. } = policy;
    let summary = |rules: usize, default: String| match rules {
        0 => default,
        1 => format!("1 rule, else {default}"),
        _ => format!("{rules} rules, else {default}"),
    };
    [
        name.clone(),
        summary(
            egress.allow.len() + egress.ask.len() + egress.deny.len(),
            wire_name(egress.default),
        ),
        summary(
            commands.allow.len() + commands.ask.len() + commands.deny.len(),
            wire_name(commands.default),
        ),
        super::inspect::writable(filesystem).unwrap_or("all".to_owned()),
        match updated_at {
            Some(at) if !built_in => format!("{} ago", roughly(Utc::now() - at)),
            _ => "built in".to_owned(),
        },
    ]
}

async fn show(args: Show) -> Result<()> {
    let client = args.format.connection.client().await?;
    let policy = match &args.sandbox {
        Some(id) => {
            client.get::<Sandbox>(&named("sandboxes", &client.resolve(id).await?)).await?.policy
        }
        None => client.stored_policy(&args.name.unwrap_or_default()).await?.policy,
    };
    print(&policy, args.format.json)
}

async fn set(Set { name, file, format }: Set) -> Result<()> {
    let file = PolicyFile::read(&file)?;
    let client = format.connection.client().await?;
    let stored = client.put(&named("policies", &name), &file.policy).await;
    let stored: StoredPolicy = stored.map_err(|error| file.locate(error))?;
    // The policy is stored by now, whether or not the warnings can be had.
    if let Ok(checked) = client.validate_policy(&file.policy).await {
        check::warn(&checked.warnings, Some(&file));
    }
    if format.json { console::print_json(&stored) } else { console::print(&stored.name) }
}

impl Change {
    /// Sends the policy to the sandbox in some way, and names the line of what the daemon refuses.
    async fn send<T>(
        &self,
        send: impl AsyncFnOnce(&Client, &str, Policy) -> Result<T>,
    ) -> Result<(Client, T)> {
        let source = Source::of(&self.policy)?;
        let client = self.format.connection.client().await?;
        let id = client.resolve(&self.id).await?;
        let answer = match source {
            Source::File(file) => {
                send(&client, &id, file.policy.clone()).await.map_err(|error| file.locate(error))
            }
            Source::Stored(name) => {
                send(&client, &id, client.stored_policy(&name).await?.policy).await
            }
        };
        Ok((client, answer?))
    }
}

async fn apply(args: Change) -> Result<()> {
    let put = async |client: &Client, id: &str, policy: Policy| {
        client.put::<Sandbox>(&format!("sandboxes/{id}/policy"), &policy).await
    };
    let (_, sandbox) = args.send(put).await?;
    if args.format.json { console::print_json(&sandbox) } else { console::print(&sandbox.id) }
}

async fn propose(Propose { reason, wait, expires, change }: Propose) -> Result<()> {
    let post = async |client: &Client, id: &str, policy: Policy| {
        let expires_in_seconds = expires.map(options::whole_seconds);
        let proposal = ProposePolicy { policy, reason, expires_in_seconds };
        client.post::<Approval>(&format!("sandboxes/{id}/proposals"), &proposal).await
    };
    let (client, mut approval) = change.send(post).await?;
    if !change.format.json {
        console::print(&approval.id)?;
    }
    note("hint", format!("to accept it: blastwall approval approve {}", approval.id));
    // The proposal's own expiry bounds this.
    while wait && approval.state == ApprovalState::Pending {
        tokio::time::sleep(POLL).await;
        approval = client.get(&named("approvals", &approval.id)).await?;
    }
    if change.format.json {
        console::print_json(&approval)?;
    }
    if wait && approval.state != ApprovalState::Approved {
        let comment = approval.answer.and_then(|answer| answer.comment);
        let comment = comment.map(|comment| format!(": {comment}")).unwrap_or_default();
        bail!("the proposal was not approved ({}){comment}", wire_name(approval.state));
    }
    Ok(())
}
