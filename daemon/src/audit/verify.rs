//! Walks a chain from its checkpoint to its head, and names the first thing that is wrong.

use anyhow::Result;
use blastwall_protocol::rest::{
    AuditEntry, AuditFlaw, AuditFlawKind as Kind, AuditHead, AuditLink, AuditVerdict,
};

use super::Audit;
use super::chain::Checkpoint;
use crate::metrics::METRICS;
use crate::store::Account;

const ROWS_PER_PAGE: u32 = 500;

struct Walk {
    checkpoint: Checkpoint,
    /// The last sound entry.
    last: AuditLink,
    /// The id of a row that the daemon did not write. What follows shows whether it took one's place.
    suspect: Option<String>,
    noted: Option<AuditLink>,
}

impl Walk {
    fn flaw(&self, kind: Kind, id: Option<String>) -> AuditFlaw {
        AuditFlaw { kind, sequence: self.last.sequence.saturating_add(1), id }
    }

    fn step(&mut self, id: String, authentic: Option<AuditEntry>) -> Result<(), AuditFlaw> {
        let Some(entry) = authentic else {
            self.suspect.get_or_insert(id);
            return Ok(());
        };
        self.none_missing_through(entry.sequence.saturating_sub(1))?;
        if entry.sequence <= self.last.sequence || entry.previous != self.last.hash {
            return Err(self.flaw(Kind::Inserted, Some(id)));
        }
        self.last = AuditLink { sequence: entry.sequence, hash: entry.hash };
        self.meets_noted()
    }

    fn none_missing_through(&self, sequence: u64) -> Result<(), AuditFlaw> {
        match (sequence > self.last.sequence, self.suspect.clone()) {
            (false, None) => Ok(()),
            (false, id) => Err(self.flaw(Kind::Inserted, id)),
            (true, None) => Err(self.flaw(Kind::Removed, None)),
            (true, id) => Err(self.flaw(Kind::Altered, id)),
        }
    }

    fn meets_noted(&self) -> Result<(), AuditFlaw> {
        match &self.noted {
            Some(noted) if noted.sequence == self.last.sequence && *noted != self.last => {
                Err(AuditFlaw { kind: Kind::HeadMissing, sequence: noted.sequence, id: None })
            }
            _ => Ok(()),
        }
    }

    fn finish(&self) -> Result<(), AuditFlaw> {
        self.none_missing_through(self.checkpoint.head.sequence)?;
        if self.checkpoint.altered {
            return Err(self.flaw(Kind::CheckpointAltered, None));
        }
        let Some(AuditLink { sequence, .. }) = self.noted else { return Ok(()) };
        if sequence > self.last.sequence {
            return Err(AuditFlaw { kind: Kind::HeadMissing, sequence, id: None });
        }
        if sequence < self.checkpoint.pruned.sequence {
            return Err(AuditFlaw { kind: Kind::HeadTooOld, sequence, id: None });
        }
        Ok(())
    }
}

impl Audit {
    /// Each is on the disk, so that no power failure makes the log fall short of it.
    pub async fn heads(&self, tenant: Option<&str>) -> Result<Vec<AuditHead>> {
        self.flush().await;
        let chains = self.store.audit_chains(tenant).await?;
        self.store.flush_audit().await?;
        let heads = chains.into_iter().map(|row| AuditHead {
            head: self.seal.checkpoint(&row).head.to_string(),
            tenant: row.tenant,
            chain: row.chain,
        });
        Ok(heads.collect())
    }

    /// `noted` is a head from earlier, which the chain must still hold.
    pub async fn verify(&self, account: Account, noted: Option<AuditLink>) -> Result<AuditVerdict> {
        self.flush().await;
        let checkpoint = self.checkpoint(&account).await?;
        let mut walk = Walk { last: checkpoint.pruned.clone(), checkpoint, suspect: None, noted };
        let flaw = loop {
            let flaw = self.walk(&account, &mut walk).await?.err();
            // Retention may have overtaken the walk.
            let now = self.checkpoint(&account).await?;
            let is_removal = flaw.as_ref().is_some_and(|flaw| flaw.kind == Kind::Removed);
            if !is_removal || now.pruned.sequence <= walk.last.sequence {
                break flaw;
            }
            (walk.last, walk.checkpoint) = (now.pruned.clone(), now);
        };
        // Any client can send a head that was never the chain's.
        let is_proof =
            |flaw: &&AuditFlaw| !matches!(flaw.kind, Kind::HeadMissing | Kind::HeadTooOld);
        if let Some(AuditFlaw { kind, sequence, .. }) = flaw.as_ref().filter(is_proof) {
            tracing::error!(tenant = account.tenant, ?kind, sequence, "the audit log was changed");
            METRICS.audit_flaws.inc();
        }
        let earlier = walk.checkpoint.pruned.sequence;
        Ok(AuditVerdict {
            tenant: account.tenant,
            chain: account.chain,
            intact: flaw.is_none(),
            entries: walk.last.sequence - earlier,
            earlier,
            head: (walk.last.sequence > 0).then(|| walk.last.to_string()),
            flaw,
        })
    }

    async fn walk(&self, account: &Account, walk: &mut Walk) -> Result<Result<(), AuditFlaw>> {
        if let Err(flaw) = walk.meets_noted() {
            return Ok(Err(flaw));
        }
        let mut filter = self.entries_of(account).await?;
        loop {
            let _turn = self.verifying.acquire().await?;
            let rows = self.store.audit_rows(&filter, ROWS_PER_PAGE).await?;
            let (seal, is_last) = (self.seal.clone(), rows.len() < ROWS_PER_PAGE as usize);
            let judge = move || -> Vec<_> {
                rows.into_iter().map(|row| (seal.authentic(&row), row.id)).collect()
            };
            for (entry, id) in tokio::task::spawn_blocking(judge).await? {
                filter.after.clone_from(&id);
                let entry = entry.filter(|entry| entry.chain == account.chain);
                if let Err(flaw) = walk.step(id, entry) {
                    return Ok(Err(flaw));
                }
            }
            if is_last {
                return Ok(walk.finish());
            }
        }
    }
}
