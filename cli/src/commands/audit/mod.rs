//! `blastwall audit`.

mod offline;
mod verify;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blastwall_protocol::rest::{AuditEntry, AuditHead, Page};
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, TimeDelta, Utc};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::listing::List;
use crate::client::{ApiError, Backoff, Client, Lines, encode};
use crate::connection::Connection;
use crate::console;
use crate::failure::hinted;

const HELP: &str = "\
Examples:
  blastwall audit ls --type 'refused.*' --since 2h
  blastwall audit export --tenant acme -o acme.ndjson
  blastwall audit verify acme.ndjson";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Print the latest entries, oldest first
    #[command(visible_alias = "list")]
    Ls(Ls),
    /// Print entries as they come
    Follow(Follow),
    /// Write the log as one JSON object a line
    Export(Export),
    /// Print each chain's head, to keep somewhere else
    Heads(List),
    /// Check that the log, or an export of it, is unchanged
    Verify(verify::Args),
}

#[derive(clap::Args)]
struct Stretch {
    /// Only this tenant's, for an operator
    #[arg(long)]
    tenant: Option<String>,
    /// From this time or date on, or from so long ago, such as 2h
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<DateTime<Utc>>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Filters {
    /// Only entries of this type, such as sandbox.ended or 'request.*' (repeatable)
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',')]
    types: Vec<String>,
    /// Only this sandbox's
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Only those about the object with this id or name
    #[arg(long, value_name = "ID")]
    object: Option<String>,
    /// Only those made with the key that has this id
    #[arg(long, value_name = "ID")]
    key_id: Option<String>,
    /// Print the API's entries
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    stretch: Stretch,
}

#[derive(clap::Args)]
struct Ls {
    #[command(flatten)]
    filters: Filters,
    /// Before this time
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<DateTime<Utc>>,
    /// At most so many
    #[arg(short = 'n', long, default_value_t = 100)]
    limit: usize,
}

#[derive(clap::Args)]
struct Follow {
    #[command(flatten)]
    filters: Filters,
    /// Start after the entry with this id
    #[arg(long, value_name = "ID")]
    after: Option<String>,
}

#[derive(clap::Args)]
struct Export {
    #[command(flatten)]
    stretch: Stretch,
    /// Before this time
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<DateTime<Utc>>,
    /// A new file, in place of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn moment(text: &str) -> Result<DateTime<Utc>, String> {
    let text = text.trim();
    let date = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc());
    let ago = || {
        let span = TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?;
        Utc::now().checked_sub_signed(span)
    };
    let expected = "expected 2026-12-01, 2026-12-01T09:00:00Z or a duration such as 2h";
    text.parse().ok().or_else(date).or_else(ago).ok_or_else(|| expected.into())
}

/// `&NAME=VALUE`, or nothing.
pub fn parameter(name: &str, value: Option<impl ToString>) -> String {
    value.map(|value| format!("&{name}={}", encode(value.to_string().trim()))).unwrap_or_default()
}

impl Stretch {
    fn query(&self) -> String {
        parameter("tenant", self.tenant.as_ref()) + &parameter("since", self.since)
    }
}

impl Filters {
    async fn query(&self, client: &Client) -> Result<String> {
        let sandbox = match self.sandbox.as_deref().map(str::trim) {
            // The log outlasts the sandbox's own record, and an operator sees other tenants'.
            Some(id) if id.len() == 32 => Some(id.to_lowercase()),
            Some(part) => Some(client.resolve(part).await?),
            None => None,
        };
        let mut query = self.stretch.query() + &parameter("sandbox_id", sandbox);
        query += &parameter("object_id", self.object.as_ref());
        query += &parameter("key_id", self.key_id.as_ref());
        query.extend(self.types.iter().map(|kind| parameter("type", Some(kind))));
        Ok(query)
    }
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Ls(args) => list(args).await?,
        Verb::Follow(args) => follow(args).await?,
        Verb::Export(args) => export(args).await?,
        Verb::Heads(args) => {
            let heads = args.connection.client().await?.all("events/heads").await?;
            let row = |it: &AuditHead| [it.head.clone(), it.tenant.clone(), it.chain.clone()];
            args.print(&heads, ["HEAD", "TENANT", "CHAIN"], row)?;
        }
        Verb::Verify(args) => return verify::main(args).await,
    }
    Ok(0)
}

