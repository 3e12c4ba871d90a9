//! The system calls that have no safe wrapper. No other module holds `unsafe`.

#![allow(unsafe_code)]

mod interface;
mod spawn;
mod walls;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use interface::Interface;
pub use spawn::{Candidate, Launch, SpawnError, Step, spawn};
pub use walls::{Reach, Walls, change_mount, unshare_mounts};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Lets the runtime wait for a descriptor to become ready.
pub fn register(fd: impl Into<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as the `AsyncFd` holds it, and
    // no caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), interest) }?)
}

/// Credits `entropy` to the kernel's pool and makes the generator take it up at once.
pub fn reseed(random: impl AsFd, entropy: &[u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    let info = PoolInfo { bits: 256, length: 32, bytes: *entropy };
    let fd = random.as_fd().as_raw_fd();
    // SAFETY: `info` is a `rand_pool_info` followed by the `length` bytes that the kernel reads.
    check(unsafe { libc::ioctl(fd, RNDADDENTROPY, &info) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(fd, RNDRESEEDCRNG, 0) }).map(drop)
}

/// Returns a descriptor that is readable when a child has exited. Call it before starting a
/// thread, so that every thread has `SIGCHLD` blocked.
///
/// Also undoes Rust's ignoring of `SIGPIPE`, which children would inherit. The kernel delivers no
/// signal to PID 1 that it has no handler for.
pub fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, no handler is installed, and the new descriptor
    // has no other owner.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Unlike rustix's, takes real-time signals too.
pub fn kill(pid: rustix::process::Pid, signal: i32) -> io::Result<()> {
    // SAFETY: takes two integers and touches no memory.
    check(unsafe { libc::kill(pid.as_raw_pid(), signal) }).map(drop)
}
