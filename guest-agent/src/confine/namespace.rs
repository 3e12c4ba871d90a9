//! Arranges the mounts of a private namespace.
//!
//! What is confined sees a read-only copy of the tree, with the writable paths mounted on it and a
//! cover on each hidden one. The original lies underneath, out of reach, and carries the pins: the
//! kernel will not rename or remove an entry that is a mount point anywhere in the namespace. Pins
//! in the visible tree would make renames between their directories fail.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use rustix::fs::{FileType, Mode, fstat, mkdirat, mknodat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, fsconfig_create, fsmount, fsopen, mount_change, move_mount, open_tree,
};

use super::Subject;
use super::mount_table::Mount;
use super::plan::{Plan, is_within, overlaps};
use super::resolve::{open, open_at};
use crate::sys::{self, Reach};

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const NO_DEVICES: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV;
const NONE: MountAttrFlags = MountAttrFlags::empty();

const TERMINALS: &str = "/dev/pts";
pub const SHARED_MEMORY: &str = "/dev/shm";

/// The devices that can be opened, beside terminals: each one's source and its place.
const DEVICES: [(&str, &str); 7] = [
    ("/dev/null", "/dev/null"),
    ("/dev/zero", "/dev/zero"),
    ("/dev/full", "/dev/full"),
    ("/dev/random", "/dev/random"),
    ("/dev/urandom", "/dev/urandom"),
    ("/dev/tty", "/dev/tty"),
    // `/dev/ptmx` looks for `pts` beside itself, which fails once it is a mount of its own.
    ("/dev/pts/ptmx", "/dev/ptmx"),
];

pub struct Arranged {
    pub cover_device: u64,
    pub null: OwnedFd,
}

/// Moves this thread into a copy of the agent's namespace, which no change of mounts leaves.
pub fn unshare() -> io::Result<OwnedFd> {
    sys::unshare_mounts()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(File::open("/proc/thread-self/ns/mnt")?.into())
}

pub fn arrange(plan: &Plan, mounts: &[Mount], subject: Subject) -> anyhow::Result<Arranged> {
    let root = Path::new("/");
    let devices = copy_devices().context("keep the harmless devices")?;
    let view = seal(plan, mounts).context("make the tree read-only")?;
    let writable = plan.writable.iter().filter(|path| *path != root).map(|path| {
        let tree = open(path).and_then(|entry| copy(entry, Reach::Tree));
        Ok((tree.with_context(|| format!("make {} writable", path.display()))?, path.as_path()))
    });
    let mut layers = writable.collect::<anyhow::Result<Vec<_>>>()?;
    layers.extend(devices);
    let shared_memory = Path::new(SHARED_MEMORY);
    let mut hidden: Vec<_> = plan.hidden.iter().collect();
    // POSIX semaphores live there, and Python's `multiprocessing` needs them.
    if subject == Subject::Command && !overlaps(shared_memory, &plan.writable) {
        layers.push((tmpfs().context("make shared memory")?, shared_memory));
        hidden.retain(|path| !path.parent().is_some_and(|above| above.starts_with(shared_memory)));
    }
    let covers = make_covers().context("make the covers")?;
    // Children first, since a pin covers what is mounted below it.
    for path in plan.pinned.iter().rev() {
        let pin = open(path).and_then(|entry| attach(copy(&entry, Reach::One)?, &entry));
        pin.with_context(|| format!("pin {}", path.display()))?;
    }

    enter(&view).context("change the root")?;
    for (tree, path) in layers {
        let mounted = open(path).and_then(|point| attach(tree, point));
        mounted.with_context(|| format!("mount {}", path.display()))?;
    }
    let null = File::open("/dev/null").context("open /dev/null")?.into();
    for path in hidden {
        cover(&covers, path).with_context(|| format!("hide {}", path.display()))?;
    }
    Ok(Arranged { cover_device: fstat(&covers)?.st_dev, null })
}

fn copy_devices() -> io::Result<Vec<(OwnedFd, &'static Path)>> {
    let mut copies = vec![(copy(open(TERMINALS.as_ref())?, Reach::One)?, Path::new(TERMINALS))];
    for (source, place) in DEVICES {
        let device = copy(open(source.as_ref())?, Reach::One)?;
        sys::change_mount(&device, Reach::One, READ_ONLY, NONE)?;
        copies.push((device, Path::new(place)));
    }
    Ok(copies)
}

/// Returns the tree to show. In the original, only storage at or around writable paths stays
/// writable. All is closed first, so that a mount which cannot be found stays closed.
fn seal(plan: &Plan, mounts: &[Mount]) -> io::Result<OwnedFd> {
    let root = open("/".as_ref())?;
    sys::change_mount(&root, Reach::Tree, READ_ONLY | NO_DEVICES, NONE)?;
    let wanted = |mount: &&Mount| mount.takes_files() && overlaps(&mount.point, &plan.writable);
    let tops = mounts.iter().filter(wanted).map(|mount| mount.open(&mount.point));
    for top in tops.flatten().flatten() {
        sys::change_mount(top, Reach::One, NONE, READ_ONLY)?;
    }
    let view = copy(root, Reach::Tree)?;
    if !is_within("/".as_ref(), &plan.writable) {
        sys::change_mount(&view, Reach::Tree, READ_ONLY, NONE)?;
    }
    Ok(view)
}

/// A file's cover is a device on a mount that allows none, which not even root can open.
fn make_covers() -> io::Result<OwnedFd> {
    let covers = tmpfs()?;
    mkdirat(&covers, "directory", Mode::empty())?;
    mknodat(&covers, "file", FileType::CharacterDevice, Mode::empty(), 0)?;
    sys::change_mount(&covers, Reach::One, READ_ONLY, NONE)?;
    // Only what is attached can be copied. No path crosses a mount on the thread's own root.
    attach(&covers, open("/".as_ref())?)?;
    Ok(covers)
}

fn cover(covers: &OwnedFd, path: &Path) -> io::Result<()> {
    let point = open(path)?;
    let name = match FileType::from_raw_mode(fstat(&point)?.st_mode) {
        FileType::Directory => "directory",
        FileType::Symlink => return Err(io::Error::other("it has just become a link")),
        _ => "file",
    };
    attach(copy(open_at(covers, name.as_ref())?, Reach::One)?, point)
}

/// As the topmost mount on `/`, the view is also the root of whoever joins the namespace.
fn enter(view: &OwnedFd) -> io::Result<()> {
    attach(view, open("/".as_ref())?)?;
    rustix::process::fchdir(view)?;
    Ok(rustix::process::chroot(".")?)
}

fn tmpfs() -> io::Result<OwnedFd> {
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let attributes = NO_DEVICES | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn copy(entry: impl AsFd, reach: Reach) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, reach == Reach::Tree);
    Ok(open_tree(entry, c"", flags)?)
}

fn attach(tree: impl AsFd, point: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, c"", point, c"", flags)?)
}
