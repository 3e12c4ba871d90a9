//! Keeps the host from running out of memory, by pausing sandboxes before the kernel kills one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::State;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use super::handle::Sandbox;
use crate::id::Id;
use crate::pool::Pressure;

const POLL: Duration = Duration::from_millis(250);
/// How long one pause gets to bring relief before the next begins beside it.
const HEAD_START: Duration = Duration::from_secs(2);
/// A sandbox that is slow to pause, or fails to, is passed over for this long.
const RETRY: Duration = Duration::from_secs(30);
const MEASURED_AT_ONCE: usize = 8;

impl Service {
    /// Runs until the daemon shuts down.
    pub(super) fn watch_memory(self: &Arc<Self>) {
        let this = self.clone();
        tokio::spawn(
            async move { this.closing.run_until_cancelled(this.relieve_for_ever()).await },
        );
    }

    /// Once it has begun to pause sandboxes, it goes on until one could start again.
    async fn relieve_for_ever(&self) {
        let (mut short, mut tried) = (false, HashMap::<Id, (u32, Instant)>::new());
        loop {
            sleep(POLL).await;
            let pressure = self.pool.capacity.review();
            if pressure >= Pressure::Below && !short {
                tracing::warn!("available memory is below `capacity.memory_reserve_mib`");
            }
            short = pressure >= Pressure::Below || (short && pressure == Pressure::Near);
            tried.retain(|_, (_, at)| at.elapsed() < RETRY);
            if pressure == Pressure::None || self.pool.give_way() || !short {
                continue;
            }
            let running = self.select(|record| {
                let is_tried = tried.get(&record.id).is_some_and(|(on, _)| *on == record.epoch);
                record.state == State::Running && !is_tried
            });
            // Idle sandboxes give back little, which is too slow once the reserve is half gone.
            let (chosen, head_start) = match pressure {
                Pressure::Critical => (self.largest(running).await, POLL),
                _ => (running.into_iter().max_by_key(|it| it.activity.idle_for()), HEAD_START),
            };
            let Some(sandbox) = chosen else { continue };
            tried.insert(sandbox.id, (sandbox.record.borrow().epoch, Instant::now()));
            timeout(head_start, tokio::spawn(sandbox.make_room())).await.ok();
        }
    }

    async fn largest(&self, sandboxes: Vec<Arc<Sandbox>>) -> Option<Arc<Sandbox>> {
        let mut measuring = Vec::new();
        for sandbox in sandboxes {
            let machine = sandbox.record.borrow().machine.as_ref().map(|machine| machine.id);
            measuring.extend(machine.map(|machine| async move {
                (self.machines.used_by(machine).await.memory_bytes, sandbox)
            }));
        }
        let sizes: Vec<_> =
            stream::iter(measuring).buffer_unordered(MEASURED_AT_ONCE).collect().await;
        sizes.into_iter().max_by_key(|(bytes, _)| *bytes).map(|(_, sandbox)| sandbox)
    }
}

impl Sandbox {
    async fn make_room(self: Arc<Self>) {
        let sandbox = self.clone();
        let pause = async move { sandbox.ask(|owner| Box::pin(owner.pause_for_memory())).await };
        match self.service.detach(pause).await {
            Ok(true) => drop(tokio::spawn(self.wake_if_awaited())),
            Ok(false) => {}
            Err(error) => tracing::warn!(sandbox = %self.id, "cannot pause it for memory: {error}"),
        }
    }

    /// Whoever was already waiting for one of its commands will send no request that wakes it.
    async fn wake_if_awaited(self: Arc<Self>) {
        let epoch = self.record.borrow().epoch;
        let is_awaited = || {
            let record = self.record.borrow();
            (record.state, record.epoch) == (State::Paused, epoch)
                && (record.settings.work.is_some() || self.activity.is_held())
        };
        while is_awaited() && !self.service.closing.is_cancelled() && self.reach().await.is_err() {
            sleep(HEAD_START).await;
        }
    }
}
