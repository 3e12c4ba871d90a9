//! Starts a program with one `clone3`: born in its cgroup, and with no page tables copied.
//!
//! Until it calls `execve` the child borrows this thread's memory and stack, while the thread is
//! suspended. So it allocates nothing, takes no lock and never returns. It makes raw system calls,
//! because libc's `setuid` would act on every thread of the agent.

use std::ffi::{CStr, CString, c_char, c_long};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use rustix::process::Pid;

use super::Walls;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A file to try to execute, and its `argv[0]`.
#[derive(Debug, PartialEq)]
pub struct Candidate {
    pub path: CString,
    pub name: CString,
}

pub struct Launch<'a> {
    /// Tried in order, until one is there and may be executed.
    pub candidates: &'a [Candidate],
    /// From `argv[1]` on.
    pub arguments: &'a [CString],
    pub environment: &'a [CString],
    pub cwd: &'a CStr,
    pub uid: u32,
    pub gid: u32,
    pub groups: &'a [u32],
    /// None of them may be 0, 1 or 2.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Makes standard input the controlling terminal.
    pub terminal: bool,
    pub cgroup: BorrowedFd<'a>,
    pub walls: Option<&'a Walls>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Clone,
    Session,
    Walls,
    Credentials,
    Directory,
    Execute,
}

#[derive(Debug)]
pub struct SpawnError {
    pub step: Step,
    pub cause: io::Error,
}

struct Shared<'a> {
    launch: &'a Launch<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Option<SpawnError>,
}

/// Returns once the program runs. A child that failed is left for the reaper.
pub fn spawn(launch: &Launch) -> Result<Pid, SpawnError> {
    let pointers = |strings: &[CString]| -> Vec<_> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let mut argv = pointers(launch.arguments);
    argv.insert(0, ptr::null());
    let mut shared = Shared { launch, argv, envp: pointers(launch.environment), failure: None };

    // SAFETY: `clone_args` is all integers, and zero leaves each of them unused.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags =
        (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = launch.cgroup.as_raw_fd() as u64;

    let result: c_long;
    // SAFETY: `CLONE_VFORK` suspends this thread until the child has left its memory, so the child
    // alone uses `shared` and the stack below this frame. Without `nostack` that stack is free and
    // aligned for a call. The child never leaves the block, and runs no signal handler.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("r12") &raw mut shared,
            out("rcx") _,
            out("r11") _,
        );
    }
    if let Some(failure) = shared.failure {
        return Err(failure);
    }
    Pid::from_raw(result.max(0) as i32).ok_or_else(|| SpawnError {
        step: Step::Clone,
        cause: io::Error::from_raw_os_error(-result as i32),
    })
}

extern "C" fn child(shared: &mut Shared) -> ! {
    shared.failure = Some(match enter(shared.launch) {
        Ok(()) => SpawnError { step: Step::Execute, cause: execute(shared) },
        Err(failure) => failure,
    });
    // SAFETY: ends the child alone, and runs no destructor or exit handler.
    unsafe { libc::_exit(127) }
}

fn enter(launch: &Launch) -> Result<(), SpawnError> {
    let check = |step, result: c_long| match result {
        0.. => Ok(()),
        _ => Err(SpawnError { step, cause: io::Error::last_os_error() }),
    };
    let (groups, no_signals) = (launch.groups, 0_u64);
    // SAFETY: each pointer is to live memory of the length that the call reads. The descriptor
    // table, credentials, directory and signal mask that change are the child's own.
    unsafe {
        use libc::syscall;
        check(Step::Session, syscall(libc::SYS_setsid))?;
        for (target, fd) in launch.stdio.iter().enumerate() {
            check(Step::Session, syscall(libc::SYS_dup3, fd.as_raw_fd(), target, 0))?;
        }
        if launch.terminal {
            check(Step::Session, syscall(libc::SYS_ioctl, 0, libc::TIOCSCTTY, 0_usize))?;
        }
        let (mask, old) = (&raw const no_signals, ptr::null_mut::<u64>());
        let unblocked = syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, mask, old, 8_usize);
        check(Step::Session, unblocked)?;
        if let Some(walls) = launch.walls {
            walls.enter().map_err(|cause| SpawnError { step: Step::Walls, cause })?;
            // The directory or the program could be named through one of the agent's descriptors.
            check(Step::Walls, syscall(libc::SYS_close_range, 3, u32::MAX, 0))?;
        }
        check(Step::Credentials, syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        check(Step::Credentials, syscall(libc::SYS_setgid, launch.gid))?;
        check(Step::Credentials, syscall(libc::SYS_setuid, launch.uid))?;
        check(Step::Directory, syscall(libc::SYS_chdir, launch.cwd.as_ptr()))
    }
}

fn execute(shared: &mut Shared) -> io::Error {
    let mut reported = io::Error::from_raw_os_error(libc::ENOENT);
    for Candidate { path, name } in shared.launch.candidates {
        shared.argv[0] = name.as_ptr();
        // SAFETY: both arrays end in a null pointer, and point to strings that `launch` borrows.
        unsafe { libc::execve(path.as_ptr(), shared.argv.as_ptr(), shared.envp.as_ptr()) };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => {}
            Some(libc::EACCES) => reported = error,
            _ => return error,
        }
    }
    reported
}
