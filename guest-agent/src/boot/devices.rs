//! Drivers and `/dev`: the part of udev's work that a guest needs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use super::mounts::{INERT, NO_DEVICES, mount};

const MODULES: &str = "/modules";
const MISC_MAJOR: u32 = 10;

/// Path, minor number and mode. Opening one makes the kernel load its driver.
const ON_DEMAND: [(&str, u32, u32); 3] =
    [("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o660)];

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Loads the initramfs's modules in name order, then frees the memory that their files hold.
pub fn load_modules() -> anyhow::Result<()> {
    let mut paths: Vec<_> = fs::read_dir(MODULES)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .context("list the initramfs's modules")?;
    paths.sort();
    for path in paths {
        load_module(&path).with_context(|| format!("load {}", path.display()))?;
    }
    fs::remove_dir_all(MODULES).context("remove the initramfs's modules")
}

fn load_module(path: &Path) -> io::Result<()> {
    match rustix::system::finit_module(File::open(path)?, c"", 0) {
        // A module for a feature that this CPU lacks answers "no such device".
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub fn mount_dev() -> anyhow::Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount("devpts", "/dev/pts", "devpts", flags, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777")?;
    mount("mqueue", "/dev/mqueue", "mqueue", INERT, c"")?;
    for (link, target) in LINKS {
        symlink(target, link).with_context(|| format!("make {link}"))?;
    }
    fs::create_dir_all("/dev/net").context("make /dev/net")?;
    for (path, minor, mode) in ON_DEMAND {
        make_node(path, minor, mode).with_context(|| format!("make {path}"))?;
    }
    Ok(())
}

fn make_node(path: &str, minor: u32, mode: u32) -> io::Result<()> {
    let device = makedev(MISC_MAJOR, minor);
    match mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device) {
        Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(error) => Err(error.into()),
    }
}
