//! Admission to the host: by what sandboxes have been promised, and by what is really left.
//!
//! The queue is bounded in both length and time. A request's [`Room`] exists before it joins the
//! queue, so one that is dropped at any point gives back whatever it had by then.

mod gauge;
mod line;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::gauge::{Gauge, Space};
use self::line::{Amount, Lack, Line, Ticket};
use crate::config::{self, Config};
use crate::metrics::METRICS;
use crate::store::Vacancy;

/// Nothing starts with less than this above the reserve, or it would be paused again at once.
const HEADROOM_MIB: u64 = 128;

pub struct Capacity {
    total: Amount,
    reserve: Space,
    places: usize,
    free: Box<dyn Fn() -> Space + Send + Sync>,
    queue: Mutex<Queue>,
}

struct Queue {
    line: Line,
    /// Each is told when it has room. One whose sender is dropped has lost its place.
    waiting: HashMap<Ticket, oneshot::Sender<()>>,
    last_ticket: Ticket,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// One running sandbox's share of the host.
pub struct Room {
    capacity: Arc<Capacity>,
    ticket: Ticket,
}

/// How the available memory stands to the reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    None,
    /// Too near it for anything to start.
    Near,
    Below,
    /// Below half of it.
    Critical,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoRoom {
    #[error("`{field}` is {wanted}, and this host has {total} MiB for all its sandboxes")]
    Ever { field: &'static str, wanted: u64, total: u64 },
    #[error("the host is full, and so is the queue for it (`capacity.queue`)")]
    QueueFull,
    #[error("the host is full, and stayed so for {0} s: {1}")]
    TimedOut(u64, Lack),
    #[error("less is free than the {0} MiB of `capacity.disk_reserve_mib`")]
    DiskReserve(u64),
}

impl From<Size> for Amount {
    fn from(Size { memory_mib, disk_mib }: Size) -> Self {
        Self { sandboxes: 1, memory_mib: memory_mib.into(), disk_mib: disk_mib.into() }
    }
}

impl Capacity {
    pub fn of_host(config: &Config) -> anyhow::Result<Arc<Self>> {
        let gauge = Gauge::new(config.state_dir.join("data"));
        let gauge = gauge.context("cannot measure the state directory's filesystem")?;
        let size = gauge.size;
        let this = Self::new(&config.capacity, size, move || gauge.free());
        ensure!(
            this.reserve.memory_mib < size.memory_mib,
            "`capacity.memory_reserve_mib` leaves nothing of this host's {} MiB",
            size.memory_mib
        );
        Ok(this)
    }

    fn new(
        config: &config::Capacity,
        size: Space,
        free: impl Fn() -> Space + Send + Sync + 'static,
    ) -> Arc<Self> {
        let times = |mib: u64, ratio: f64| (mib as f64 * ratio) as u64;
        let memory_mib = config.memory_mib.map_or(size.memory_mib / 10 * 9, u64::from);
        let total = Amount {
            sandboxes: config.sandboxes.into(),
            memory_mib: times(memory_mib, config.memory_overcommit),
            disk_mib: times(size.disk_mib, config.disk_overcommit),
        };
        let usual_reserve = (size.memory_mib / 20).clamp(128, 4096);
        let reserve = Space {
            memory_mib: config.memory_reserve_mib.map_or(usual_reserve, u64::from),
            disk_mib: config.disk_reserve_mib.into(),
        };
        let queue = Queue { line: Line::new(total), waiting: HashMap::new(), last_ticket: 0 };
        let (places, free) = (config.queue as usize, Box::new(free));
        Arc::new(Self { total, reserve, places, free, queue: Mutex::new(queue) })
    }

    /// A full disk is refused at once: unlike memory, it seldom frees itself.
    pub async fn admit(
        self: &Arc<Self>,
        tenant: &str,
        size: Size,
        wait: Duration,
    ) -> Result<Room, NoRoom> {
        let (amount, free) = (Amount::from(size), (self.free)());
        self.check_size(amount)?;
        self.check_disk(free)?;
        let (room, (sender, mut answer)) = (self.room(), oneshot::channel());
        self.change(free, |queue| {
            queue.line.join(room.ticket, tenant, amount);
            queue.waiting.insert(room.ticket, sender);
        });
        if answer.try_recv().is_ok() {
            return Ok(room);
        }
        if !wait.is_zero() {
            self.change(free, |queue| queue.shorten_to(self.places));
            let _timer = METRICS.queue_wait_seconds.start_timer();
            if let Ok(answer) = tokio::time::timeout(wait, answer).await {
                return answer.map(|()| room).map_err(|_| NoRoom::QueueFull);
            }
        }
        let free = (self.free)();
        self.check_disk(free)?;
        let reserve = (self.pressure(free) > Pressure::None).then_some(Lack::Reserve);
        let lack = self.queue.lock().line.lack(amount).or(reserve);
        Err(NoRoom::TimedOut(wait.as_secs(), lack.unwrap_or(Lack::Turn)))
    }

    /// For a sandbox that already runs: it stays even if the limits have been lowered under it.
    pub fn occupy(self: &Arc<Self>, size: Size) -> Room {
        let room = self.room();
        self.queue.lock().line.hold(room.ticket, size.into());
        room
    }

    /// Measures the host, and lets in those who waited for it to recover.
    pub fn review(&self) -> Pressure {
        let free = (self.free)();
        self.change(free, |_| {});
        self.pressure(free)
    }

    /// Has no free place while anything waits, or nothing may start.
    pub fn vacancy(&self) -> Vacancy {
        let (free, queue) = ((self.free)(), self.queue.lock());
        let (total, held) = (self.total, queue.line.held());
        let is_open = queue.waiting.is_empty() && self.allows_a_start(free);
        Vacancy {
            running_sandboxes: held.sandboxes,
            free_sandboxes: if is_open {
                total.sandboxes.saturating_sub(held.sandboxes)
            } else {
                0
            },
            memory_mib: total.memory_mib,
            free_memory_mib: total.memory_mib.saturating_sub(held.memory_mib),
            ..Vacancy::default()
        }
    }

    /// For work that fills the disk without being a sandbox.
    pub fn check_disk_reserve(&self) -> Result<(), NoRoom> {
        self.check_disk((self.free)())
    }

    /// Whether a machine that nobody has asked for yet would leave room for one that somebody does.
    pub fn has_spare(&self) -> bool {
        let free = (self.free)();
        self.allows_a_start(Space {
            memory_mib: free.memory_mib.saturating_sub(HEADROOM_MIB),
            ..free
        })
    }

    fn room(self: &Arc<Self>) -> Room {
        let mut queue = self.queue.lock();
        queue.last_ticket += 1;
        Room { capacity: self.clone(), ticket: queue.last_ticket }
    }

    /// Serves whoever can be served after the change.
    fn change(&self, free: Space, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        while self.allows_a_start(free)
            && let Some(ticket) = queue.line.serve()
        {
            if let Some(waiter) = queue.waiting.remove(&ticket) {
                waiter.send(()).ok();
            }
        }
        METRICS.queued.set(queue.waiting.len() as i64);
    }

    fn allows_a_start(&self, free: Space) -> bool {
        self.pressure(free) == Pressure::None && self.check_disk(free).is_ok()
    }

    fn pressure(&self, free: Space) -> Pressure {
        let reserve = self.reserve.memory_mib;
        match free.memory_mib {
            free if free < reserve / 2 => Pressure::Critical,
            free if free < reserve => Pressure::Below,
            free if free < reserve + HEADROOM_MIB => Pressure::Near,
            _ => Pressure::None,
        }
    }

    fn check_disk(&self, free: Space) -> Result<(), NoRoom> {
        let reserve = self.reserve.disk_mib;
        if free.disk_mib < reserve { Err(NoRoom::DiskReserve(reserve)) } else { Ok(()) }
    }

    fn check_size(&self, amount: Amount) -> Result<(), NoRoom> {
        let (field, wanted, total) = match amount.exceeds(self.total) {
            Some(Lack::Memory) => ("memory_mib", amount.memory_mib, self.total.memory_mib),
            Some(Lack::Disk) => ("disk_mib", amount.disk_mib, self.total.disk_mib),
            _ => return Ok(()),
        };
        Err(NoRoom::Ever { field, wanted, total })
    }
}

impl Queue {
    fn leave(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        self.line.leave(ticket);
    }

    fn shorten_to(&mut self, places: usize) {
        while self.waiting.len() > places
            && let Some(ticket) = self.line.last_of_the_longest()
        {
            self.leave(ticket);
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.capacity.change((self.capacity.free)(), |queue| queue.leave(self.ticket));
    }
}
