//! `blastwall receipt`.

use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CommandSummary, ExitReason, HostSummary, Outcome, Receipt};
use indicatif::HumanBytes;

use super::inspect;
use crate::connection::Connection;
use crate::console::{self, time, wire_name};
use crate::held::subject::{command, endpoint, subject};
use crate::policy_file;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Print the API's own JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let answer: serde_json::Value = client.get(&format!("sandboxes/{id}/receipt")).await?;
    if args.json {
        console::print_json(&answer)?;
    } else {
        print(serde_json::from_value(answer).context("cannot read the daemon's answer")?)?;
    }
    Ok(0)
}

pub fn print(receipt: Receipt) -> Result<()> {
    let (peaks, omitted) = (receipt.peaks, receipt.omitted);
    let omitted = [
        (omitted.commands, "commands"),
        (omitted.hosts, "hosts"),
        (omitted.approvals, "approvals"),
        (omitted.violations, "violations"),
        (omitted.events, "events"),
    ];
    let omitted = omitted.iter().filter(|(count, _)| *count > 0);
    let omitted: Vec<_> = omitted.map(|(count, what)| format!("{count} {what}")).collect();
    let ended = receipt.ended.map(|e| format!("{}, {}", time(e.at), inspect::ending(&e)));
    console::print_fields([
        ("Sandbox", receipt.sandbox_id),
        ("Template", receipt.template),
        ("Snapshot", receipt.snapshot_id.unwrap_or_default()),
        ("Image", receipt.image_digest.unwrap_or_default()),
        ("Isolation", wire_name(receipt.isolation)),
        ("Created", time(receipt.created_at)),
        ("Ended", ended.unwrap_or("not yet".to_owned())),
        ("CPU time", millis(peaks.cpu_ms)),
        ("Peak memory", HumanBytes(peaks.memory_bytes).to_string()),
        ("Peak disk", HumanBytes(peaks.disk_bytes).to_string()),
        ("Policy changes", receipt.policy_changes.to_string()),
        ("Left out", omitted.join(", ")),
    ])?;
    section(["STARTED", "ENDING", "TOOK", "COMMAND"], receipt.commands, command_row)?;
    let header = ["ALLOWED", "OBSERVED", "BLOCKED", "SENT", "RECEIVED", "HOST"];
    section(header, receipt.hosts, host_row)?;
    section(["SECRET", "USES", "HOST"], receipt.secrets, |used| {
        [used.secret, used.uses.to_string(), used.host]
    })?;
    section(["APPROVAL", "STATE", "SUBJECT"], receipt.approvals, |approval| {
        [approval.id, wire_name(approval.state), subject(&approval.subject)]
    })?;
    section(["VIOLATION", "REACTION", "DETAIL"], receipt.violations, |violation| {
        [wire_name(violation.kind), wire_name(violation.reaction), violation.detail]
    })?;
    console::print_lines(&format!("\n# Policy\n{}", policy_file::to_toml(&receipt.policy)?))
}

fn section<T, const N: usize>(
    header: [&str; N],
    items: Vec<T>,
    row: impl Fn(T) -> [String; N],
) -> Result<()> {
    if items.is_empty() {
        return Ok(());
    }
    console::print("")?;
    let rows = [header.map(String::from)].into_iter().chain(items.into_iter().map(row));
    console::print_table(&rows.collect::<Vec<_>>())
}

fn command_row(summary: CommandSummary) -> [String; 4] {
    [
        time(summary.at),
        match summary.reason {
            Some(reason) => ending(reason, summary.exit_code, summary.signal),
            None if summary.outcome == Outcome::Blocked => "blocked".to_owned(),
            None => "running".to_owned(),
        },
        summary.duration_ms.map_or("-".to_owned(), millis),
        command(summary.command.as_deref(), summary.argv.as_deref()),
    ]
}

fn host_row(host: HostSummary) -> [String; 6] {
    let lookup = if host.port.is_none() { "lookup of " } else { "" };
    [
        host.allowed.to_string(),
        host.observed.to_string(),
        host.blocked.to_string(),
        HumanBytes(host.sent_bytes).to_string(),
        HumanBytes(host.received_bytes).to_string(),
        format!("{lookup}{}", endpoint(&host.host, host.port)),
    ]
}

pub fn ending(reason: ExitReason, code: Option<i32>, signal: Option<i32>) -> String {
    match (reason, code, signal) {
        (ExitReason::Exited, Some(code), _) => format!("exit {code}"),
        (ExitReason::Signaled, _, Some(signal)) => format!("signal {signal}"),
        _ => wire_name(reason),
    }
}

pub fn millis(count: u64) -> String {
    format!("{:.2}s", Duration::from_millis(count).as_secs_f64())
}
