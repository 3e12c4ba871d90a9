//! What one tenant's sandboxes and stored objects count for, against its quota.
//!
//! Each check and the count that it permits happen under one lock, so a quota is exact. Everything
//! is counted by its id, so two requests that wake one sandbox count it once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::Quota;
use tokio::sync::{Semaphore, watch};

use crate::config::Shape;
use crate::id::Id;
use crate::sandbox::{Error, Result};
use crate::store::Tally;

const MIB: u64 = 1 << 20;

#[derive(Clone)]
pub struct Meter {
    book: watch::Sender<Book>,
    /// Of those that wait, only the first looks for room. A request that fits at once never waits.
    line: Arc<Semaphore>,
}

#[derive(Default)]
struct Book {
    quota: Quota,
    /// With the number of shares in each.
    running: HashMap<Id, (Shape, usize)>,
    vcpus: u64,
    memory_mib: u64,
    stored: HashMap<Id, u64>,
    stored_bytes: u64,
}

/// Counts a sandbox as running until it is dropped.
pub struct Share(Meter, Id);

impl Default for Meter {
    fn default() -> Self {
        Self { book: watch::Sender::new(Book::default()), line: Arc::new(Semaphore::new(1)) }
    }
}

impl Meter {
    /// What is already counted stays, even above a lower quota.
    pub fn set_quota(&self, quota: Quota) {
        self.book.send_modify(|book| book.quota = quota);
    }

    pub fn tally(&self) -> Tally {
        self.book.borrow().tally()
    }

    /// Does not wait for what would not fit even alone.
    pub async fn take(&self, sandbox: Id, shape: Shape, wait: Duration) -> Result<Share> {
        let first = self.try_take(sandbox, shape);
        if !matches!(first, Err(Error::QuotaInUse(_))) || wait.is_zero() {
            return first;
        }
        let in_turn = async {
            let (_turn, mut changes) = (self.line.acquire().await, self.book.subscribe());
            loop {
                match self.try_take(sandbox, shape) {
                    Ok(share) => return share,
                    Err(_) => drop(changes.changed().await),
                }
            }
        };
        tokio::time::timeout(wait, in_turn).await.or_else(|_| self.try_take(sandbox, shape))
    }

    fn try_take(&self, sandbox: Id, shape: Shape) -> Result<Share> {
        self.change(|book| {
            if !book.running.contains_key(&sandbox) {
                fits(&book.quota, &book.tally(), shape)?;
            }
            book.enter(sandbox, shape);
            Ok::<_, Error>(())
        })?;
        Ok(Share(self.clone(), sandbox))
    }

    /// For a sandbox that already runs.
    pub fn occupy(&self, sandbox: Id, shape: Shape) -> Share {
        self.change(|book| book.enter(sandbox, shape));
        Share(self.clone(), sandbox)
    }

    /// Counts an object's bytes in place of those that it had, which it gives.
    pub fn charge(&self, object: Id, bytes: u64) -> Result<u64> {
        self.change(|book| {
            let before = book.stored.get(&object).copied().unwrap_or(0);
            if bytes > before {
                holds(&book.quota, &book.tally(), bytes - before)?;
            }
            book.store(object, bytes);
            Ok(before)
        })
    }

    /// As `charge`, whatever the quota. No bytes release the object.
    pub fn record(&self, object: Id, bytes: u64) {
        self.change(|book| book.store(object, bytes));
    }

    /// For a change that gives no waiter a chance.
    fn change<T>(&self, change: impl FnOnce(&mut Book) -> T) -> T {
        let mut outcome = None;
        self.book.send_if_modified(|book| {
            outcome = Some(change(book));
            false
        });
        outcome.expect("the closure is always called")
    }
}

/// Whether one more sandbox fits beside those of `tally`.
pub fn fits(quota: &Quota, tally: &Tally, shape: Shape) -> Result<()> {
    let mut in_use = None;
    for (name, most, used, more) in [
        ("sandboxes", quota.sandboxes, tally.sandboxes, 1),
        ("vcpus", quota.vcpus, tally.vcpus, shape.vcpus.into()),
        ("memory_mib", quota.memory_mib, tally.memory_mib, shape.memory_mib.into()),
    ] {
        let Some(most) = most.filter(|most| used + more > *most) else { continue };
        let refusal = exceeded(name, most, used, more);
        if more > most {
            return Err(Error::Quota(refusal));
        }
        in_use.get_or_insert(refusal);
    }
    in_use.map_or(Ok(()), |refusal| Err(Error::QuotaInUse(refusal)))
}

