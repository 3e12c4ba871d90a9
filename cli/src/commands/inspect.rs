//! `blastwall inspect`.

use anyhow::{Context, Result};
use blastwall_protocol::rest::{
    CommandPolicy, EgressDefault, EgressMode, EgressRule, Ended, FilesystemPolicy, Policy, Sandbox,
};

use crate::connection::Connection;
use crate::console::{self, time, wire_name};
use crate::options::show_labels;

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
    let answer: serde_json::Value = client.get(&format!("sandboxes/{id}")).await?;
    if args.json {
        console::print_json(&answer)?;
    } else {
        let sandbox = serde_json::from_value(answer).context("cannot read the daemon's answer")?;
        print(sandbox)?;
    }
    Ok(0)
}

fn print(sandbox: Sandbox) -> Result<()> {
    let ended = sandbox.ended.map(|ended| format!("{}, {}", time(ended.at), ending(&ended)));
    let Policy { egress, commands, filesystem, secrets, .. } = sandbox.policy;
    let has_command_rules = commands != CommandPolicy::default();
    console::print_fields([
        ("Id", sandbox.id),
        ("State", wire_name(sandbox.state)),
        ("Template", sandbox.template),
        ("Snapshot", sandbox.snapshot_id.unwrap_or_default()),
        ("Isolation", wire_name(sandbox.isolation)),
        ("Started from", wire_name(sandbox.started_from)),
        ("Booted because", sandbox.boot_reason.unwrap_or_default()),
        ("vCPUs", sandbox.vcpus.to_string()),
        ("Memory", format!("{} MiB", sandbox.memory_mib)),
        ("Disk", format!("{} MiB", sandbox.disk_mib)),
        ("Rates", crate::rates::show(sandbox.rates)),
        ("Created", time(sandbox.created_at)),
        ("Expires", sandbox.expires_at.filter(|_| ended.is_none()).map(time).unwrap_or_default()),
        ("On expiry", wire_name(sandbox.on_expiry)),
        (
            "Idle pause",
            sandbox.idle_pause_seconds.map(|idle| format!("{idle}s")).unwrap_or_default(),
        ),
        ("Ended", ended.unwrap_or_default()),
        ("Labels", show_labels(&sandbox.labels)),
        ("Allow", if egress.allow.is_empty() { "nothing".into() } else { rules(&egress.allow) }),
        ("Ask", rules(&egress.ask)),
        ("Deny", rules(&egress.deny)),
        (
            "All else",
            match (egress.mode, egress.default) {
                (EgressMode::Observe, _) => "is let through, and recorded".into(),
                (_, EgressDefault::Ask) => "is held for an approval".into(),
                (_, EgressDefault::Deny) => String::new(),
            },
        ),
        (
            "Commands",
            if has_command_rules {
                "judged; see `policy show --sandbox`".into()
            } else {
                String::new()
            },
        ),
        ("Writable", writable(&filesystem).unwrap_or_default()),
        ("Hidden", filesystem.hidden.join(", ")),
        ("Secrets", show_labels(&secrets)),
    ])
}

pub fn ending(ended: &Ended) -> String {
    let (reason, cause) = (wire_name(ended.reason), wire_name(ended.cause));
    let detail = ended.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!("{reason}, caused by the {cause}{detail}")
}

/// `None` when all is.
pub fn writable(rules: &FilesystemPolicy) -> Option<String> {
    let paths = rules.writable.as_ref()?;
    Some(if paths.is_empty() { "nothing".to_owned() } else { paths.join(", ") })
}

fn rules(rules: &[EgressRule]) -> String {
    rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
