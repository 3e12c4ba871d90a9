//! What changes between 10 live sandboxes and 100, and what each costs while it does nothing.

use std::time::{Duration, Instant};

use blastwall_protocol::rest::StartedFrom;

use super::first_result::{TRUE, in_new_sandbox, in_used_sandbox};
use crate::rig::{RESIDENTS, Rig};
use crate::series::Target::AtMost;
use crate::series::{Sample, Series, Workload};
use crate::{Options, usage};

pub const DENSITY: Workload = Workload { name: "density", ..TRUE };
const FEW: usize = 10;
const MANY: usize = 100;
const AMONG_FEW: [&str; 2] = ["pool hit among 10", "exec among 10"];
const AMONG_MANY: [&str; 2] = ["pool hit among 100", "exec among 100"];
/// Covers several of the daemon's checks on each guest.
const WATCHED: Duration = Duration::from_secs(30);

/// Leaves its sandboxes on the rig.
pub async fn series(rig: &Rig, options: &Options) -> anyhow::Result<Vec<Series>> {
    let mut few = AMONG_FEW.map(|name| DENSITY.series(name, "ms"));
    let mut many = [0, 1].map(|index| {
        DENSITY.series(AMONG_MANY[index], "ms").against(AMONG_FEW[index], AtMost(1.25))
    });
    let (daemon, mut live, mut heap_kib) = (&rig.pooled, RESIDENTS, Vec::new());
    for (wanted, [hit, exec]) in [(FEW, &mut few), (MANY, &mut many)] {
        eprintln!("Measuring among {wanted} sandboxes");
        for _ in live..wanted {
            daemon.exec(&daemon.create().await?.id, DENSITY.argv).await?;
        }
        live = wanted;
        for _ in 0..options.samples {
            let idle = rig.settle_with(live).await?;
            hit.record(in_new_sandbox(daemon, StartedFrom::Pool, DENSITY).await, idle);
            let idle = rig.settle_with(live).await?;
            exec.record(in_used_sandbox(rig, DENSITY).await, idle);
        }
        let heaps = daemon.processes()?.into_iter().map(|pid| usage::status_kib(pid, "RssAnon"));
        heap_kib.push(heaps.sum::<anyhow::Result<f64>>()?);
    }
    let heap = Sample::from((heap_kib[1] - heap_kib[0]) / (MANY - FEW) as f64);

    let groups = [daemon.vmms()?, daemon.processes()?];
    let seconds = |group: usize| usage::cpu_seconds(&groups[group]);
    let (before, began) = ([seconds(0)?, seconds(1)?], Instant::now());
    tokio::time::sleep(WATCHED).await;
    let each = 100.0 / began.elapsed().as_secs_f64() / MANY as f64;
    let (vmm, own) = ((seconds(0)? - before[0]) * each, (seconds(1)? - before[1]) * each);
    let cpu = Sample { value: vmm + own, steps: vec![("VMM", vmm), ("daemon", own)] };

    let mut series: Vec<_> = few.into_iter().chain(many).collect();
    series.extend([
        DENSITY.series("daemon's memory, each", "KiB").held_to(AtMost(256.0)).with([heap]),
        DENSITY.series("idle CPU, each", "% core").held_to(AtMost(1.0)).with([cpu]),
    ]);
    Ok(series)
}
