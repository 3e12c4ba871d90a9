//! What the guest is using, read from the kernel's counters without touching the disk.

use std::{fs, io};

use blastwall_protocol::guest::Usage;

use crate::disk::Disk;

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub struct Memory {
    pub total: u64,
    pub available: u64,
    cached: u64,
}

pub fn measure(disk: &Disk) -> io::Result<Usage> {
    let (memory, disk) = (memory()?, disk.statistics()?);
    Ok(Usage {
        workload_cpu_micros: workload_cpu_micros()?,
        memory_used_bytes: memory.total.saturating_sub(memory.available),
        memory_total_bytes: memory.total,
        memory_cached_bytes: memory.cached,
        disk_used_bytes: disk.f_blocks.saturating_sub(disk.f_bavail) * disk.f_frsize,
        disk_total_bytes: disk.f_blocks * disk.f_frsize,
    })
}

pub fn memory() -> io::Result<Memory> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let bytes = |key| counter(&text, key) * 1024;
    Ok(Memory {
        total: bytes("MemTotal:"),
        available: bytes("MemAvailable:"),
        cached: bytes("Cached:"),
    })
}

/// Sums every top-level cgroup, because container engines make theirs beside the agent's.
fn workload_cpu_micros() -> io::Result<u64> {
    Ok(fs::read_dir(CGROUP_ROOT)?
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| fs::read_to_string(entry.path().join("cpu.stat")).ok())
        .map(|text| counter(&text, "usage_usec"))
        .sum())
}

/// The number after `key` in one of the kernel's tables, or 0 if it has no such line.
pub fn counter(table: &str, key: &str) -> u64 {
    let value = table.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|&word| word == key).and(words.next())
    });
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_is_found_by_its_whole_name() {
        let table = "oom_kill 2\noom 7\nMemTotal:   512 kB\n";
        assert_eq!(["oom", "MemTotal:", "max"].map(|key| counter(table, key)), [7, 512, 0]);
    }
}