/// Whether so many more bytes fit.
pub fn holds(quota: &Quota, tally: &Tally, more: u64) -> Result<()> {
    let (total, used) = (tally.stored_bytes.saturating_add(more), tally.stored_bytes.div_ceil(MIB));
    match quota.storage_mib.filter(|most| total > most.saturating_mul(MIB)) {
        Some(most) => Err(Error::Quota(exceeded("storage_mib", most, used, more.div_ceil(MIB)))),
        None => Ok(()),
    }
}

impl Book {
    fn tally(&self) -> Tally {
        let Self { vcpus, memory_mib, stored_bytes, .. } = *self;
        Tally { sandboxes: self.running.len() as u64, vcpus, memory_mib, stored_bytes }
    }

    fn enter(&mut self, sandbox: Id, shape: Shape) {
        let (_, shares) = self.running.entry(sandbox).or_insert_with(|| {
            self.vcpus += u64::from(shape.vcpus);
            self.memory_mib += u64::from(shape.memory_mib);
            (shape, 0)
        });
        *shares += 1;
    }

    fn leave(&mut self, sandbox: Id) {
        match self.running.remove(&sandbox) {
            Some((shape, 1)) => {
                self.vcpus -= u64::from(shape.vcpus);
                self.memory_mib -= u64::from(shape.memory_mib);
            }
            Some((shape, shares)) => drop(self.running.insert(sandbox, (shape, shares - 1))),
            None => {}
        }
    }

    fn store(&mut self, object: Id, bytes: u64) {
        let before = match bytes {
            0 => self.stored.remove(&object),
            _ => self.stored.insert(object, bytes),
        };
        self.stored_bytes = self.stored_bytes - before.unwrap_or(0) + bytes;
    }
}

fn exceeded(name: &str, most: u64, used: u64, more: u64) -> String {
    let needs = if more > 0 { format!(", and this needs {more} more") } else { String::new() };
    format!("the tenant's quota of `{name}` is {most}, with {used} in use{needs}")
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.book.send_modify(|book| book.leave(self.1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: Shape = Shape { vcpus: 1, memory_mib: 256 };
    const WAIT: Duration = Duration::from_secs(30);

    fn meter(quota: Quota) -> Meter {
        let meter = Meter::default();
        meter.set_quota(quota);
        meter
    }

    #[tokio::test(start_paused = true)]
    async fn a_sandbox_counts_once_until_its_last_share_goes() {
        let (meter, id) = (meter(Quota { vcpus: Some(1), ..Quota::default() }), Id::generate());
        let (first, second) =
            (meter.try_take(id, SMALL).unwrap(), meter.try_take(id, SMALL).unwrap());
        drop(first);
        let refusal = meter.take(Id::generate(), SMALL, WAIT).await.err().unwrap();
        assert!(refusal.to_string().contains("`vcpus` is 1, with 1 in use"), "{refusal}");
        let freed = async { drop(second) };
        let (queued, ()) = tokio::join!(biased; meter.take(Id::generate(), SMALL, WAIT), freed);
        drop(queued.unwrap());
        assert_eq!(meter.tally(), Tally::default());
    }

    #[test]
    fn a_refusal_says_whether_waiting_can_cure_it() {
        let meter = meter(Quota { sandboxes: Some(1), vcpus: Some(1), ..Quota::default() });
        let _first = meter.try_take(Id::generate(), SMALL).unwrap();
        assert!(matches!(meter.try_take(Id::generate(), SMALL), Err(Error::QuotaInUse(_))));
        let large = meter.try_take(Id::generate(), Shape { vcpus: 2, ..SMALL });
        assert!(matches!(large, Err(Error::Quota(why)) if why.contains("`vcpus`")));
    }

    #[test]
    fn an_object_may_shrink_above_the_quota_and_not_grow() {
        let meter = meter(Quota { storage_mib: Some(2), ..Quota::default() });
        let (charged, forced) = (Id::generate(), Id::generate());
        assert_eq!(meter.charge(charged, 2 * MIB).unwrap(), 0);
        meter.record(forced, 5 * MIB);
        assert_eq!(meter.charge(charged, MIB).unwrap(), 2 * MIB);
        meter.charge(charged, MIB + 1).unwrap_err();
        meter.record(forced, 0);
        assert_eq!(meter.tally().stored_bytes, MIB);
    }
}
