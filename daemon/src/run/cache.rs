//! Warm dependencies: the sandbox after a cached step, as a snapshot under the digest of all that
//! went into it. Only trusted runs write here, and before the rest of the source has arrived.

use std::collections::HashMap;
use std::io::ErrorKind;

use blastwall_protocol::rest::{CreateSandbox, RunDescription};
use chrono::Utc;
use serde_json::json;

use super::failure::{Failure, Outcome};
use super::job::Job;
use super::lane::SHARED;
use super::patterns::Patterns;
use super::room::is_full;
use super::{Runs, inputs};
use crate::id::{Id, sha256};
use crate::limits;
use crate::sandbox::{Caller, Error, Result};
use crate::store::WarmEntry;

/// Changes with what a digest covers, or with what a cached step is given.
const VERSION: u32 = 1;

/// One for each cached step. Its digest covers the steps before it too.
pub struct Key {
    digest: String,
    /// A step up to here has secrets, and its description does not share what it makes.
    private: bool,
}

/// A sandbox in which the first `steps` need not run.
pub struct Hit {
    pub sandbox: String,
    pub directory: String,
    pub steps: usize,
}

impl Job {
    /// Also leaves each cached step's inputs ready to be sent.
    pub async fn cache_keys(&self, caller: &Caller, plan: &RunDescription) -> Outcome<Vec<Key>> {
        let (template, source) = self.read(|it| (it.template.clone(), it.source_bytes));
        let mut digest = json!({
            "version": VERSION,
            "tenant": self.tenant,
            "ceilings": self.service.ceilings_over(caller)?,
            "repository": self.repository(),
            "template": template.map(|(_, digest)| digest),
            "shape": [plan.vcpus, plan.memory_mib, plan.disk_mib],
            "env": self.environment(plan),
        })
        .to_string();
        let (mut keys, mut private, mut room) = (Vec::new(), false, limits::RUN_INPUT_BYTES);
        for (index, step) in plan.steps.iter().enumerate() {
            let Some(cache) = &step.cache else { break };
            let patterns = Patterns::new("cache.inputs", &cache.inputs)?;
            let (from, to) = (source.map(|_| self.source()), self.inputs(index));
            let extract =
                move || (inputs::extract(from.as_deref(), &patterns, &to, &mut room), room);
            let inputs;
            (inputs, room) =
                self.making.spawn_blocking(extract).await.map_err(anyhow::Error::from)?;
            let inputs = inputs.map_err(|error| match error.kind() {
                ErrorKind::InvalidData => {
                    Failure::source(format!("cannot read the source: {error}"))
                }
                _ => anyhow::Error::from(error).context("cannot copy a step's inputs").into(),
            })?;
            for pattern in inputs.unmatched {
                self.log
                    .note(None, format!("no file matches {pattern}, an input of {}", step.name));
            }
            // The step holds its policy and its consent to share, so only a writer can give that.
            digest = sha256(json!([digest, step, inputs.sha256]).to_string().as_bytes());
            let has_secrets = step.policy.as_ref().is_some_and(|it| !it.secrets.is_empty());
            private |= has_secrets && !cache.share_with_untrusted;
            keys.push(Key { digest: digest.clone(), private });
        }
        Ok(keys)
    }

    /// Starts from the furthest entry that works.
    pub async fn restore(
        &self,
        caller: &Caller,
        keys: &[Key],
        seconds: u64,
    ) -> Outcome<Option<Hit>> {
        let readable = keys.iter().take_while(|key| self.request.trusted || !key.private).count();
        if readable < keys.len() {
            let text = "what a step makes with secrets is not read from the cache by an untrusted \
                        run, unless the step sets `cache.share_with_untrusted`";
            self.log.note(None, text);
        }
        for steps in (1..=readable).rev().filter(|_| !self.request.no_cache) {
            let (store, digest) = (&self.service.store, &keys[steps - 1].digest);
            let found = self.service.outlast(|| store.use_warm_entry(&self.tenant, digest));
            let Some(entry) = found.await? else { continue };
            match self.start_from(caller, &entry, seconds).await {
                Ok(sandbox) => return Ok(Some(Hit { sandbox, directory: entry.directory, steps })),
                Err(error) if is_full(&error) || matches!(error, Error::Quota(_)) => {
                    return Err(error.into());
                }
                Err(error) => {
                    self.log.note(None, format!("an entry of the cache cannot be used: {error}"));
                    if matches!(error, Error::Damaged(_) | Error::SnapshotNotFound(_)) {
                        self.runs.evict(&entry).await?;
                    }
                }
            }
        }
        Ok(None)
    }

