//! The samples, their percentiles, and the table that shows them. No sample is trimmed.

use std::fmt;

use serde::Serialize;

use crate::host::Setup;
use crate::measure::{Measure, Sample, Workload};

#[derive(Serialize)]
pub struct Report {
    setup: Setup,
    measures: Vec<Row>,
}

#[derive(Serialize)]
pub struct Series {
    name: &'static str,
    workload: Workload,
    unit: &'static str,
    baseline: Option<&'static str>,
    target: Option<f64>,
    samples: Vec<f64>,
    steps: Vec<Step>,
    /// How many samples began although the host had not fallen idle.
    on_busy_host: usize,
    failures: Vec<String>,
}

#[derive(Serialize)]
struct Step {
    name: &'static str,
    samples: Vec<f64>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    series: Series,
    min: Option<f64>,
    p50: Option<f64>,
    p90: Option<f64>,
    p99: Option<f64>,
    max: Option<f64>,
    /// This median over the baseline's.
    ratio: Option<f64>,
    target_met: Option<bool>,
}

impl Series {
    pub fn of(measure: &Measure) -> Self {
        let &Measure { name, workload, unit, baseline, target, .. } = measure;
        Self::new(name, workload, unit, baseline, target)
    }

    pub fn new(
        name: &'static str,
        workload: Workload,
        unit: &'static str,
        baseline: Option<&'static str>,
        target: Option<f64>,
    ) -> Self {
        let (samples, steps, failures) = Default::default();
        Self { name, workload, unit, baseline, target, samples, steps, on_busy_host: 0, failures }
    }

    pub fn record(&mut self, outcome: anyhow::Result<Sample>, host_was_idle: bool) {
        let sample = match outcome {
            Ok(sample) => sample,
            Err(error) => return self.failures.push(format!("{error:#}")),
        };
        self.on_busy_host += usize::from(!host_was_idle);
        self.samples.push(sample.value);
        for (name, value) in sample.steps {
            match self.steps.iter_mut().find(|step| step.name == name) {
                Some(step) => step.samples.push(value),
                None => self.steps.push(Step { name, samples: vec![value] }),
            }
        }
    }

    fn ratio_among(&self, all: &[Self]) -> Option<f64> {
        let baseline = all.iter().find(|other| {
            Some(other.name) == self.baseline && other.workload.name == self.workload.name
        })?;
        Some(percentile(&self.samples, 50)? / percentile(&baseline.samples, 50)?)
    }
}

impl Report {
    pub fn new(setup: Setup, all: Vec<Series>) -> Self {
        let ratios: Vec<_> = all.iter().map(|series| series.ratio_among(&all)).collect();
        let row = |(series, ratio): (Series, Option<f64>)| {
            let [min, p50, p90, p99, max] =
                [0, 50, 90, 99, 100].map(|rank| percentile(&series.samples, rank));
            let figure = if series.baseline.is_some() { ratio } else { p50 };
            let target_met = series.target.map(|most| figure.is_some_and(|figure| figure <= most));
            Row { series, min, p50, p90, p99, max, ratio, target_met }
        };
        Self { setup, measures: all.into_iter().zip(ratios).map(row).collect() }
    }

    pub fn failures(&self) -> usize {
        self.measures.iter().map(|row| row.series.failures.len()).sum()
    }
}

impl Row {
    const HEADINGS: [&str; 14] = [
        "measure",
        "of",
        "unit",
        "n",
        "failed",
        "busy",
        "min",
        "p50",
        "p90",
        "p99",
        "max",
        "ratio",
        "target",
        "median steps",
    ];

    fn cells(&self) -> [String; 14] {
        let series = &self.series;
        let number = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
        let verdict = if self.target_met == Some(true) { "met" } else { "MISSED" };
        let step = |step: &Step| format!("{} {}", step.name, number(percentile(&step.samples, 50)));
        [
            series.name.into(),
            series.workload.name.into(),
            series.unit.into(),
            series.samples.len().to_string(),
            series.failures.len().to_string(),
            series.on_busy_host.to_string(),
            number(self.min),
            number(self.p50),
            number(self.p90),
            number(self.p99),
            number(self.max),
            self.ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")),
            series.target.map_or("-".into(), |most| format!("{most} {verdict}")),
            series.steps.iter().map(step).collect::<Vec<_>>().join(", "),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NUMBERS: std::ops::Range<usize> = 3..12;
        writeln!(f, "{}", self.setup)?;
        let mut lines = vec![Row::HEADINGS.map(String::from)];
        lines.extend(self.measures.iter().map(Row::cells));
        for line in &lines {
            let pad = |(column, cell): (usize, &String)| {
                let width = lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
                if NUMBERS.contains(&column) {
                    format!("{cell:>width$}  ")
                } else {
                    format!("{cell:<width$}  ")
                }
            };
            writeln!(f, "{}", line.iter().enumerate().map(pad).collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

/// By nearest rank, so the figure is always one that was measured.
fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_keep_the_outliers() {
        let samples = [3.0, 900.0, 1.0, 4.0, 2.0];
        let found = [0, 50, 80, 99, 100].map(|percent| percentile(&samples, percent));
        assert_eq!(found, [1.0, 3.0, 4.0, 900.0, 900.0].map(Some));
        assert_eq!(percentile(&[], 50), None);
    }
}
