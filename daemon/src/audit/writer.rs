//! The one task that writes the log, its checkpoints and the usage.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::AuditEntry;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior};

use super::Audit;
use super::chain::Checkpoint;
use crate::machine::back_off;
use crate::metrics::METRICS;
use crate::store::Account;

/// How long an entry waits for others to share its transaction, and so what a kill can lose.
const GATHERING: Duration = Duration::from_millis(200);
/// Requests write between two transactions.
const ROWS_PER_TRANSACTION: usize = 256;
/// How often the running time of sandboxes that do not change is stored.
const TICK: Duration = Duration::from_secs(10);
const MINUTE: Duration = Duration::from_secs(60);

impl Audit {
    pub(super) async fn write_for_ever(
        self: Arc<Self>,
        mut flushes: mpsc::Receiver<oneshot::Sender<()>>,
    ) {
        let (mut ticks, mut minutes) = (tokio::time::interval(TICK), tokio::time::interval(MINUTE));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        minutes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut pause, mut to_prune, mut next_pruning) = (Duration::ZERO, vec![], Instant::now());
        loop {
            let gathered = async {
                self.wake.notified().await;
                tokio::time::sleep(GATHERING + pause).await;
            };
            let mut waiting = Vec::new();
            tokio::select! {
                biased;
                _ = minutes.tick() => self.report_repeats(),
                _ = ticks.tick() => {
                    self.sample_storage();
                    self.meter.lock().make_due();
                }
                _ = flushes.recv_many(&mut waiting, usize::MAX) => {}
                () = gathered => {}
                () = tokio::time::sleep_until(next_pruning) => {}
            }
            pause = match self.write_entries().await.and(self.write_usage().await) {
                Ok(()) => Duration::ZERO,
                Err(error) => {
                    tracing::warn!("cannot store the audit log yet: {error:#}");
                    METRICS.audit_write_failures.inc();
                    back_off(pause).min(Duration::from_secs(5))
                }
            };
            drop(waiting);
            if !self.queue.lock().is_empty() {
                self.wake.notify_one();
            }
            // One step at a time, so that new entries do not wait for a long pruning.
            if Instant::now() >= next_pruning {
                if let Err(error) = self.prune_some(&mut to_prune).await {
                    tracing::warn!("cannot remove old audit entries: {error:#}");
                    to_prune.clear();
                }
                if to_prune.is_empty() {
                    let retention = Duration::from_secs(self.settings.lock().retention_seconds);
                    next_pruning = Instant::now() + retention.min(MINUTE);
                }
            }
        }
    }

    /// Stores those that wait now. Later ones have their own turn.
    async fn write_entries(&self) -> Result<()> {
        let mut left = self.queue.lock().len();
        while left > 0 {
            let batch = self.queue.lock().oldest(left.min(ROWS_PER_TRANSACTION));
            let count = batch.len();
            self.write_batch(batch).await?;
            self.queue.lock().stored(count);
            METRICS.audit_entries.inc_by(count as u64);
            self.stored.send_modify(|_| ());
            left -= count;
        }
        Ok(())
    }

    async fn write_batch(&self, mut batch: Vec<AuditEntry>) -> Result<()> {
        let turn = self.store.audit_turn().await?;
        if self.is_shared {
            self.fit_in(&mut batch).await?;
        }
        let (mut rows, mut checkpoints) = (Vec::new(), HashMap::new());
        for entry in batch {
            let account = Account { tenant: entry.tenant.clone(), chain: entry.chain.clone() };
            let checkpoint = match checkpoints.entry(account) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let stored = self.checkpoint(new.key()).await?;
                    new.insert(stored)
                }
            };
            rows.push(self.seal.link(entry, &mut checkpoint.head)?);
        }
        let chains = checkpoints.into_iter().map(|(whose, it)| self.seal.close(&whose, it));
        let chains = chains.collect::<Result<Vec<_>>>()?;
        self.store.append_audit(turn, rows, &chains).await?;
        chains.iter().for_each(|row| self.learn_chain(&row.tenant, &row.chain));
        Ok(())
    }

    /// A chain that has none yet is empty.
    pub(super) async fn checkpoint(&self, account: &Account) -> Result<Checkpoint> {
        let chains = self.store.audit_chains(Some(&account.tenant)).await?;
        let row = chains.iter().find(|row| row.chain == account.chain);
        Ok(row.map(|row| self.seal.checkpoint(row)).unwrap_or_default())
    }
}