async fn list(Ls { filters, until, limit }: Ls) -> Result<()> {
    let client = filters.stretch.connection.client().await?;
    let query = filters.query(&client).await? + &parameter("until", until);
    let route = format!("events?limit={}{query}", limit.clamp(1, 1000));
    let mut entries: Vec<Value> = client.collect(&route, limit, |_| true).await?;
    entries.reverse();
    if filters.json {
        return console::print_json(&entries);
    }
    let header = Ok(["TIME", "TENANT", "KEY", "TYPE", "OBJECT", "DETAIL"].map(String::from));
    let rows = [header].into_iter().chain(entries.iter().map(row));
    console::print_table(&rows.collect::<Result<Vec<_>>>()?)
}

fn row(raw: &Value) -> Result<[String; 6]> {
    let entry = AuditEntry::deserialize(raw).context("cannot read the daemon's answer")?;
    let objects: Vec<_> = entry.sandbox_id.into_iter().chain(entry.object_id).collect();
    let fields = entry.detail.as_object().into_iter().flatten();
    let detail = fields.filter(|(_, value)| !value.is_null()).map(|(k, v)| format!("{k}={v}"));
    let detail = detail.chain(entry.client.map(|client| format!("client={client}")));
    Ok([
        entry.at.to_rfc3339_opts(SecondsFormat::Millis, true),
        entry.tenant,
        entry.key_id.unwrap_or_else(|| "-".into()),
        entry.kind,
        if objects.is_empty() { "-".into() } else { objects.join("/") },
        detail.collect::<Vec<_>>().join(" "),
    ])
}

/// Each entry is printed once, also across a lost connection.
async fn follow(Follow { filters, after: mut cursor }: Follow) -> Result<()> {
    let client = filters.stretch.connection.client().await?;
    let query = filters.query(&client).await?;
    if cursor.is_none() && filters.stretch.since.is_none() {
        let latest: Page<AuditEntry> = client.get(&format!("events?limit=1{query}")).await?;
        cursor = Some(latest.items.first().map_or("0".repeat(32), |entry| entry.id.clone()));
    }
    let mut backoff = Backoff::default();
    loop {
        let route = format!("events?follow=true{query}{}", parameter("cursor", cursor.as_ref()));
        let error = match Lines::open(&client, client.request(Method::GET, &route)).await {
            Ok(mut lines) => loop {
                let entry: Value = match lines.next().await {
                    Ok(Some(entry)) => entry,
                    Ok(None) => break ApiError::Cut("the entries stopped".into()),
                    Err(error) => break error,
                };
                backoff = Backoff::default();
                // A keepalive has none.
                let Some(id) = entry["id"].as_str() else { continue };
                cursor = Some(id.into());
                match filters.json {
                    true => console::print_json_line(&entry)?,
                    false => console::print(row(&entry)?.join("  ").trim_end())?,
                }
            },
            Err(error) => error,
        };
        if !client.may_resume(&error) {
            return Err(error.into());
        }
        backoff.wait(error).await?;
    }
}

async fn export(Export { stretch, until, output }: Export) -> Result<()> {
    let client = stretch.connection.client().await?;
    let route = format!("events/export?{}{}", stretch.query(), parameter("until", until));
    let mut draft = output.as_deref().map(draft_of).transpose()?;
    let mut lines = Lines::open(&client, client.request(Method::GET, &route)).await?;
    while let Some(entry) = lines.next::<Value>().await.context("the export is not whole")? {
        match &mut draft {
            Some(draft) => writeln!(draft, "{entry}").context("cannot write the export")?,
            None => console::print_json_line(&entry)?,
        }
    }
    if let Some((draft, path)) = draft.zip(output) {
        let saved = || -> Result<File> { Ok(draft.into_inner()?.persist_noclobber(&path)?) };
        saved().with_context(|| format!("cannot write {}", path.display()))?.sync_all()?;
    }
    Ok(())
}

/// An earlier export may be the only copy of its entries, so none is replaced.
fn draft_of(path: &Path) -> Result<BufWriter<tempfile::NamedTempFile>> {
    if path.symlink_metadata().is_ok() {
        return Err(hinted(format!("{} exists", path.display()), "name a new file"));
    }
    let draft = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""));
    Ok(BufWriter::new(draft.with_context(|| format!("cannot write {}", path.display()))?))
}
