//! What has happened in a sandbox. Asking neither wakes it nor needs it to exist still.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::{Reply, Request};
use blastwall_protocol::rest::{Event, Page, Peaks, Policy, Receipt};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::handle::Sandbox;
use super::service::Found;
use super::{Caller, Error, Result, Scope, Service};
use crate::egress::policy::suggest;
use crate::journal::Reading;
use crate::store::{EventFilter, SandboxRecord};

/// The longest that a guest can put off its sandbox's end by not saying how full its disk is.
const LAST_WORD: Duration = Duration::from_millis(100);

/// How long connections get to report their end, and a busy owner to come to a shutdown.
const PATIENCE: Duration = Duration::from_secs(1);

impl Service {
    pub async fn events(
        &self,
        caller: &Caller,
        id: &str,
        filter: EventFilter,
    ) -> Result<Page<Event>> {
        caller.need_within(Scope::Read)?;
        let (_, reading) = self.history(self.find(caller, id).await?).await;
        Ok(reading.page(&filter).await?)
    }

    pub async fn follow_events(
        &self,
        caller: &Caller,
        id: &str,
        filter: EventFilter,
    ) -> Result<impl Stream<Item = Result<Event>> + use<>> {
        caller.need_within(Scope::Read)?;
        let found = self.find(caller, id).await?;
        let left = found.left();
        let events = self.history(found).await.1.follow(filter).map_err(Error::from);
        let cut = stream::iter([left.clone()]).filter(|left| ready(left.is_cancelled()));
        Ok(events.take_until(left.cancelled_owned()).chain(cut.map(|_| Err(Error::Moved))))
    }

    pub async fn receipt(&self, caller: &Caller, id: &str) -> Result<Receipt> {
        caller.need_within(Scope::Read)?;
        let found = self.find(caller, id).await?;
        if let Found::Live(sandbox) = &found {
            sandbox.measure_with_guest().await;
        }
        let (record, reading) = self.history(found).await;
        Ok(reading.receipt(&record).await?)
    }

    pub async fn suggested_policy(&self, caller: &Caller, id: &str) -> Result<Policy> {
        caller.need_within(Scope::Read)?;
        let (record, reading) = self.history(self.find(caller, id).await?).await;
        let (policy, passed) = (record.settings.policy, reading.passed().await?);
        let egress = self.egress.clone();
        let narrow =
            move || Policy { egress: suggest(&policy.egress, &passed, egress.sets()), ..policy };
        Ok(tokio::task::spawn_blocking(narrow).await.map_err(anyhow::Error::from)?)
    }

    async fn history(&self, found: Found) -> (SandboxRecord, Reading) {
        let record = match found {
            Found::Live(sandbox) => sandbox.record.borrow().clone(),
            Found::Ended(record) => *record,
        };
        let reading = self.journals.read(&record).await;
        (record, reading)
    }
}

impl Sandbox {
    /// The daemon's exit would cut its connections anyway, but with their bytes uncounted.
    pub async fn hand_over(&self) {
        let closed = self.ask(|owner| {
            owner.running.iter_mut().for_each(|running| running.machine.remove_gate());
            Box::pin(async { Ok(()) })
        });
        tokio::time::timeout(PATIENCE, closed).await.ok();
        self.traffic_reported().await;
    }

    /// For when its gate is gone. Each of the gate's tasks holds the session until it has reported.
    pub async fn traffic_reported(&self) {
        let gone = async {
            while self.egress.bytes_moved() > 0 && Arc::strong_count(&self.egress) > 1 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(PATIENCE, gone).await.ok();
    }

    /// Brings the receipt's peaks up to date with what the host has counted for its machine.
    pub async fn measure(&self) {
        let machine = self.record.borrow().machine.as_ref().map(|machine| machine.id);
        if let Some(machine) = machine {
            self.journal.measured(machine, self.service.machines.used_by(machine).await);
        }
    }

    /// Files that the guest has not yet synced are known to it alone. It can only raise the figure.
    pub async fn measure_with_guest(&self) {
        let agent = self.agent.borrow().clone();
        let (machine, disk_mib) = {
            let record = self.record.borrow();
            (record.machine.as_ref().map(|machine| machine.id), record.disk_mib)
        };
        let ask_guest = async {
            if let Some((agent, machine)) = agent.zip(machine)
                && let Ok(Reply::Usage(usage)) = agent.call(&Request::Usage).await
            {
                let disk_bytes = usage.disk_used_bytes.min(u64::from(disk_mib) << 20);
                self.journal.measured(machine, Peaks { disk_bytes, ..Peaks::default() });
            }
        };
        let _ = tokio::join!(self.measure(), tokio::time::timeout(LAST_WORD, ask_guest));
    }
}
