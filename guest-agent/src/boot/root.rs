//! Builds the root filesystem and moves into it.
//!
//! Every path in the image is touched only after the move, so its links resolve inside it.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::mount::MountFlags;

use super::mounts::{self, INERT, NO_DEVICES, mount};
use super::{Cmdline, devices, wait_for};
use crate::disk::Disk;

const RUN_SKELETON_DEPTH: u32 = 4;

pub fn enter(cmdline: &Cmdline) -> anyhow::Result<(Disk, File)> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    devices::load_modules()?;
    for device in [&cmdline.root, &cmdline.modules, &cmdline.scratch] {
        wait_for(&format!("the disk {}", device.display()), || device.exists().then_some(()))?;
    }
    mount(&cmdline.root, "/image", "erofs", MountFlags::RDONLY, c"")?;
    let image = File::open("/image").context("open the image")?;
    let disk = Disk::mount(&cmdline.scratch, "/disk")?;
    for directory in ["/disk/upper", "/disk/work"] {
        mounts::make_directory(directory).with_context(|| format!("make {directory}"))?;
    }
    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "/overlay", "overlay", MountFlags::NOATIME, layers)?;
    move_into("/overlay").context("change the root")?;

    mount("proc", "/proc", "proc", INERT, c"")?;
    mount("sysfs", "/sys", "sysfs", INERT, c"")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", INERT, c"")?;
    devices::mount_dev()?;
    mount_run()?;
    mounts::make_shared_directory("/tmp")?;
    let modules = format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy());
    mount(&cmdline.modules, &modules, "erofs", MountFlags::RDONLY, c"")?;
    // Container engines keep overlays here, and an overlay cannot be another's upper layer.
    for engine in ["docker", "containers", "containerd"] {
        mounts::bind_directory(&disk.path().join(engine), &format!("/var/lib/{engine}"))?;
    }
    Ok((disk, image))
}

/// The initramfs cannot be unmounted or pivoted, so the new root is put on top of it.
fn move_into(root: &str) -> rustix::io::Result<()> {
    rustix::process::chdir(root)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    rustix::process::chdir("/")
}

/// Container images expect the directories that they made in `/run` to be there, with their owners.
fn mount_run() -> anyhow::Result<()> {
    let skeleton = directories_under(Path::new("/run"), RUN_SKELETON_DEPTH);
    mount("tmpfs", "/run", "tmpfs", NO_DEVICES, c"mode=755,size=25%")?;
    for (path, original) in skeleton {
        fs::create_dir(&path)
            .and_then(|()| chown(&path, Some(original.uid()), Some(original.gid())))
            .and_then(|()| fs::set_permissions(&path, original.permissions()))
            .with_context(|| format!("make {}", path.display()))?;
    }
    mounts::make_shared_directory("/run/lock")?;
    mounts::make_directory(crate::RUN_DIRECTORY).context("make the agent's directory")
}

/// Parents come before their children.
fn directories_under(parent: &Path, depth: u32) -> Vec<(PathBuf, Metadata)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if let Some(metadata) = entry.metadata().ok().filter(Metadata::is_dir) {
            found.push((entry.path(), metadata));
            if depth > 1 {
                found.extend(directories_under(&entry.path(), depth - 1));
            }
        }
    }
    found
}
