//! What `serve` does as root, before it splits: it checks the host, claims the state directory,
//! and gathers the VMM and the guest images. Nothing here reads a tenant's or a guest's bytes.

pub mod checks;
pub mod images;
pub mod layout;
pub mod vmm_build;

use std::path::PathBuf;

/// Finds a program on `PATH`, or in the system directories that a user's `PATH` often lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let dirs = system.into_iter().chain(std::env::split_paths(&path));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| file.is_file())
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
