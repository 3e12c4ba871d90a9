//! Whether this host can run the configured VMM, and the fix for each thing that it lacks.

use std::path::Path;

use rustix::fs::StatVfsMountFlags;
use serde::Serialize;

use super::{cgroup_mount, find_program, proc_field, vmm_build};
use crate::config::{Config, VmmKind};

pub const QEMU_POINTER: &str = "Where Firecracker cannot run, `--vmm qemu` emulates the same \
                                guests in software, which is slower and no security boundary";
pub const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const ADVISED_FREE_GIB: u64 = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

impl Check {
    pub fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), fix: None }
    }

    pub fn failed(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name, status: Status::Failed, detail: detail.into(), fix: Some(fix.into()) }
    }

    pub fn only_warn(self) -> Self {
        let status = if self.status == Status::Ok { Status::Ok } else { Status::Warning };
        Self { status, ..self }
    }
}

/// The checks that need no guest.
pub fn all(config: &Config) -> Vec<Check> {
    let mut checks = match config.vmm {
        VmmKind::Firecracker => vec![kvm(), cgroups()],
        VmmKind::Qemu => vec![],
    };
    checks.extend([vmm_build::check(config), tap(), tools(), disk(config)]);
    checks
}

fn kvm() -> Check {
    // Some clouds offer a `/dev/kvm` that opens and still cannot run a stock kernel.
    let flags = proc_field("/proc/cpuinfo", "flags").unwrap_or_default();
    let accelerated = flags.split(' ').any(|flag| flag == "vmx" || flag == "svm");
    if !accelerated {
        return Check::failed(
            "kvm",
            "KVM cannot run a guest here: the CPU offers no hardware virtualisation (vmx or svm)",
            "Turn it on in the firmware, or use a bare-metal or nested-virtualisation instance",
        );
    }
    match kvm_ioctls::Kvm::new().and_then(|kvm| kvm.create_vm()?.create_vcpu(0)) {
        Ok(_) => Check::ok("kvm", "/dev/kvm makes a VM and a vCPU"),
        Err(error) if error.errno() == libc::EACCES && !rustix::process::geteuid().is_root() => {
            Check::ok("kvm", "/dev/kvm exists; only root can try it")
        }
        Err(error) => Check::failed(
            "kvm",
            format!("/dev/kvm cannot make a VM: {error}"),
            "Load `kvm_intel` or `kvm_amd` with modprobe; in a container, pass /dev/kvm in",
        ),
    }
}

fn cgroups() -> Check {
    let read = |mount: &Path| std::fs::read_to_string(mount.join("cgroup.controllers")).ok();
    let offered = cgroup_mount().and_then(|mount| read(&mount)).unwrap_or_default();
    let is_missing = |name: &&str| !offered.split_whitespace().any(|other| other == *name);
    let missing: Vec<_> = CONTROLLERS.into_iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Check::ok("cgroups", "cgroup v2 has the cpu, memory and pids controllers");
    }
    Check::failed(
        "cgroups",
        format!("cgroup v2 lacks these controllers: {}", missing.join(", ")),
        "Boot with `systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all`",
    )
}

fn tap() -> Check {
    if Path::new("/dev/net/tun").exists() {
        return Check::ok("tap", "/dev/net/tun exists");
    }
    let fix = "Run `modprobe tun`; in a container, pass /dev/net/tun in";
    Check::failed("tap", "/dev/net/tun does not exist", fix)
}

fn tools() -> Check {
    match missing_tools(&[("nft", "nftables"), ("mke2fs", "e2fsprogs")]) {
        None => Check::ok("tools", "nft and mke2fs are installed"),
        Some((detail, fix)) => Check::failed("tools", detail, fix),
    }
}

/// What is missing of these programs and how to install it, given each one's package.
pub fn missing_tools(tools: &[(&str, &str)]) -> Option<(String, String)> {
    let (programs, packages): (Vec<_>, Vec<_>) =
        tools.iter().copied().filter(|(program, _)| find_program(program).is_none()).unzip();
    (!programs.is_empty()).then(|| {
        let detail = format!("not installed: {}", programs.join(", "));
        (detail, format!("Run `sudo apt-get install {}`", packages.join(" ")))
    })
}

fn disk(config: &Config) -> Check {
    let dir = std::path::absolute(&config.state_dir).unwrap_or_default();
    let shown = dir.display();
    let Some(fs) = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok()) else {
        return Check::failed("disk", format!("{shown} cannot be reached"), "Set `state_dir`");
    };
    let mut forbidden = StatVfsMountFlags::NOEXEC | StatVfsMountFlags::RDONLY;
    forbidden.set(StatVfsMountFlags::NODEV, config.vmm == VmmKind::Firecracker);
    if fs.f_flag.intersects(forbidden) {
        return Check::failed(
            "disk",
            format!("{shown} is on a mount that is read-only, noexec or nodev"),
            "Set `state_dir` to a directory where jails can hold programs and devices",
        );
    }
    let free_gib = fs.f_bavail.saturating_mul(fs.f_frsize) >> 30;
    let detail = format!("{free_gib} GiB free for {shown}");
    if free_gib >= ADVISED_FREE_GIB {
        return Check::ok("disk", detail);
    }
    let fix = format!("Make {ADVISED_FREE_GIB} GiB free, or set `state_dir` to a larger disk");
    Check::failed("disk", detail, fix).only_warn()
}
