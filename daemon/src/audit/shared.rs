//! One log for a cluster. Nodes take turns to append to it, and an entry gets its final id and chain
//! only in that turn. So the order of ids is still the order of each chain.

use std::collections::HashMap;

use anyhow::Result;
use blastwall_protocol::rest::AuditEntry;

use super::Audit;
use super::queue::{FIRST_CHAIN, NEW_TENANT};
use crate::id::Id;

impl Audit {
    /// The object of the entries about the daemon. A single host's have none.
    pub(super) fn own_node(&self) -> &str {
        if self.is_shared { self.store.own_node() } else { "" }
    }

    pub fn lead(&self, leads: bool) {
        self.leads.send_if_modified(|led| std::mem::replace(led, leads) != leads);
    }

    pub fn learn_chain(&self, tenant: &str, chain: &str) {
        self.queue.lock().learn_chain(tenant, chain);
    }

    /// Moves the cursor past what other nodes have stored, and wakes those who follow the log.
    pub async fn look_for_others(&self) -> Result<()> {
        if self.is_shared {
            let newest = self.newest_id().await?;
            self.queue.lock().pass(newest);
            self.stored.send_if_modified(|seen| std::mem::replace(seen, newest) != newest);
        }
        Ok(())
    }

    /// Comes before a request reads the log, since storing this node's entries changes their ids.
    pub async fn settle(&self) -> Result<()> {
        if self.is_shared {
            self.flush().await;
        }
        self.look_for_others().await
    }

    async fn newest_id(&self) -> Result<Option<Id>> {
        Ok(self.store.newest_audit_id().await?.and_then(|id| id.parse().ok()))
    }

    /// Puts the entries after all that are stored, each in its tenant's latest chain.
    pub(super) async fn fit_in(&self, batch: &mut [AuditEntry]) -> Result<()> {
        let (mut last, mut chains) = (self.newest_id().await?, HashMap::new());
        for entry in batch {
            let own = entry.id.parse().ok().filter(|id| Some(*id) > last);
            let id = *last.insert(own.unwrap_or_else(|| Id::after(last)));
            entry.id = id.into();
            if entry.kind == NEW_TENANT {
                chains.insert(entry.tenant.clone(), entry.id.clone());
            } else if !chains.contains_key(&entry.tenant) {
                let latest = self.store.audit_chains(Some(&entry.tenant)).await?.pop();
                chains.insert(
                    entry.tenant.clone(),
                    latest.map_or(FIRST_CHAIN.into(), |row| row.chain),
                );
            }
            entry.chain.clone_from(&chains[&entry.tenant]);
        }
        Ok(())
    }
}
