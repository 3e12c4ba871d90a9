//! Admission: how many sandboxes, with how much memory, may run at once.
//!
//! Requests wait in arrival order, and the queue is bounded in both length and time.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config;
use crate::metrics::METRICS;

pub struct Capacity {
    sandboxes: Arc<Semaphore>,
    memory_mib: Arc<Semaphore>,
    total_memory_mib: u32,
    queue: Semaphore,
}

/// One running sandbox's share of the host.
pub struct Room(
    #[expect(dead_code, reason = "held, never read")] [Option<OwnedSemaphorePermit>; 2],
);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoRoom {
    #[error("`memory_mib` is {wanted}, and this host has {total} MiB for all its sandboxes")]
    Ever { wanted: u32, total: u32 },
    #[error("the host is full, and so is the queue for it")]
    QueueFull,
    #[error("the host is full, and stayed so for {0} s")]
    TimedOut(u64),
}

impl Capacity {
    pub fn new(config: &config::Capacity) -> Self {
        let total_memory_mib = config.memory_mib.unwrap_or(crate::host::memory_mib() / 10 * 9);
        let shared = |count: u32| Arc::new(Semaphore::new(count as usize));
        Self {
            sandboxes: shared(config.sandboxes),
            memory_mib: shared(total_memory_mib),
            total_memory_mib,
            queue: Semaphore::new(config.queue as usize),
        }
    }

    pub async fn admit(&self, memory_mib: u32, wait: Duration) -> Result<Room, NoRoom> {
        if memory_mib > self.total_memory_mib {
            return Err(NoRoom::Ever { wanted: memory_mib, total: self.total_memory_mib });
        }
        // Unconstrained, so that the first poll is pending only if there really is no room.
        let mut room = std::pin::pin!(tokio::task::unconstrained(async {
            let sandbox = self.sandboxes.clone().acquire_owned().await.ok();
            Room([sandbox, self.memory_mib.clone().acquire_many_owned(memory_mib).await.ok()])
        }));
        if let Some(room) = room.as_mut().now_or_never() {
            return Ok(room);
        }
        let _place = self.queue.try_acquire().map_err(|_| NoRoom::QueueFull)?;
        let _counted = Queued::new();
        tokio::time::timeout(wait, room).await.map_err(|_| NoRoom::TimedOut(wait.as_secs()))
    }

    /// For a sandbox that already runs: it stays even if the limits have been lowered under it.
    pub fn occupy(&self, memory_mib: u32) -> Room {
        let memory_mib = memory_mib.min(self.memory_mib.available_permits() as u32);
        let sandbox = self.sandboxes.clone().try_acquire_owned().ok();
        Room([sandbox, self.memory_mib.clone().try_acquire_many_owned(memory_mib).ok()])
    }
}

struct Queued;

impl Queued {
    fn new() -> Self {
        METRICS.queued.inc();
        Self
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        METRICS.queued.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Duration = Duration::from_secs(30);

    fn capacity() -> Capacity {
        Capacity::new(&config::Capacity {
            sandboxes: 2,
            memory_mib: Some(1024),
            queue: 1,
            wait_seconds: 30,
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_host_queues_and_then_refuses() {
        let capacity = capacity();
        let _room = capacity.admit(1024, WAIT).await.unwrap();
        let (queued, excess) =
            tokio::join!(biased; capacity.admit(256, WAIT), capacity.admit(256, WAIT));
        assert_eq!(
            (queued.err(), excess.err()),
            (Some(NoRoom::TimedOut(30)), Some(NoRoom::QueueFull))
        );
        assert_eq!(
            capacity.admit(2048, WAIT).await.err(),
            Some(NoRoom::Ever { wanted: 2048, total: 1024 })
        );
    }

    #[tokio::test(start_paused = true)]
    async fn freed_room_goes_to_the_queue() {
        let capacity = capacity();
        let (_first, second) = (capacity.occupy(256), capacity.occupy(256));
        let (queued, ()) = tokio::join!(biased; capacity.admit(256, WAIT), async { drop(second) });
        assert!(queued.is_ok());
    }
}
