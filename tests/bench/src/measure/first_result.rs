//! How soon a command's result comes: from the bare VMM, a new sandbox, and one already in use.

use std::time::Instant;

use anyhow::ensure;
use blastwall_protocol::rest::StartedFrom;

use super::{Measure, Sample, Workload};
use crate::daemon::Daemon;
use crate::rig::Rig;

const BARE: &str = "bare";
const TRUE: Workload = Workload { name: "true", argv: &["true"] };
const PYTHON: Workload = Workload { name: "python", argv: &["python3", "-c", "print(6 * 7)"] };

pub fn measures() -> Vec<Measure> {
    let mut measures = Vec::new();
    for (workload, [hit, miss]) in [(TRUE, [Some(0.35), Some(1.5)]), (PYTHON, [None, None])] {
        let mut add = |name, target, take| {
            let baseline = (name != BARE).then_some(BARE);
            measures.push(Measure {
                name,
                workload,
                unit: "ms",
                baseline,
                target,
                heavy: false,
                take,
            });
        };
        add(BARE, None, |rig, workload| Box::pin(rig.bare.run(workload.argv)));
        add("pool hit", hit, |rig, workload| {
            Box::pin(in_new_sandbox(&rig.pooled, StartedFrom::Pool, workload))
        });
        add("pool miss", miss, |rig, workload| {
            Box::pin(in_new_sandbox(&rig.unpooled, StartedFrom::Restore, workload))
        });
        add("in use", None, |rig, workload| Box::pin(in_used_sandbox(rig, workload)));
    }
    measures
}

async fn in_new_sandbox(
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

async fn in_used_sandbox(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let began = Instant::now();
    rig.pooled.exec(&rig.in_use, workload.argv).await?;
    Ok(Sample::of_steps(&[("exec", began.elapsed())]))
}
