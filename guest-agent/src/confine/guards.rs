//! What keeps root from leaving or changing its mount namespace.
//!
//! `no_new_privs` is not set, so `sudo` works. It gains only the capabilities that are left.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
};
use rustix::thread::CapabilitySet;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use super::namespace::SHARED_MEMORY;
use super::plan::{Plan, overlaps};
use super::resolve::open;
use crate::modules;

/// Enough to install packages and to serve. None reaches past a mount.
pub const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::AUDIT_WRITE);

/// The kernel runs its module loader unconfined, whenever anyone asks for a feature that is in a
/// module. Whoever can write above the loader's directory could put another in its place.
pub fn stop_module_helper(plan: &Plan) -> io::Result<()> {
    let directory = fs::canonicalize(modules::DIRECTORY).ok();
    if directory.is_none_or(|directory| overlaps(&directory, &plan.writable)) {
        fs::write("/proc/sys/kernel/modprobe", "\n")?;
    }
    Ok(())
}

/// A domain cannot change mounts, nor trace an outside process or follow its links in `/proc`. Its
/// rules also close FIFOs, which a read-only mount leaves open. Call it inside the namespace.
pub fn landlock(plan: &Plan) -> anyhow::Result<OwnedFd> {
    // Under version 1 nothing can be renamed into another directory.
    let changes = AccessFs::from_write(ABI::V2);
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let mut ruleset = required.handle_access(changes)?.create()?;
    let devices = open("/dev".as_ref())?;
    ruleset = ruleset.add_rule(PathBeneath::new(devices, AccessFs::WriteFile))?;
    let shared_memory = Some(Path::new(SHARED_MEMORY)).filter(|path| path.is_dir());
    for path in plan.writable.iter().map(PathBuf::as_path).chain(shared_memory) {
        let granted = if path.is_dir() { changes } else { AccessFs::WriteFile.into() };
        ruleset = ruleset.add_rule(PathBeneath::new(open(path)?, granted))?;
    }
    Option::from(ruleset).context("the kernel does not have it")
}

/// A call through the 32-bit interface, which has other numbers, kills the process. Debian's
/// kernels do not answer the x32 one.
pub fn filters() -> anyhow::Result<[BpfProgram; 2]> {
    let when = |argument, comparison, value| -> anyhow::Result<_> {
        let test = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
        Ok(vec![SeccompRule::new(vec![test])?])
    };
    let new_user = libc::CLONE_NEWUSER as u64;
    let refused = [
        // A user namespace would give the capabilities back.
        (libc::SYS_clone, when(0, SeccompCmpOp::MaskedEq(new_user), new_user)?),
        (libc::SYS_unshare, when(0, SeccompCmpOp::MaskedEq(new_user), new_user)?),
        (libc::SYS_setns, vec![]),
        // The agent takes its orders over vsock.
        (libc::SYS_socket, when(0, SeccompCmpOp::Eq, libc::AF_VSOCK as u64)?),
        // Types into a terminal, which an unconfined shell may read.
        (libc::SYS_ioctl, when(1, SeccompCmpOp::Eq, libc::TIOCSTI)?),
    ];
    // Programs fall back when these are missing. A filter cannot see what `clone3` and io_uring
    // are asked to do, and a request for a key makes the kernel run a program unconfined.
    let missing = [
        libc::SYS_clone3,
        libc::SYS_io_uring_setup,
        libc::SYS_add_key,
        libc::SYS_keyctl,
        libc::SYS_request_key,
    ];
    let missing = missing.map(|call| (call, vec![]));
    Ok([filter(refused.into(), libc::EPERM)?, filter(missing.into(), libc::ENOSYS)?])
}

fn filter(calls: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> anyhow::Result<BpfProgram> {
    let refusal = SeccompAction::Errno(errno as u32);
    Ok(SeccompFilter::new(calls, SeccompAction::Allow, refusal, TargetArch::x86_64)?.try_into()?)
}
