//! A day of made-up requests, replayed through the pool's own rule for its size.
//!
//! The rival is the smallest fixed pool that has at least as many hits on the same requests, which
//! only hindsight could choose. Time is simulated, so every run gives the same figures.

use std::f64::consts::PI;
use std::time::Duration;

use blastwall_daemon::Demand;

use crate::Options;
use crate::series::Target::AtMost;
use crate::series::{Sample, Series, Workload};

const DAY: f64 = 86_400.0;
const REFILL_SECONDS: f64 = 0.5;
/// As in the daemon.
const REVIEW_SECONDS: f64 = 10.0;
const BOUNDS: (usize, usize) = (1, 32);
/// No pattern's rate is above this.
const TOP_RATE: f64 = 3.0;
const FIXED: &str = "fixed pool";

/// The mean number of requests a second, at each second of the day.
type Pattern = fn(f64) -> f64;

const PATTERNS: [(&str, Pattern); 4] = [
    ("replay: steady", |_| 1.0),
    ("replay: steady, slow", |_| 0.5),
    ("replay: bursty", |time| match time % 900.0 {
        ..5.0 => TOP_RATE,
        ..90.0 => 1.0,
        _ => 0.01,
    }),
    ("replay: daily", |time| 0.02 + 1.5 * (PI * time / DAY).sin().powi(4)),
];

#[derive(Clone, Copy, Debug)]
struct Outcome {
    hit_percent: f64,
    idle_seconds: f64,
}

pub fn series(options: &Options) -> Vec<Series> {
    let wanted = PATTERNS.into_iter().filter(|(name, _)| options.wants(Workload::named(name)));
    let rows = wanted.flat_map(|(name, pattern)| {
        let (ours, (size, fixed)) = compare(pattern);
        let row = |row, Outcome { hit_percent, idle_seconds }, mut steps: Vec<_>| {
            steps.push(("% hits", hit_percent));
            Workload::named(name)
                .series(row, "idle s")
                .with([Sample { value: idle_seconds, steps }])
        };
        [
            row(FIXED, fixed, vec![("machines", size as f64)]),
            row("following demand", ours, Vec::new()).against(FIXED, AtMost(1.0)),
        ]
    });
    rows.collect()
}

fn compare(pattern: Pattern) -> (Outcome, (usize, Outcome)) {
    let requests = requests(pattern);
    let ours = replay(&requests, BOUNDS);
    let mut size = BOUNDS.0;
    loop {
        let fixed = replay(&requests, (size, size));
        if fixed.hit_percent >= ours.hit_percent || size == BOUNDS.1 {
            return (ours, (size, fixed));
        }
        size += 1;
    }
}

/// Independent arrivals, by thinning those of the top rate.
fn requests(pattern: Pattern) -> Vec<f64> {
    let mut state = 1_u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 11) + 1) as f64 / (1_u64 << 53) as f64
    };
    let (mut time, mut times) = (0.0, Vec::new());
    while time < DAY {
        time -= uniform().ln() / TOP_RATE;
        if uniform() * TOP_RATE <= pattern(time) {
            times.push(time);
        }
    }
    times
}

fn replay(requests: &[f64], bounds: (usize, usize)) -> Outcome {
    let mut demand = Demand::new(bounds);
    let (mut idle, mut hits, mut idle_seconds) = (0_usize, 0, 0.0);
    let (mut now, mut review_at, mut ready_at) = (0.0, 0.0, f64::INFINITY);
    let mut waiting = requests.iter().copied().peekable();
    while let Some(&request_at) = waiting.peek() {
        let next = request_at.min(review_at).min(ready_at);
        idle_seconds += idle as f64 * (next - now);
        now = next;
        let clock = Duration::from_secs_f64(now);
        if now == ready_at {
            demand.refilled(Duration::from_secs_f64(REFILL_SECONDS));
            (idle, ready_at) = (idle + 1, f64::INFINITY);
        } else if now == review_at {
            (idle, review_at) = (idle.min(demand.target(clock)), now + REVIEW_SECONDS);
        } else {
            waiting.next();
            demand.request(clock);
            hits += usize::from(idle > 0);
            (idle, review_at) = (idle.saturating_sub(1), now + REVIEW_SECONDS);
        }
        if ready_at.is_infinite() && idle < demand.target(clock) {
            ready_at = now + REFILL_SECONDS;
        }
    }
    Outcome { hit_percent: 100.0 * hits as f64 / requests.len() as f64, idle_seconds }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn following_demand_idles_less_than_a_fixed_pool_with_as_many_hits() {
        for (name, pattern) in PATTERNS {
            let (ours, (size, fixed)) = compare(pattern);
            let is_better = ours.hit_percent > 90.0 && ours.idle_seconds < fixed.idle_seconds;
            assert!(is_better, "{name}: {ours:?}, and {fixed:?} with {size} machines");
        }
    }
}
