//! What the host's kernel has counted for a VMM. No guest can falsify it.

use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};

use super::process::Process;
use crate::host::proc_field;
use crate::sys;

/// Firecracker catches its filter's SIGSYS, and exits with this.
const FIRECRACKER_BAD_SYSCALL: i32 = 148;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub cpu_ms: u64,
    /// The most that it has had resident.
    pub memory_bytes: u64,
    /// What it has now that no other process could share: its own pages, and its page tables.
    pub private_bytes: u64,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    /// It runs, or it was adopted: only a parent learns how a process has ended.
    Untold,
    ExitedCleanly,
    BrokeSeccomp,
    Crashed,
}

pub fn of(process: &Process) -> anyhow::Result<Account> {
    let kib = |field| {
        let text = proc_field(&format!("/proc/{}/status", process.pid), field)?;
        text.trim_end_matches(" kB").parse::<u64>().ok()
    };
    let peak_kib = kib("VmHWM");
    let private_kib: u64 = ["RssAnon", "VmPTE"].into_iter().filter_map(kib).sum();
    // In `stat`, after the name: the time in user mode and in the kernel, of all its threads.
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid))?;
    let fields = stat.rsplit_once(')').map_or("", |(_, rest)| rest).split_whitespace();
    let ticks: u64 = fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    // Opened after reading by pid, to prove that what was read belongs to this process.
    let remains = sys::peek_at_child(process.open()?.as_fd());
    let fate = match remains.map(|remains| (remains.code, remains.status)) {
        None => Fate::Untold,
        Some((libc::CLD_EXITED, 0)) => Fate::ExitedCleanly,
        Some((libc::CLD_EXITED, FIRECRACKER_BAD_SYSCALL))
        | Some((libc::CLD_KILLED | libc::CLD_DUMPED, libc::SIGSYS)) => Fate::BrokeSeccomp,
        Some(_) => Fate::Crashed,
    };
    Ok(Account {
        cpu_ms: ticks * 1000 / TICKS_PER_SECOND,
        memory_bytes: peak_kib.or(remains.map(|remains| remains.peak_kib)).unwrap_or(0) * 1024,
        private_bytes: private_kib * 1024,
        fate,
    })
}

/// `USER_HZ`, which is part of the kernel's interface.
const TICKS_PER_SECOND: u64 = 100;

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use super::*;
    use crate::helper::process::exits_within;

    /// Holds 20 MB, lets go of it, and runs `last` once its input is closed.
    fn accounts(last: &str) -> [Account; 2] {
        let script = format!(
            "ulimit -c 0; printf -v x %20000000s; unset x; for ((i = 0; i < 30000; i++)); do :; done
             echo; read; {last}"
        );
        let mut bash = Command::new("bash");
        bash.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = bash.spawn().unwrap();
        let process = Process::of(child.id() as i32).unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let running = of(&process).unwrap();
        drop(child.stdin.take());
        assert!(exits_within(process.open().unwrap().as_fd(), Duration::from_secs(60)).unwrap());
        let exited = of(&process).unwrap();
        child.wait().unwrap();
        [running, exited]
    }

    #[test]
    fn a_past_peak_is_known_before_and_after_the_exit() {
        let [running, exited] = accounts("exit 0");
        assert_eq!((running.fate, exited.fate), (Fate::Untold, Fate::ExitedCleanly));
        for account in [running, exited] {
            assert!(account.memory_bytes >= 20_000_000 && account.cpu_ms > 0, "{account:?}");
        }
    }

    #[test]
    fn a_death_by_seccomp_is_told_from_other_crashes() {
        for (last, fate) in [
            ("kill -SYS $$", Fate::BrokeSeccomp),
            ("exit 148", Fate::BrokeSeccomp),
            ("kill -KILL $$", Fate::Crashed),
            ("exit 31", Fate::Crashed),
        ] {
            assert_eq!(accounts(last)[1].fate, fate, "{last}");
        }
    }
}
