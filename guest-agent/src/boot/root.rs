//! Builds the root filesystem and moves into it.
//!
//! Every path in the image is touched only after the move, so its links resolve inside it.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Context;
use rustix::mount::MountFlags;

use super::mounts::{self, INERT, mount};
use super::{Cmdline, devices, run, wait_for};
use crate::disk::Disk;
use crate::modules;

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
    run::mount_run()?;
    mounts::make_shared_directory("/tmp")?;
    mount_modules(&cmdline.modules)?;
    link_mtab().context("make /etc/mtab")?;
    // Container engines keep overlays here, and an overlay cannot be another's upper layer.
    for engine in ["docker", "containers", "containerd"] {
        mounts::bind_directory(&disk.path().join(engine), &format!("/var/lib/{engine}"))?;
    }
    Ok((disk, image))
}

fn mount_modules(device: &Path) -> anyhow::Result<()> {
    mount(device, modules::DIRECTORY, "erofs", MountFlags::RDONLY, c"")?;
    modules::become_loader().context("take over the loading of modules")?;
    // For the image's own `modprobe`. An image without /lib has none, and a build may yet want to
    // put a link there.
    if Path::new("/lib").is_dir() {
        let usual = format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy());
        mounts::bind_directory(modules::DIRECTORY.as_ref(), &usual)?;
    }
    Ok(())
}

/// Container engines make this link, so images lack it, or have an empty file in its place.
fn link_mtab() -> std::io::Result<()> {
    let path = Path::new("/etc/mtab");
    match path.symlink_metadata() {
        Ok(found) if found.is_file() => fs::remove_file(path)?,
        Ok(_) => return Ok(()),
        Err(_) => mounts::make_directory("/etc")?,
    }
    symlink("/proc/mounts", path)
}

/// The initramfs cannot be unmounted or pivoted, so the new root is put on top of it. The
/// kernel then takes it for the namespace's own root: `pivot_root`, `setns` and user namespaces work.
fn move_into(root: &str) -> rustix::io::Result<()> {
    rustix::process::chdir(root)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    rustix::process::chdir("/")
}
