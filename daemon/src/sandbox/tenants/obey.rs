//! Holds sandboxes to their tenant's terms: its ceiling, its lifetime quota and its suspension.

use blastwall_protocol::rest::State;
use chrono::{DateTime, TimeDelta, Utc};
use futures::future::join_all;
use futures::{StreamExt, stream};

use super::{Tenant, Terms};
use crate::sandbox::owner::Owner;
use crate::sandbox::{Caller, Error, Result, Service};
use crate::store::{Deadline, SandboxRecord};

/// A pause writes a whole guest's memory, and other tenants need the disk too.
const PAUSES_AT_ONCE: usize = 4;

impl Service {
    /// Traffic obeys first, since that need not wait for a sandbox's turn.
    pub(super) async fn impose_terms(&self, tenant: &Tenant) -> Result<()> {
        let sandboxes = self.select(|record| record.tenant == tenant.name);
        let mut cuts = Vec::new();
        for sandbox in &sandboxes {
            if !tenant.terms().is_active() {
                sandbox.egress.suspend(true);
            }
            cuts.push(sandbox.restack(None));
        }
        join_all(cuts).await;
        let mut jobs = Vec::new();
        for sandbox in sandboxes {
            jobs.push(async move { sandbox.ask(|owner| Box::pin(owner.obey_tenant())).await });
        }
        let outcomes: Vec<_> = stream::iter(jobs).buffer_unordered(PAUSES_AT_ONCE).collect().await;
        outcomes
            .into_iter()
            .filter(|outcome| !matches!(outcome, Err(Error::Ended(_) | Error::Moved)))
            .collect()
    }
}

impl Owner {
    pub async fn obey_tenant(&mut self) -> Result<()> {
        if self.running.is_none() {
            return Ok(());
        }
        let terms = self.sandbox.account.terms();
        self.sandbox.egress.suspend(!terms.is_active() || self.sandbox.is_condemned());
        if !terms.is_active() {
            return self.pause().await;
        }
        let mut record = self.record();
        if terms.cap(&mut record) { self.commit(record, &[]).await } else { Ok(()) }
    }
}

impl Terms {
    /// For a sandbox that was not running.
    pub fn begin_run(&self, record: &mut SandboxRecord) {
        record.running_since = Some(Utc::now());
        self.cap(record);
    }

    /// Brings a running sandbox's deadline within the lifetime quota. Says whether that moved it.
    pub fn cap(&self, record: &mut SandboxRecord) -> bool {
        let Some(most) = self.record.quota.lifetime_seconds else { return false };
        let last = running_since(record) + TimeDelta::seconds(most as i64);
        let is_later = match record.deadline {
            Deadline::At(time) => time > last,
            Deadline::Never => true,
            Deadline::Stopped { .. } => false,
        };
        if is_later {
            record.deadline = Deadline::At(last);
        }
        is_later
    }

    /// Refuses a `ttl_seconds` that a client gave and that would be cut short. `record` is that of
    /// a sandbox that exists already.
    pub fn check_ttl(
        &self,
        caller: &Caller,
        asked: Option<Option<u64>>,
        record: Option<&SandboxRecord>,
    ) -> Result<()> {
        let (Some(most), Some(ttl), None) =
            (self.record.quota.lifetime_seconds, asked, caller.work)
        else {
            return Ok(());
        };
        let running = record.filter(|record| record.state != State::Paused);
        let ran = running.map_or(0, |record| (Utc::now() - running_since(record)).num_seconds());
        let left = most.saturating_sub(ran.max(0) as u64);
        if ttl.is_some_and(|ttl| ttl <= left) {
            return Ok(());
        }
        Err(Error::Quota(format!(
            "the tenant's quota of `lifetime_seconds` is {most}, so `ttl_seconds` may be at most {left}"
        )))
    }

    /// When the sandbox expires. A suspension uses up none of the time that paused ones are kept.
    pub fn due(&self, deadline: Deadline, paused_seconds: Option<u64>) -> Option<DateTime<Utc>> {
        match deadline {
            _ if !self.is_active() => None,
            Deadline::Stopped { since, remaining_ms } => {
                let since = since.max(self.record.active_since);
                Deadline::Stopped { since, remaining_ms }.due(paused_seconds)
            }
            deadline => deadline.due(paused_seconds),
        }
    }
}

fn running_since(record: &SandboxRecord) -> DateTime<Utc> {
    record.running_since.unwrap_or(record.created_at)
}
