//! What a fork costs, against the least that it could: one snapshot, and a restore for each child.

use std::time::Instant;

use anyhow::ensure;
use blastwall_protocol::rest::{ForkResult, Forked, Snapshot};
use reqwest::Method;
use serde_json::json;

use super::{Measure, Sample, Workload};
use crate::rig::Rig;

const CHILDREN: usize = 20;
const FORK: Workload = Workload { name: "20 children", argv: &[] };
const FLOOR: &str = "snapshot + bare restores";
const SNAPSHOT: &str = "snapshot";

pub fn measures() -> Vec<Measure> {
    let measure = |name, baseline: Option<_>, take| {
        let target = baseline.map(|_| 1.0);
        Measure { name, workload: FORK, unit: "ms", baseline, target, heavy: true, take }
    };
    vec![
        measure(FLOOR, None, |rig, _| Box::pin(floor(rig))),
        measure("fork", Some(FLOOR), |rig, _| Box::pin(fork(rig))),
        measure(SNAPSHOT, None, |rig, _| Box::pin(snapshot(rig))),
        measure("source frozen", Some(SNAPSHOT), |rig, _| Box::pin(frozen(rig))),
    ]
}

async fn snapshot(rig: &Rig) -> anyhow::Result<Sample> {
    let (path, began) = (format!("/v1/sandboxes/{}/snapshots", rig.source), Instant::now());
    let snapshot: Snapshot = rig.unpooled.call(Method::POST, &path, None).await?.json().await?;
    let taken = began.elapsed();
    rig.unpooled.call(Method::DELETE, &format!("/v1/snapshots/{}", snapshot.id), None).await?;
    Ok(Sample::of_steps(&[("snapshot", taken)]))
}

async fn floor(rig: &Rig) -> anyhow::Result<Sample> {
    let (mut sample, mut restores) = (snapshot(rig).await?, 0.0);
    for _ in 0..CHILDREN {
        restores += rig.bare.run(&[]).await?.value;
    }
    sample.value += restores;
    sample.steps.push(("restores", restores));
    Ok(sample)
}

async fn fork(rig: &Rig) -> anyhow::Result<Sample> {
    let (path, body) = (format!("/v1/sandboxes/{}/fork", rig.source), json!({"count": CHILDREN}));
    let began = Instant::now();
    let forked: Forked = rig.unpooled.call(Method::POST, &path, Some(body)).await?.json().await?;
    let (done, mut failures) = (began.elapsed(), Vec::new());
    for child in forked.items {
        match child {
            ForkResult::Sandbox(child) => rig.unpooled.destroy(&child.id).await?,
            ForkResult::Error(problem) => failures.push(problem.detail),
        }
    }
    ensure!(failures.is_empty(), "children failed: {failures:?}");
    Ok(Sample::of_steps(&[("fork", done)]))
}

/// From the request to stop the source's vCPUs to the VMM's word that they run again.
async fn frozen(rig: &Rig) -> anyhow::Result<Sample> {
    let before = rig.unpooled.metric("blastwall_frozen_seconds_sum").await?;
    fork(rig).await?;
    let seconds = rig.unpooled.metric("blastwall_frozen_seconds_sum").await? - before;
    Ok(Sample { value: seconds * 1000.0, steps: Vec::new() })
}
