//! The series' percentiles and ratios, and the table that shows them.

use std::fmt;

use serde::Serialize;

use crate::host::Setup;
use crate::series::{Goal, Series, Step, Target, percentile};

#[derive(Serialize)]
pub struct Report {
    setup: Setup,
    measures: Vec<Row>,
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
    goals: Vec<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    #[serde(flatten)]
    goal: Goal,
    ratio: Option<f64>,
    target_met: Option<bool>,
}

impl Report {
    pub fn new(setup: Setup, all: &[Series]) -> Self {
        let row = |series: &Series| {
            let [min, p50, p90, p99, max] =
                [0, 50, 90, 99, 100].map(|rank| percentile(&series.samples, rank));
            let goals = series.goals.iter().map(|&goal| Verdict::of(goal, series, all)).collect();
            Row { series: series.clone(), min, p50, p90, p99, max, goals }
        };
        Self { setup, measures: all.iter().map(row).collect() }
    }

    pub fn failures(&self) -> usize {
        self.measures.iter().map(|row| row.series.failures.len()).sum()
    }
}

impl Verdict {
    fn of(goal: Goal, series: &Series, all: &[Series]) -> Self {
        let median = |series: &Series| percentile(&series.samples, 50);
        let baseline = all.iter().find(|other| {
            Some(other.name) == goal.baseline && other.workload.name == series.workload.name
        });
        let ratio = median(series).zip(baseline.and_then(median)).map(|(own, base)| own / base);
        let figure = if goal.baseline.is_some() { ratio } else { median(series) };
        let is_met = |target| match target {
            Target::AtMost(most) => figure.is_some_and(|figure| figure <= most),
            Target::AtLeast(least) => figure.is_some_and(|figure| figure >= least),
        };
        Self {
            goal,
            ratio,
            target_met: goal.target.map(|it| series.failures.is_empty() && is_met(it)),
        }
    }

    fn cells(&self) -> [String; 3] {
        let verdict = if self.target_met == Some(true) { "met" } else { "MISSED" };
        [
            self.ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}")),
            self.goal.baseline.unwrap_or_default().into(),
            match self.goal.target {
                Some(Target::AtMost(most)) => format!("<= {most} {verdict}"),
                Some(Target::AtLeast(least)) => format!(">= {least} {verdict}"),
                None => String::new(),
            },
        ]
    }
}

impl Row {
    const HEADINGS: &str =
        "measure,of,unit,n,failed,busy,min,p50,p90,p99,max,ratio,to,target,median steps";
    const NUMBERS: std::ops::Range<usize> = 3..12;

    /// Each goal after the first has a line of its own.
    fn lines(&self) -> Vec<Vec<String>> {
        let series = &self.series;
        let number = |value: Option<f64>| match value {
            Some(value) => format!("{value:.*}", if value < 10.0 { 2 } else { 1 }),
            None => "-".into(),
        };
        let step = |step: &Step| format!("{} {}", step.name, number(percentile(&step.samples, 50)));
        let mut first =
            Vec::from([series.name, series.workload.name, series.unit].map(String::from));
        let counts = [series.samples.len(), series.failures.len(), series.on_busy_host];
        first.extend(counts.map(|count| count.to_string()));
        first.extend([self.min, self.p50, self.p90, self.p99, self.max].map(number));
        let indent = vec![String::new(); first.len()];
        let mut goals = self.goals.iter().map(Verdict::cells);
        first.extend(goals.next().unwrap_or_default());
        first.push(series.steps.iter().map(step).collect::<Vec<_>>().join(", "));
        std::iter::once(first).chain(goals.map(|goal| [&indent[..], &goal].concat())).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.setup)?;
        let mut lines = vec![Row::HEADINGS.split(',').map(String::from).collect()];
        lines.extend(self.measures.iter().flat_map(Row::lines));
        for line in &lines {
            let pad = |(column, cell): (usize, &String)| {
                let cells = lines.iter().filter_map(|line| line.get(column));
                let width = cells.map(String::len).max().unwrap_or(0);
                if Row::NUMBERS.contains(&column) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::series::Workload;

    #[test]
    fn a_failure_or_a_missing_baseline_meets_no_target() {
        let of = Workload::named("work");
        let floor = of.series("floor", "ms").with([10.0.into()]);
        let mut ours = of.series("ours", "ms").with([5.0.into()]);
        let is_met = |series: &Series, baseline, target| {
            let goal = Goal { baseline: Some(baseline), target: Some(target) };
            Verdict::of(goal, series, std::slice::from_ref(&floor)).target_met == Some(true)
        };
        assert!(is_met(&ours, "floor", Target::AtMost(0.5)));
        assert!(!is_met(&ours, "floor", Target::AtLeast(0.6)));
        assert!(!is_met(&ours, "absent", Target::AtMost(0.5)));
        ours.record(Err(anyhow::anyhow!("lost")), true);
        assert!(!is_met(&ours, "floor", Target::AtMost(0.5)));
    }
}
