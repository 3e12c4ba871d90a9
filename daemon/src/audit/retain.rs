//! Removes old entries from the start of each chain, and moves its checkpoint past them.
//!
//! The checkpoint moves only to an entry that the daemon wrote and that is due to go. So a forged
//! date cannot have a newer entry, or the trace of its removal, cleared away.

use anyhow::Result;
use blastwall_protocol::rest::AuditLink;
use chrono::{TimeDelta, Utc};

use super::{Audit, bound_at};
use crate::store::{Account, AuditFilter};

const ROWS_PER_STEP: u32 = 256;

impl Audit {
    /// Takes one step through `round`, the chains that are left to look at. An empty one starts anew.
    pub(super) async fn prune_some(&self, round: &mut Vec<Account>) -> Result<()> {
        if !*self.leads.borrow() {
            round.clear();
            return Ok(());
        }
        if round.is_empty() {
            let kept = self.settings.lock().usage_retention_seconds as i64;
            self.store.forget_usage_before((Utc::now().timestamp() - kept) / 3600).await?;
            let chains = self.store.audit_chains(None).await?.into_iter();
            round.extend(chains.map(|row| Account { tenant: row.tenant, chain: row.chain }));
        }
        if let Some(account) = round.pop()
            && self.prune(&account).await?
        {
            round.push(account);
        }
        Ok(())
    }

    /// Says whether there may be more to remove.
    async fn prune(&self, account: &Account) -> Result<bool> {
        let settings = self.settings.lock().clone();
        let cutoff = bound_at(Utc::now() - TimeDelta::seconds(settings.retention_seconds as i64));
        let turn = self.store.audit_turn().await?;
        let mut checkpoint = self.checkpoint(account).await?;
        let surplus = checkpoint.head.sequence.saturating_sub(settings.max_entries_per_tenant);
        let mut filter = self.entries_of(account).await?;
        if surplus <= checkpoint.pruned.sequence {
            filter.keep_before(&cutoff);
        }
        let rows = self.store.audit_rows(&filter, ROWS_PER_STEP).await?;
        let sound = rows.iter().filter_map(|row| self.seal.authentic(row));
        let last = sound
            .filter(|entry| entry.chain == account.chain)
            .take_while(|entry| entry.id < cutoff || entry.sequence <= surplus)
            .last();
        let Some(last) = last else {
            let is_spent = checkpoint.pruned == checkpoint.head && !checkpoint.altered;
            if is_spent && *account != self.account(&account.tenant) {
                self.store.forget_audit_chain(&account.tenant, &account.chain).await?;
            }
            return Ok(false);
        };
        if last.sequence > checkpoint.pruned.sequence {
            checkpoint.pruned = AuditLink { sequence: last.sequence, hash: last.hash };
        }
        self.store.prune_audit(turn, &self.seal.close(account, checkpoint)?, &last.id).await?;
        Ok(rows.last().is_some_and(|row| row.id == last.id))
    }

    /// The rows that should be this chain's. A name's first chain answers for all before it too.
    pub(super) async fn entries_of(&self, account: &Account) -> Result<AuditFilter> {
        let chains = self.store.audit_chains(Some(&account.tenant)).await?;
        let mut filter = account.entries();
        if !chains.iter().any(|row| row.chain < account.chain) {
            filter.after.clear();
        }
        filter.before = chains.into_iter().map(|row| row.chain).find(|id| *id > account.chain);
        Ok(filter)
    }
}

impl Account {
    /// Its name's entries from its first one on.
    pub fn entries(&self) -> AuditFilter {
        let first = u128::from_str_radix(&self.chain, 16).unwrap_or(0);
        let after = format!("{:032x}", first.saturating_sub(1));
        AuditFilter { tenant: Some(self.tenant.clone()), after, ..AuditFilter::default() }
    }
}
