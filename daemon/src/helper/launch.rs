//! Starts a VMM behind its walls. No request can leave one of them out.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::cgroup::Cgroups;
use super::jail::Jail;
use super::process::Process;
use crate::config::VmmKind;
use crate::{net, sys};

/// Gives the VMM's pidfd.
pub fn launch(
    jail: &Jail,
    cgroups: &Cgroups,
    build: &Path,
    args: &[String],
    output: OwnedFd,
) -> anyhow::Result<OwnedFd> {
    let namespace = jail.namespace.lock().take().context("the VMM was started before")?;
    net::enter(&namespace)?;
    let command = |program: &Path| {
        let mut command = Command::new(program);
        command.env_clear().stdin(Stdio::null());
        command.stdout(output.try_clone()?).stderr(output.try_clone()?);
        std::io::Result::Ok(command)
    };
    let pid = match jail.kind() {
        VmmKind::Firecracker => firecracker(command(&build.join("jailer"))?, jail, cgroups, build)?,
        VmmKind::Qemu => qemu(command(Path::new("./qemu"))?, jail, cgroups, build, args)?,
    };
    let process = Process::of(pid)?;
    // If memory runs out sooner than sandboxes can be paused, the kernel ends one and not the daemon.
    fs::write(format!("/proc/{pid}/oom_score_adj"), "1000").context("cannot set oom_score_adj")?;

    if cgroups.path(jail.id).is_some() {
        // The jailer says nothing when it applies no cgroup.
        let joined = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        ensure!(joined.contains(&cgroups.relative(jail.id)), "the VMM is not in its cgroup");
    }
    jail.record_process(process.clone())?;
    process.open()
}

fn firecracker(
    mut jailer: Command,
    jail: &Jail,
    cgroups: &Cgroups,
    build: &Path,
) -> anyhow::Result<i32> {
    // Firecracker inherits this. Where huge pages are the default, each of its threads' stacks
    // would take 2 MiB. A guest's memory has no use for them, since its changes are tracked by page.
    rustix::thread::disable_transparent_huge_pages(true).context("cannot turn off huge pages")?;
    let uid = jail.uid().to_string();
    jailer.args(["--id", &jail.id.to_string(), "--uid", &uid, "--gid", &uid, "--new-pid-ns"]);
    jailer.arg("--exec-file").arg(build.join("firecracker"));
    jailer.arg("--chroot-base-dir").arg(&jail.base);
    jailer.args(["--cgroup-version", "2", "--parent-cgroup", &cgroups.relative(jail.id)]);
    jailer.args(["--", "--api-sock", "api.sock", "--level", "Warning"]);
    let status = jailer.status().context("cannot run the jailer")?;
    ensure!(status.success(), "the jailer failed ({status})");
    // No guest has run yet, so the jail's contents can still be believed.
    Ok(fs::read_to_string(jail.root().join("firecracker.pid"))?.trim().parse()?)
}

fn qemu(
    mut qemu: Command,
    jail: &Jail,
    cgroups: &Cgroups,
    build: &Path,
    args: &[String],
) -> anyhow::Result<i32> {
    for entry in fs::read_dir(build).context("the QEMU build is gone")? {
        let entry = entry?;
        jail.link(File::open(entry.path())?, &entry.file_name().to_string_lossy())?;
    }
    let tap = sys::open_tap(net::TAP)?;
    qemu.current_dir(jail.root()).env("QEMU_MODULE_DIR", ".").args(args);
    qemu.args(["-netdev", &format!("tap,id=net,fd={}", tap.as_raw_fd())]);
    qemu.args([
        "-sandbox",
        "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
    ]);
    let procs =
        cgroups.path(jail.id).map(|dir| File::options().write(true).open(dir.join("cgroup.procs")));
    sys::confine(&mut qemu, procs.transpose()?, tap, jail.uid());
    sys::unshare(sys::Namespace::Pid)?;
    Ok(qemu.spawn().context("cannot run QEMU")?.id().try_into()?)
}
