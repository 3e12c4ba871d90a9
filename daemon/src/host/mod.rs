//! What `serve` does as root, before it splits: it checks the host, claims the state directory,
//! and gathers the VMM and the guest images. Nothing here reads a tenant's or a guest's bytes.

pub mod checks;
pub mod hardening;
pub mod images;
pub mod layout;
pub mod vmm_build;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustix::process::{Resource, Rlimit};

/// Finds a program on `PATH`, or in the system directories that a user's `PATH` often lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let dirs = system.into_iter().chain(std::env::split_paths(&path));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// Root runs programs from this directory, so nobody else may be able to put one there. The user
/// who ran `sudo` could become root anyway, and whoever picks a place in a home trusts its owner.
fn require_trusted(dir: &Path) -> anyhow::Result<()> {
    let trusted = |id: u32, variable| id == 0 || std::env::var(variable) == Ok(id.to_string());
    for (depth, path) in dir.canonicalize()?.ancestors().enumerate() {
        let (found, shown) = (path.metadata()?, path.display());
        ensure!(
            depth > 0 || trusted(found.uid(), "SUDO_UID"),
            "{shown} belongs to user {}, not to root",
            found.uid()
        );
        let others = if depth > 0 || trusted(found.gid(), "SUDO_GID") { 0o002 } else { 0o022 };
        let sticky_parent = depth > 0 && found.mode() & 0o1000 != 0;
        ensure!(found.mode() & others == 0 || sticky_parent, "other users can write to {shown}");
    }
    Ok(())
}

pub fn raise_descriptor_limit() -> std::io::Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// Where cgroup v2 is mounted.
pub fn cgroup_mount() -> Option<PathBuf> {
    const CGROUP2_SUPER_MAGIC: u64 = 0x6367_7270;
    let is_v2 = |dir: &PathBuf| {
        rustix::fs::statfs(dir).is_ok_and(|fs| fs.f_type as u64 == CGROUP2_SUPER_MAGIC)
    };
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(PathBuf::from).into_iter().find(is_v2)
}

/// The value of the first `key: value` line with this key in a file under `/proc`.
pub fn proc_field(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

pub fn memory_mib() -> u32 {
    let info = rustix::system::sysinfo();
    u32::try_from((info.totalram * u64::from(info.mem_unit)) >> 20).unwrap_or(u32::MAX)
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn a_directory_that_others_can_write_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        set_permissions(dir.path(), Permissions::from_mode(0o1777)).unwrap();
        let problem = super::require_trusted(dir.path()).unwrap_err().to_string();
        assert!(problem.contains(dir.path().to_str().unwrap()), "{problem}");
    }
}
