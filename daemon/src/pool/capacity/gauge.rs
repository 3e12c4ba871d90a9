//! What the host really has left, as opposed to what has been promised to sandboxes.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use crate::host;

const CGROUP_V1_MOUNT: &str = "/sys/fs/cgroup/memory";

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub memory_mib: u64,
    pub disk_mib: u64,
}

pub struct Gauge {
    pub size: Space,
    data: PathBuf,
    /// Those around the VMMs that allow less than the host has.
    cgroups: Vec<Cgroup>,
}

struct Cgroup {
    dir: PathBuf,
    names: &'static Names,
}

struct Names {
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for the page cache, which the kernel gives back on demand.
    cache: [&'static str; 2],
}

const V2: Names =
    Names { limit: "memory.max", usage: "memory.current", cache: ["active_file", "inactive_file"] };
const V1: Names = Names {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

impl Gauge {
    /// `data` is a directory on the filesystem that holds the sandboxes' disks.
    pub fn new(data: PathBuf) -> std::io::Result<Self> {
        let host_mib = u64::from(host::memory_mib());
        let mut cgroups = cgroups_around_vmms();
        cgroups.retain(|cgroup| cgroup.limit_mib().is_some_and(|limit| limit < host_mib));
        let memory_mib = cgroups.iter().filter_map(Cgroup::limit_mib).fold(host_mib, u64::min);
        let fs = rustix::fs::statvfs(&data)?;
        let disk_mib = fs.f_blocks.saturating_mul(fs.f_frsize) >> 20;
        Ok(Self { size: Space { memory_mib, disk_mib }, data, cgroups })
    }

    /// A figure that cannot be read, as with no descriptor to spare, must not pause every sandbox.
    pub fn free(&self) -> Space {
        let host = host::proc_field("/proc/meminfo", "MemAvailable");
        let host = host.and_then(|text| text.trim_end_matches(" kB").parse::<u64>().ok());
        let cgroups = self.cgroups.iter().filter_map(Cgroup::available_mib);
        let disk = rustix::fs::statvfs(&self.data);
        Space {
            memory_mib: cgroups.fold(host.map_or(u64::MAX, |kib| kib >> 10), u64::min),
            disk_mib: disk.map_or(u64::MAX, |fs| fs.f_bavail.saturating_mul(fs.f_frsize) >> 20),
        }
    }
}

/// Under cgroup v2 the VMMs leave the daemon's cgroup, but not the top of the mount, which in a
/// container is the container's. Under v1 they stay where the daemon is.
fn cgroups_around_vmms() -> Vec<Cgroup> {
    let own = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let v1 = own.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
    let v1 = v1.into_iter().flat_map(|path| Path::new(path).ancestors());
    let v1 = v1.map(|path| Cgroup { dir: Path::new(CGROUP_V1_MOUNT).join(path), names: &V1 });
    v1.chain(host::cgroup_mount().map(|dir| Cgroup { dir, names: &V2 })).collect()
}

impl Cgroup {
    fn number(&self, file: &str) -> Option<u64> {
        read_to_string(self.dir.join(file)).ok()?.trim().parse().ok()
    }

    fn limit_mib(&self) -> Option<u64> {
        self.number(self.names.limit).map(|bytes| bytes >> 20)
    }

    fn available_mib(&self) -> Option<u64> {
        let stat = read_to_string(self.dir.join("memory.stat")).ok()?;
        let lines = stat.lines().filter_map(|line| line.split_once(' '));
        let cache = lines.filter(|(name, _)| self.names.cache.contains(name));
        let cache: u64 = cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        let used = self.number(self.names.usage)?.saturating_sub(cache);
        Some(self.limit_mib()?.saturating_sub(used >> 20))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_its_limit_available_less_what_is_not_page_cache() {
        for names in [&V1, &V2] {
            let dir = tempfile::tempdir().unwrap();
            let write = |file, text: String| std::fs::write(dir.path().join(file), text).unwrap();
            let [active, inactive] = names.cache;
            write(names.limit, format!("{}\n", 10 << 20));
            write(names.usage, format!("{}\n", 9 << 20));
            write("memory.stat", format!("anon 9\n{active} {}\n{inactive} {}\n", 1 << 20, 2 << 20));
            let mut gauge = Gauge::new(dir.path().into()).unwrap();
            gauge.cgroups = vec![Cgroup { dir: dir.path().into(), names }];
            assert_eq!(gauge.free().memory_mib, 4);

            write(names.limit, "max\n".into());
            assert!((5..=u64::from(host::memory_mib())).contains(&gauge.free().memory_mib));
            assert!(gauge.free().disk_mib <= gauge.size.disk_mib);
        }
    }
}
