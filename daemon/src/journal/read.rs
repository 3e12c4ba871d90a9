//! Reads a journal. Memory is looked at before the store, so a write in between hides nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Event, EventKind, Page, Receipt};
use chrono::Utc;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::book::{Book, Head};
use super::lines::Line;
use super::summary::Totals;
use super::{Journal, Journals};
use crate::egress::policy::Seen;
use crate::id::Id;
use crate::store::{EventFilter, EventRecord, SandboxRecord, Store};

/// For the last event of a sandbox that has just ended, and for a write.
const PATIENCE: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Bounds how often a flood makes a follower query the store.
const FOLLOWER_REST: Duration = Duration::from_millis(10);

pub struct Reading {
    store: Store,
    sandbox: Id,
    /// `None` once all of it is stored.
    journal: Option<Arc<Journal>>,
}

struct Follower {
    reading: Reading,
    filter: EventFilter,
    finished: bool,
}

impl Journals {
    /// Writes first, so that what a reader is shown outlasts a kill.
    pub async fn read(&self, record: &SandboxRecord) -> Reading {
        let journal = self.find(record.id);
        if let Some(journal) = &journal {
            if record.ended.is_some() {
                journal.wait_until(PATIENCE, Book::is_sealed).await;
            }
            if journal.book.lock().has_unreported_drops() {
                journal.change(Book::report_drops);
            }
            if !journal.book.lock().is_stored() {
                timeout(PATIENCE, self.flush()).await.ok();
            }
        }
        Reading { store: self.store.clone(), sandbox: record.id, journal }
    }
}

impl Reading {
    pub async fn page(&self, filter: &EventFilter) -> Result<Page<Event>> {
        let one_more = EventFilter { limit: filter.limit + 1, ..filter.clone() };
        let mut events = self.events(&one_more).await?;
        let more = events.len() > filter.limit as usize;
        events.truncate(filter.limit as usize);
        let next_cursor = events.last().filter(|_| more).map(|event| event.id.into());
        Ok(Page { items: events.into_iter().map(|event| self.show(event)).collect(), next_cursor })
    }

    /// Ends after the sandbox's last event, whether or not that passes the filter.
    pub fn follow(self, filter: EventFilter) -> impl Stream<Item = Result<Event>> + use<> {
        let follower = Follower { reading: self, filter, finished: false };
        let batches = stream::try_unfold(follower, async |mut follower: Follower| {
            anyhow::Ok(follower.next().await?.map(|events| (events, follower)))
        });
        batches.map_ok(|events| stream::iter(events).map(Ok)).try_flatten()
    }

    pub async fn receipt(&self, record: &SandboxRecord) -> Result<Receipt> {
        let (totals, lines) = self.summary().await?;
        let mut receipt = Receipt {
            sandbox_id: record.id.into(),
            template: record.template.clone(),
            snapshot_id: record.snapshot_id.map(Into::into),
            image_digest: totals.image_digest,
            isolation: record.isolation,
            created_at: record.created_at,
            ended: record.ended.clone(),
            policy: record.settings.policy.clone(),
            policy_changes: totals.policy_changes,
            commands: Vec::new(),
            peaks: totals.meter.peaks,
            hosts: Vec::new(),
            secrets: Vec::new(),
            approvals: Vec::new(),
            violations: Vec::new(),
            omitted: totals.omitted,
        };
        for line in lines.into_values() {
            match line {
                Line::Command(command) => receipt.commands.push(command),
                Line::Host(host) => receipt.hosts.push(host),
                Line::Secret(secret) => receipt.secrets.push(secret),
                Line::Approval(approval) => receipt.approvals.push(*approval),
                Line::Violation(violation) => receipt.violations.push(violation),
                Line::Connection { .. } | Line::Request(_) => {}
            }
        }
        Ok(receipt)
    }

    /// Each different connection and request that was let through.
    pub async fn passed(&self) -> Result<Vec<Seen>> {
        let seen = |line| match line {
            Line::Connection { host, port } => Some(Seen::Connection { host, port }),
            Line::Request(request) => Some(Seen::Request(request)),
            _ => None,
        };
        Ok(self.summary().await?.1.into_values().filter_map(seen).collect())
    }

    fn in_memory<T>(&self, look: impl FnOnce(&Book) -> T) -> Option<T> {
        self.journal.as_ref().map(|journal| look(&journal.book.lock()))
    }

    async fn summary(&self) -> Result<(Totals, BTreeMap<u32, Line>)> {
        let held = self
            .in_memory(|book| (book.summary.totals.clone(), book.summary.lines.unwritten.clone()));
        let mut lines = self.store.summary_lines(self.sandbox).await?;
        let Some((totals, unwritten)) = held else {
            let head: Option<Head> = self.store.journal_head(self.sandbox).await?;
            return Ok((head.unwrap_or_default().totals, lines));
        };
        lines.extend(unwritten.into_iter().map(|(at, line)| (at, Arc::unwrap_or_clone(line))));
        Ok((totals, lines))
    }

    async fn events(&self, filter: &EventFilter) -> Result<Vec<EventRecord>> {
        let unwritten: Vec<_> =
            self.in_memory(|book| book.unwritten().cloned().collect()).unwrap_or_default();
        let mut events = self.store.events(self.sandbox, filter).await?;
        let (last, room) =
            (events.last().map(|event| event.id), filter.limit as usize - events.len());
        let later =
            unwritten.into_iter().filter(|event| Some(event.id) > last && filter.matches(event));
        events.extend(later.take(room).map(Arc::unwrap_or_clone));
        Ok(events)
    }

    fn show(&self, EventRecord { id, at, kind, .. }: EventRecord) -> Event {
        Event { id: id.into(), sandbox_id: self.sandbox.into(), at, kind }
    }
}

impl Follower {
    async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let Self { reading, filter, finished } = self;
        let silent_until = Instant::now() + KEEPALIVE;
        while !*finished {
            let changes = reading.journal.as_ref().map(|journal| journal.changes.subscribe());
            let state = reading.in_memory(|book| (book.ledger.last_event, book.is_sealed()));
            let events = match state {
                Some((last, _)) if last <= filter.after => Vec::new(),
                _ => reading.events(filter).await?,
            };
            filter.after = events.last().map(|event| event.id).or(filter.after);
            if events.len() < filter.limit as usize {
                let (last, sealed) = state.unwrap_or((None, true));
                // What the filter has passed over is not searched again.
                (filter.after, *finished) = (filter.after.max(last), sealed);
            }
            if !events.is_empty() {
                return Ok(Some(events.into_iter().map(|event| reading.show(event)).collect()));
            }
            let Some(mut changes) = changes.filter(|_| !*finished) else { break };
            if Instant::now() >= silent_until
                || timeout_at(silent_until, changes.changed()).await.is_err()
            {
                // Its id is a cursor like any other.
                let id = filter.after.map_or_else(|| "0".repeat(32), String::from);
                let (sandbox_id, at) = (reading.sandbox.into(), Utc::now());
                return Ok(Some(vec![Event { id, sandbox_id, at, kind: EventKind::Keepalive }]));
            }
            sleep(FOLLOWER_REST).await;
        }
        Ok(None)
    }
}
