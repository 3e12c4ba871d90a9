//! One cgroup per machine, outside the daemon's own, so that stopping the daemon spares them.
//!
//! Firecracker always gets limits. QEMU, which is for hosts that lack things, gets them where
//! cgroup v2 has the controllers; a VM's size bounds its CPU and memory either way.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use crate::config::{Shape, VmmKind};
use crate::host::checks::CONTROLLERS;
use crate::id::Id;

const CPU_PERIOD_MICROS: u32 = 100_000;
const MAX_THREADS: u32 = 256;

pub struct Cgroups {
    name: String,
    /// `None` without a writable cgroup v2.
    dir: Option<PathBuf>,
    limiting: bool,
}

impl Cgroups {
    pub fn new(installation: &str) -> Self {
        let name = format!("blastwall-{installation}");
        let mount = crate::host::cgroup_mount();
        let dir = mount.as_ref().map(|mount| mount.join(&name));
        let dir = dir.filter(|dir| fs::create_dir_all(dir).is_ok());
        let enable = CONTROLLERS.map(|controller| format!("+{controller}")).join(" ");
        let delegate = |dir: &Option<PathBuf>| {
            dir.as_ref()
                .is_some_and(|dir| fs::write(dir.join("cgroup.subtree_control"), &enable).is_ok())
        };
        let limiting = delegate(&dir) || (delegate(&mount) && delegate(&dir));
        Self { name, dir, limiting }
    }

    /// The machine's cgroup, relative to the mount.
    pub fn relative(&self, machine: Id) -> String {
        format!("{}/{machine}", self.name)
    }

    pub fn path(&self, machine: Id) -> Option<PathBuf> {
        self.dir.as_ref().map(|dir| dir.join(machine.to_string()))
    }

    pub fn create(&self, machine: Id, kind: VmmKind) -> anyhow::Result<()> {
        ensure!(
            self.limiting || kind == VmmKind::Qemu,
            "cannot make a cgroup with the cpu, memory and pids controllers"
        );
        self.path(machine).map_or(Ok(()), fs::create_dir).context("cannot make a cgroup")
    }

    pub fn limit(&self, machine: Id, kind: VmmKind, shape: Shape) -> anyhow::Result<()> {
        let Some(dir) = self.path(machine).filter(|_| self.limiting) else { return Ok(()) };
        // Beyond the guest's own share: the VMM's device thread, its heap and its page tables.
        let overhead_mib = if kind == VmmKind::Qemu { 512 } else { 128 };
        let memory_mib = u64::from(shape.memory_mib);
        let memory = (memory_mib + memory_mib / 64 + overhead_mib) << 20;
        let cpu = (u64::from(shape.vcpus) * 2 + 1) * u64::from(CPU_PERIOD_MICROS) / 2;
        for (file, value) in [
            ("cpu.max", format!("{cpu} {CPU_PERIOD_MICROS}")),
            ("memory.max", memory.to_string()),
            ("pids.max", MAX_THREADS.to_string()),
        ] {
            fs::write(dir.join(file), value).with_context(|| format!("cannot set {file}"))?;
        }
        Ok(())
    }

    /// Never raises what `limit` has allowed.
    pub fn throttle(&self, machine: Id, cpu_percent: u64) -> anyhow::Result<()> {
        let dir = self.path(machine).filter(|_| self.limiting);
        let file =
            dir.context("the machine has no cgroup with the cpu controller")?.join("cpu.max");
        let allowed = fs::read_to_string(&file).context("cannot read cpu.max")?;
        let allowed = allowed.split(' ').next().and_then(|quota| quota.parse().ok());
        let asked = cpu_percent.saturating_mul(u64::from(CPU_PERIOD_MICROS) / 100);
        let quota = asked.min(allowed.unwrap_or(asked));
        fs::write(file, format!("{quota} {CPU_PERIOD_MICROS}")).context("cannot set cpu.max")
    }

    /// Kills whatever is left in the cgroup, and removes it.
    pub fn destroy(&self, machine: Id) -> anyhow::Result<()> {
        let Some(dir) = self.path(machine) else { return Ok(()) };
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            match fs::remove_dir(&dir) {
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    fs::write(dir.join("cgroup.kill"), "1").ok();
                    std::thread::sleep(Duration::from_millis(5));
                }
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    bail!("cannot remove {}: {error}", dir.display())
                }
                _ => return Ok(()),
            }
        }
    }

    pub fn remove_if_empty(&self) {
        if let Some(dir) = &self.dir {
            fs::remove_dir(dir).ok();
        }
    }
}
