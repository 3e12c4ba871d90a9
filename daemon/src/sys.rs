//! The system calls that have no safe wrapper. All of the daemon's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::FdFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{self, UnshareFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Gives the child's id in the parent and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("cannot fork a process that has started threads"));
    }
    // SAFETY: the process has one thread, so the child inherits no lock that another one holds.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Also for the processes that this one starts, until they install a handler.
pub fn ignore_hangup() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

pub enum Namespace {
    Network,
    Mount,
    /// Applies to the thread's children.
    Pid,
}

/// Moves the calling thread into a new namespace.
pub fn unshare(namespace: Namespace) -> io::Result<()> {
    let flags = match namespace {
        Namespace::Network => UnshareFlags::NEWNET,
        Namespace::Mount => UnshareFlags::NEWNS,
        Namespace::Pid => UnshareFlags::NEWPID,
    };
    // SAFETY: only `UnshareFlags::FILES` can invalidate another thread's descriptors.
    Ok(unsafe { thread::unshare_unsafe(flags) }?)
}

/// Gives up root for good, in the calling thread and all that it later starts.
pub fn become_user(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = thread::CapabilitySet::empty();
    let sets = thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, sets)?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Makes the command join a cgroup, keep `inherited` open, and run as `user`.
pub fn confine(command: &mut Command, cgroup_procs: Option<File>, inherited: OwnedFd, user: u32) {
    let hook = move || {
        if let Some(procs) = &cgroup_procs {
            rustix::io::write(procs, b"0")?;
        }
        rustix::io::fcntl_setfd(&inherited, FdFlags::empty())?;
        become_user(user)
    };
    // SAFETY: the hook makes only raw system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
}

/// Kills the command when the thread that starts it ends.
pub fn die_with_parent(command: &mut Command) {
    let kill = Some(rustix::process::Signal::KILL);
    let hook = move || Ok(rustix::process::set_parent_process_death_signal(kill)?);
    // SAFETY: the hook makes one raw system call.
    unsafe { command.pre_exec(hook) };
}

/// Opens the TAP `name` in the thread's network namespace, making it if need be.
pub fn open_tap(name: &str) -> io::Result<OwnedFd> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: all zeroes are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    // SAFETY: `TUNSETIFF` reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(tap.into())
}

/// Keeps the TAP after it is closed, for `owner` alone to open.
pub fn persist_tap(tap: BorrowedFd<'_>, owner: u32) -> io::Result<()> {
    for (request, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: both requests take an integer, not a pointer.
        check(unsafe { libc::ioctl(tap.as_raw_fd(), request, libc::c_ulong::from(value)) })?;
    }
    Ok(())
}

/// Lets the runtime tell when the descriptor is ready.
pub fn watch(fd: impl Into<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps the same descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), interest) }?)
}

/// The CPU's time stamp counter.
pub fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// What the kernel keeps of a child that has exited.
#[derive(Clone, Copy)]
pub struct Remains {
    /// One of `CLD_*`, which says whether `status` is an exit code or a signal.
    pub code: i32,
    pub status: i32,
    pub peak_kib: u64,
}

/// Leaves the child to be reaped. `None` while it runs, and for a process that is no child.
pub fn peek_at_child(pidfd: BorrowedFd<'_>) -> Option<Remains> {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: both structs are plain integers, for which zero is valid, and outlive the call. Only
    // the system call has the fifth argument. The fields read are those that `waitid` fills.
    unsafe {
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
        let (kind, pidfd) = (libc::P_PIDFD, pidfd.as_raw_fd());
        let failed =
            libc::syscall(libc::SYS_waitid, kind, pidfd, &raw mut info, options, &raw mut usage);
        (failed == 0 && info.si_pid() != 0).then(|| Remains {
            code: info.si_code,
            status: info.si_status(),
            peak_kib: usage.ru_maxrss.max(0) as u64,
        })
    }
}
