//! The idle machines of one template, and the task that keeps up their number.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::{Demand, Fresh, Pool};
use crate::config::Shape;
use crate::machine::back_off;
use crate::metrics::METRICS;
use crate::store::DEFAULT_TENANT;
use crate::template::{Fault, Variant, startup};

/// How often idle machines are checked.
const UPKEEP: Duration = Duration::from_secs(60);
/// How often the shelf's size is compared with demand, when nobody asks.
const REVIEW: Duration = Duration::from_secs(10);

pub struct Shelf {
    name: String,
    shape: Shape,
    opened: Instant,
    stock: Mutex<Stock>,
    taken: Notify,
    /// The number of idle machines, their target and their memory.
    gauges: [IntGauge; 3],
}

struct Stock {
    /// What the name stands for, and what every idle machine came from.
    variant: Option<Variant>,
    idle: VecDeque<Fresh>,
    demand: Demand,
    /// The memory of the last machine to be warmed. They are all much alike.
    bytes_each: Option<u64>,
}

impl Stock {
    fn bytes(&self) -> u64 {
        self.idle.len() as u64 * self.bytes_each.unwrap_or(0)
    }
}

impl Shelf {
    pub fn new(name: &str, shape: Shape, bounds: (usize, usize)) -> Self {
        let gauges = [&METRICS.pool_idle, &METRICS.pool_target, &METRICS.pool_memory_bytes];
        let demand = Demand::new(bounds);
        let stock = Stock { variant: None, idle: VecDeque::new(), demand, bytes_each: None };
        Self {
            name: name.into(),
            shape,
            opened: Instant::now(),
            stock: Mutex::new(stock),
            taken: Notify::new(),
            gauges: gauges.map(|gauge| gauge.with_label_values(&[name])),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Stock) -> T) -> T {
        let mut stock = self.stock.lock();
        let outcome = change(&mut stock);
        let figures = [stock.idle.len() as u64, self.target(&stock) as u64, stock.bytes()];
        self.gauges.iter().zip(figures).for_each(|(gauge, figure)| gauge.set(figure as i64));
        outcome
    }

    fn target(&self, stock: &Stock) -> usize {
        stock.demand.target(self.opened.elapsed())
    }

    pub fn bytes(&self) -> u64 {
        self.stock.lock().bytes()
    }

    /// Its template, its shape and its idle machines.
    pub fn offer(&self) -> (String, Shape, u64) {
        (self.name.clone(), self.shape, self.stock.lock().idle.len() as u64)
    }

    /// Nothing for another template of the same name, such as another tenant's.
    pub fn take(&self, variant: &Variant) -> Option<Fresh> {
        let fresh = self.change(|stock| {
            if stock.variant.as_ref() != Some(variant) {
                return None;
            }
            stock.demand.request(self.opened.elapsed());
            let alive = |fresh: &Fresh| fresh.machine.halted().now_or_never().is_none();
            std::iter::from_fn(|| stock.idle.pop_front()).find(alive)
        });
        self.taken.notify_one();
        fresh
    }

    /// Gives the number of machines that it had.
    pub fn empty(&self) -> usize {
        let count = self.change(|stock| std::mem::take(&mut stock.idle)).len();
        self.taken.notify_one();
        count
    }

    /// How many more machines demand asks for, and the budget has room for.
    fn wanted(&self, pool: &Pool) -> usize {
        let unspent = pool.unspent_bytes();
        self.change(|stock| {
            let fit = stock.bytes_each.map_or(1, |each| unspent / each.max(1)) as usize;
            let lacking = self.target(stock).saturating_sub(stock.idle.len());
            if stock.variant.is_some() { lacking.min(fit) } else { 0 }
        })
    }

    /// Turns to the template that has the name now, and has its snapshot made.
    pub async fn aim(&self, pool: &Pool) -> Result<Option<Variant>, Fault> {
        let template = pool.templates.find(DEFAULT_TENANT, &self.name).await?;
        let variant = template.map(|template| pool.templates.variant(template, self.shape, None));
        self.change(|stock| {
            if stock.variant != variant {
                stock.idle.clear();
                stock.bytes_each = None;
                stock.variant.clone_from(&variant);
            }
        });
        if let Some(variant) = &variant {
            pool.templates.snapshot(variant, None).await?;
        }
        Ok(variant)
    }

    /// Runs until the pool closes. A restore is never cancelled half way.
    pub async fn tend(self: Arc<Self>, pool: Arc<Pool>) {
        let batch = (crate::host::cores() / 2).max(1);
        let (mut pause, mut upkeep_at) = (Duration::ZERO, Instant::now() + UPKEEP);
        let mut renamed = pool.templates.changed.subscribe();
        loop {
            let work = async {
                tokio::time::sleep(pause).await;
                let mut variant = self.aim(&pool).await?;
                while self.wanted(&pool) == 0 && Instant::now() < upkeep_at {
                    tokio::select! {
                        () = self.taken.notified() => {}
                        () = sleep_until(upkeep_at.min(Instant::now() + REVIEW)) => {
                            self.change(|stock| stock.idle.truncate(self.target(stock)));
                        }
                        _ = renamed.changed() => variant = self.aim(&pool).await?,
                    }
                }
                let began = Instant::now();
                pool.machines.foreground.lull().await;
                Ok::<_, Fault>(variant.map(|variant| (variant, began)))
            };
            let Some(aimed) = pool.closed.run_until_cancelled(work).await else {
                return self.change(|stock| stock.idle.clear());
            };
            let failure = match aimed {
                Ok(Some((variant, began))) => {
                    let count = self.wanted(&pool).min(batch);
                    let added = join_all((0..count).map(|_| self.add(&pool, &variant))).await;
                    let failure = added.into_iter().find_map(Result::err);
                    if count > 0 && failure.is_none() {
                        self.change(|stock| stock.demand.refilled(began.elapsed() / batch as u32));
                    }
                    failure
                }
                aimed => aimed.err(),
            };
            if Instant::now() >= upkeep_at {
                self.upkeep().await;
                upkeep_at = Instant::now() + UPKEEP;
            }
            pause = failure.map_or(Duration::ZERO, |fault| {
                let error = fault.to_string();
                tracing::warn!(template = self.name, error, "cannot refill the pool");
                back_off(pause)
            });
        }
    }

    async fn add(&self, pool: &Pool, variant: &Variant) -> Result<(), Fault> {
        if !pool.capacity.has_spare() {
            return Err(Fault::Host(anyhow::anyhow!("the host is short of memory or disk")));
        }
        let fresh = pool.restore(variant).await?;
        startup::warm(&fresh.machine, &fresh.snapshot.template).await?;
        let bytes = fresh.machine.private_bytes().await?;
        self.change(|stock| stock.bytes_each = Some(bytes));
        if bytes <= pool.unspent_bytes() {
            self.change(|stock| stock.idle.push_back(fresh));
        } else {
            tracing::warn!(template = self.name, "the pool has spent `capacity.pool_memory_mib`");
        }
        Ok(())
    }

    /// Drops dead machines and corrects the others' clocks.
    async fn upkeep(&self) {
        let count = self.stock.lock().idle.len();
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
