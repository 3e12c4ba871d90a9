//! How much the daemon's memory grows while a large file goes into a sandbox and out again.

use std::fs;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use reqwest::{Body, Method};

use super::{Measure, Sample, Workload};
use crate::rig::Rig;

const MIB: usize = 1 << 20;

pub fn measures() -> Vec<Measure> {
    vec![Measure {
        name: "daemon's growth",
        workload: Workload { name: "transfer", argv: &[] },
        unit: "MiB",
        baseline: None,
        target: Some(32.0),
        heavy: true,
        take: |rig, _| Box::pin(in_new_sandbox(rig)),
    }]
}

async fn in_new_sandbox(rig: &Rig) -> anyhow::Result<Sample> {
    let sandbox = rig.unpooled.create().await?;
    let sample = growth(rig, &sandbox.id).await;
    rig.unpooled.destroy(&sandbox.id).await.and(sample)
}

async fn growth(rig: &Rig, sandbox: &str) -> anyhow::Result<Sample> {
    let (daemon, size_mib) = (&rig.unpooled, rig.transfer_mib);
    let path = format!("/v1/sandboxes/{sandbox}/files?path=large");
    // Makes the kernel forget the process's peak so far.
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5")?;
    let before = memory_mib(daemon.pid(), "VmRSS")?;

    let chunk = Bytes::from(vec![0x5a; MIB]);
    let body = stream::iter(std::iter::repeat_n(chunk, size_mib).map(std::io::Result::Ok));
    daemon
        .transfer(Method::PUT, &path)
        .body(Body::wrap_stream(body))
        .send()
        .await?
        .error_for_status()?;
    let download = daemon.transfer(Method::GET, &path).send().await?.error_for_status()?;
    let received =
        download.bytes_stream().try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await?;
    ensure!(received == size_mib * MIB, "{received} bytes came back");
    let value = memory_mib(daemon.pid(), "VmHWM")? - before;
    Ok(Sample { value, steps: vec![("MiB each way", size_mib as f64)] })
}

fn memory_mib(pid: u32, field: &str) -> anyhow::Result<f64> {
    let kib = blastwall_daemon::host::proc_field(&format!("/proc/{pid}/status"), field);
    let kib: f64 = kib.context("the daemon is gone")?.trim_end_matches("kB").trim().parse()?;
    Ok(kib / 1024.0)
}
