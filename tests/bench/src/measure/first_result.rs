//! How soon a command's result comes: from the bare VMM, a new sandbox, and one already in use.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, ensure};
use blastwall_protocol::rest::StartedFrom;
use tokio::process::Command;

use super::{Measure, one};
use crate::Options;
use crate::daemon::Daemon;
use crate::rig::Rig;
use crate::series::Target::AtMost;
use crate::series::{Sample, Workload};
use crate::sys::Namespace;

const BARE: &str = "bare";
const IN_USE: &str = "in use";
const IN_GUEST: &str = "inside the guest";
const GVISOR: &str = "gVisor";
pub const TRUE: Workload = Workload { name: "true", argv: &["true"] };
pub const PYTHON: Workload = Workload { name: "python", argv: &["python3", "-c", "print(6 * 7)"] };
/// Neither the template's snapshot nor the pool has run this.
const UNWARMED: Workload = Workload { name: "perl", argv: &["perl", "-e", "print 6 * 7"] };

/// Each spawn follows a rest, as a client's does.
const TIME_A_SPAWN: &str = "
import os, sys, time
def spawn():
    time.sleep(0.05)
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    assert status == 0
    return time.perf_counter() - began
print(1000 * sorted(spawn() for _ in range(3))[1])";

pub fn measures(options: &Options) -> Vec<Measure> {
    let mut measures = Vec::new();
    for of in [TRUE, PYTHON, UNWARMED] {
        let is_true = of.name == TRUE.name;
        let most = |ratio| is_true.then_some(AtMost(ratio));
        let mut hit =
            of.series("pool hit", "ms").against(BARE, most(0.2)).against(IN_USE, most(1.5));
        let mut in_use = of.series(IN_USE, "ms");
        let mut peers = Vec::new();
        if is_true {
            in_use = in_use.against(IN_GUEST, most(1.5));
            peers.push(Measure::light(of.series(IN_GUEST, "ms"), |rig, of| one(in_guest(rig, of))));
        }
        if is_true && !options.is_firecracker() {
            hit = hit.against(GVISOR, most(0.5));
            peers.push(Measure::light(of.series(GVISOR, "ms"), |rig, of| one(in_gvisor(rig, of))));
        }
        measures.extend([
            Measure::light(of.series(BARE, "ms"), |rig, of| one(rig.bare.run(of.argv))),
            Measure::light(hit, |rig, of| one(in_new_sandbox(&rig.pooled, StartedFrom::Pool, of))),
            Measure::light(of.series("pool miss", "ms").against(BARE, most(1.15)), |rig, of| {
                one(in_new_sandbox(&rig.unpooled, StartedFrom::Restore, of))
            }),
            Measure::light(in_use, |rig, of| one(in_used_sandbox(rig, of))),
        ]);
        measures.extend(peers);
    }
    measures
}

pub async fn in_new_sandbox(
    daemon: &Daemon,
    expected: StartedFrom,
    workload: Workload,
) -> anyhow::Result<Sample> {
    let began = Instant::now();
    let sandbox = daemon.create().await?;
    let created = began.elapsed();
    let outcome = daemon.exec(&sandbox.id, workload.argv).await;
    let done = began.elapsed();
    daemon.destroy(&sandbox.id).await?;
    outcome?;
    let source = sandbox.started_from;
    ensure!(source == expected, "the sandbox came from {source:?}, not {expected:?}");
    Ok(Sample::of_steps(&[("create", created), ("exec", done)]))
}

pub async fn in_used_sandbox(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let began = Instant::now();
    rig.pooled.exec(&rig.in_use, workload.argv).await?;
    Ok(began.elapsed().into())
}

/// In a sandbox of its own, since Python would push the agent out of an emulator's caches.
async fn in_guest(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let argv = [&["python3", "-c", TIME_A_SPAWN], workload.argv].concat();
    Ok(rig.pooled.exec(&rig.timing, &argv).await?.trim().parse::<f64>()?.into())
}

/// With no network and no cgroup, which spares it work and leaves the host's settings alone.
async fn in_gvisor(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let (namespace, state) = (Namespace::with_tap()?, tempfile::tempdir_in(&rig.scratch)?);
    let mut runsc = Command::new("runsc");
    runsc.arg("--root").arg(state.path()).args(["--network=none", "--ignore-cgroups", "do"]);
    runsc.args(workload.argv).stdin(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let (began, running) = namespace.within(|| (Instant::now(), runsc.spawn()))?;
    let output = running.context("cannot run gVisor's runsc")?.wait_with_output().await?;
    let time = began.elapsed();
    ensure!(output.status.success(), "runsc failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(time.into())
}
