//! The host that the figures come from, and whether it is busy.

use std::fmt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use blastwall_daemon::config::{Shape, VmmKind};
use blastwall_daemon::host::{cores, memory_mib, proc_field};
use blastwall_daemon::snapshot::Manifest;
use serde::Serialize;

const WINDOW: Duration = Duration::from_millis(100);
/// The share of one core that an idle host may use: idle guests' timers take some.
const IDLE_CORES: f64 = 0.35;

#[derive(Serialize)]
pub struct Setup {
    /// `None` if no measure started any.
    #[serde(flatten)]
    guests: Option<Guests>,
    cpu: String,
    cores: usize,
    memory_mib: u32,
    kernel: String,
}

#[derive(Serialize)]
pub struct Guests {
    blastwall: String,
    vmm: String,
    /// QEMU emulates its guests, and the lab the host itself.
    emulated: bool,
    guest: Shape,
}

impl Guests {
    pub fn describe(blastwall: &Path, manifest: &Manifest) -> anyhow::Result<Self> {
        let (build, version) =
            (&manifest.platform.vmm, Command::new(blastwall).arg("--version").output()?.stdout);
        Ok(Self {
            blastwall: String::from_utf8_lossy(&version).trim().into(),
            vmm: format!(
                "{} {}",
                build.kind.name(),
                build.version.map(|n| n.to_string()).join(".")
            ),
            emulated: build.kind == VmmKind::Qemu || is_lab(),
            guest: manifest.shape,
        })
    }
}

impl Setup {
    pub fn describe(guests: Option<Guests>) -> Self {
        Self {
            guests,
            cpu: proc_field("/proc/cpuinfo", "model name").unwrap_or_default(),
            cores: cores(),
            memory_mib: memory_mib(),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { guests, cpu, cores, memory_mib, kernel } = self;
        if let Some(Guests { blastwall, vmm, emulated, guest }) = guests {
            let how = if *emulated { "an emulated CPU" } else { "KVM" };
            let (vcpus, guest_mib) = (guest.vcpus, guest.memory_mib);
            writeln!(f, "{blastwall}, {vmm} on {how}, guests of {vcpus} vCPU and {guest_mib} MiB")?;
        }
        writeln!(f, "{cpu}, {cores} cores, {memory_mib} MiB, Linux {kernel}")
    }
}

pub fn is_lab() -> bool {
    std::env::var_os("BLASTWALL_LAB").is_some()
}

/// Watches the whole host, since the kernel finishes a teardown on threads of its own.
pub async fn falls_idle_within(patience: Duration) -> anyhow::Result<bool> {
    let deadline = Instant::now() + patience;
    loop {
        let before = busy_seconds()?;
        tokio::time::sleep(WINDOW).await;
        let idle = busy_seconds()? - before <= IDLE_CORES * WINDOW.as_secs_f64();
        if idle || Instant::now() >= deadline {
            return Ok(idle);
        }
    }
}

fn busy_seconds() -> anyhow::Result<f64> {
    // User, nice, system, hard and soft interrupts, and steal; each in hundredths of a second.
    const BUSY_COLUMNS: [usize; 6] = [1, 2, 3, 6, 7, 8];
    let stat = std::fs::read_to_string("/proc/stat")?;
    let column = |index| stat.split_whitespace().nth(index)?.parse::<f64>().ok();
    let ticks: Option<f64> = BUSY_COLUMNS.into_iter().map(column).sum();
    Ok(ticks.context("cannot parse /proc/stat")? / 100.0)
}
