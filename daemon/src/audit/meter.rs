//! Adds up what tenants use, in hours of the clock. It does no I/O, and is told the time.

use std::collections::HashMap;

use crate::config::Shape;
use crate::id::Id;
use crate::store::{Account, Used, UsedHours};

pub const HOUR_MS: i64 = 3_600_000;
/// A longer stretch is a jump of the clock, and is cut to this.
const LONGEST_STRETCH_MS: i64 = 90 * 24 * HOUR_MS;

pub fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

pub struct Meter {
    /// Each with the time up to which it is counted.
    running: HashMap<Id, (Account, Shape, i64)>,
    unwritten: UsedHours,
    /// Up to when the last daemon counted.
    inherited_ms: i64,
    storage_counted_ms: i64,
    due: bool,
}

impl Meter {
    pub fn new(metered_until: Option<i64>, now: i64) -> Self {
        let since = metered_until.unwrap_or(now);
        let (running, unwritten) = Default::default();
        Self { running, unwritten, inherited_ms: since, storage_counted_ms: since, due: false }
    }

    pub fn runs(&self, sandbox: Id) -> Option<Shape> {
        self.running.get(&sandbox).map(|(_, shape, _)| *shape)
    }

    pub fn start(&mut self, sandbox: Id, account: Account, shape: Shape, now: i64) {
        self.stop(sandbox, now);
        self.running.insert(sandbox, (account, shape, now));
        self.due = true;
    }

    /// For one that has run since before this daemon started.
    pub fn adopt(&mut self, sandbox: Id, account: Account, shape: Shape, created: i64) {
        self.start(sandbox, account, shape, self.inherited_ms.max(created));
    }

    pub fn stop(&mut self, sandbox: Id, now: i64) {
        if let Some((account, shape, since)) = self.running.remove(&sandbox) {
            ran(&mut self.unwritten, &account, shape, since, now);
            self.due = true;
        }
    }

    pub fn add(&mut self, account: Account, used: Used, now: i64) {
        *self.unwritten.entry((account, now / HOUR_MS)).or_default() += used;
    }

    /// Takes each tenant to have held so many bytes since the last sample.
    pub fn held(&mut self, bytes: Vec<(Account, u64)>, now: i64) {
        let since = std::mem::replace(&mut self.storage_counted_ms, now);
        for (account, bytes) in bytes.into_iter().filter(|(_, bytes)| *bytes > 0) {
            spread(&mut self.unwritten, &account, since, now, |ms| Used {
                storage_mib_ms: ((i128::from(bytes) * i128::from(ms)) >> 20) as i64,
                ..Used::default()
            });
        }
    }

    pub fn make_due(&mut self) {
        self.due = true;
    }

    /// All that is not stored, with running sandboxes counted up to now, if a write is called for.
    pub fn take(&mut self, now: i64) -> Option<UsedHours> {
        if !std::mem::take(&mut self.due) {
            return None;
        }
        for (account, shape, since) in self.running.values_mut() {
            ran(&mut self.unwritten, account, *shape, std::mem::replace(since, now), now);
        }
        Some(std::mem::take(&mut self.unwritten)).filter(|hours| !hours.is_empty())
    }

    pub fn give_back(&mut self, hours: UsedHours) {
        hours.into_iter().for_each(|(key, used)| *self.unwritten.entry(key).or_default() += used);
        self.due = true;
    }
}

fn ran(hours: &mut UsedHours, account: &Account, shape: Shape, since: i64, until: i64) {
    spread(hours, account, since, until, |ms| Used {
        vcpu_ms: i64::from(shape.vcpus) * ms,
        memory_mib_ms: i64::from(shape.memory_mib) * ms,
        ..Used::default()
    });
}

fn spread(to: &mut UsedHours, who: &Account, since: i64, until: i64, used: impl Fn(i64) -> Used) {
    let mut at = since.max(until - LONGEST_STRETCH_MS);
    while at < until {
        let (hour, end) = (at / HOUR_MS, until.min((at / HOUR_MS + 1) * HOUR_MS));
        *to.entry((who.clone(), hour)).or_default() += used(end - at);
        at = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_running_time_counts_and_each_hour_gets_its_share() {
        let account = Account { tenant: "a".into(), chain: String::new() };
        let (id, shape) = (Id::generate(), Shape { vcpus: 2, memory_mib: 256 });
        let vcpu_ms = |hours: &UsedHours, hour| hours[&(account.clone(), hour)].vcpu_ms;

        let mut meter = Meter::new(None, 0);
        meter.start(id, account.clone(), shape, HOUR_MS - 10);
        meter.stop(id, HOUR_MS + 5);
        meter.start(id, account.clone(), shape, HOUR_MS + 1000);
        let unstored = meter.take(HOUR_MS + 1001).unwrap();
        meter.give_back(unstored);
        let hours = meter.take(HOUR_MS + 1002).unwrap();
        assert_eq!((vcpu_ms(&hours, 0), vcpu_ms(&hours, 1)), (20, 14));

        let mut next = Meter::new(Some(HOUR_MS + 1002), HOUR_MS + 5000);
        next.adopt(id, account.clone(), shape, HOUR_MS - 10);
        next.held(vec![(account.clone(), 3 << 20)], HOUR_MS + 6002);
        let used = next.take(HOUR_MS + 6002).unwrap()[&(account.clone(), 1)];
        assert_eq!((used.vcpu_ms, used.memory_mib_ms), (10_000, 256 * 5000));
        assert_eq!(used.storage_mib_ms, 3 * 5000);

        next.make_due();
        assert_eq!(next.take(0), None, "a clock that is set back takes nothing away");
    }
}
