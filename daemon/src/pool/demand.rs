//! How many idle machines a shelf should hold, from the times at which machines were asked for.
//!
//! A request is a hit if the shelf holds more than is still being replaced for earlier requests. So
//! the level rises whenever that backlog passes it, and wears off slowly: with use, and with quiet.
//! This reads no clock, so recorded traffic can be replayed through it.

use std::time::Duration;

/// The level halves over this many requests that do not need it. About 2 in 100 then miss.
const HALF_LIFE_REQUESTS: f64 = 100.0;
/// It also halves with each such time of quiet, after the grace.
const HALF_LIFE_SECONDS: f64 = 60.0;
const GRACE_SECONDS: f64 = 10.0;
/// A rate is rising if the short window has clearly more than its share of the long one.
const SHORT_SECONDS: f64 = 10.0;
const LONG_SECONDS: f64 = 120.0;
const MOST_GROWTH: f64 = 2.0;

#[derive(Clone, Copy)]
pub struct Demand {
    min: usize,
    max: usize,
    /// How long the shelf takes to gain one machine.
    refill_seconds: f64,
    /// All below is as of this time, which is that of the last request.
    at: Duration,
    backlog: f64,
    level: f64,
    /// Requests in the two windows, each counting less as it ages.
    short: f64,
    long: f64,
}

impl Demand {
    pub fn new((min, max): (usize, usize)) -> Self {
        let at = Duration::ZERO;
        Self { min, max, refill_seconds: 0.5, at, backlog: 0.0, level: 0.0, short: 0.0, long: 0.0 }
    }

    /// Times count from any fixed moment.
    pub fn request(&mut self, now: Duration) {
        *self = self.aged(now);
        self.backlog = (self.backlog + 1.0).min(self.max as f64);
        (self.short, self.long) = (self.short + 1.0, self.long + 1.0);
        self.level *= 0.5f64.powf(1.0 / HALF_LIFE_REQUESTS);
        if self.backlog > self.machines() {
            self.level += 1.0;
        }
    }

    pub fn refilled(&mut self, each: Duration) {
        self.refill_seconds += (each.as_secs_f64() - self.refill_seconds) / 4.0;
    }

    pub fn target(&self, now: Duration) -> usize {
        let aged @ Self { short, long, .. } = self.aged(now);
        let usual = long * SHORT_SECONDS / LONG_SECONDS;
        // Three standard deviations, were the requests independent.
        let is_rising = short > usual + 3.0 * usual.sqrt() + 1.0;
        let growth = if is_rising { MOST_GROWTH.min(short / usual.max(1.0)) } else { 1.0 };
        ((aged.machines() * growth).ceil() as usize).clamp(self.min, self.max)
    }

    /// Rounded up, but for a sliver: a level that is wearing off never quite reaches 0.
    fn machines(&self) -> f64 {
        (self.level - 0.05).ceil()
    }

    fn aged(&self, now: Duration) -> Self {
        let seconds = now.saturating_sub(self.at).as_secs_f64();
        let quiet = (seconds - GRACE_SECONDS).max(0.0);
        Self {
            at: now,
            backlog: (self.backlog - seconds / self.refill_seconds).max(0.0),
            level: self.level * 0.5f64.powf(quiet / HALF_LIFE_SECONDS),
            short: self.short * (-seconds / SHORT_SECONDS).exp(),
            long: self.long * (-seconds / LONG_SECONDS).exp(),
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests at this interval for this long, and gives the time at the end.
    fn ask(demand: &mut Demand, from: Duration, gap_ms: u64, seconds: u64) -> Duration {
        let times = (1..=seconds * 1000 / gap_ms).map(|n| from + Duration::from_millis(n * gap_ms));
        times.for_each(|time| demand.request(time));
        demand.at
    }

    #[test]
    fn a_burst_raises_it_to_the_most_and_quiet_lowers_it_to_the_least() {
        for min in [0, 2] {
            let mut demand = Demand::new((min, 8));
            assert_eq!(demand.target(Duration::ZERO), min);
            let end = ask(&mut demand, Duration::ZERO, 10, 1);
            let after = |seconds| demand.target(end + Duration::from_secs(seconds));
            assert_eq!([0, 72, 600].map(after), [8, 4, min]);
        }
    }

    #[test]
    fn it_grows_while_a_rising_rate_still_misses_nothing() {
        let mut demand = Demand::new((0, 8));
        let now = ask(&mut demand, Duration::ZERO, 4000, 600);
        assert_eq!(demand.target(now), 1);
        // Still slower than the refills, so one machine would do.
        let now = ask(&mut demand, now, 600, 10);
        assert_eq!(demand.target(now), 2);
        let now = ask(&mut demand, now, 600, 600);
        assert_eq!(demand.target(now), 1);
    }

    #[test]
    fn slower_refills_need_a_larger_pool() {
        let target = |refill_ms| {
            let mut demand = Demand::new((0, 64));
            (0..50).for_each(|_| demand.refilled(Duration::from_millis(refill_ms)));
            let mut now = Duration::ZERO;
            for _ in 0..20 {
                now = ask(&mut demand, now + Duration::from_secs(8), 200, 2);
            }
            demand.target(now)
        };
        assert!(target(100) <= 2 && target(800) >= 7, "{} {}", target(100), target(800));
    }
}
