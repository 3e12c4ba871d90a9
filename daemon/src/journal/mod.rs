//! What happened in each sandbox: its events, and the running summary behind its receipt.
//!
//! Recording changes memory alone. One task writes all journals, in batches, and a reader is given
//! what is stored together with what is not yet. So nobody waits for the disk, even a full one.

mod audited;
mod book;
mod budget;
mod cut;
mod detect;
mod hosts;
mod lines;
mod meter;
mod read;
mod recover;
mod summary;
#[cfg(test)]
mod tests;
mod writer;

pub use read::Reading;
pub use writer::Journals;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use blastwall_protocol::rest::{Ended, EventKind, Exit, Outcome, Peaks, ViolationKind};
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::book::Book;
use self::detect::Detector;
use crate::id::Id;
use crate::store::{ProcessRecord, SandboxRecord};

/// How long the last event waits for the connections and approvals that an ending cuts off.
const SETTLING: Duration = Duration::from_secs(1);

type Alarm = Box<dyn Fn(ViolationKind, String) + Send + Sync>;

pub struct Journal {
    sandbox: Id,
    tenant: String,
    journals: Arc<Journals>,
    this: Weak<Journal>,
    book: Mutex<Book>,
    changes: watch::Sender<()>,
    detector: Mutex<Detector>,
    alarm: OnceLock<Alarm>,
}

impl Journal {
    /// Never waits. After the sandbox's last event it does nothing.
    pub fn record(&self, kind: EventKind) {
        let raised = self.detector.lock().observe(&kind);
        self.record_at(Utc::now(), kind);
        for (kind, detail) in raised {
            self.raise(kind, detail);
        }
    }

    fn record_at(&self, at: DateTime<Utc>, kind: EventKind) {
        self.change(|book| {
            if book.summary.is_news(&kind) {
                self.audit(&kind);
            }
            book.record(at, kind);
        });
    }

    /// The first event. The sandbox's record must be stored by now.
    pub fn created(&self, record: &SandboxRecord) {
        self.runs_image_of(record);
        let (template, snapshot_id) = (record.template.clone(), record.snapshot_id.map(Into::into));
        self.record_at(record.created_at, EventKind::Created { template, snapshot_id });
    }

    pub fn runs_image_of(&self, record: &SandboxRecord) {
        let digest = record.origin.as_ref().and_then(|origin| origin.guest.root.digest());
        self.change(|book| book.summary.totals.image_digest = digest);
    }

    /// For a process that is known only by its record, such as one that came with a clone.
    pub fn found_running(&self, process: &ProcessRecord) {
        self.record(EventKind::Command {
            process_id: Some(process.id.into()),
            command: process.command.clone(),
            argv: process.argv.clone(),
            user: Some(process.user.clone()),
            outcome: Outcome::Allowed,
            rule: None,
        });
    }

    /// Counts once, and only after the process's `Command`.
    pub fn exited(&self, process: Id, exit: &Exit) {
        let &Exit { reason, exit_code, signal, duration_ms, .. } = exit;
        let process_id = process.into();
        self.record(EventKind::CommandExited {
            process_id,
            reason,
            exit_code,
            signal,
            duration_ms,
        });
    }

    /// Takes what one of the sandbox's machines has used so far.
    pub fn measured(&self, machine: Id, used: Peaks) {
        self.change(|book| book.summary.totals.meter.take(machine, used));
    }

    /// `alarm` is called once for each episode of a violation, and must not wait.
    pub fn on_violation(&self, alarm: impl Fn(ViolationKind, String) + Send + Sync + 'static) {
        self.alarm.set(Box::new(alarm)).ok();
    }

    /// Reports a sign of a violation that no event shows.
    pub fn suspect(&self, kind: ViolationKind, detail: String) {
        if self.begins_episode(kind) {
            self.raise(kind, detail);
        }
    }

    /// Counts a sign of this kind, and says whether it is the first of its episode.
    pub fn begins_episode(&self, kind: ViolationKind) -> bool {
        self.detector.lock().begins_episode(kind)
    }

    fn raise(&self, kind: ViolationKind, detail: String) {
        if let Some(alarm) = self.alarm.get() {
            alarm(kind, detail);
        }
    }

    /// Records the last event, as soon as what the ending has cut off has been reported.
    pub fn end(self: &Arc<Self>, ended: Ended) {
        if self.book.lock().summary.is_settled() {
            return self.seal(ended);
        }
        let this = self.clone();
        self.journals.endings.spawn(async move {
            this.wait_until(SETTLING, |book| book.summary.is_settled()).await;
            this.seal(ended);
        });
    }

    fn seal(&self, ended: Ended) {
        self.change(|book| {
            self.audit(&EventKind::Ended { ended: ended.clone() });
            book.seal(ended);
        });
    }

    async fn wait_until(&self, patience: Duration, done: impl Fn(&Book) -> bool) {
        let mut changes = self.changes.subscribe();
        let reached = async {
            while !done(&self.book.lock()) {
                changes.changed().await.ok();
            }
        };
        tokio::time::timeout(patience, reached).await.ok();
    }

    fn change(&self, change: impl FnOnce(&mut Book)) {
        let newly_due = {
            let mut book = self.book.lock();
            if book.is_sealed() {
                return;
            }
            change(&mut book);
            book.touch()
        };
        if newly_due && let Some(this) = self.this.upgrade() {
            self.journals.enqueue(this);
        }
        self.changes.send_replace(());
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.journals.forget(self.sandbox);
    }
}
