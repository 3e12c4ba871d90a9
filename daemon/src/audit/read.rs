//! Lists, follows and exports the log. Entries are passed on as they are stored, sound or not.

use std::sync::Arc;

use anyhow::Result;
use blastwall_protocol::rest::{AuditEntry, Page};
use futures::{Stream, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{Audit, HOST};
use crate::config::TypePattern;
use crate::limits;
use crate::store::{AuditFilter, AuditRow};

const ROWS_PER_READ: u32 = 500;

impl Audit {
    pub async fn page(&self, filter: &AuditFilter, limit: u32) -> Result<Page<Value>> {
        self.flush().await;
        let mut rows = self.store.audit_rows(filter, limit + 1).await?;
        let has_more = rows.len() > limit as usize;
        rows.truncate(limit as usize);
        let next_cursor = rows.last().filter(|_| has_more).map(|row| row.id.clone());
        Ok(Page { items: rows.into_iter().map(shown).collect(), next_cursor })
    }

    /// Comes after all entries so far, and before all to come.
    pub fn cursor(&self) -> String {
        self.queue.lock().cursor()
    }

    /// Oldest first. With `follow` it waits for more, until `reader`'s name goes to another tenant.
    /// `None` if that tenant has too many streams.
    pub fn stream(
        self: &Arc<Self>,
        reader: &str,
        mut filter: AuditFilter,
        follow: bool,
    ) -> Option<impl Stream<Item = Result<Value>> + use<>> {
        let place = self.place_for(reader)?;
        filter.newest_first = false;
        if !follow {
            filter.keep_before(&format!("{}0", self.cursor()));
        }
        let state = (self.clone(), self.account(reader), filter, place);
        let pages =
            stream::try_unfold(state, move |(this, reader, mut filter, place)| async move {
                let mut stored = this.stored.subscribe();
                if !follow {
                    this.flush().await;
                }
                let rows = loop {
                    let rows = this.store.audit_rows(&filter, ROWS_PER_READ).await?;
                    if !rows.is_empty() || !follow {
                        break rows;
                    }
                    stored.changed().await?;
                };
                let Some(last) = rows.last().filter(|_| this.account(&reader.tenant) == reader)
                else {
                    return anyhow::Ok(None);
                };
                filter.after.clone_from(&last.id);
                let entries = stream::iter(rows.into_iter().map(shown).map(anyhow::Ok));
                Ok(Some((entries, (this, reader, filter, place))))
            });
        Some(pages.try_flatten())
    }

    fn place_for(&self, tenant: &str) -> Option<Arc<()>> {
        let mut streams = self.streams.lock();
        streams.retain(|_, places| Arc::strong_count(places) > 1);
        let places = streams.entry(tenant.into()).or_default();
        (Arc::strong_count(places) <= limits::AUDIT_STREAMS).then(|| places.clone())
    }

    /// Also true of a first start.
    pub(super) async fn stopped_cleanly(&self) -> Result<bool> {
        let types = ["daemon.started", "daemon.stopped"].map(|it| TypePattern::Exact(it.into()));
        let filter = AuditFilter {
            types: types.into(),
            object: self.is_shared.then(|| self.own_node().into()),
            newest_first: true,
            ..self.account(HOST).entries()
        };
        let last = self.store.audit_rows(&filter, 1).await?;
        Ok(last.first().is_none_or(|row| row.kind == "daemon.stopped"))
    }
}

/// A row that holds no entry must not keep its neighbours from being read.
fn shown(row: AuditRow) -> Value {
    let entry = serde_json::from_str::<AuditEntry>(&row.record);
    entry.and_then(|_| serde_json::from_str(&row.record)).unwrap_or_else(|_| {
        let (id, tenant, kind) = (row.id, row.tenant, "audit.damaged".into());
        json!(AuditEntry { id, tenant, kind, detail: json!({}), ..AuditEntry::default() })
    })
}
