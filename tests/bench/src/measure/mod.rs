//! What is measured.
//!
//! Most measures take turns on the rig, a sample at a time. `idle` and `density` change the rig, so
//! they come last. `decisions`, `proxy` and `replay` call the daemon's library, and need no guest.

mod burst;
mod decisions;
pub mod density;
mod first_result;
mod fork;
pub mod idle;
mod pause;
mod proxy;
mod replay;
mod transfer;
mod warm_run;

use futures::future::LocalBoxFuture;

use crate::Options;
use crate::rig::Rig;
use crate::series::{Sample, Series, Workload};

/// Gives a sample for each of the measure's series. It leaves the rig with the sandboxes that it
/// had, also when it fails.
type Take = fn(&Rig, Workload) -> LocalBoxFuture<'_, anyhow::Result<Vec<Sample>>>;

pub struct Measure {
    /// All of one workload.
    pub series: Vec<Series>,
    /// Takes so long that it gets few samples, and no round to warm up in.
    pub heavy: bool,
    take: Take,
}

pub fn on_the_rig(options: &Options) -> Vec<Measure> {
    let all = [
        first_result::measures(options),
        burst::measures(),
        fork::measures(),
        pause::measures(options),
        transfer::measures(),
        warm_run::measures(),
    ];
    all.into_iter().flatten().filter(|measure| options.wants(measure.series[0].workload)).collect()
}

pub fn without_guests(options: &Options) -> anyhow::Result<Vec<Series>> {
    Ok([decisions::series(options)?, proxy::series(options)?, replay::series(options)].concat())
}

impl Measure {
    fn light(series: Series, take: Take) -> Self {
        Self { series: vec![series], heavy: false, take }
    }

    fn heavy(series: impl Into<Vec<Series>>, take: Take) -> Self {
        Self { series: series.into(), heavy: true, take }
    }

    /// Of a round that is only to warm up, only a failure counts.
    pub async fn sample(&mut self, rig: &Rig, is_warm_up: bool) -> anyhow::Result<()> {
        let idle = rig.settle().await?;
        match (self.take)(rig, self.series[0].workload).await {
            Ok(_) if is_warm_up => {}
            Ok(samples) => {
                self.series.iter_mut().zip(samples).for_each(|(to, it)| to.record(Ok(it), idle));
            }
            Err(error) => self.series[0].record(Err(error), idle),
        }
        Ok(())
    }
}

fn one<'a>(
    sample: impl Future<Output = anyhow::Result<Sample>> + 'a,
) -> LocalBoxFuture<'a, anyhow::Result<Vec<Sample>>> {
    Box::pin(async { Ok(vec![sample.await?]) })
}
