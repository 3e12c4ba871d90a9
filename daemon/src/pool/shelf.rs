//! The idle machines of one snapshot, and the task that keeps up their number.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::Program;
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::{Fresh, Pool};
use crate::machine::back_off;
use crate::metrics::METRICS;
use crate::template::Variant;

/// How often idle machines are checked, and how long a shelf keeps a size that nobody needs.
const UPKEEP: Duration = Duration::from_secs(60);

pub struct Shelf {
    variant: Variant,
    min: usize,
    max: usize,
    stock: Mutex<Stock>,
    taken: Notify,
    gauge: IntGauge,
}

struct Stock {
    idle: VecDeque<Fresh>,
    /// Each miss raises it, up to `max`. Each quiet minute halves it, down to `min`.
    target: usize,
    used: bool,
}

impl Shelf {
    pub fn new(variant: Variant, (min, max): (usize, usize)) -> Self {
        let gauge = METRICS.pool_idle.with_label_values(&[&variant.template]);
        let stock = Mutex::new(Stock { idle: VecDeque::new(), target: min, used: false });
        Self { variant, min, max, stock, taken: Notify::new(), gauge }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Stock) -> T) -> T {
        let mut stock = self.stock.lock();
        let outcome = change(&mut stock);
        self.gauge.set(stock.idle.len() as i64);
        outcome
    }

    pub fn take(&self) -> Option<Fresh> {
        let fresh = self.change(|stock| {
            stock.used = true;
            let alive = |fresh: &Fresh| fresh.machine.halted().now_or_never().is_none();
            let fresh = std::iter::from_fn(|| stock.idle.pop_front()).find(alive);
            if fresh.is_none() {
                stock.target = self.max.min(stock.target + 1);
            }
            fresh
        });
        self.taken.notify_one();
        fresh
    }

    fn wanted(&self) -> usize {
        self.change(|stock| stock.target.saturating_sub(stock.idle.len()))
    }

    /// Runs until the pool closes. A restore is never cancelled half way.
    pub async fn tend(self: Arc<Self>, pool: Arc<Pool>) {
        let batch = (crate::host::cores() / 2).max(1);
        let (mut pause, mut upkeep_at) = (Duration::ZERO, Instant::now() + UPKEEP);
        loop {
            let work = async {
                tokio::time::sleep(pause).await;
                while self.wanted() == 0 && Instant::now() < upkeep_at {
                    tokio::select! {
                        () = self.taken.notified() => {}
                        () = sleep_until(upkeep_at) => {}
                    }
                }
                pool.machines.foreground.lull().await;
            };
            if pool.closed.run_until_cancelled(work).await.is_none() {
                return self.change(|stock| stock.idle.clear());
            }
            if Instant::now() >= upkeep_at {
                self.upkeep().await;
                upkeep_at = Instant::now() + UPKEEP;
            }
            let added = join_all((0..self.wanted().min(batch)).map(|_| self.add(&pool))).await;
            pause = match added.into_iter().find_map(Result::err) {
                None => Duration::ZERO,
                Some(error) => {
                    tracing::warn!(
                        template = self.variant.template,
                        "cannot refill the pool: {error:#}"
                    );
                    back_off(pause)
                }
            };
        }
    }

    async fn add(&self, pool: &Pool) -> anyhow::Result<()> {
        let fresh = pool.restore(&self.variant).await?;
        // A clone faults its pages in, or has its code translated, on first use.
        let user = &fresh.snapshot.template.user;
        for program in [Program::Shell("true".into()), Program::Argv(vec!["true".into()])] {
            fresh.machine.run(user, program).await?;
        }
        self.change(|stock| stock.idle.push_back(fresh));
        Ok(())
    }

    /// Shrinks a shelf that nobody uses, drops dead machines and corrects the others' clocks.
    async fn upkeep(&self) {
        let count = self.change(|stock| {
            if !std::mem::take(&mut stock.used) {
                stock.target = self.min.max(stock.target / 2);
                stock.idle.truncate(stock.target);
            }
            stock.idle.len()
        });
        for _ in 0..count {
            let Some(fresh) = self.change(|stock| stock.idle.pop_front()) else { return };
            if let Ok(Ok(())) =
                tokio::time::timeout(Duration::from_secs(10), fresh.machine.set_clock()).await
            {
                self.change(|stock| stock.idle.push_back(fresh));
            }
        }
    }
}
