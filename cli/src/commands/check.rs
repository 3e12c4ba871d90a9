//! `blastwall policy check`. The daemon decides, so the answer is the one that a sandbox would get.

use std::path::PathBuf;

use anyhow::Result;
use blastwall_protocol::rest::{Action, CheckPolicy, PolicyCheck, PolicyWarning};
use serde_json::json;

use crate::connection::Connection;
use crate::console::{self, note, wire_name};
use crate::options::{self, Pair};
use crate::policy_file::{PolicyFile, Source};

const DENIED: u8 = 3;
const ASKED: u8 = 4;

const HELP: &str = "\
Examples:
  blastwall policy check policy.toml
  blastwall policy check policy.toml --host db.example.com:5432
  blastwall policy check ci --url https://api.example.com/graphql --graphql 'mutation { drop }'
  blastwall policy check --sandbox ID -- git push

Exits with 0 for allow or when nothing was asked, 3 for deny, 4 for ask, and 1 for a mistake.";

#[derive(clap::Args)]
#[group(id = "check")]
#[command(after_help = HELP)]
pub struct Args {
    /// A policy file, - for standard input, or a stored policy's name
    #[arg(value_name = "FILE|NAME", required_unless_present = "sandbox")]
    policy: Option<PathBuf>,
    /// Check this sandbox's policy
    #[arg(long, value_name = "ID", conflicts_with = "policy")]
    sandbox: Option<String>,
    /// Ask about a connection [default port: 443]
    #[arg(long, value_name = "HOST[:PORT]", group = "question")]
    host: Option<String>,
    /// Ask about a request
    #[arg(long, group = "question")]
    url: Option<String>,
    /// The request's method [default: GET, or POST with --graphql or --git-push]
    #[arg(long, requires = "url")]
    method: Option<String>,
    /// The request's GraphQL document
    #[arg(long, value_name = "DOCUMENT", requires = "url")]
    graphql: Option<String>,
    /// The branch that is pushed to the repository at --url
    #[arg(long, value_name = "BRANCH", requires = "url", conflicts_with = "graphql")]
    git_push: Option<String>,
    /// Ask about a shell line
    #[arg(short = 'c', long, visible_alias = "command", value_name = "LINE", group = "question")]
    shell: Option<String>,
    /// A variable that the command is given (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// Print the decision and the warnings as JSON
    #[arg(long)]
    json: bool,
    /// Ask about a program and its arguments
    #[arg(last = true, value_name = "COMMAND", group = "question")]
    argv: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let source = args.policy.as_deref().map(Source::of).transpose()?;
    let client = args.connection.client().await?;
    let mut check = CheckPolicy {
        host: args.host,
        url: args.url,
        method: args.method,
        graphql: args.graphql,
        git_push: args.git_push,
        command: args.shell,
        argv: (!args.argv.is_empty()).then_some(args.argv),
        env: args.env.into_iter().collect(),
        ..CheckPolicy::default()
    };
    match &source {
        Some(Source::File(file)) => check.policy = Some(file.policy.clone()),
        Some(Source::Stored(name)) => check.policy_name = Some(name.clone()),
        None => check.sandbox_id = Some(client.resolve(&args.sandbox.unwrap_or_default()).await?),
    }
    let file = source.as_ref().and_then(Source::file);
    let PolicyCheck { decision, warnings } = match (client.check_policy(&check).await, file) {
        (Err(error), Some(file)) => return Err(file.locate(error)),
        (checked, _) => checked?,
    };
    if args.json {
        let warnings = warnings.iter().map(|PolicyWarning { field, message }| {
            json!({"field": field, "line": file.and_then(|file| file.line(field)), "message": message})
        });
        let warnings: Vec<_> = warnings.collect();
        console::print_json(&json!({"decision": decision, "warnings": warnings}))?;
    } else {
        warn(&warnings, file);
        match &decision {
            Some(decision) => console::print_fields([
                ("Decision", wire_name(decision.action)),
                ("Rule", decision.rule.clone().unwrap_or_default()),
                ("Why", decision.why.clone()),
            ])?,
            None => note("note", "the policy is valid"),
        }
    }
    Ok(match decision.map(|decision| decision.action) {
        None | Some(Action::Allow) => 0,
        Some(Action::Deny) => DENIED,
        Some(Action::Ask) => ASKED,
    })
}

pub fn warn(warnings: &[PolicyWarning], file: Option<&PolicyFile>) {
    for PolicyWarning { field, message } in warnings {
        let place = file.and_then(|file| {
            Some(format!("{}: line {}: ", file.path.display(), file.line(field)?))
        });
        note("warning", format!("{}{field}: {message}", place.unwrap_or_default()));
    }
}
