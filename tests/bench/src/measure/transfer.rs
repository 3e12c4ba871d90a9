//! A large file, into a sandbox and out again: through the API, and on the bare agent's stream.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use blastwall_protocol::guest::{Client, Control, FileOp, Frame, GuestPath, Reply, Request};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use reqwest::{Body, Method};

use super::Measure;
use crate::rig::Rig;
use crate::series::Target::{AtLeast, AtMost};
use crate::series::{Sample, Workload};
use crate::usage;

const MIB: usize = 1 << 20;
const TRANSFER: Workload = Workload::named("transfer");
const RAW: [&str; 2] = ["raw upload", "raw download"];
const PATH: &str = "large";

pub fn measures() -> Vec<Measure> {
    let ours = [
        TRANSFER.series("upload", "MiB/s").against(RAW[0], AtLeast(0.8)),
        TRANSFER.series("download", "MiB/s").against(RAW[1], AtLeast(0.8)),
        TRANSFER.series("daemon's growth", "MiB").held_to(AtMost(32.0)),
    ];
    vec![
        Measure::heavy(RAW.map(|name| TRANSFER.series(name, "MiB/s")), |rig, _| Box::pin(raw(rig))),
        Measure::heavy(ours, |rig, _| Box::pin(in_new_sandbox(rig))),
    ]
}

fn chunks(rig: &Rig) -> impl Iterator<Item = Bytes> + use<> {
    std::iter::repeat_n(Bytes::from(vec![0x5a; MIB]), rig.transfer_mib)
}

fn rates(rig: &Rig, received: usize, [up, both]: [Duration; 2]) -> anyhow::Result<Vec<Sample>> {
    ensure!(received == rig.transfer_mib * MIB, "{received} bytes came back");
    Ok([up, both - up].map(|time| (rig.transfer_mib as f64 / time.as_secs_f64()).into()).into())
}

async fn in_new_sandbox(rig: &Rig) -> anyhow::Result<Vec<Sample>> {
    let sandbox = rig.unpooled.create().await?;
    let samples = through_the_api(rig, &sandbox.id).await;
    rig.unpooled.destroy(&sandbox.id).await.and(samples)
}

async fn through_the_api(rig: &Rig, sandbox: &str) -> anyhow::Result<Vec<Sample>> {
    let (daemon, path) = (&rig.unpooled, format!("/v1/sandboxes/{sandbox}/files?path={PATH}"));
    daemon.rest(2).await?;
    // Makes the kernel forget the process's peak so far.
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5")?;
    let before_kib = usage::status_kib(daemon.pid(), "VmRSS")?;

    let body = Body::wrap_stream(stream::iter(chunks(rig).map(std::io::Result::Ok)));
    let began = Instant::now();
    daemon.transfer(Method::PUT, &path).body(body).send().await?.error_for_status()?;
    let up = began.elapsed();
    let download = daemon.transfer(Method::GET, &path).send().await?.error_for_status()?;
    let received =
        download.bytes_stream().try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await?;
    let mut samples = rates(rig, received, [up, began.elapsed()])?;
    let value = (usage::status_kib(daemon.pid(), "VmHWM")? - before_kib) / 1024.0;
    samples.push(Sample { value, steps: vec![("MiB each way", rig.transfer_mib as f64)] });
    Ok(samples)
}

async fn raw(rig: &Rig) -> anyhow::Result<Vec<Sample>> {
    let guest = rig.bare.place()?.start(&[]).await?;
    let samples = on_the_stream(rig, &guest.agent).await;
    guest.end().await.and(samples)
}

async fn on_the_stream(rig: &Rig, agent: &Client) -> anyhow::Result<Vec<Sample>> {
    let request = |op| Request::File {
        user: rig.bare.manifest.template.user.clone(),
        cwd: None,
        path: GuestPath::new(PATH),
        op,
        rules: Vec::new(),
        unhindered: false,
    };
    let (chunks, began) = (chunks(rig), Instant::now());
    let mut channel = agent.open(&request(FileOp::write(None))).await?;
    for chunk in chunks {
        channel.send_data(&chunk).await?;
    }
    channel.send(&Control::End).await?;
    ensure!(matches!(channel.recv().await?, Frame::Message(Reply::Done)), "the upload failed");
    let up = began.elapsed();
    let (mut channel, mut received) = (agent.open(&request(FileOp::Read)).await?, 0);
    loop {
        match channel.recv().await? {
            Frame::Data(data) => received += data.len(),
            Frame::Message(Reply::Entry(_)) => {}
            Frame::Message(Reply::End) => return rates(rig, received, [up, began.elapsed()]),
            _ => bail!("the download failed"),
        }
    }
}
