//! One sandbox's journal as it is in memory. It does no I/O.
//!
//! The store always holds a prefix of the events, with the summary as it was after the last of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use blastwall_protocol::rest::{Ended, EventKind};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::budget::{Amount, Class, Rates};
use super::cut;
use super::lines::{Line, List};
use super::summary::{Summary, Totals};
use crate::id::Id;
use crate::metrics::{METRICS, label};
use crate::store::{EventRecord, JournalBatch, RECORD_VERSION};

pub type Batch = JournalBatch<Head, Line>;

/// All that is stored of a journal, beside its events and lines.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    pub ledger: Ledger,
    pub totals: Totals,
    pub lists: BTreeMap<List, Amount>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub last_event: Option<Id>,
    /// Once set, a process that has no event is no sign that one was lost.
    pub dropped_commands: bool,
    kept: BTreeMap<Class, Amount>,
    /// Dropped, and not yet counted by a `Dropped` event.
    unreported: u64,
    sealed: bool,
}

#[derive(Default)]
pub struct Book {
    pub ledger: Ledger,
    pub summary: Summary,
    /// With their sizes.
    unwritten: VecDeque<(Arc<EventRecord>, usize)>,
    unwritten_bytes: usize,
    rates: Rates,
    /// Whether the writer has yet to come for the latest change.
    due: bool,
    writing: bool,
}

impl Book {
    pub fn restore(head: Head, lines: BTreeMap<u32, Line>) -> Self {
        let mut book = Self { ledger: head.ledger, ..Self::default() };
        (book.summary.totals, book.summary.lines.taken) = (head.totals, head.lists);
        lines.into_iter().for_each(|(number, line)| book.summary.restore(number, line));
        book
    }

    pub fn is_sealed(&self) -> bool {
        self.ledger.sealed
    }

    pub fn record(&mut self, at: DateTime<Utc>, kind: EventKind) {
        if !self.summary.is_news(&kind) {
            return;
        }
        self.summary.note_passage(&kind);
        let (kind, bytes) = cut::fit(kind);
        self.summary.take(at, &kind);
        let class = Class::of(&kind);
        if self.rates.admit(class) && self.has_room(class, bytes) {
            return self.append(at, kind, bytes);
        }
        self.ledger.unreported += 1;
        self.ledger.dropped_commands |= class == Class::Command;
        self.summary.totals.omitted.events += 1;
        METRICS.events_dropped.with_label_values(&[&label(class)]).inc();
    }

    fn has_room(&mut self, class: Class, bytes: usize) -> bool {
        self.unwritten_bytes < class.most_unwritten()
            && self.ledger.kept.entry(class).or_default().take(bytes, class.most())
    }

    fn append(&mut self, at: DateTime<Utc>, kind: EventKind, bytes: usize) {
        let id = Id::after(self.ledger.last_event);
        self.ledger.last_event = Some(id);
        self.unwritten_bytes += bytes;
        let event = EventRecord { version: RECORD_VERSION, id, at, kind };
        self.unwritten.push_back((Arc::new(event), bytes));
    }

    pub fn has_unreported_drops(&self) -> bool {
        self.ledger.unreported > 0
    }

    pub fn report_drops(&mut self) {
        let kind = EventKind::Dropped { count: self.ledger.unreported };
        let bytes = cut::size(&kind);
        if self.has_unreported_drops() && (self.is_sealed() || self.has_room(Class::Dropped, bytes))
        {
            self.ledger.unreported = 0;
            self.append(Utc::now(), kind, bytes);
        }
    }

    /// Closes what is still open, and adds the last event, which no limit holds back.
    pub fn seal(&mut self, ended: Ended) {
        let exits = self.summary.cut_off_commands(ended.at).into_iter().map(|(_, exit)| exit);
        for kind in exits.chain(self.summary.withdrawals()) {
            self.record(Utc::now(), kind);
        }
        self.ledger.sealed = true;
        self.report_drops();
        let (kind, bytes) = cut::fit(EventKind::Ended { ended });
        self.append(Utc::now(), kind, bytes);
    }

    pub fn unwritten(&self) -> impl Iterator<Item = &Arc<EventRecord>> {
        self.unwritten.iter().map(|(event, _)| event)
    }

    /// Notes a change. True if the writer must be told.
    pub fn touch(&mut self) -> bool {
        !std::mem::replace(&mut self.due, true)
    }

    pub fn is_stored(&self) -> bool {
        !self.due && !self.writing
    }

    pub fn begin_write(&mut self, tenant: &str, sandbox: Id) -> Batch {
        if self.has_unreported_drops() && self.rates.admit(Class::Dropped) {
            self.report_drops();
        }
        (self.due, self.writing) = (false, true);
        let Summary { totals, lines, .. } = &self.summary;
        let (ledger, totals, lists) = (self.ledger.clone(), totals.clone(), lines.taken.clone());
        Batch {
            tenant: tenant.into(),
            sandbox,
            ended: self.is_sealed(),
            head: Head { ledger, totals, lists },
            events: self.unwritten().cloned().collect(),
            lines: lines.unwritten.iter().map(|(number, line)| (*number, line.clone())).collect(),
        }
    }

    pub fn written(&mut self, batch: &Batch) {
        self.writing = false;
        let written = self.unwritten.drain(..batch.events.len());
        self.unwritten_bytes -= written.map(|(_, bytes)| bytes).sum::<usize>();
        self.unwritten.shrink_to_fit();
        self.summary.lines.written(&batch.lines);
    }
}
