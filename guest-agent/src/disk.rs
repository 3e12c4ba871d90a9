//! The writable disk, which is reached through descriptors because the root covers its mount.
//!
//! Its file on the host must stay sparse, so the kernel must never zero its inode tables.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::fs::{StatVfs, ext4_ioc_resize_fs, fstatvfs};
use rustix::mount::{MountFlags, mount_remount};

use crate::boot::mounts;

const UPPER: &str = "upper";
const FLAGS: MountFlags = MountFlags::NOATIME;
const SIZE_POLL: Duration = Duration::from_millis(1);
const SIZE_PATIENCE: Duration = Duration::from_secs(30);

pub struct Disk {
    top: File,
    /// No guest has booted on it before.
    pub is_new: bool,
    /// Locked for the whole of a resize.
    device: Mutex<File>,
}

impl Disk {
    pub fn mount(device: &Path, target: &str) -> anyhow::Result<Self> {
        mounts::mount(device, target, "ext4", FLAGS, c"noinit_itable")?;
        Ok(Self {
            top: File::open(target).context("open the writable filesystem")?,
            is_new: !Path::new(target).join(UPPER).exists(),
            device: Mutex::new(File::open(device).context("open the writable disk")?),
        })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.top.as_raw_fd()).into()
    }

    /// The overlay's upper layer.
    pub fn upper(&self) -> PathBuf {
        self.path().join(UPPER)
    }

    pub fn statistics(&self) -> io::Result<StatVfs> {
        Ok(fstatvfs(&self.top)?)
    }

    /// Blocks until the device has at least `bytes`, and the filesystem fills it.
    pub fn grow(&self, bytes: u64) -> io::Result<()> {
        let mut device = self.device.lock();
        let blocks = wait_for_size(&mut device, bytes)? / self.statistics()?.f_bsize;
        // Under `noinit_itable` a resize zeroes the new tables itself. Under `init_itable` it
        // leaves them to a background thread, which the second remount calls off.
        mount_remount(self.path(), FLAGS, "init_itable")?;
        let resized = ext4_ioc_resize_fs(&self.top, blocks);
        mount_remount(self.path(), FLAGS, "noinit_itable")?;
        Ok(resized?)
    }
}

fn wait_for_size(device: &mut File, bytes: u64) -> io::Result<u64> {
    let started = Instant::now();
    loop {
        let size = device.seek(SeekFrom::End(0))?;
        if size >= bytes {
            return Ok(size);
        }
        if started.elapsed() > SIZE_PATIENCE {
            return Err(io::Error::other(format!("the device stays at {size} bytes")));
        }
        std::thread::sleep(SIZE_POLL);
    }
}
