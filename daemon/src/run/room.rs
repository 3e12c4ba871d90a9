//! Gets a run its sandboxes and snapshots. Waiting for quota or room is not a failure.

use std::time::{Duration, Instant};

use blastwall_protocol::rest::{CreateSandbox, CreateSnapshot, Policy, Snapshot};

use super::job::Job;
use crate::sandbox::{Caller, Error, Result};

/// A stopped run waits for the attempt that is under way, so each is short.
const ATTEMPT_SECONDS: u64 = 2;
const PAUSE: Duration = Duration::from_millis(100);
/// How long a sandbox outlives its work if no daemon comes back to it.
const SPARE_SECONDS: u64 = 900;

impl Job {
    /// Gives the sandbox's id. It is closed, whatever its tenant's default policy is.
    pub async fn sandbox(
        &self,
        caller: &Caller,
        part: &str,
        work_seconds: u64,
        mut request: CreateSandbox,
    ) -> Result<String> {
        // An earlier daemon may have made one, and not got further.
        self.destroy(Some(part)).await?;
        request.labels = self.labels(Some(part));
        request.policy = Some(Policy::default());
        request.ttl_seconds = Some(Some(work_seconds + SPARE_SECONDS));
        request.wait_seconds = Some(ATTEMPT_SECONDS);
        let patience = Duration::from_secs(self.service.config.runs.room_wait_seconds);
        let (began, mut waited) = (Instant::now(), Duration::ZERO);
        let made = loop {
            let (service, caller, request) =
                (self.service.clone(), caller.clone(), request.clone());
            let made = self.make(async move { service.create(&caller, request, None).await }).await;
            let full = match &made {
                Err(full) if is_full(full) || full.is_outage() => full,
                _ => break made,
            };
            if waited >= patience {
                break made;
            }
            if waited.is_zero() {
                self.log.note(None, format!("waiting for room: {full}"));
            }
            self.runs.queue.park(&self.tenant, self.id, !matches!(full, Error::HostFull(_)));
            tokio::time::sleep(PAUSE).await;
            waited = began.elapsed();
        };
        self.runs.queue.park(&self.tenant, self.id, false);
        let id = made?.id;
        self.edit(|record| {
            record.run.sandbox_ids.push(id.clone());
            record.deadline = record.deadline.map(|deadline| deadline + waited);
        });
        Ok(id)
    }

    /// One without a name is deleted at the run's end, unless the cache has taken it.
    pub async fn snapshot(
        &self,
        caller: &Caller,
        sandbox: &str,
        name: Option<String>,
    ) -> Result<Snapshot> {
        let request = CreateSnapshot { name, protected: false, labels: self.labels(None) };
        let patient_until =
            Instant::now() + Duration::from_secs(self.service.config.runs.room_wait_seconds);
        loop {
            let (once, request) =
                (request.name.clone().and_then(|name| self.once(name)), request.clone());
            let (service, caller, sandbox) =
                (self.service.clone(), caller.clone(), sandbox.to_owned());
            match self
                .make(async move { service.snapshot(&caller, &sandbox, request, once).await })
                .await
            {
                Err(error) if error.is_outage() && Instant::now() < patient_until => {
                    tokio::time::sleep(Duration::from_secs(ATTEMPT_SECONDS)).await
                }
                made => return made,
            }
        }
    }
}

/// Whether there may be room once other sandboxes have ended.
pub fn is_full(error: &Error) -> bool {
    matches!(error, Error::QuotaInUse(_) | Error::TooMany(_) | Error::HostFull(_))
}
