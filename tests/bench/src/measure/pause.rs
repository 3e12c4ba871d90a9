//! What saving a large guest costs when it has changed little, against saving all its memory.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use blastwall_daemon::host::layout::DataDir;
use blastwall_daemon::vmm::file;
use blastwall_protocol::rest::{Sandbox, Snapshot};
use reqwest::Method;
use serde_json::json;

use super::Measure;
use crate::Options;
use crate::bare::Bare;
use crate::daemon::Daemon;
use crate::rig::Rig;
use crate::series::Target::AtMost;
use crate::series::{Sample, Series, Workload};

const MEMORY_MIB: u32 = 2048;
const CHANGE: Workload = Workload {
    name: "32 MiB changed",
    argv: &["dd", "if=/dev/zero", "of=/dev/shm/changed", "bs=1M", "count=32"],
};
const FULL: [&str; 2] = ["full snapshot", "full snapshot's space"];

pub fn measures(options: &Options) -> Vec<Measure> {
    let compared = options.is_firecracker();
    let beside = |series: Series, index: usize, most: Option<f64>| {
        if compared { series.against(FULL[index], most.map(AtMost)) } else { series }
    };
    let [pause, pause_space, snapshot, snapshot_space] = [
        ("pause", "ms", 0),
        ("pause's space", "MiB", 1),
        ("snapshot", "ms", 0),
        ("snapshot's space", "MiB", 1),
    ]
    .map(|(name, unit, index)| beside(CHANGE.series(name, unit), index, Some(0.15)));
    let round_trip = beside(CHANGE.series("pause and resume", "ms"), 0, None);
    let mut measures = vec![
        Measure::heavy([pause, pause_space, round_trip], |rig, _| {
            Box::pin(in_changed_sandbox(&rig.unpooled, pause_and_resume))
        }),
        Measure::heavy([snapshot, snapshot_space], |rig, _| {
            Box::pin(in_changed_sandbox(&rig.unpooled, take_snapshot))
        }),
    ];
    if compared {
        let series = [CHANGE.series(FULL[0], "ms"), CHANGE.series(FULL[1], "MiB")];
        measures.insert(0, Measure::heavy(series, |rig, _| Box::pin(full(rig))));
    }
    measures
}

async fn create(daemon: &Daemon) -> anyhow::Result<String> {
    let body = Some(json!({"memory_mib": MEMORY_MIB}));
    Ok(daemon.call(Method::POST, "/v1/sandboxes", body).await?.json::<Sandbox>().await?.id)
}

async fn in_changed_sandbox(
    daemon: &Daemon,
    measure: impl AsyncFn(&Daemon, &str) -> anyhow::Result<Vec<Sample>>,
) -> anyhow::Result<Vec<Sample>> {
    let id = create(daemon).await?;
    let samples = async {
        daemon.exec(&id, CHANGE.argv).await?;
        daemon.rest(2).await?;
        rustix::fs::syncfs(std::fs::File::open(daemon.state_dir())?)?;
        measure(daemon, &format!("/v1/sandboxes/{id}")).await
    };
    let samples = samples.await;
    daemon.destroy(&id).await.and(samples)
}

async fn pause_and_resume(daemon: &Daemon, sandbox: &str) -> anyhow::Result<Vec<Sample>> {
    let (before, began) = (blobs(daemon)?, Instant::now());
    daemon.call(Method::POST, &format!("{sandbox}/pause"), None).await?;
    let paused = began.elapsed();
    let (space, began) = (added_mib(daemon, &before)?, Instant::now());
    daemon.call(Method::POST, &format!("{sandbox}/resume"), None).await?;
    let both = Sample::of_steps(&[("pause", paused), ("resume", paused + began.elapsed())]);
    Ok(vec![paused.into(), space.into(), both])
}

async fn take_snapshot(daemon: &Daemon, sandbox: &str) -> anyhow::Result<Vec<Sample>> {
    let (before, began) = (blobs(daemon)?, Instant::now());
    let taken = daemon.call(Method::POST, &format!("{sandbox}/snapshots"), None).await?;
    let (time, space) = (began.elapsed(), added_mib(daemon, &before)?);
    let path = format!("/v1/snapshots/{}", taken.json::<Snapshot>().await?.id);
    daemon.call(Method::DELETE, &path, None).await?;
    Ok(vec![time.into(), space.into()])
}

/// The bare VMM's, of memory and devices alone.
async fn full(rig: &Rig) -> anyhow::Result<Vec<Sample>> {
    // So that the template has a snapshot of this size.
    rig.unpooled.destroy(&create(&rig.unpooled).await?).await?;
    rig.settle().await?;
    let bare = Bare::new(rig.unpooled.state_dir(), &rig.scratch, MEMORY_MIB).await?;
    let guest = bare.place()?.start(CHANGE.argv).await?;
    let (mut api, began) = (guest.firecracker().await?, Instant::now());
    api.freeze().await?;
    api.save(true).await?;
    let time = began.elapsed();
    let space =
        mib(&guest.dir().join(file::SAVED_MEMORY)) + mib(&guest.dir().join(file::SAVED_STATE));
    guest.end().await?;
    Ok(vec![time.into(), space.into()])
}

fn mib(file: &Path) -> f64 {
    file.metadata().map_or(0.0, |file| file.blocks() as f64 / 2048.0)
}

fn blobs(daemon: &Daemon) -> anyhow::Result<HashMap<OsString, f64>> {
    let entries = std::fs::read_dir(DataDir(daemon.state_dir().join("data")).blobs())?;
    Ok(entries.flatten().map(|entry| (entry.file_name(), mib(&entry.path()))).collect())
}

fn added_mib(daemon: &Daemon, before: &HashMap<OsString, f64>) -> anyhow::Result<f64> {
    let added = blobs(daemon)?.into_iter().filter(|(name, _)| !before.contains_key(name));
    Ok(added.map(|(_, mib)| mib).sum())
}
