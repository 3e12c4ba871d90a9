//! The bare VMM's session, and its network namespace, which holds its TAP and nothing else.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;

use anyhow::{Context, ensure};
use blastwall_daemon::host::find_program;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{self, ThreadNameSpaceType, UnshareFlags};

/// The name that Firecracker's snapshots hold.
pub const TAP: &str = "tap0";
const OWN: &str = "/proc/thread-self/ns/net";

pub struct Namespace(File);

impl Namespace {
    pub fn with_tap() -> anyhow::Result<Self> {
        let ip = find_program("ip").context("ip is not installed; it comes with iproute2")?;
        let home = File::open(OWN)?;
        // SAFETY: only `UnshareFlags::FILES` can invalidate another thread's descriptors.
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        let made = File::open(OWN);
        let added = Command::new(ip).args(["tuntap", "add", TAP, "mode", "tap"]).status();
        enter(&home)?;
        ensure!(added?.success(), "cannot make a TAP device");
        Ok(Self(made?))
    }

    /// What `work` spawns stays in the namespace.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        let home = File::open(OWN)?;
        enter(&self.0)?;
        let outcome = work();
        enter(&home).map(|()| outcome)
    }
}

/// Linux may share the CPUs out by session, and a daemon's VMMs are in one of their own. Left in
/// the caller's, the bare VMM would lose time to whatever else runs there.
pub fn in_own_session(command: &mut tokio::process::Command) {
    // SAFETY: the hook makes one raw system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

/// A large burst holds several descriptors for each guest.
pub fn allow_many_files() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(thread::move_into_thread_name_spaces(namespace.as_fd(), ThreadNameSpaceType::NETWORK)?)
}
