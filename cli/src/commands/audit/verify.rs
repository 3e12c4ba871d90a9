//! `blastwall audit verify`. It exits with 1 if any chain has a flaw.

use std::path::PathBuf;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{AuditFlaw, AuditFlawKind, AuditHead, AuditLink, AuditVerdict};
use reqwest::Method;

use super::{offline, parameter};
use crate::client::decode;
use crate::connection::Connection;
use crate::console;

#[derive(clap::Args)]
pub struct Args {
    /// An export to check without the daemon, or - for standard input
    file: Option<PathBuf>,
    /// Only this tenant's chains
    #[arg(long)]
    tenant: Option<String>,
    /// A head from earlier, which the tenant's chain must still hold
    #[arg(long, value_name = "SEQUENCE:HASH")]
    head: Option<AuditLink>,
    /// Print a JSON array of verdicts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let verdicts = match &args.file {
        None => ask_daemon(&args).await?,
        Some(file) => offline::check_file(file, args.tenant.as_deref(), args.head.as_ref())
            .with_context(|| format!("cannot check {}", file.display()))?,
    };
    if args.json {
        console::print_json(&verdicts)?;
    } else {
        verdicts.iter().try_for_each(|verdict| console::print(&describe(verdict)))?;
    }
    if args.file.is_some() && args.head.is_none() {
        console::note("note", "only `--head` shows a file that was cut short or written anew");
    }
    Ok(verdicts.iter().any(|verdict| !verdict.intact).into())
}

async fn ask_daemon(args: &Args) -> Result<Vec<AuditVerdict>> {
    let client = args.connection.client().await?;
    let tenant = parameter("tenant", args.tenant.as_ref());
    let mut queries = Vec::new();
    if args.head.is_none() {
        let route = format!("events/heads?limit=1000{tenant}");
        let heads: Vec<AuditHead> = client.collect(&route, usize::MAX, |_| true).await?;
        let query = |it: AuditHead| parameter("tenant", Some(it.tenant)) + "&chain=" + &it.chain;
        queries.extend(heads.into_iter().map(query));
    }
    if queries.is_empty() {
        queries.push(tenant + &parameter("head", args.head.as_ref()));
    }
    let mut verdicts = Vec::new();
    for query in queries {
        // A long chain takes more time than a prompt answer may.
        let route = format!("events/verify?{query}");
        verdicts.push(decode(client.call(|| client.request(Method::GET, &route)).await?).await?);
    }
    Ok(verdicts)
}

fn describe(verdict: &AuditVerdict) -> String {
    let AuditVerdict { tenant, entries, head, .. } = verdict;
    let Some(AuditFlaw { kind, sequence, id }) = &verdict.flaw else {
        let head = head.as_ref().map(|head| format!(", up to {head}")).unwrap_or_default();
        return format!("{tenant}: intact, {entries} entries{head}");
    };
    let what = match kind {
        AuditFlawKind::Altered => format!("entry {sequence} was altered"),
        AuditFlawKind::Removed => format!("entry {sequence} was removed"),
        AuditFlawKind::Inserted => format!("an entry was inserted before entry {sequence}"),
        AuditFlawKind::CheckpointAltered => "the chain's checkpoint was altered".into(),
        AuditFlawKind::HeadMissing => format!("it does not hold the given head, entry {sequence}"),
        AuditFlawKind::HeadTooOld => "the given head is older than its entries".into(),
        AuditFlawKind::Unknown => format!("there is a flaw at entry {sequence}"),
    };
    let id = id.as_ref().map(|id| format!(" (id {id})")).unwrap_or_default();
    format!("{tenant}: NOT VERIFIED: {what}{id}")
}
