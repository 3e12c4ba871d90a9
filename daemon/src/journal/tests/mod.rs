//! `limits` drives a book on a paused clock. The others use a real database, whose pool would take
//! a paused clock's jumps for timeouts.

mod limits;
mod reading;
mod restarts;

use std::sync::Arc;

use blastwall_protocol::rest::{
    Approval, ApprovalState, BlockedProtocol, BlockedReason, Cause, EndReason, Ended, Event,
    EventKind, ExitReason, HttpRequest, Outcome, Receipt, State, Subject, Verdict,
};
use chrono::Utc;

use super::{Journal, Journals};
use crate::store::{self, EventFilter, SandboxRecord, Store};

const ALL: EventFilter = EventFilter { types: Vec::new(), after: None, limit: 100_000 };

struct Rig {
    store: Store,
    journals: Arc<Journals>,
    record: SandboxRecord,
    journal: Arc<Journal>,
    _dir: tempfile::TempDir,
}

impl Rig {
    async fn new() -> Self {
        Self::with(Journals::start).await
    }

    /// Nothing is written but by `write_due`.
    async fn without_writer() -> Self {
        Self::with(|store| Journals::without_writer(store).0).await
    }

    async fn with(journals: impl FnOnce(Store) -> Arc<Journals>) -> Self {
        let ((store, dir), mut record) = (store::tests::open().await, store::tests::sandbox());
        record.origin.as_mut().unwrap().guest.root.id = "sha256-abc".into();
        store.save_sandbox(&record, &[]).await.unwrap();
        let journals = journals(store.clone());
        let journal = journals.open(&record);
        journal.created(&record);
        Self { store, journals, record, journal, _dir: dir }
    }

    async fn store_ending(&mut self) {
        (self.record.state, self.record.ended) = (State::Ended, Some(ended()));
        self.store.save_sandbox(&self.record, &[]).await.unwrap();
    }

    /// Forgets all that is not written, as a kill does.
    async fn restart(&mut self) {
        self.journals = Journals::start(self.store.clone());
        if self.record.ended.is_none() {
            self.journal = self.journals.take_up(&self.record).await.unwrap();
        }
        self.journals.complete_ended().await.unwrap();
    }

    async fn events(&self) -> Vec<Event> {
        self.journals.read(&self.record).await.page(&ALL).await.unwrap().items
    }

    async fn receipt(&self) -> Receipt {
        self.journals.read(&self.record).await.receipt(&self.record).await.unwrap()
    }

    async fn stored(&self) -> usize {
        self.store.events(self.record.id, &ALL).await.unwrap().len()
    }
}

fn type_of(kind: &EventKind) -> String {
    serde_json::to_value(kind).unwrap()["type"].as_str().unwrap().into()
}

fn types(events: &[Event]) -> String {
    events.iter().map(|event| type_of(&event.kind)).collect::<Vec<_>>().join(" ")
}

fn verdict(outcome: Outcome) -> Verdict {
    let reason = (outcome == Outcome::Blocked).then_some(BlockedReason::NotAllowed);
    Verdict { outcome, reason, rule: None }
}

pub(super) fn lookup(host: &str) -> EventKind {
    EventKind::Lookup { host: host.into(), verdict: verdict(Outcome::Blocked) }
}

pub(super) fn connection(host: &str, outcome: Outcome) -> EventKind {
    let (host, protocol) = (host.into(), BlockedProtocol::Tls);
    EventKind::Connection { host, port: 443, protocol, verdict: verdict(outcome) }
}

fn closed(host: &str) -> EventKind {
    let host = host.into();
    EventKind::ConnectionClosed {
        host,
        port: 443,
        sent_bytes: 3,
        received_bytes: 5,
        duration_ms: 1,
    }
}

pub(super) fn http(method: &str, path: &str) -> HttpRequest {
    let (host, method, path) = ("api.example.com".into(), method.into(), path.into());
    HttpRequest { host, port: 443, method, path, acts: Vec::new() }
}

fn request(method: &str, path: &str, outcome: Outcome) -> EventKind {
    EventKind::Request { request: http(method, path), verdict: verdict(outcome) }
}

fn command(process: impl ToString, line: &str) -> EventKind {
    EventKind::Command {
        process_id: Some(process.to_string()),
        command: Some(line.into()),
        argv: None,
        user: None,
        outcome: Outcome::Allowed,
        rule: None,
    }
}

fn exited(process: impl ToString) -> EventKind {
    EventKind::CommandExited {
        process_id: process.to_string(),
        reason: ExitReason::Exited,
        exit_code: Some(7),
        signal: None,
        duration_ms: 1,
    }
}

fn approval(state: ApprovalState, subject: Subject) -> EventKind {
    let approval = Approval {
        id: "a".into(),
        sandbox_id: "s".into(),
        state,
        subject,
        rule: None,
        reason: None,
        excerpt: None,
        created_at: Utc::now(),
        expires_at: Utc::now(),
        answer: None,
    };
    EventKind::Approval { approval: approval.into() }
}

fn held(state: ApprovalState) -> EventKind {
    approval(state, Subject::Request(http("DELETE", "/volumes/1")))
}

fn ended() -> Ended {
    Ended { reason: EndReason::Destroyed, cause: Cause::User, at: Utc::now(), detail: None }
}
