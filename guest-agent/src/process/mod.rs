//! The processes that the host has started.
//!
//! A process lives here, whatever happens to channels, until the host releases it. It runs in a
//! cgroup of its own, and one task, in `supervise`, follows it from its start to its exit.

mod attach;
mod cgroup;
mod command;
mod input;
mod output;
mod reaper;
mod stdio;
mod supervise;
mod thrashing;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::guest::{Exit, Failure, FailureKind, ProcessSummary, Spawn, TerminalSize};
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::sync::watch;

pub use attach::attach;
pub use input::feed;

use self::cgroup::{Cgroup, Workload};
use self::input::Input;
use self::output::Backlog;
use self::reaper::Reaper;
use self::stdio::Endpoint;
use crate::confine::Rules;
use crate::failure::{self, from_io};

const MAX_UNRELEASED: usize = 512;
const MAX_SIGNAL: i32 = 64;

pub struct Processes {
    table: Mutex<BTreeMap<String, Arc<Process>>>,
    workload: Arc<Workload>,
    reaper: Arc<Reaper>,
}

pub struct Process {
    /// Absent if it failed to start.
    pid: Option<Pid>,
    progress: watch::Sender<Progress>,
    /// Present until it exits.
    controls: Mutex<Option<Controls>>,
    input: Mutex<Input>,
}

#[derive(Default)]
struct Progress {
    /// Standard output, then standard error. Nothing is added once `exit` is set.
    output: [Backlog; 2],
    exit: Option<Exit>,
    /// Counts attachments. Only the latest is served.
    attachment: u64,
}

struct Controls {
    cgroup: Arc<Cgroup>,
    terminal: Option<Endpoint>,
}

impl Processes {
    /// Call it before any thread is started.
    pub fn new() -> anyhow::Result<Self> {
        let reaper = Reaper::start().context("watch for exits")?;
        let workload = Workload::create().context("make the workload's cgroup")?;
        if let Err(error) = thrashing::guard(&workload) {
            crate::log(format_args!("cannot watch memory pressure: {error}"));
        }
        Ok(Self { table: Mutex::default(), workload: Arc::new(workload), reaper })
    }

    /// Does nothing if the id is known. A program that cannot start is a process that has exited.
    pub fn spawn(&self, spawn: &Spawn, rules: Option<Rules>) -> Result<(), Failure> {
        let mut table = self.table.lock();
        if table.contains_key(&spawn.id) {
            return Ok(());
        }
        if table.len() >= MAX_UNRELEASED {
            let message = format!("the sandbox already has {MAX_UNRELEASED} processes; end some");
            return Err(failure::new(FailureKind::NoSpace, message));
        }
        let process =
            supervise::start(spawn, rules, &self.workload, &self.reaper).unwrap_or_else(|ending| {
                let exit = Some(Exit { ending, duration_ms: 0 });
                Arc::new(Process {
                    pid: None,
                    progress: watch::Sender::new(Progress { exit, ..Progress::default() }),
                    controls: Mutex::default(),
                    input: Mutex::default(),
                })
            });
        table.insert(spawn.id.clone(), process);
        Ok(())
    }

    pub fn find(&self, id: &str) -> Result<Arc<Process>, Failure> {
        let missing = || failure::new(FailureKind::NotFound, format!("there is no process `{id}`"));
        self.table.lock().get(id).cloned().ok_or_else(missing)
    }

    pub fn list(&self) -> Vec<ProcessSummary> {
        let table = self.table.lock();
        let summary = |(id, process): (&String, &Arc<Process>)| ProcessSummary {
            id: id.clone(),
            pid: process.pid(),
        };
        table.iter().map(summary).collect()
    }

    /// Takes the host's place: acknowledges all output, and releases the process at its exit.
    pub async fn disown(&self, id: &str, process: &Process) {
        let mut progress = process.progress.subscribe();
        loop {
            let mut exited = false;
            process.progress.send_modify(|progress| {
                for backlog in &mut progress.output {
                    backlog.acknowledge(u64::MAX);
                }
                exited = progress.exit.is_some();
            });
            progress.mark_unchanged();
            if exited || progress.changed().await.is_err() {
                return self.release(id);
            }
        }
    }

    fn release(&self, id: &str) {
        self.table.lock().remove(id);
    }
}

impl Process {
    fn pid(&self) -> Option<u32> {
        self.pid.map(|pid| pid.as_raw_pid().cast_unsigned())
    }

    pub fn signal(&self, signal: i32) -> Result<(), Failure> {
        if !(0..=MAX_SIGNAL).contains(&signal) {
            let message = format!("{signal} is not a signal");
            return Err(failure::new(FailureKind::InvalidInput, message));
        }
        let controls = self.controls.lock();
        let (controls, pid) = controls.as_ref().zip(self.pid).ok_or_else(exited)?;
        controls.cgroup.signal(pid, signal).map_err(|error| from_io("send the signal", &error))
    }

    pub fn resize(&self, size: TerminalSize) -> Result<(), Failure> {
        let controls = self.controls.lock();
        let Some(terminal) = &controls.as_ref().ok_or_else(exited)?.terminal else {
            return Err(failure::new(FailureKind::InvalidInput, "the process has no terminal"));
        };
        stdio::resize(terminal, size).map_err(|error| from_io("resize the terminal", &error))
    }
}

fn exited() -> Failure {
    failure::new(FailureKind::Closed, "the process has exited")
}
