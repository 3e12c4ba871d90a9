//! Many sandboxes asked for at once, each to run a command, until the last has its result.

use std::time::Instant;

use anyhow::ensure;
use futures::future::{join_all, try_join_all};

use super::{Measure, one};
use crate::rig::Rig;
use crate::series::Target::AtMost;
use crate::series::{Sample, Workload};

const BURST: Workload = Workload { name: "burst", argv: &["true"] };
const BARE: &str = "bare";

pub fn measures() -> Vec<Measure> {
    let ours = BURST.series("last result", "ms").against(BARE, AtMost(1.25));
    vec![
        Measure::heavy([BURST.series(BARE, "ms")], |rig, _| one(bare(rig))),
        Measure::heavy([ours], |rig, _| one(sandboxes(rig))),
    ]
}

async fn bare(rig: &Rig) -> anyhow::Result<Sample> {
    let places: Vec<_> = (0..rig.burst).map(|_| rig.bare.place()).collect::<Result<_, _>>()?;
    let began = Instant::now();
    let guests = try_join_all(places.into_iter().map(|place| place.start(BURST.argv))).await?;
    let value = Sample::from(began.elapsed()).value;
    try_join_all(guests.into_iter().map(|guest| guest.end())).await?;
    Ok(Sample { value, steps: vec![("sandboxes", rig.burst as f64)] })
}

async fn sandboxes(rig: &Rig) -> anyhow::Result<Sample> {
    let began = Instant::now();
    let first_result = async |_| {
        let id = rig.pooled.create().await?.id;
        anyhow::Ok((rig.pooled.exec(&id, BURST.argv).await, id))
    };
    let outcomes = join_all((0..rig.burst).map(first_result)).await;
    let time = began.elapsed();
    let mut failures = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok((ran, id)) => {
                rig.pooled.destroy(&id).await?;
                failures.extend(ran.err());
            }
            Err(error) => failures.push(error),
        }
    }
    ensure!(failures.is_empty(), "{} of {} failed: {:#}", failures.len(), rig.burst, failures[0]);
    Ok(time.into())
}
