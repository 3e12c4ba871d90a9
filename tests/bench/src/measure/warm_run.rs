//! How soon a run reaches its first test: with nothing cached, and with its lockfile unchanged.
//!
//! The install step makes a virtual environment and installs setuptools into it, from the wheel
//! that Debian ships. So it downloads nothing, where most would.
//! Each time runs from the start of the upload to the test's first output.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use blastwall_protocol::rest::{CacheOutcome, Run, RunEvent, RunState, Upload};
use reqwest::Method;
use serde_json::json;

use super::{Measure, one};
use crate::daemon::Daemon;
use crate::rig::Rig;
use crate::series::Target::AtMost;
use crate::series::{Sample, Workload};

const FIRST: &str = "first run";
const TEST: Workload =
    Workload { name: "ci run", argv: &[".venv/bin/python", "-m", "unittest", "test_app"] };
const INSTALL: &str = "python3 -m venv .venv
    .venv/bin/pip install --no-index --find-links /usr/share/python-wheels -r requirements.txt";
const MARK: &str = "first test";

pub fn measures() -> Vec<Measure> {
    let warm = TEST.series("second run", "ms").against(FIRST, AtMost(0.2));
    vec![
        Measure::heavy([TEST.series(FIRST, "ms")], |rig, _| one(first(rig))),
        Measure::heavy([warm], |rig, _| one(second(rig))),
    ]
}

/// A trusted run that has to install, and writes the cache.
async fn first(rig: &Rig) -> anyhow::Result<Sample> {
    expecting(CacheOutcome::Saved, run(&rig.pooled, true).await?)
}

/// A stranger's run of other source files, with the same `requirements.txt`.
async fn second(rig: &Rig) -> anyhow::Result<Sample> {
    let mut taken = run(&rig.pooled, false).await?;
    // A round may come to this measure before any first run.
    if taken.0 == Some(CacheOutcome::Miss) {
        first(rig).await?;
        rig.settle().await?;
        taken = run(&rig.pooled, false).await?;
    }
    expecting(CacheOutcome::Hit, taken)
}

fn expecting(wanted: CacheOutcome, (cache, sample): Taken) -> anyhow::Result<Sample> {
    ensure!(cache == Some(wanted), "the install step's cache says {cache:?}, not {wanted:?}");
    Ok(sample)
}

type Taken = (Option<CacheOutcome>, Sample);

async fn run(daemon: &Daemon, is_first: bool) -> anyhow::Result<Taken> {
    let archive = project(if is_first { 1 } else { 2 })?;
    let began = Instant::now();
    let sent = daemon.transfer(Method::POST, "/v1/uploads").body(archive).send().await?;
    let upload: Upload = sent.error_for_status()?.json().await?;
    let request = json!({
        "source": {"upload_id": upload.id, "repository": "benchmark"},
        "trusted": is_first,
        "no_cache": is_first,
        "description": {"step": [
            {"name": "install", "run": INSTALL, "cache": {"inputs": ["requirements.txt"]}},
            {"name": "test", "run": TEST.argv.join(" ")},
        ]},
    });
    let created: Run = daemon.call(Method::POST, "/v1/runs", Some(request)).await?.json().await?;
    let mut ends = vec![("submit", began.elapsed())];
    let ended = follow(daemon, &created.id, began, &mut ends).await?;
    for path in [format!("/v1/uploads/{}", upload.id), format!("/v1/runs/{}", ended.id)] {
        daemon.call(Method::DELETE, &path, None).await?;
    }
    ensure!(ended.state == RunState::Passed, "the run did not pass: {:?}", ended.result);
    ensure!(ends.last().is_some_and(|(name, _)| *name == MARK), "the test printed nothing");
    Ok((ended.steps.first().and_then(|install| install.cache), Sample::of_steps(&ends)))
}

/// Notes when the test step starts, and when the test itself does.
async fn follow(
    daemon: &Daemon,
    id: &str,
    began: Instant,
    ends: &mut Vec<(&'static str, Duration)>,
) -> anyhow::Result<Run> {
    let log = daemon.transfer(Method::GET, &format!("/v1/runs/{id}/log")).send().await?;
    let (mut log, mut unread) = (log.error_for_status()?, Vec::new());
    while let Some(chunk) = log.chunk().await? {
        unread.extend(chunk);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            match serde_json::from_slice(unread.drain(..=end).as_slice())? {
                RunEvent::StepStarted { name, .. } if name == "test" => {
                    ends.push(("prepare", began.elapsed()));
                }
                RunEvent::Output { chunk, .. } if chunk.data.starts_with(MARK.as_bytes()) => {
                    ends.push((MARK, began.elapsed()));
                }
                RunEvent::Ended { run } => return Ok(*run),
                _ => {}
            }
        }
    }
    bail!("the log stopped before the run's end")
}

/// As a tar archive.
fn project(version: u32) -> anyhow::Result<Vec<u8>> {
    let test = format!(
        "import unittest, app\n\
         class Test(unittest.TestCase):\n \
           def test_app(self):\n  \
             print({MARK:?}, flush=True)\n  \
             import setuptools\n  \
             self.assertEqual(app.VERSION, {version})\n"
    );
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("requirements.txt"), "setuptools\n")?;
    fs::write(directory.path().join("app.py"), format!("VERSION = {version}\n"))?;
    fs::write(directory.path().join("test_app.py"), test)?;
    let mut tar = Command::new("tar");
    tar.current_dir(&directory).args(["-cf", "-", "requirements.txt", "app.py", "test_app.py"]);
    let output = tar.output().context("cannot run tar")?;
    ensure!(output.status.success(), "tar failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}
