//! Ends a workload that is out of memory in all but name.
//!
//! With no swap, a nearly full guest evicts the code that it is running and reads it back, for
//! minutes, and the kernel counts that as progress. So when the workload is stalled on memory and
//! has almost none left that could be freed, the agent calls the kernel's killer itself.

use std::fs::{self, File};
use std::io::{self, Write};

use tokio::io::Interest;

use super::cgroup::Workload;
use crate::sys;
use crate::usage::counter;

/// A stall for a tenth of two seconds: much of the time that thrashing wastes is not counted as a
/// stall. The kernel keeps no timer while nothing stalls.
const TRIGGER: &[u8] = b"some 200000 2000000\0";
const MAX_RECLAIMABLE_BYTES: u64 = 64 << 20;

pub fn guard(workload: &Workload) -> io::Result<()> {
    let (path, limit) = (workload.path.clone(), workload.limits.memory);
    let mut pressure = File::options().read(true).write(true).open(path.join("memory.pressure"))?;
    pressure.write_all(TRIGGER)?;
    let pressure = sys::register(pressure, Interest::PRIORITY)?;
    tokio::spawn(async move {
        while let Ok(mut stalled) = pressure.ready(Interest::PRIORITY).await {
            stalled.clear_ready();
            let read = |name| fs::read_to_string(path.join(name)).unwrap_or_default();
            let current = read("memory.current").trim().parse().unwrap_or(0);
            if is_exhausted(limit, current, &read("memory.stat"))
                && let Err(error) = fs::write("/proc/sysrq-trigger", "f")
            {
                crate::log(format_args!("cannot call the out-of-memory killer: {error}"));
            }
        }
    });
    Ok(())
}

/// Heavy file traffic stalls too, but then much of the memory is cache.
fn is_exhausted(limit: u64, current: u64, stat: &str) -> bool {
    let caches = ["active_file", "inactive_file", "slab_reclaimable"];
    let reclaimable: u64 = caches.iter().map(|key| counter(stat, key)).sum();
    limit.saturating_sub(current) + reclaimable < (limit / 16).min(MAX_RECLAIMABLE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_memory_that_cannot_be_freed_counts() {
        assert!(is_exhausted(1600, 1590, "anon 1500\nactive_file 40\ninactive_file 40\n"));
        assert!(!is_exhausted(1600, 1600, "anon 600\nactive_file 0\ninactive_file 1000\n"));
        assert!(!is_exhausted(1600, 600, "anon 600\n"));
    }
}
