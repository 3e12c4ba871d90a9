//! What a fork costs, against the least that it could: one snapshot, and a restore for each child.

use std::time::Instant;

use anyhow::ensure;
use blastwall_protocol::rest::{ForkResult, Forked, Snapshot};
use futures::future::try_join_all;
use reqwest::Method;
use serde_json::json;

use super::{Measure, one};
use crate::rig::Rig;
use crate::series::Target::AtMost;
use crate::series::{Sample, Workload};

const CHILDREN: usize = 20;
/// Until each child has run a command, as the bare VMM does in every other measure.
const TO_RESULT: Workload = Workload { name: "fork results", argv: &["true"] };
/// Until each child is ready. The bare VMM then stops at the agent's first word, with a guest whose
/// clock, entropy and identity are still the snapshot's.
const TO_READY: Workload = Workload::named("fork ready");
const FLOOR: &str = "snapshot + 20 bare";
const SNAPSHOT: &str = "snapshot";

pub fn measures() -> Vec<Measure> {
    let mut measures = Vec::new();
    for of in [TO_RESULT, TO_READY] {
        let ours = of.series("fork of 20", "ms").against(FLOOR, AtMost(1.0));
        measures.push(Measure::heavy([of.series(FLOOR, "ms")], |rig, of| one(floor(rig, of))));
        measures.push(Measure::heavy([ours], |rig, of| one(fork(rig, of))));
    }
    let still = TO_READY.series("source frozen", "ms").against(SNAPSHOT, AtMost(1.0));
    measures.push(Measure::heavy([TO_READY.series(SNAPSHOT, "ms")], |rig, _| one(snapshot(rig))));
    measures.push(Measure::heavy([still], |rig, _| one(frozen(rig))));
    measures
}

async fn snapshot(rig: &Rig) -> anyhow::Result<Sample> {
    let (path, began) = (format!("/v1/sandboxes/{}/snapshots", rig.source), Instant::now());
    let snapshot: Snapshot = rig.unpooled.call(Method::POST, &path, None).await?.json().await?;
    let taken = began.elapsed();
    rig.unpooled.call(Method::DELETE, &format!("/v1/snapshots/{}", snapshot.id), None).await?;
    Ok(Sample::of_steps(&[("snapshot", taken)]))
}

async fn floor(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let (mut sample, mut restores) = (snapshot(rig).await?, 0.0);
    for _ in 0..CHILDREN {
        restores += rig.bare.run(workload.argv).await?.value;
    }
    sample.value += restores;
    sample.steps.push(("restores", restores));
    Ok(sample)
}

async fn fork(rig: &Rig, workload: Workload) -> anyhow::Result<Sample> {
    let (path, body) = (format!("/v1/sandboxes/{}/fork", rig.source), json!({"count": CHILDREN}));
    let began = Instant::now();
    let forked: Forked = rig.unpooled.call(Method::POST, &path, Some(body)).await?.json().await?;
    let mut steps = vec![("fork", began.elapsed())];
    let (mut children, mut failures) = (Vec::new(), Vec::new());
    for child in forked.items {
        match child {
            ForkResult::Sandbox(child) => children.push(child.id),
            ForkResult::Error(problem) => failures.push(problem.detail),
        }
    }
    if !workload.argv.is_empty() {
        let ran =
            try_join_all(children.iter().map(|child| rig.unpooled.exec(child, workload.argv)))
                .await;
        steps.push(("exec", began.elapsed()));
        failures.extend(ran.err().map(|error| format!("{error:#}")));
    }
    for child in &children {
        rig.unpooled.destroy(child).await?;
    }
    ensure!(failures.is_empty(), "children failed: {failures:?}");
    Ok(Sample::of_steps(&steps))
}

/// From the request to stop the source's vCPUs to the VMM's word that they run again.
async fn frozen(rig: &Rig) -> anyhow::Result<Sample> {
    let before = rig.unpooled.metric("blastwall_frozen_seconds_sum").await?;
    fork(rig, TO_READY).await?;
    let seconds = rig.unpooled.metric("blastwall_frozen_seconds_sum").await? - before;
    Ok((seconds * 1000.0).into())
}
