//! Starts a process and follows it to its exit: its output, its time limit and its ending.
//!
//! The exit is published only after every byte that the process wrote, and does not wait for
//! descendants that still hold its pipes.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blastwall_protocol::guest::{Ending, Exit, Spawn};
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::process::WaitStatus;
use tokio::io::Interest;
use tokio::sync::{oneshot, watch};

use super::cgroup::{Cgroup, Workload};
use super::command::{Command, not_started};
use super::input::Input;
use super::reaper::Reaper;
use super::stdio::{Endpoint, Stdio};
use super::{Controls, Process};
use crate::account::Account;
use crate::confine::{Rules, Subject};
use crate::failure::from_io;
use crate::sys::{self, Launch};

const READ_BYTES: usize = 64 * 1024;

/// More than the kernel buffers for a terminal, which cannot say how much it holds.
const TERMINAL_BACKLOG_BYTES: usize = 256 * 1024;

struct Supervisor {
    process: Arc<Process>,
    cgroup: Arc<Cgroup>,
    /// Each is dropped if it can no longer be read.
    sources: [Option<Endpoint>; 2],
    on_terminal: bool,
    started: Instant,
    timeout: Option<Duration>,
    kill_leftovers: bool,
}

pub fn start(
    spawn: &Spawn,
    rules: Option<Rules>,
    workload: &Arc<Workload>,
    reaper: &Reaper,
) -> Result<Arc<Process>, Ending> {
    let failed = |doing, error| not_started(from_io(doing, &error));
    let account = Account::lookup(&spawn.user).map_err(not_started)?;
    let command = Command::new(spawn, &account)?;
    let confinement = rules.map(|rules| rules.prepare(Subject::Command));
    let (confinement, lease) = confinement.transpose().map_err(not_started)?.unzip();
    let null = confinement.as_ref().map(|confinement| &confinement.null);
    let stdio =
        Stdio::open(spawn, account.uid, null).map_err(|error| failed("open stdio", error))?;
    let cgroup = workload.take().map_err(|error| failed("make a cgroup", error))?;
    let started = Instant::now();
    let spawned = sys::spawn(&Launch {
        candidates: &command.candidates,
        arguments: &command.arguments,
        environment: &command.environment,
        cwd: &command.cwd,
        uid: account.uid,
        gid: account.gid,
        groups: &account.groups,
        stdio: stdio.child.descriptors(),
        terminal: stdio.terminal.is_some(),
        cgroup: cgroup.directory(),
        walls: confinement.as_ref().map(|confinement| &confinement.walls),
    });
    let give_back = workload.clone().give_back(cgroup.clone());
    let pid = match spawned {
        Ok(pid) => pid,
        Err(error) => {
            tokio::spawn(give_back);
            let view = confinement.as_ref().map(|confinement| &confinement.view);
            let hidden = view.and_then(|view| command.explain_hidden(error.step, view));
            return Err(hidden.unwrap_or_else(|| command.explain(error)));
        }
    };
    let input = stdio.input.map(|sink| Input::open(sink, stdio.terminal.is_some()));
    let process = Arc::new(Process {
        pid: Some(pid),
        progress: watch::Sender::default(),
        controls: Mutex::new(Some(Controls { cgroup: cgroup.clone(), terminal: stdio.terminal })),
        input: Mutex::new(input.unwrap_or_default()),
    });
    let supervisor = Supervisor {
        process: process.clone(),
        cgroup,
        sources: stdio.output,
        on_terminal: spawn.terminal.is_some(),
        started,
        timeout: spawn.timeout_ms.map(Duration::from_millis),
        kill_leftovers: spawn.kill_leftovers,
    };
    let exit = reaper.exit_of(pid);
    // Held until the exit, so that a process which closes its terminal can open it again, and the
    // end of its pipes does not wake the agent just before the exit does.
    let outputs = stdio.child.into_outputs();
    tokio::spawn(async move {
        supervisor.run(exit).await;
        // Lets the exit be sent first.
        tokio::task::yield_now().await;
        drop(outputs);
        // No confined process can leave its cgroup, so after this none is left.
        give_back.await;
        drop(lease);
    });
    Ok(process)
}

