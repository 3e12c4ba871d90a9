//! A pool that nobody has used for a while: what its machines take, and how soon they answer.

use std::time::{Duration, Instant};

use anyhow::Context;
use blastwall_protocol::rest::StartedFrom;

use super::first_result::{PYTHON, TRUE, in_new_sandbox};
use crate::daemon::Daemon;
use crate::rig::{POOL_SIZE, Rig};
use crate::series::Target::AtMost;
use crate::series::{Sample, Series, Workload};
use crate::{Options, usage};

pub const IDLE: Workload = Workload { name: "idle pool", ..TRUE };
const FRESH: &str = "fresh pool hit";
const MOST_MACHINES: u16 = 9;

/// It idles while the other measures are taken.
pub struct IdlePool {
    daemon: Daemon,
    size: usize,
    full_at: Instant,
}

impl IdlePool {
    pub async fn start(options: &Options) -> anyhow::Result<Self> {
        let size = options.samples.min(MOST_MACHINES).into();
        // With no spare jails, each of its VMMs has a guest.
        let daemon = Daemon::start(options, size, 0).await?;
        daemon.rest(0).await?;
        Ok(Self { daemon, size, full_at: Instant::now() })
    }

    pub async fn series(self, rig: &Rig, options: &Options) -> anyhow::Result<Vec<Series>> {
        let Self { daemon, size, full_at } = self;
        eprintln!("Waiting until a pool has idled for {} seconds", options.idle_seconds);
        let wait = Duration::from_secs(options.idle_seconds).saturating_sub(full_at.elapsed());
        tokio::time::sleep(wait).await;
        let pooled = private_memory(&daemon)?;

        let mut fresh = IDLE.series(FRESH, "ms");
        let mut aged = IDLE.series("idled pool hit", "ms").against(FRESH, AtMost(1.25));
        // These may have idled too.
        for _ in 0..POOL_SIZE {
            rig.settle().await?;
            in_new_sandbox(&rig.pooled, StartedFrom::Pool, IDLE).await?;
        }
        // A pool hands out its oldest machine first.
        for _ in 0..size {
            for (from, series) in [(&rig.pooled, &mut fresh), (&daemon, &mut aged)] {
                daemon.rest(0).await?;
                let idle = rig.settle().await?;
                series.record(in_new_sandbox(from, StartedFrom::Pool, IDLE).await, idle);
            }
        }

        daemon.exec(&daemon.create().await?.id, PYTHON.argv).await?;
        daemon.rest(1).await?;
        let used = private_memory(&daemon)?.into_iter().max_by(|a, b| a.value.total_cmp(&b.value));
        let most = options.is_firecracker().then_some(AtMost(10.0));
        Ok(vec![
            fresh,
            aged,
            IDLE.series("private memory", "MiB").held_to(most).with(pooled),
            IDLE.series("the same after Python", "MiB").with([used.context("no VMM runs")?]),
        ])
    }
}

fn private_memory(daemon: &Daemon) -> anyhow::Result<Vec<Sample>> {
    daemon.vmms()?.into_iter().map(usage::private_mib).collect()
}
