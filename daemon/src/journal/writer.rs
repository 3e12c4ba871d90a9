//! The journals of this host, and the one task that writes them. With nothing to write it sets no timer.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::task::TaskTracker;

use super::Journal;
use super::book::{Batch, Book};
use crate::audit::Audit;
use crate::id::Id;
use crate::machine::back_off;
use crate::store::{SandboxRecord, Store};

/// How long a change waits for others to share its transaction, and so what a kill can lose.
const GATHERING: Duration = Duration::from_millis(200);
/// Requests write between two transactions. One sandbox's batch is never split.
const ROWS_PER_TRANSACTION: usize = 256;

type Flush = oneshot::Sender<()>;

pub struct Journals {
    pub(super) store: Store,
    pub(super) audit: OnceLock<Arc<Audit>>,
    /// Those that wait to record their last event.
    pub(super) endings: TaskTracker,
    /// One that is not here is stored in full.
    open: Mutex<HashMap<Id, Weak<Journal>>>,
    due: Mutex<Vec<Arc<Journal>>>,
    wake: Notify,
    flushes: mpsc::Sender<Flush>,
}

impl Journals {
    pub fn start_audited(store: Store, audit: Arc<Audit>) -> Arc<Self> {
        let this = Self::start(store);
        this.audit.set(audit).ok();
        this
    }

    pub(super) fn start(store: Store) -> Arc<Self> {
        let (this, flushes) = Self::without_writer(store);
        tokio::spawn(this.clone().write_for_ever(flushes));
        this
    }

    pub(super) fn without_writer(store: Store) -> (Arc<Self>, mpsc::Receiver<Flush>) {
        let (flushes, queue) = mpsc::channel(64);
        let (audit, open, due, wake) = Default::default();
        (
            Arc::new(Self { store, audit, endings: TaskTracker::new(), open, due, wake, flushes }),
            queue,
        )
    }

    /// The journal that was taken up for this sandbox, or else a new one.
    pub fn open(self: &Arc<Self>, record: &SandboxRecord) -> Arc<Journal> {
        self.find(record.id).unwrap_or_else(|| self.open_with(record, Book::default()))
    }

    pub(super) fn open_with(self: &Arc<Self>, record: &SandboxRecord, book: Book) -> Arc<Journal> {
        let journal = Arc::new_cyclic(|this| Journal {
            sandbox: record.id,
            tenant: record.tenant.clone(),
            journals: self.clone(),
            this: this.clone(),
            book: Mutex::new(book),
            changes: watch::Sender::new(()),
            detector: Mutex::default(),
            alarm: OnceLock::new(),
        });
        self.open.lock().insert(record.id, Arc::downgrade(&journal));
        journal
    }

    pub(super) fn find(&self, sandbox: Id) -> Option<Arc<Journal>> {
        self.open.lock().get(&sandbox).and_then(Weak::upgrade)
    }

    pub(super) fn forget(&self, sandbox: Id) {
        let mut open = self.open.lock();
        if open.get(&sandbox).is_some_and(|journal| journal.strong_count() == 0) {
            open.remove(&sandbox);
        }
    }

    pub(super) fn enqueue(&self, journal: Arc<Journal>) {
        self.due.lock().push(journal);
        self.wake.notify_one();
    }

    /// Returns when all that was recorded before has been written, or has failed to be.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.flushes.send(done).await.ok();
        flushed.await.ok();
    }

    pub async fn shut_down(&self) {
        self.endings.close();
        self.endings.wait().await;
        self.flush().await;
    }

    async fn write_for_ever(self: Arc<Self>, mut flushes: mpsc::Receiver<Flush>) {
        let mut pause = Duration::ZERO;
        loop {
            let gathered = async {
                self.wake.notified().await;
                tokio::time::sleep(GATHERING + pause).await;
            };
            let mut waiting = Vec::new();
            tokio::select! {
                () = gathered => {}
                _ = flushes.recv_many(&mut waiting, usize::MAX) => {}
            }
            pause = match self.write_due().await {
                Ok(()) => Duration::ZERO,
                Err(error) => {
                    tracing::warn!("cannot store events yet: {error:#}");
                    back_off(pause).min(Duration::from_secs(5))
                }
            };
            drop(waiting);
        }
    }

    pub(super) async fn write_due(&self) -> anyhow::Result<()> {
        let mut due = std::mem::take(&mut *self.due.lock()).into_iter();
        let mut outcome = Ok(());
        while due.len() > 0 {
            let (mut journals, mut batches, mut rows) = (Vec::new(), Vec::<Batch>::new(), 0);
            while rows < ROWS_PER_TRANSACTION
                && let Some(journal) = due.next()
            {
                let batch = journal.book.lock().begin_write(&journal.tenant, journal.sandbox);
                // It may have added a `Dropped` event.
                journal.changes.send_replace(());
                rows += 1 + batch.events.len() + batch.lines.len();
                journals.push(journal);
                batches.push(batch);
            }
            // The audit log goes first: what a restart finds missing here, it tells both again.
            if let Some(audit) = self.audit.get() {
                audit.flush().await;
            }
            let saved = self.store.save_journals(&batches).await;
            for (journal, batch) in journals.into_iter().zip(&batches) {
                if saved.is_ok() {
                    journal.book.lock().written(batch);
                } else if journal.book.lock().touch() {
                    self.enqueue(journal.clone());
                }
            }
            outcome = outcome.and(saved);
        }
        outcome
    }
}