    async fn start_from(&self, caller: &Caller, entry: &WarmEntry, seconds: u64) -> Result<String> {
        // Booted from its disk, it would lack the template's server and what was in memory.
        let snapshot = self.service.inspect_snapshot(caller, &entry.snapshot_id).await?;
        snapshot.boot_reason.map_or(Ok(()), |reason| Err(Error::Invalid(reason)))?;
        let request = CreateSandbox { snapshot_id: Some(snapshot.id), ..Default::default() };
        let sandbox = self.sandbox(caller, SHARED, seconds, request).await?;
        // An entry can outlast the installation's CA, and a change of `egress.ca_files`.
        self.service.renew_certificates(caller, &sandbox).await?;
        Ok(sandbox)
    }

    /// Says whether the sandbox is now in the cache.
    pub async fn save(&self, caller: &Caller, sandbox: &str, key: &Key) -> Result<bool> {
        let (store, most) = (&self.service.store, self.runs.cache_bytes());
        if !self.request.trusted || most == 0 {
            return Ok(false);
        }
        if let Some(old) = store.use_warm_entry(&self.tenant, &key.digest).await? {
            self.runs.evict(&old).await?;
        }
        let snapshot = self.snapshot(caller, sandbox, None).await?;
        if snapshot.size_bytes > most {
            return Err(Error::TooLarge("it is larger than `runs.cache_mib`".into()));
        }
        let entry = WarmEntry {
            tenant: self.tenant.clone(),
            digest: key.digest.clone(),
            repository: self.repository(),
            snapshot_id: snapshot.id,
            directory: self.read(|record| record.run.directory.clone()).unwrap_or_default(),
            size_bytes: snapshot.size_bytes.cast_signed(),
            used_at: Utc::now().timestamp_millis(),
        };
        let runs = self.runs.clone();
        self.make(async move {
            let added = runs.service.store.add_warm_entry(&entry).await?;
            runs.trim_cache(Some(&entry.tenant)).await.map(|()| added)
        })
        .await
    }

    fn repository(&self) -> String {
        self.read(|record| record.run.source.repository.clone()).unwrap_or_default()
    }
}

impl Runs {
    fn cache_bytes(&self) -> u64 {
        u64::from(self.service.config.runs.cache_mib) << 20
    }

    /// The snapshot goes first, since an entry without one is only a miss.
    pub(super) async fn evict(&self, entry: &WarmEntry) -> Result<()> {
        let janitor = Caller::admin(&entry.tenant).for_work(Id::generate());
        match self.service.delete_snapshot(&janitor, &entry.snapshot_id).await {
            Ok(()) | Err(Error::SnapshotNotFound(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(self.service.store.delete_warm_entry(entry).await?)
    }

    /// Evicts what has been idle too long, and the least recently used of what is too much.
    pub(super) async fn trim_cache(&self, tenant: Option<&str>) -> Result<()> {
        let idle_ms = self.service.config.runs.cache_idle_seconds.cast_signed() * 1000;
        let (oldest, mut totals) = (Utc::now().timestamp_millis() - idle_ms, HashMap::new());
        for entry in self.service.store.warm_entries(tenant).await? {
            let total = totals.entry(entry.tenant.clone()).or_insert(0);
            *total += entry.size_bytes.cast_unsigned();
            if *total > self.cache_bytes() || entry.used_at < oldest {
                self.evict(&entry).await?;
            }
        }
        Ok(())
    }
}