impl Supervisor {
    async fn run(mut self, mut exit: oneshot::Receiver<WaitStatus>) {
        let [stdout, stderr] = &mut self.sources;
        let process = &self.process;
        let status = tokio::select! {
            biased;
            status = &mut exit => status.ok(),
            () = expiry(self.timeout) => None,
            () = async {
                tokio::join!(collect(process, 0, stdout), collect(process, 1, stderr));
                pending().await
            } => None,
        };
        let ending = match status {
            Some(status) => self.ending(status),
            None => self.kill_tree(exit).await,
        };
        if self.kill_leftovers
            && let Err(error) = self.cgroup.clear().await
        {
            crate::log(format_args!("cannot kill what a process left running: {error}"));
        }
        self.process.controls.lock().take();
        self.process.input.lock().abandon();
        for (index, source) in std::mem::take(&mut self.sources).into_iter().enumerate() {
            if let Some(source) = source {
                self.collect_last(index, &source);
                tokio::spawn(discard(source));
            }
        }
        let exit = Exit { ending, duration_ms: self.started.elapsed().as_millis() as u64 };
        self.process.progress.send_modify(|progress| progress.exit = Some(exit));
    }

    fn ending(&self, status: WaitStatus) -> Ending {
        match status.exit_status() {
            Some(0) => Ending::Exited { code: 0 },
            _ if self.cgroup.ran_out_of_memory() => Ending::OutOfMemory,
            Some(code) => Ending::Exited { code },
            None => Ending::Signaled { signal: status.terminating_signal().unwrap_or_default() },
        }
    }

    async fn kill_tree(&self, exit: oneshot::Receiver<WaitStatus>) -> Ending {
        if let Err(failure) = self.process.signal(libc::SIGKILL) {
            crate::log(format_args!("cannot enforce a time limit: {failure}"));
        }
        let _ = tokio::join!(exit, self.cgroup.emptied());
        Ending::Timeout
    }

    /// Takes what is buffered now and no more, since a descendant may write without end.
    fn collect_last(&self, index: usize, source: &Endpoint) {
        let mut left = match self.on_terminal {
            true => TERMINAL_BACKLOG_BYTES,
            false => rustix::io::ioctl_fionread(source).unwrap_or(0) as usize,
        };
        while left > 0 {
            let mut chunk = Vec::with_capacity(left.min(READ_BYTES));
            let Ok(count @ 1..) = read(source.get_ref(), &mut chunk) else { return };
            self.process.progress.send_modify(|progress| progress.output[index].push(&chunk));
            left = left.saturating_sub(count);
        }
    }
}

async fn expiry(timeout: Option<Duration>) {
    match timeout {
        Some(timeout) => tokio::time::sleep(timeout).await,
        None => pending().await,
    }
}

/// Moves one stream into its backlog while that has room. Cancelling it loses nothing.
async fn collect(process: &Process, index: usize, source: &mut Option<Endpoint>) {
    let mut progress = process.progress.subscribe();
    while let Some(endpoint) = source {
        let _ = progress.wait_for(|progress| progress.output[index].room() >= READ_BYTES).await;
        match next_chunk(endpoint).await {
            Some(chunk) => {
                process.progress.send_modify(|progress| progress.output[index].push(&chunk));
            }
            None => *source = None,
        }
    }
}

/// Keeps reading for descendants, which a closed or full pipe would kill or block.
async fn discard(source: Endpoint) {
    while next_chunk(&source).await.is_some() {
        tokio::task::yield_now().await;
    }
}

async fn next_chunk(source: &Endpoint) -> Option<Vec<u8>> {
    loop {
        let mut woken = source.ready(Interest::READABLE).await.ok()?;
        let hung_up = woken.ready().is_read_closed();
        let mut chunk = Vec::with_capacity(READ_BYTES);
        match woken.try_io(|source| read(source.get_ref(), &mut chunk)) {
            Ok(Ok(1..)) => return Some(chunk),
            // A hang-up stays reported, so waiting again would spin.
            Err(_would_block) if !hung_up => {}
            _ => return None,
        }
    }
}

fn read(source: &OwnedFd, chunk: &mut Vec<u8>) -> io::Result<usize> {
    Ok(rustix::io::read(source, spare_capacity(chunk))?)
}
