//! Blastwall's benchmark. `docs/performance.md` describes the method.
//!
//! Every round takes one sample of each measure, so that a busy spell on the host hits all alike.
//! No sample is dropped but those of the first round, and a failure is counted, never retried.

mod bare;
mod daemon;
mod host;
mod measure;
mod report;
mod rig;
mod series;
mod sys;
mod usage;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::host::{Guests, Setup};
use self::measure::Measure;
use self::measure::density::{self, DENSITY};
use self::measure::idle::{IDLE, IdlePool};
use self::report::Report;
use self::rig::{POOL_SIZE, Rig};
use self::series::{Series, Workload};

/// Times sandboxes against the bare VMM, on daemons of its own, which needs root.
///
/// `--only rules,proxied,replay` takes the measures that need no guest, no other option and no root.
#[derive(Parser)]
struct Options {
    /// The binary to measure
    #[arg(long, value_name = "FILE")]
    blastwall: Option<PathBuf>,
    #[arg(long, value_parser = ["firecracker", "qemu"])]
    vmm: Option<String>,
    /// Also write the report, with every sample, to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Samples of each measure
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Take only the measures whose `of` column holds one of these texts
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    only: Vec<String>,
    /// Samples of each burst, fork, pause, transfer and run, if that is fewer
    #[arg(long, default_value_t = 3)]
    heavy_samples: u16,
    /// How many sandboxes a burst asks for at once
    #[arg(long, default_value_t = 10 * POOL_SIZE, value_name = "COUNT")]
    burst: usize,
    /// How long a pool idles before it is measured
    #[arg(long, default_value_t = 300, value_name = "SECONDS")]
    idle_seconds: u64,
    /// The size of the file that is transferred
    #[arg(long, default_value_t = 1024, value_name = "MIB")]
    transfer_mib: usize,
    /// How long to wait for an idle host before each sample
    #[arg(long, default_value_t = 2000, value_name = "MILLISECONDS")]
    settle_ms: u32,
    /// Where the daemons keep their state. On a tmpfs, flushes would cost nothing
    #[arg(long, default_value = "/var/tmp", value_name = "DIR")]
    scratch_dir: PathBuf,
}

impl Options {
    /// The binary and the VMM.
    fn subject(&self) -> anyhow::Result<(&Path, &str)> {
        let subject = self.blastwall.as_deref().zip(self.vmm.as_deref());
        subject.context("the measures of sandboxes need --blastwall and --vmm")
    }

    fn is_firecracker(&self) -> bool {
        self.vmm.as_deref() == Some("firecracker")
    }

    fn wants(&self, workload: Workload) -> bool {
        self.only.is_empty() || self.only.iter().any(|text| workload.name.contains(text))
    }
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    // First, while no daemon of the benchmark's competes for the processor. On the lab's emulated
    // one, they would say nothing that the host itself does not say better.
    let mut series = if host::is_lab() { Vec::new() } else { measure::without_guests(&options)? };
    let (measures, mut guests) = (measure::on_the_rig(&options), None);
    if !measures.is_empty() || options.wants(IDLE) || options.wants(DENSITY) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (described, found) = runtime.block_on(until_stopped(on_rig(&options, measures)))?;
        (guests, series) = (Some(described), [found, series].concat());
    }
    ensure!(!series.is_empty(), "no measure is of `{}`", options.only.join(","));
    let report = Report::new(Setup::describe(guests), &series);
    print!("{report}");
    if let Some(path) = &options.json {
        std::fs::write(path, serde_json::to_string_pretty(&report)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(report.failures() == 0, "{} samples failed", report.failures());
    Ok(())
}

/// A signal drops the work, and with it the daemons.
async fn until_stopped<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = work => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

async fn on_rig(
    options: &Options,
    mut measures: Vec<Measure>,
) -> anyhow::Result<(Guests, Vec<Series>)> {
    let (blastwall, _) = options.subject()?;
    ensure!(rustix::process::geteuid().is_root(), "the benchmark starts daemons, so it needs root");
    sys::allow_many_files()?;
    eprintln!("Starting daemons, each of which boots a guest for its snapshot");
    let idle = if options.wants(IDLE) { Some(IdlePool::start(options).await?) } else { None };
    let rig = Rig::start(options).await?;
    let count = measures.len();
    for round in (0..=usize::from(options.samples)).filter(|_| count > 0) {
        eprintln!("Round {round} of {}", options.samples);
        // Each round starts one further on, so that no measure always comes first.
        for index in (0..count).map(|step| (round + step) % count) {
            if !measures[index].heavy || (1..=usize::from(options.heavy_samples)).contains(&round) {
                // Round 0 fills the page cache and puts the long-lived sandboxes to use.
                measures[index].sample(&rig, round == 0).await?;
            }
        }
    }
    let mut series: Vec<_> = measures.into_iter().flat_map(|measure| measure.series).collect();
    if let Some(idle) = idle {
        series.extend(or_failure(IDLE, idle.series(&rig, options).await));
    }
    if options.wants(DENSITY) {
        series.extend(or_failure(DENSITY, density::series(&rig, options).await));
    }
    Ok((Guests::describe(blastwall, &rig.bare.manifest)?, series))
}

/// A measure that cannot finish is a failed row, and does not take the finished ones with it.
fn or_failure(of: Workload, outcome: anyhow::Result<Vec<Series>>) -> Vec<Series> {
    outcome.unwrap_or_else(|error| {
        let mut row = of.series("unfinished", "ms");
        row.record(Err(error), true);
        vec![row]
    })
}
