//! What the host's kernel has counted for a process.

use anyhow::Context;
use blastwall_daemon::host::proc_field;

use crate::series::Sample;

pub fn status_kib(pid: u32, field: &str) -> anyhow::Result<f64> {
    kib(pid, "status", field)
}

/// The pages that it alone maps, its own copy of its program among them, and its page tables.
pub fn private_mib(pid: u32) -> anyhow::Result<Sample> {
    let mapped = |field| kib(pid, "smaps_rollup", field);
    let anonymous = mapped("Anonymous")?;
    let of_files = mapped("Private_Clean")? + mapped("Private_Dirty")? - anonymous;
    let parts =
        [("anonymous", anonymous), ("files", of_files), ("tables", status_kib(pid, "VmPTE")?)];
    let steps = parts.map(|(name, kib)| (name, kib / 1024.0));
    Ok(Sample { value: steps.iter().map(|(_, mib)| mib).sum(), steps: steps.into() })
}

/// Of all their threads, with the time spent in a guest.
pub fn cpu_seconds(pids: &[u32]) -> anyhow::Result<f64> {
    let mut ticks = 0.0;
    for pid in pids {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        for user_or_system in after_name.split_whitespace().skip(11).take(2) {
            ticks += user_or_system.parse::<f64>()?;
        }
    }
    Ok(ticks / 100.0)
}

fn kib(pid: u32, file: &str, field: &str) -> anyhow::Result<f64> {
    let text = proc_field(&format!("/proc/{pid}/{file}"), field);
    let text = text.with_context(|| format!("process {pid} is gone"))?;
    Ok(text.trim_end_matches("kB").trim().parse()?)
}
