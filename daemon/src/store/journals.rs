//! Sandboxes' events and summaries. They go when their sandbox's record does.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use blastwall_protocol::rest::EventKind;
use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;

use super::rows::{self, Value, text};
use super::{ProcessRecord, RECORD_VERSION, SandboxRecord, Store, decode, decode_all};
use crate::id::Id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventRecord {
    pub version: u32,
    pub id: Id,
    pub at: DateTime<Utc>,
    pub kind: EventKind,
}

/// Asks for a sandbox's events, oldest first.
#[derive(Clone, Debug)]
pub struct EventFilter {
    /// Any of these, or with none, any type.
    pub types: Vec<&'static str>,
    pub after: Option<Id>,
    pub limit: u32,
}

/// What has changed in one sandbox's journal. Writing it twice does no harm.
pub struct JournalBatch<Head, Line> {
    pub tenant: String,
    pub sandbox: Id,
    pub ended: bool,
    pub head: Head,
    pub events: Vec<Arc<EventRecord>>,
    pub lines: Vec<(u32, Arc<Line>)>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    value: T,
}

impl EventRecord {
    /// The types that are stored.
    pub const TYPES: [&str; 16] = [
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

    fn type_name(&self) -> String {
        let kind = serde_json::to_value(&self.kind).unwrap_or_default();
        kind["type"].as_str().unwrap_or_default().to_owned()
    }
}

impl EventFilter {
    pub fn matches(&self, event: &EventRecord) -> bool {
        Some(event.id) > self.after
            && (self.types.is_empty() || self.types.contains(&event.type_name().as_str()))
    }
}

impl Store {
    /// Writes all of them or none. One whose sandbox is forgotten, or another node's, is left out.
    pub async fn save_journals(
        &self,
        batches: &[JournalBatch<impl Serialize, impl Serialize>],
    ) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for batch in batches {
            save(&mut tx, &self.node, batch).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn events(&self, sandbox: Id, filter: &EventFilter) -> Result<Vec<EventRecord>> {
        let mut sql = "SELECT record FROM events WHERE sandbox_id = $1 AND id > $2".to_owned();
        if !filter.types.is_empty() {
            let types: Vec<_> = (0..filter.types.len()).map(|at| format!("${}", at + 4)).collect();
            sql += &format!(" AND type IN ({})", types.join(", "));
        }
        sql += " ORDER BY id LIMIT $3";
        let query = sqlx::query_scalar(&sql)
            .bind(sandbox.to_string())
            .bind(filter.after.map(String::from).unwrap_or_default())
            .bind(i64::from(filter.limit));
        let query = filter.types.iter().fold(query, |query, name| query.bind(*name));
        decode_all(query.fetch_all(&self.readers).await?)
    }

    pub async fn journal_head<Head: DeserializeOwned>(&self, sandbox: Id) -> Result<Option<Head>> {
        let query = sqlx::query_scalar("SELECT record FROM journals WHERE sandbox_id = $1");
        let row = query.bind(sandbox.to_string()).fetch_optional(&self.readers).await?;
        row.map(unwrapped).transpose()
    }

    pub async fn summary_lines<Line: DeserializeOwned>(
        &self,
        sandbox: Id,
    ) -> Result<BTreeMap<u32, Line>> {
        let query =
            sqlx::query_as("SELECT number, record FROM summary_lines WHERE sandbox_id = $1");
        let rows: Vec<(i64, String)> =
            query.bind(sandbox.to_string()).fetch_all(&self.readers).await?;
        rows.into_iter().map(|(number, line)| Ok((number.try_into()?, unwrapped(line)?))).collect()
    }

    /// This node's sandboxes that have ended, and whose events do not say so.
    pub async fn sandboxes_with_open_journals(&self) -> Result<Vec<SandboxRecord>> {
        // It runs at each start. SQLite refuses it if the index stops fitting, rather than read every sandbox.
        let index = if self.is_postgres() { "" } else { "INDEXED BY sandboxes_with_open_journal" };
        let sql = format!(
            "SELECT record FROM sandboxes {index}
             WHERE journal_ended = 0 AND node = $1 AND ended_at IS NOT NULL"
        );
        let query = sqlx::query_scalar(&sql).bind(&self.node);
        decode_all(query.fetch_all(&self.readers).await?)
    }

    /// Oldest first.
    pub async fn processes_without_exit_event(&self, sandbox: Id) -> Result<Vec<ProcessRecord>> {
        let query = sqlx::query_scalar(
            "SELECT record FROM processes WHERE sandbox_id = $1 AND id NOT IN
             (SELECT exited_process FROM events WHERE sandbox_id = $1 AND exited_process IS NOT NULL)
             ORDER BY id",
        );
        decode_all(query.bind(sandbox.to_string()).fetch_all(&self.readers).await?)
    }
}

async fn save(
    db: &mut AnyConnection,
    node: &str,
    batch: &JournalBatch<impl Serialize, impl Serialize>,
) -> Result<()> {
    let (sandbox, tenant) = (batch.sandbox.to_string(), &batch.tenant);
    let head = sqlx::query(
        "INSERT INTO journals SELECT id, tenant, $2 FROM sandboxes WHERE id = $1 AND node = $3
         ON CONFLICT (sandbox_id) DO UPDATE SET record = $2",
    );
    let head = head.bind(&sandbox).bind(wrapped(&batch.head)?).bind(node);
    if head.execute(&mut *db).await?.rows_affected() == 0 {
        return Ok(());
    }
    if batch.ended {
        let mark = sqlx::query("UPDATE sandboxes SET journal_ended = 1 WHERE id = $1");
        mark.bind(&sandbox).execute(&mut *db).await?;
    }
    let (mut events, mut lines) = (Vec::new(), Vec::new());
    for event in &batch.events {
        let exited = match &event.kind {
            EventKind::CommandExited { process_id, .. } => Some(process_id.clone()),
            _ => None,
        };
        let (kind, record) = (text(event.type_name()), text(serde_json::to_string(&**event)?));
        events.push(vec![
            text(&sandbox),
            text(event.id),
            text(tenant),
            kind,
            Value::Text(exited),
            record,
        ]);
    }
    for (number, line) in &batch.lines {
        let number = Value::Number(Some((*number).into()));
        lines.push(vec![text(&sandbox), number, text(tenant), text(wrapped(&**line)?)]);
    }
    rows::insert(db, "events", &events, "ON CONFLICT DO NOTHING").await?;
    let replace = "ON CONFLICT (sandbox_id, number) DO UPDATE SET record = excluded.record";
    rows::insert(db, "summary_lines", &lines, replace).await
}

fn wrapped(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Versioned { version: RECORD_VERSION, value })?)
}

fn unwrapped<T: DeserializeOwned>(json: String) -> Result<T> {
    decode(json).map(|Versioned { value, .. }| value)
}
