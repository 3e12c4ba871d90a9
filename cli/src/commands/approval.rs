//! `blastwall approval`.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Answer, Approval, ApprovalState, Decide, Lasts, Subject};
use chrono::Utc;

use super::listing::List;
use crate::client::{Verdict, named};
use crate::connection::Connection;
use crate::console::{self, roughly, time, wire_name};
use crate::held::subject::{details, shorten, subject};
use crate::{options, policy_file};

/// Characters of a subject in a list.
const COLUMN: usize = 120;

const HELP: &str = "\
Examples:
  blastwall approval ls
  blastwall approval approve ID --for 10m
  blastwall approval deny ID --comment 'use the staging API'";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List what waits for an answer, newest first
    #[command(visible_alias = "list")]
    Ls(Filter),
    /// Show all that an approval is about
    #[command(visible_alias = "inspect")]
    Show(One),
    /// Let it through: once, unless --for or --always is given
    Approve(Decision),
    /// Refuse it: once, unless --for or --always is given
    Deny(Decision),
}

#[derive(clap::Args)]
struct Filter {
    /// Only those of this sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Include those that no longer wait
    #[arg(short, long, conflicts_with = "state")]
    all: bool,
    /// Only those in this state
    #[arg(long, default_value = "pending", ignore_case = true)]
    #[arg(value_parser = ["pending", "approved", "denied", "expired", "withdrawn"])]
    state: String,
    /// Show at most this many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    list: List,
}

#[derive(clap::Args)]
struct One {
    /// The approval's id, or a unique start or end of it
    id: String,
    /// Print the whole approval as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Decision {
    /// Give the same answer to the same question for this long, such as 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = options::duration)]
    period: Option<Duration>,
    /// Give the same answer for the rest of the sandbox's life
    #[arg(long, conflicts_with = "period")]
    always: bool,
    /// Kept with the answer; of a denial, the sandbox is told it
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
    #[command(flatten)]
    approval: One,
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Ls(args) => list(args).await?,
        Verb::Show(args) => show(args).await?,
        Verb::Approve(args) => decide(args, Verdict::Approve).await?,
        Verb::Deny(args) => decide(args, Verdict::Deny).await?,
    }
    Ok(0)
}

async fn list(args: Filter) -> Result<()> {
    let client = args.list.connection.client().await?;
    let mut route = "approvals?limit=100".to_owned();
    if !args.all {
        route += &format!("&state={}", args.state.to_lowercase());
    }
    if let Some(given) = &args.sandbox {
        route += &format!("&sandbox_id={}", client.resolve(given).await?);
    }
    let limit = args.limit.map_or(usize::MAX, NonZeroUsize::get);
    let approvals = client.collect(&route, limit, |_| true).await?;
    args.list.print(&approvals, ["ID", "SANDBOX", "STATE", "AGE", "EXPIRES", "SUBJECT"], row)
}

fn row(approval: &Approval) -> [String; 6] {
    let now = Utc::now();
    [
        approval.id.clone(),
        approval.sandbox_id.clone(),
        wire_name(approval.state),
        roughly(now - approval.created_at),
        match approval.state {
            ApprovalState::Pending => format!("in {}", roughly(approval.expires_at - now)),
            _ => "-".to_owned(),
        },
        shorten(&subject(&approval.subject), COLUMN),
    ]
}

async fn show(args: One) -> Result<()> {
    let client = args.connection.client().await?;
    let id = client.resolve_among("approval", &args.id).await?;
    let approval: Approval = client.get(&named("approvals", &id)).await?;
    if args.json {
        return console::print_json(&approval);
    }
    let mut fields = vec![
        ("Id", id),
        ("Sandbox", approval.sandbox_id.clone()),
        ("State", wire_name(approval.state)),
        ("Subject", subject(&approval.subject)),
    ];
    fields.extend(details(&approval));
    fields.push(("Created", time(approval.created_at)));
    if approval.state == ApprovalState::Pending {
        fields.push(("Expires", time(approval.expires_at)));
    }
    if let Some(answer) = &approval.answer {
        fields.push(("Answered", format!("{}, {}", time(answer.at), terms(answer))));
        fields.extend(answer.comment.clone().map(|comment| ("Comment", comment)));
    }
    console::print_fields(fields)?;
    if let Subject::Policy { policy } = &approval.subject {
        console::print_lines(&format!("\n{}", policy_file::to_toml(policy)?))?;
    }
    Ok(())
}

pub fn terms(answer: &Answer) -> String {
    let lasts = match (answer.lasts, answer.until) {
        (Lasts::Once, _) => "once".to_owned(),
        (_, Some(until)) => format!("until {}", time(until)),
        (_, None) => "for the sandbox's life".to_owned(),
    };
    format!("{lasts}, by {}", answer.by)
}

async fn decide(args: Decision, verdict: Verdict) -> Result<()> {
    let client = args.approval.connection.client().await?;
    let id = client.resolve_among("approval", &args.approval.id).await?;
    let answer = Decide {
        lasts: args.always.then_some(Lasts::Life),
        period_seconds: args.period.map(options::whole_seconds),
        comment: args.comment,
    };
    let approval = client.decide(&id, verdict, &answer).await?;
    if args.approval.json { console::print_json(&approval) } else { console::print(&approval.id) }
}
