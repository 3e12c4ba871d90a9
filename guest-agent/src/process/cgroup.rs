//! One cgroup per process, under a workload cgroup whose limits leave the agent room.
//!
//! The agent stays in the root cgroup. As PID 1 it is never chosen by the out-of-memory killer, so
//! it has no protection that a child could inherit.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::io::Interest;

use crate::sys;
use crate::usage::{self, CGROUP_ROOT, counter};

const CONTROLLERS: &str = "+cpu +memory +pids";

#[derive(Debug, PartialEq)]
pub struct Limits {
    pub memory: u64,
    tasks_per_process: u64,
}

impl Limits {
    fn for_memory(available: u64) -> Self {
        let reserve = ((16 << 20) + available / 64).min(available / 2);
        let memory = available - reserve;
        // A fork bomb should run out of tasks before it runs the guest out of memory.
        Self { memory, tasks_per_process: (memory / (512 << 10)).clamp(128, 8192) }
    }

    /// Three processes can be at their limit, and another still starts.
    fn tasks(&self) -> u64 {
        3 * self.tasks_per_process + 64
    }
}

pub struct Workload {
    pub path: PathBuf,
    pub limits: Limits,
    made: AtomicU64,
    /// An empty cgroup kept for the next process, since making one costs more than a short command.
    spare: Mutex<Option<Arc<Cgroup>>>,
}

pub struct Cgroup {
    path: PathBuf,
    directory: File,
    events: File,
    memory_events: File,
    /// Some kernels kill whatever is later cloned into a cgroup that was once killed.
    killed: AtomicBool,
}

impl Workload {
    pub fn create() -> io::Result<Self> {
        let limits = Limits::for_memory(usage::memory()?.available);
        let path = Path::new(CGROUP_ROOT).join("workload");
        fs::write(Path::new(CGROUP_ROOT).join("cgroup.subtree_control"), CONTROLLERS)?;
        stop_tracking_pressure(Path::new(CGROUP_ROOT));
        fs::create_dir(&path)?;
        fs::write(path.join("cgroup.subtree_control"), CONTROLLERS)?;
        fs::write(path.join("memory.max"), limits.memory.to_string())?;
        fs::write(path.join("pids.max"), limits.tasks().to_string())?;
        fs::write("/proc/sys/kernel/threads-max", (2 * limits.tasks() + 1024).to_string())?;
        let workload = Self { path, limits, made: AtomicU64::new(0), spare: Mutex::default() };
        *workload.spare.lock() = Some(workload.make()?);
        Ok(workload)
    }

    pub fn take(&self) -> io::Result<Arc<Cgroup>> {
        self.spare.lock().take().map_or_else(|| self.make(), Ok)
    }

    /// Waits for the last descendant to exit, then keeps the cgroup as the spare or removes it.
    pub async fn give_back(self: Arc<Self>, cgroup: Arc<Cgroup>) {
        let reusable = cgroup.emptied().await.is_ok()
            && !cgroup.killed.load(Relaxed)
            && !cgroup.ran_out_of_memory();
        match &mut *self.spare.lock() {
            spare @ None if reusable => *spare = Some(cgroup),
            _ => subtree(&cgroup.path).iter().rev().for_each(|path| drop(fs::remove_dir(path))),
        }
    }

    fn make(&self) -> io::Result<Arc<Cgroup>> {
        let path = self.path.join(self.made.fetch_add(1, Relaxed).to_string());
        fs::create_dir(&path)?;
        fs::write(path.join("pids.max"), self.limits.tasks_per_process.to_string())?;
        stop_tracking_pressure(&path);
        Ok(Arc::new(Cgroup {
            directory: File::open(&path)?,
            events: File::open(path.join("cgroup.events"))?,
            memory_events: File::open(path.join("memory.events"))?,
            killed: AtomicBool::new(false),
            path,
        }))
    }
}

impl Cgroup {
    pub fn directory(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }

    /// Signals each member once, and `leader` even if it has moved itself elsewhere.
    pub fn signal(&self, leader: Pid, signal: i32) -> io::Result<()> {
        if signal == libc::SIGKILL {
            self.killed.store(true, Relaxed);
            let _ = sys::kill(leader, signal);
            return fs::write(self.path.join("cgroup.kill"), "1");
        }
        let mut members = vec![leader];
        for path in subtree(&self.path) {
            let listed = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
            let pids = listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?));
            members.extend(pids.filter(|&pid| pid != leader));
        }
        for member in members {
            // It fails only for a member that has exited since.
            let _ = sys::kill(member, signal);
        }
        Ok(())
    }

    /// Kills all members, and waits for them. An empty cgroup is left fit for reuse.
    pub async fn clear(&self) -> io::Result<()> {
        if read_counter(&self.events, "populated")? > 0 {
            self.killed.store(true, Relaxed);
            fs::write(self.path.join("cgroup.kill"), "1")?;
        }
        self.emptied().await
    }

    pub fn ran_out_of_memory(&self) -> bool {
        read_counter(&self.memory_events, "oom_kill").is_ok_and(|kills| kills > 0)
    }

    pub async fn emptied(&self) -> io::Result<()> {
        if read_counter(&self.events, "populated")? == 0 {
            return Ok(());
        }
        let changes = sys::register(self.events.try_clone()?, Interest::PRIORITY)?;
        while read_counter(&self.events, "populated")? > 0 {
            changes.ready(Interest::PRIORITY).await?.clear_ready();
        }
        Ok(())
    }
}

/// Only the workload's is read. Any other costs time at each switch of tasks, and the root's timer
/// wakes work that sets it again, so that an idle guest never rests.
fn stop_tracking_pressure(cgroup: &Path) {
    // A kernel without this file only does more work.
    let _ = fs::write(cgroup.join("cgroup.pressure"), "0");
}

fn read_counter(file: &File, key: &str) -> io::Result<u64> {
    let mut table = [0; 256];
    let length = file.read_at(&mut table, 0)?;
    Ok(counter(&String::from_utf8_lossy(&table[..length]), key))
}

/// A cgroup and those that a root workload made inside it, parents first.
fn subtree(top: &Path) -> Vec<PathBuf> {
    let mut paths = vec![top.to_owned()];
    let mut visited = 0;
    while let Some(parent) = paths.get(visited) {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        paths.extend(children.map(|entry| entry.path()));
        visited += 1;
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_leaves_the_agent_memory_and_pids() {
        for mebibytes in [24, 200, 4096, 262_144] {
            let available: u64 = mebibytes << 20;
            let limits = Limits::for_memory(available);
            assert!((available / 2..=available - (12 << 20)).contains(&limits.memory));
            assert!(limits.tasks() < 32_768 - 4096, "the kernel's default pid_max");
        }
    }
}
