//! Mounting onto an image that may have anything, or nothing, at the mount point.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change};

pub const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
pub const INERT: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

pub fn mount(
    source: impl AsRef<Path>,
    target: &str,
    filesystem: &str,
    flags: MountFlags,
    options: &CStr,
) -> anyhow::Result<()> {
    let source = source.as_ref();
    make_directory(target)
        .and_then(|()| Ok(rustix::mount::mount(source, target, filesystem, flags, options)?))
        .with_context(|| format!("mount {} ({filesystem}) on {target}", source.display()))
}

pub fn bind_directory(source: &Path, target: &str) -> anyhow::Result<()> {
    make_directory(source)
        .and_then(|()| make_directory(target))
        .and_then(|()| Ok(rustix::mount::mount_bind(source, target)?))
        .with_context(|| format!("bind {target}"))
}

pub fn bind_file(source: &Path, target: &str) -> anyhow::Result<()> {
    make_file(Path::new(target))
        .and_then(|()| Ok(rustix::mount::mount_bind(source, target)?))
        .with_context(|| format!("bind {target}"))
}

/// As systemd leaves a host, which container engines expect. Call it after the agent's last mount,
/// so that none of those is a peer of another.
pub fn share_all() -> anyhow::Result<()> {
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)
        .context("share the mounts")
}

/// Follows links to directories, and replaces anything else that is in the way.
pub fn make_directory(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), make_directory)?;
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path)?;
    }
    fs::create_dir(path)
}

/// Writes nothing when the directory is already right, because the disk may be full.
pub fn make_shared_directory(path: &str) -> anyhow::Result<()> {
    let make = || {
        make_directory(path)?;
        match fs::metadata(path)?.permissions().mode() & 0o7777 {
            0o1777 => Ok(()),
            _ => fs::set_permissions(path, Permissions::from_mode(0o1777)),
        }
    };
    make().with_context(|| format!("make {path}"))
}

/// Replaces a link rather than following it: the mount would land on whatever it points to.
fn make_file(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_file() => return Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(_) => path.parent().map_or(Ok(()), make_directory)?,
    }
    fs::write(path, "")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_to_a_directory_is_followed_and_a_dangling_one_replaced() {
        let root = tempfile::tempdir().unwrap();
        let at = |name| root.path().join(name);
        fs::create_dir(at("usr")).unwrap();
        symlink("usr", at("lib")).unwrap();
        symlink("nowhere", at("var")).unwrap();
        make_directory(at("lib/modules")).unwrap();
        make_directory(at("var/lib")).unwrap();
        assert!(at("usr/modules").is_dir() && at("var/lib").is_dir());
    }

    #[test]
    fn a_link_in_place_of_a_file_is_replaced_and_its_target_kept() {
        let root = tempfile::tempdir().unwrap();
        let at = |name| root.path().join(name);
        fs::write(at("stub"), "kept").unwrap();
        symlink("stub", at("resolv.conf")).unwrap();
        make_file(&at("resolv.conf")).unwrap();
        assert!(!at("resolv.conf").is_symlink());
        assert_eq!(fs::read_to_string(at("stub")).unwrap(), "kept");
    }
}
