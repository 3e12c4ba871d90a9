//! Processes in a guest, and their output, of which the host holds the copy of record.
//!
//! A process lives in the agent, apart from any client. One task, its pump, copies its output to
//! the log and only then acknowledges it. Clients read the log, so they neither wake a paused
//! sandbox nor need it to exist.

mod buffered;
mod control;
mod log;
mod pump;
mod reader;
mod retention;
mod start;
mod table;

pub use reader::Reader;
pub use table::Table;
pub(super) use table::{flush, inherit, take_up};

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use blastwall_protocol::rest::{Exit, ExitReason};
use chrono::Utc;
use tokio::sync::{Notify, watch};

use self::log::Log;
use crate::store::ProcessRecord;

pub struct Process {
    state: watch::Sender<State>,
    /// Signalled when a reader has moved on or left.
    read: Notify,
}

struct State {
    record: ProcessRecord,
    logs: [Log; 2],
    /// Where each attached reader is. Nothing that one has yet to read is deleted.
    readers: HashMap<u64, [u64; 2]>,
    next_reader: u64,
}

impl Process {
    /// A process that has written nothing yet.
    fn new(record: ProcessRecord, sandbox_dir: &Path) -> Arc<Self> {
        let dir = log::directory(sandbox_dir, record.id);
        Self::with(record, ["stdout", "stderr"].map(|name| Log::empty(&dir, name)))
    }

    fn load(mut record: ProcessRecord, sandbox_dir: &Path) -> io::Result<Arc<Self>> {
        let dir = log::directory(sandbox_dir, record.id);
        let logs = [Log::open(&dir, "stdout")?, Log::open(&dir, "stderr")?];
        // A finished process's record can be ahead of logs that a power failure cut short.
        if record.exit.is_none() {
            record.output_bytes = logs.each_ref().map(Log::end);
        }
        Ok(Self::with(record, logs))
    }

    fn with(record: ProcessRecord, logs: [Log; 2]) -> Arc<Self> {
        let state = State { record, logs, readers: HashMap::new(), next_reader: 0 };
        Arc::new(Self { state: watch::Sender::new(state), read: Notify::new() })
    }

    pub fn record(&self) -> ProcessRecord {
        self.state.borrow().record.clone()
    }

    /// What its logs take on the disk.
    fn held_bytes(&self) -> u64 {
        self.state.borrow().logs.iter().map(Log::held_bytes).sum()
    }

    fn change(&self, change: impl FnOnce(&mut ProcessRecord)) {
        self.state.send_modify(|state| change(&mut state.record));
    }

    /// Waits until the process has a pid or an exit.
    async fn started(&self) {
        let has_started = |state: &State| state.record.pid.is_some() || state.record.exit.is_some();
        self.state.subscribe().wait_for(has_started).await.ok();
    }
}

/// The exit of a process whose guest is gone.
fn cut_off(record: &ProcessRecord, why: String) -> Exit {
    let duration_ms = (Utc::now() - record.started_at).num_milliseconds().max(0) as u64;
    Exit {
        reason: ExitReason::SandboxEnded,
        exit_code: None,
        signal: None,
        error: Some(why),
        duration_ms,
        blocked: Vec::new(),
    }
}
