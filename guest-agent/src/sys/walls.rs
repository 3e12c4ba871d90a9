//! Changing mounts, and confining the calling thread.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::mount::MountAttrFlags;
use rustix::thread::{
    CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags, move_into_link_name_space,
    remove_capability_from_bounding_set, set_capabilities, unshare_unsafe,
};
use seccompiler::BpfProgram;

use super::check;

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    One,
    /// With all that is mounted below.
    Tree,
}

pub struct Walls {
    pub namespace: OwnedFd,
    pub landlock: OwnedFd,
    pub filters: [BpfProgram; 2],
    /// All others are lost, also to programs that are setuid.
    pub capabilities: CapabilitySet,
}

impl Walls {
    /// Confines the calling thread for good. It allocates nothing and takes no lock. After an error
    /// the thread is partly confined, and must do no work.
    pub fn enter(&self) -> io::Result<()> {
        // SAFETY: the thread goes on sharing its descriptors.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        // Both calls take `CAP_SYS_ADMIN` in place of `no_new_privs`.
        let ruleset = self.landlock.as_raw_fd();
        // SAFETY: takes two integers and touches no memory.
        check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) } as _)?;
        for filter in &self.filters {
            let program =
                libc::sock_fprog { len: filter.len() as _, filter: filter.as_ptr() as *mut _ };
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            // SAFETY: the kernel only reads `program` and the `len` instructions that it points to.
            check(unsafe { libc::syscall(libc::SYS_seccomp, mode, 0, &raw const program) } as _)?;
        }
        let kept = self.capabilities;
        let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        for capability in all.filter(|&capability| !kept.contains(capability)) {
            match remove_capability_from_bounding_set(capability) {
                // Past the last one that this kernel knows.
                Err(Errno::INVAL) => break,
                outcome => outcome?,
            }
        }
        let inheritable = CapabilitySet::empty();
        Ok(set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable },
        )?)
    }
}

/// Gives the calling thread a mount namespace, a root and a directory of its own.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: the thread goes on sharing its descriptors.
    Ok(unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?)
}

pub fn change_mount(
    top: impl AsFd,
    reach: Reach,
    set: MountAttrFlags,
    clear: MountAttrFlags,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: set.bits().into(),
        attr_clr: clear.bits().into(),
        propagation: 0,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | if reach == Reach::Tree { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (top.as_fd().as_raw_fd(), size_of_val(&change));
    // SAFETY: the kernel only reads the empty string, and `size` bytes of `change`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const change, size)
    };
    check(result as _).map(drop)
}
