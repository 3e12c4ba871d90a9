//! What is measured. Each module gives its measures, and `all` lists those that need a rig.

pub mod decisions;
mod first_result;
mod fork;
mod transfer;
mod warm_run;

use std::time::Duration;

use futures::future::LocalBoxFuture;
use serde::Serialize;

use crate::rig::Rig;

pub struct Measure {
    pub name: &'static str,
    pub workload: Workload,
    pub unit: &'static str,
    /// The measure, of the same workload, by whose median this one's is divided.
    pub baseline: Option<&'static str>,
    /// The most that this ratio should be, or without a baseline, the median itself.
    pub target: Option<f64>,
    /// Takes so long that it gets few samples, and no round to warm up in.
    pub heavy: bool,
    /// Leaves the rig with the sandboxes that it had, also when it fails.
    take: fn(&Rig, Workload) -> LocalBoxFuture<'_, anyhow::Result<Sample>>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub name: &'static str,
    pub argv: &'static [&'static str],
}

pub struct Sample {
    pub value: f64,
    /// The named parts of the value, in order.
    pub steps: Vec<(&'static str, f64)>,
}

pub fn all() -> Vec<Measure> {
    [first_result::measures(), fork::measures(), transfer::measures(), warm_run::measures()]
        .into_iter()
        .flatten()
        .collect()
}

impl Measure {
    pub async fn sample(&self, rig: &Rig) -> anyhow::Result<Sample> {
        (self.take)(rig, self.workload).await
    }
}

impl Sample {
    /// A time in milliseconds, from the moments at which its steps ended.
    pub fn of_steps(ends: &[(&'static str, Duration)]) -> Self {
        let mut sample = Self { value: 0.0, steps: Vec::new() };
        for &(name, end) in ends {
            let end = end.as_secs_f64() * 1000.0;
            sample.steps.push((name, end - sample.value));
            sample.value = end;
        }
        sample
    }
}
