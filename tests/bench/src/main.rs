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
mod sys;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::host::{Guests, Setup};
use self::measure::Measure;
use self::report::{Report, Series};
use self::rig::Rig;

/// Times sandboxes against the bare VMM, on daemons of its own, which needs root.
///
/// `--only rules` times just the decisions of egress policies, and needs no other option and no root.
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
    /// Take only the measures whose `of` column holds this text
    #[arg(long, default_value = "", value_name = "TEXT", hide_default_value = true)]
    only: String,
    /// Samples of each fork and transfer measure, if that is fewer
    #[arg(long, default_value_t = 3)]
    heavy_samples: u16,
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
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let report = tokio::select! {
        report = run(&options) => report?,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    };
    print!("{report}");
    if let Some(path) = &options.json {
        std::fs::write(path, serde_json::to_string_pretty(&report)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(report.failures() == 0, "{} samples failed", report.failures());
    Ok(())
}

async fn run(options: &Options) -> anyhow::Result<Report> {
    // First, while no daemon of the benchmark's competes for the processor.
    let decisions = measure::decisions::series(&options.only, options.samples)?;
    let mut measures = measure::all();
    measures.retain(|measure| measure.workload.name.contains(&options.only));
    if measures.is_empty() {
        ensure!(!decisions.is_empty(), "no measure is of `{}`", options.only);
        return Ok(Report::new(Setup::describe(None), decisions));
    }
    let (guests, mut series) = on_rig(options, &measures).await?;
    series.extend(decisions);
    Ok(Report::new(Setup::describe(Some(guests)), series))
}

async fn on_rig(options: &Options, measures: &[Measure]) -> anyhow::Result<(Guests, Vec<Series>)> {
    let (blastwall, _) = options.subject()?;
    ensure!(rustix::process::geteuid().is_root(), "the benchmark starts daemons, so it needs root");
    eprintln!("Starting two daemons, each of which boots a guest for its snapshot");
    let rig = Rig::start(options).await?;
    let mut series: Vec<_> = measures.iter().map(Series::of).collect();
    for round in 0..=usize::from(options.samples) {
        eprintln!("Round {round} of {}", options.samples);
        // Each round starts one further on, so that no measure always comes first.
        for index in (0..measures.len()).map(|step| (round + step) % measures.len()) {
            let measure = &measures[index];
            if measure.heavy && !(1..=usize::from(options.heavy_samples)).contains(&round) {
                continue;
            }
            let idle = rig.settle().await?;
            let outcome = measure.sample(&rig).await;
            if let Err(error) = &outcome {
                eprintln!("{}, {}: {error:#}", measure.name, measure.workload.name);
            }
            // Round 0 fills the page cache and puts the long-lived sandbox to use.
            if round > 0 || outcome.is_err() {
                series[index].record(outcome, idle);
            }
        }
    }
    Ok((Guests::describe(blastwall, &rig.bare.manifest)?, series))
}
