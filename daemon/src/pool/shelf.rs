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

use super::{Fresh, Pool};
use crate::config::Shape;
use crate::machine::back_off;
use crate::metrics::METRICS;
use crate::store::DEFAULT_TENANT;
use crate::template::{Fault, Variant, startup};

/// How often idle machines are checked, and how long a shelf keeps a size that nobody needs.
const UPKEEP: Duration = Duration::from_secs(60);

pub struct Shelf {
    name: String,
    shape: Shape,
    min: usize,
    max: usize,
    stock: Mutex<Stock>,
    taken: Notify,
    gauge: IntGauge,
}

struct Stock {
    /// What the name stands for, and what every idle machine came from.
    variant: Option<Variant>,
    idle: VecDeque<Fresh>,
    /// Each miss raises it, up to `max`. Each quiet minute halves it, down to `min`.
    target: usize,
    used: bool,
}

impl Shelf {
    pub fn new(name: &str, shape: Shape, (min, max): (usize, usize)) -> Self {
        let gauge = METRICS.pool_idle.with_label_values(&[name]);
        let stock = Stock { variant: None, idle: VecDeque::new(), target: min, used: false };
        Self {
            name: name.into(),
            shape,
            min,
            max,
            stock: Mutex::new(stock),
            taken: Notify::new(),
            gauge,
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Stock) -> T) -> T {
        let mut stock = self.stock.lock();
        let outcome = change(&mut stock);
        self.gauge.set(stock.idle.len() as i64);
        outcome
    }

    /// Nothing for another template of the same name, such as another tenant's.
    pub fn take(&self, variant: &Variant) -> Option<Fresh> {
        let fresh = self.change(|stock| {
            if stock.variant.as_ref() != Some(variant) {
                return None;
            }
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

    /// Gives the number of machines that it had.
    pub fn empty(&self) -> usize {
        let count = self.change(|stock| std::mem::take(&mut stock.idle)).len();
        self.taken.notify_one();
        count
    }

    fn wanted(&self) -> usize {
        self.change(|stock| match stock.variant {
            Some(_) => stock.target.saturating_sub(stock.idle.len()),
            None => 0,
        })
    }

    /// Turns to the template that has the name now, and has its snapshot made.
    pub async fn aim(&self, pool: &Pool) -> Result<Option<Variant>, Fault> {
        let template = pool.templates.find(DEFAULT_TENANT, &self.name).await?;
        let variant = template.map(|template| pool.templates.variant(template, self.shape, None));
        self.change(|stock| {
            if stock.variant != variant {
                stock.idle.clear();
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
                while self.wanted() == 0 && Instant::now() < upkeep_at {
                    tokio::select! {
                        () = self.taken.notified() => {}
                        () = sleep_until(upkeep_at) => {}
                        _ = renamed.changed() => variant = self.aim(&pool).await?,
                    }
                }
                pool.machines.foreground.lull().await;
                Ok::<_, Fault>(variant)
            };
            let Some(aimed) = pool.closed.run_until_cancelled(work).await else {
                return self.change(|stock| stock.idle.clear());
            };
            if Instant::now() >= upkeep_at {
                self.upkeep().await;
                upkeep_at = Instant::now() + UPKEEP;
            }
            let failure = match aimed {
                Ok(Some(variant)) => {
                    let adding = (0..self.wanted().min(batch)).map(|_| self.add(&pool, &variant));
                    join_all(adding).await.into_iter().find_map(Result::err)
                }
                aimed => aimed.err(),
            };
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
