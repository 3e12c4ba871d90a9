//! Links entries into a chain, and vouches for them under a key from the master key.
//!
//! The hashes need no key, so anyone can check an export against a head. The MACs keep someone who
//! has only the database from writing the chain anew.

use anyhow::Result;
use blastwall_protocol::rest::{AUDIT_VERSION, AuditEntry, AuditLink, audit_hash_input};
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::id::sha256;
use crate::store::{Account, AuditRow, ChainRow};
use crate::vault::Vault;

#[derive(Clone)]
pub struct Seal(hmac::Key);

/// Where a chain starts and ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The last entry that retention has removed.
    pub pruned: AuditLink,
    pub head: AuditLink,
    /// It was once found changed. This stays set, so that later writes do not hide it.
    pub altered: bool,
}

#[derive(Serialize, Deserialize)]
struct Sealed {
    version: u32,
    checkpoint: Checkpoint,
    mac: String,
}

impl Seal {
    pub fn new(vault: &Vault) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &vault.derive("audit chain")))
    }

    fn sign(&self, text: &str) -> String {
        hex::encode(hmac::sign(&self.0, text.as_bytes()))
    }

    fn has_signed(&self, text: &str, mac: &str) -> bool {
        hex::decode(mac).is_ok_and(|mac| hmac::verify(&self.0, text.as_bytes(), &mac).is_ok())
    }

    /// Makes the entry the chain's new head.
    pub fn link(&self, mut entry: AuditEntry, head: &mut AuditLink) -> Result<AuditRow> {
        (entry.sequence, entry.previous) = (head.sequence.saturating_add(1), head.hash.clone());
        entry.hash = sha256(audit_hash_input(&serde_json::to_value(&entry)?).as_bytes());
        entry.mac = self.sign(&entry.hash);
        *head = AuditLink { sequence: entry.sequence, hash: entry.hash.clone() };
        Ok(row_of(&entry, serde_json::to_string(&entry)?))
    }

    /// The row's entry, if the daemon wrote both it and the columns that filters go by.
    pub fn authentic(&self, row: &AuditRow) -> Option<AuditEntry> {
        let json: Value = serde_json::from_str(&row.record).ok()?;
        let entry = AuditEntry::deserialize(&json).ok()?;
        let sound = sha256(audit_hash_input(&json).as_bytes()) == entry.hash
            && self.has_signed(&entry.hash, &entry.mac)
            && row_of(&entry, row.record.clone()) == *row;
        sound.then_some(entry)
    }

    pub fn close(&self, account: &Account, checkpoint: Checkpoint) -> Result<ChainRow> {
        let Account { tenant, chain } = account.clone();
        let mac = self.sign(&statement(&tenant, &chain, &checkpoint));
        let record = serde_json::to_string(&Sealed { version: AUDIT_VERSION, checkpoint, mac })?;
        Ok(ChainRow { tenant, chain, record })
    }

    pub fn checkpoint(&self, row: &ChainRow) -> Checkpoint {
        let Ok(Sealed { checkpoint, mac, .. }) = serde_json::from_str(&row.record) else {
            return Checkpoint { altered: true, ..Checkpoint::default() };
        };
        let signed = self.has_signed(&statement(&row.tenant, &row.chain, &checkpoint), &mac);
        Checkpoint { altered: checkpoint.altered || !signed, ..checkpoint }
    }
}

/// No hash reads like this, so neither kind of MAC can pass for the other.
fn statement(tenant: &str, chain: &str, checkpoint: &Checkpoint) -> String {
    let Checkpoint { pruned, head, altered } = checkpoint;
    json!([AUDIT_VERSION, tenant, chain, pruned.to_string(), head.to_string(), altered]).to_string()
}

fn row_of(entry: &AuditEntry, record: String) -> AuditRow {
    AuditRow {
        id: entry.id.clone(),
        tenant: entry.tenant.clone(),
        kind: entry.kind.clone(),
        key_id: entry.key_id.clone(),
        sandbox_id: entry.sandbox_id.clone(),
        object_id: entry.object_id.clone(),
        record,
    }
}
