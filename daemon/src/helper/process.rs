//! A VMM's process, identified so that a reused pid is never taken for it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use crate::host::proc_field;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    start_ticks: u64,
    boot_id: String,
}

impl Process {
    pub fn of(pid: i32) -> anyhow::Result<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).context("the VMM has exited")?;
        // The name, in brackets, may hold anything. The start time is the 20th field after it.
        let start = stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(19));
        let start_ticks = start.context("no start time in /proc")?.parse()?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        Ok(Self { pid, start_ticks, boot_id })
    }

    /// Its pidfd, or `None` if it is gone.
    pub fn find(&self) -> anyhow::Result<Option<OwnedFd>> {
        // The last of these is for a pid that has since gone to a thread.
        let gone = [libc::ESRCH, libc::ENOENT, libc::EINVAL].map(Some);
        match pidfd(self.pid).and_then(|pidfd| Ok((Self::of(self.pid)? == *self).then_some(pidfd)))
        {
            Err(error)
                if gone.contains(&error.downcast_ref().and_then(io::Error::raw_os_error)) =>
            {
                Ok(None)
            }
            found => found,
        }
    }

    pub fn open(&self) -> anyhow::Result<OwnedFd> {
        self.find()?.context("the VMM has exited")
    }

    pub fn open_memory(&self) -> anyhow::Result<Vec<OwnedFd>> {
        let open = |name| File::open(format!("/proc/{}/{name}", self.pid)).map(OwnedFd::from);
        let files = ["maps", "pagemap", "mem"].into_iter().map(open).collect::<Result<_, _>>()?;
        // Checked after opening by pid, to prove that what was opened belongs to this process.
        self.open().map(|_| files)
    }
}

fn pidfd(pid: i32) -> anyhow::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.max(0)).context("not a process id")?;
    Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from)?)
}

pub fn exits_within(pidfd: BorrowedFd<'_>, time: Duration) -> anyhow::Result<bool> {
    let (mut fds, time) = ([PollFd::new(&pidfd, PollFlags::IN)], Timespec::try_from(time)?);
    Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&time)))? > 0)
}

pub fn kill(pidfd: BorrowedFd<'_>) -> anyhow::Result<()> {
    // Both calls may fail harmlessly: it may have exited, and an adopted one is not our child.
    rustix::process::pidfd_send_signal(pidfd, Signal::KILL).ok();
    ensure!(exits_within(pidfd, Duration::from_secs(60))?, "the VMM survives SIGKILL");
    rustix::process::waitid(WaitId::PidFd(pidfd), WaitIdOptions::EXITED).ok();
    Ok(())
}

pub fn kill_all_of_user(uid: u32) -> anyhow::Result<()> {
    let owned = |pid: i32| {
        let uids = proc_field(&format!("/proc/{pid}/status"), "Uid").unwrap_or_default();
        uids.split_whitespace().next() == Some(&uid.to_string())
    };
    for entry in fs::read_dir("/proc")?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(pidfd) = pidfd(pid)
            && owned(pid)
        {
            kill(pidfd.as_fd())?;
        }
    }
    Ok(())
}
