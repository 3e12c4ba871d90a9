//! `blastwall events`. Each event is printed once, in order, also across a lost connection.

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Event, EventKind, Page, Sandbox, Verdict, Violation};
use chrono::SecondsFormat;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{approval, inspect, receipt};
use crate::client::{ApiError, Backoff, Client, Lines, encode};
use crate::connection::Connection;
use crate::console::{self, wire_name};
use crate::held::subject::{command, endpoint, request, subject};

const TYPES: [&str; 16] = [
    "created",
    "paused",
    "resumed",
    "rolled_back",
    "ended",
    "policy_changed",
    "command",
    "command_exited",
    "lookup",
    "connection",
    "connection_closed",
    "request",
    "secret_used",
    "approval",
    "violation",
    "dropped",
];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  blastwall events ID --follow --type request,approval")]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Keep printing until the sandbox has ended
    #[arg(short, long)]
    follow: bool,
    /// Only events of this type (repeatable)
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = TYPES)]
    types: Vec<String>,
    /// Print the API's events, one a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

struct Reader {
    client: Client,
    sandbox: String,
    filter: String,
    /// The id of the last event that was printed.
    cursor: Option<String>,
    json: bool,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let sandbox = client.resolve(&args.id).await?;
    let types = args.types.join(",").to_lowercase();
    let filter = if types.is_empty() { types } else { format!("&type={types}") };
    let mut reader = Reader { client, sandbox, filter, cursor: None, json: args.json };
    if args.follow {
        reader.follow().await?;
    }
    reader.list().await?;
    Ok(0)
}

impl Reader {
    fn route(&self, query: &str) -> String {
        let cursor = self.cursor.as_ref().map(|id| format!("&cursor={}", encode(id)));
        let (id, filter) = (&self.sandbox, &self.filter);
        format!("sandboxes/{id}/events?{query}{filter}{}", cursor.unwrap_or_default())
    }

    async fn list(&mut self) -> Result<()> {
        loop {
            let before = self.cursor.clone();
            let page: Page<Value> = self.client.get(&self.route("limit=100")).await?;
            page.items.iter().try_for_each(|event| self.show(event))?;
            match page.next_cursor {
                Some(cursor) if Some(&cursor) != before.as_ref() => self.cursor = Some(cursor),
                _ => return Ok(()),
            }
        }
    }

    /// Returns once the sandbox has ended.
    async fn follow(&mut self) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let request = self.client.request(Method::GET, &self.route("follow=true"));
            let error = match Lines::open(&self.client, request).await {
                Ok(mut lines) => loop {
                    match lines.next().await {
                        Ok(Some(event)) => {
                            backoff = Backoff::default();
                            self.show(&event)?;
                        }
                        // A daemon that shuts down ends its streams too.
                        Ok(None) if self.has_ended().await? => return Ok(()),
                        Ok(None) => break ApiError::Cut("the events stopped".into()),
                        Err(error) => break error,
                    }
                },
                Err(error) => error,
            };
            if !self.client.may_resume(&error) {
                return Err(error.into());
            }
            backoff.wait(error).await?;
        }
    }

    async fn has_ended(&self) -> Result<bool> {
        match self.client.get::<Sandbox>(&format!("sandboxes/{}", self.sandbox)).await {
            Err(error) if error.is("shutting_down") => Ok(false),
            sandbox => Ok(sandbox?.ended.is_some()),
        }
    }

    /// Takes JSON, so that an event of a newer daemon is passed on whole.
    fn show(&mut self, raw: &Value) -> Result<()> {
        let name = raw["type"].as_str().unwrap_or_default();
        if name == "keepalive" {
            return Ok(());
        }
        let event = Event::deserialize(raw).context("cannot read the daemon's answer")?;
        self.cursor = Some(event.id);
        if self.json {
            return console::print_json_line(raw);
        }
        let at = event.at.to_rfc3339_opts(SecondsFormat::Millis, true);
        console::print(format!("{at}  {name:17}  {}", describe(event.kind)).trim_end())
    }
}

fn describe(kind: EventKind) -> String {
    match kind {
        EventKind::Created { snapshot_id: Some(id), .. } => format!("from snapshot {id}"),
        EventKind::Created { template, .. } => format!("from template {template}"),
        EventKind::RolledBack { snapshot_id } => format!("to snapshot {snapshot_id}"),
        EventKind::Ended { ended } => inspect::ending(&ended),
        EventKind::PolicyChanged { digest } => digest,
        EventKind::Command { command: line, argv, outcome, rule, .. } => judged(
            Verdict { outcome, reason: None, rule },
            command(line.as_deref(), argv.as_deref()),
        ),
        EventKind::CommandExited { process_id, reason, exit_code, signal, duration_ms } => {
            let ending = receipt::ending(reason, exit_code, signal);
            format!("{process_id}: {ending} after {}", receipt::millis(duration_ms))
        }
        EventKind::Lookup { host, verdict } => judged(verdict, host),
        EventKind::Connection { host, port, protocol, verdict } => {
            judged(verdict, format!("{} {}", wire_name(protocol), endpoint(&host, Some(port))))
        }
        EventKind::ConnectionClosed { host, port, sent_bytes, received_bytes, duration_ms } => {
            let (peer, time) = (endpoint(&host, Some(port)), receipt::millis(duration_ms));
            format!("{peer}: {sent_bytes} bytes sent and {received_bytes} received in {time}")
        }
        EventKind::Request { request: sent, verdict } => judged(verdict, request(&sent)),
        EventKind::SecretUsed { secret, request: sent } => {
            format!("{secret} in {}", request(&sent))
        }
        EventKind::Approval { approval } => {
            let terms = approval.answer.as_ref().map(|a| format!(" ({})", approval::terms(a)));
            let (state, terms) = (wire_name(approval.state), terms.unwrap_or_default());
            format!("{} {state}{terms}: {}", approval.id, subject(&approval.subject))
        }
        EventKind::Violation(Violation { kind, detail, reaction }) => {
            format!("{} ({}): {detail}", wire_name(kind), wire_name(reaction))
        }
        EventKind::Dropped { count } => format!("{count} events were not kept"),
        EventKind::Paused { reason } => reason.map(wire_name).unwrap_or_default(),
        EventKind::Resumed | EventKind::Keepalive | EventKind::Unknown => String::new(),
    }
}

/// The verdict comes first, where the guest's text cannot pass for it.
fn judged(Verdict { outcome, reason, rule }: Verdict, what: String) -> String {
    let rule = rule.map(|rule| format!("rule `{rule}`"));
    let why: Vec<_> = reason.map(wire_name).into_iter().chain(rule).collect();
    let why = if why.is_empty() { String::new() } else { format!(" ({})", why.join(", ")) };
    format!("{}{why}: {what}", wire_name(outcome))
}
