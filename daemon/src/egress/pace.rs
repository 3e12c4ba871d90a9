//! Holds a sandbox's connections, together, to a number of bytes a second.
//!
//! Bytes are paid for after they have moved: the connection then rests until they, and all that
//! moved before them, are covered. So busy connections take turns, and no packet is dropped.

use std::num::NonZeroU64;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

use super::Session;

/// How far ahead of its rate a sandbox may be.
const CREDIT: Duration = Duration::from_millis(250);

/// One direction of a sandbox's traffic.
pub struct Budget {
    bytes_per_second: NonZeroU64,
    /// When the bytes so far will have been paid for.
    settled: Mutex<Instant>,
}

/// One direction of one connection.
pub struct Pace {
    budget: Arc<Budget>,
    rest: Mutex<Option<Pin<Box<Sleep>>>>,
}

impl Session {
    /// Call it before the first connection. It holds for the session's life.
    pub fn limit_rate(&self, bytes_per_second: Option<u64>) {
        if let Some(rate) = bytes_per_second.and_then(NonZeroU64::new) {
            self.budgets.get_or_init(|| [Budget::new(rate), Budget::new(rate)]);
        }
    }

    /// For a new connection: from the guest, and to it.
    pub(super) fn paces(&self) -> Option<Arc<[Pace; 2]>> {
        self.budgets.get().map(|budgets| Arc::new(budgets.clone().map(Pace::new)))
    }
}

impl Budget {
    fn new(bytes_per_second: NonZeroU64) -> Arc<Self> {
        Arc::new(Self { bytes_per_second, settled: Mutex::new(Instant::now()) })
    }
}

impl Pace {
    /// It starts with the sandbox's debt, so that new connections are no way around the limit.
    fn new(budget: Arc<Budget>) -> Self {
        let this = Self { budget, rest: Mutex::default() };
        this.pay(0);
        this
    }

    pub fn pay(&self, bytes: usize) {
        let cost =
            Duration::from_secs_f64(bytes as f64 / self.budget.bytes_per_second.get() as f64);
        let (now, mut settled) = (Instant::now(), self.budget.settled.lock());
        *settled = now.max(*settled) + cost;
        if *settled > now + CREDIT {
            *self.rest.lock() = Some(Box::pin(sleep_until(*settled - CREDIT)));
        }
    }

    pub fn poll_rested(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut rest = self.rest.lock();
        if let Some(sleep) = rest.as_mut() {
            ready!(sleep.as_mut().poll(cx));
            *rest = None;
        }
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    /// Moves this many pieces of 1000 bytes on a new connection, and gives the time of the last.
    async fn transfer(budget: &Arc<Budget>, pieces: usize) -> Instant {
        let pace = Pace::new(budget.clone());
        for _ in 0..pieces {
            poll_fn(|cx| pace.poll_rested(cx)).await;
            pace.pay(1000);
        }
        Instant::now()
    }

    #[tokio::test(start_paused = true)]
    async fn connections_share_the_rate_evenly_and_new_ones_gain_nothing() {
        let (budget, start) = (Budget::new(NonZeroU64::new(1000).unwrap()), Instant::now());
        let (one, other) = tokio::join!(transfer(&budget, 10), transfer(&budget, 10));
        for end in [one, other] {
            assert!((16..20).contains(&(end - start).as_secs()), "{:?}", end - start);
        }
        for _ in 0..10 {
            transfer(&budget, 1).await;
        }
        assert_eq!(start.elapsed().as_secs(), 28);
    }
}
