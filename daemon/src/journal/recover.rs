//! Takes up the last daemon's journals. If it was killed, their last moment is missing, and is
//! made up from the records of sandboxes and processes, which are stored before they take effect.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use chrono::Utc;

use super::book::Book;
use super::{Journal, Journals};
use crate::store::SandboxRecord;

impl Journals {
    /// While the result is held, `open` gives it.
    pub async fn take_up(self: &Arc<Self>, record: &SandboxRecord) -> Result<Arc<Journal>> {
        let head = self.store.journal_head(record.id).await?.unwrap_or_default();
        let book = Book::restore(head, self.store.summary_lines(record.id).await?);
        let (is_empty, dropped_commands) =
            (book.ledger.last_event.is_none(), book.ledger.dropped_commands);
        let journal = self.open_with(record, book);
        if is_empty {
            journal.created(record);
        }
        let mut running = HashSet::new();
        for process in self.store.processes_without_exit_event(record.id).await? {
            let id = process.id.to_string();
            if !dropped_commands && !journal.book.lock().summary.totals.running.contains_key(&id) {
                journal.found_running(&process);
            }
            if let Some(exit) = &process.exit {
                journal.exited(process.id, exit);
            } else if process.generation == record.generation {
                running.insert(id);
            }
        }
        let gone = journal.book.lock().summary.cut_off_commands(Utc::now());
        for (_, exit) in gone.into_iter().filter(|(id, _)| !running.contains(id)) {
            journal.record(exit);
        }
        Ok(journal)
    }

    /// Gives their last event to the sandboxes that ended just before the last daemon did.
    pub async fn complete_ended(self: &Arc<Self>) -> Result<()> {
        for record in self.store.sandboxes_with_open_journals().await? {
            if let Some(ended) = record.ended.clone() {
                self.take_up(&record).await?.end(ended);
            }
        }
        Ok(())
    }
}
