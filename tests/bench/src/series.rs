//! What a row of the report is of, what it is held to, and its samples. No sample is trimmed.

use std::time::Duration;

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub name: &'static str,
    pub argv: &'static [&'static str],
}

#[derive(Clone, Serialize)]
pub struct Series {
    pub name: &'static str,
    pub workload: Workload,
    pub unit: &'static str,
    #[serde(skip)]
    pub goals: Vec<Goal>,
    pub samples: Vec<f64>,
    pub steps: Vec<Step>,
    /// How many samples began although the host had not fallen idle.
    pub on_busy_host: usize,
    pub failures: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Goal {
    /// The series, of the same workload, by whose median this one's is divided.
    pub baseline: Option<&'static str>,
    /// On that ratio, or without a baseline, on the median itself.
    pub target: Option<Target>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub name: &'static str,
    pub samples: Vec<f64>,
}

pub struct Sample {
    pub value: f64,
    /// The named parts of the value, in order.
    pub steps: Vec<(&'static str, f64)>,
}

impl Workload {
    pub const fn named(name: &'static str) -> Self {
        Self { name, argv: &[] }
    }

    pub fn series(self, name: &'static str, unit: &'static str) -> Series {
        let (goals, samples, steps, failures) = Default::default();
        Series { name, workload: self, unit, goals, samples, steps, on_busy_host: 0, failures }
    }
}

impl Series {
    pub fn against(mut self, baseline: &'static str, target: impl Into<Option<Target>>) -> Self {
        self.goals.push(Goal { baseline: Some(baseline), target: target.into() });
        self
    }

    pub fn held_to(mut self, target: impl Into<Option<Target>>) -> Self {
        self.goals.push(Goal { baseline: None, target: target.into() });
        self
    }

    pub fn record(&mut self, outcome: anyhow::Result<Sample>, host_was_idle: bool) {
        let sample = match outcome {
            Ok(sample) => sample,
            Err(error) => {
                eprintln!("{}, {}: {error:#}", self.name, self.workload.name);
                return self.failures.push(format!("{error:#}"));
            }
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

    /// For figures that the host's load does not affect.
    pub fn with(mut self, samples: impl IntoIterator<Item = Sample>) -> Self {
        samples.into_iter().for_each(|sample| self.record(Ok(sample), true));
        self
    }
}

impl Sample {
    /// A time in milliseconds, from the moments at which its steps ended.
    pub fn of_steps(ends: &[(&'static str, Duration)]) -> Self {
        let mut sample = Self::from(0.0);
        for &(name, end) in ends {
            let end = end.as_secs_f64() * 1000.0;
            sample.steps.push((name, end - sample.value));
            sample.value = end;
        }
        sample
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, steps: Vec::new() }
    }
}

impl From<Duration> for Sample {
    fn from(time: Duration) -> Self {
        Self::from(time.as_secs_f64() * 1000.0)
    }
}

/// By nearest rank, so the figure is always one that was measured.
pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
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
