//! Checks an export's hashes and links, one line at a time. The MACs need the daemon's key.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{
    AUDIT_VERSION, AuditEntry, AuditFlaw, AuditFlawKind as Kind, AuditLink, AuditVerdict,
    audit_hash_input,
};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value;

const LINE_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Chain {
    earlier: u64,
    last: AuditLink,
    holds_head: bool,
    flaw: Option<AuditFlaw>,
}

pub fn check_file(
    path: &Path,
    tenant: Option<&str>,
    head: Option<&AuditLink>,
) -> Result<Vec<AuditVerdict>> {
    match path.to_str() {
        Some("-") => check(std::io::stdin().lock(), tenant, head),
        _ => check(BufReader::new(std::fs::File::open(path)?), tenant, head),
    }
}

fn check(
    mut export: impl BufRead,
    tenant: Option<&str>,
    head: Option<&AuditLink>,
) -> Result<Vec<AuditVerdict>> {
    let mut chains = BTreeMap::new();
    for number in 1.. {
        let mut line = Vec::new();
        if export.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let Some((entry, hash)) = parse(&line).with_context(|| format!("line {number}"))? else {
            continue;
        };
        if tenant.is_none_or(|tenant| tenant.trim() == entry.tenant) {
            let chain = chains.entry((entry.tenant.clone(), entry.chain.clone()));
            chain.or_insert_with(|| Chain::before(&entry, head)).take(entry, &hash, head);
        }
    }
    ensure!(!chains.is_empty(), "it has no entries{}", tenant.map_or("", |_| " of that tenant"));
    ensure!(
        head.is_none() || chains.len() == 1 || chains.values().any(|chain| chain.holds_head),
        "none of its {} chains holds that head; `--tenant` picks one",
        chains.len()
    );
    let head = head.filter(|_| chains.len() == 1);
    Ok(chains.into_iter().map(|((tenant, id), chain)| chain.verdict(tenant, id, head)).collect())
}

/// The entry and the hash that it should have, or `None` for a blank line.
fn parse(line: &[u8]) -> Result<Option<(AuditEntry, String)>> {
    ensure!(!line.contains(&0), "it is not UTF-8; `audit export -o FILE` writes it so");
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if line.is_empty() {
        return Ok(None);
    }
    let json: Value = serde_json::from_slice(line).context("it is not one JSON object")?;
    let entry = AuditEntry::deserialize(&json).context("it is not an entry of the audit log")?;
    ensure!(entry.version <= AUDIT_VERSION, "it is from a newer release of Blastwall");
    let hash = digest(&SHA256, audit_hash_input(&json).as_bytes());
    Ok(Some((entry, hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect())))
}

impl Chain {
    /// An export may start anywhere in its chain.
    fn before(first: &AuditEntry, head: Option<&AuditLink>) -> Self {
        let earlier = first.sequence.saturating_sub(1);
        let last = AuditLink { sequence: earlier, hash: first.previous.clone() };
        Self { earlier, holds_head: head == Some(&last), last, flaw: None }
    }

    fn take(&mut self, entry: AuditEntry, hash: &str, head: Option<&AuditLink>) {
        let sequence = self.last.sequence.saturating_add(1);
        let (kind, id) = match entry {
            _ if self.flaw.is_some() => return,
            _ if entry.hash != hash => (Kind::Altered, Some(entry.id)),
            _ if entry.sequence > sequence => (Kind::Removed, None),
            _ if entry.sequence < sequence => (Kind::Inserted, Some(entry.id)),
            _ if entry.previous != self.last.hash => (Kind::Altered, Some(entry.id)),
            _ => {
                self.last = AuditLink { sequence, hash: entry.hash };
                self.holds_head |= head == Some(&self.last);
                return;
            }
        };
        self.flaw = Some(AuditFlaw { kind, sequence, id });
    }

    fn verdict(self, tenant: String, chain: String, head: Option<&AuditLink>) -> AuditVerdict {
        let Self { earlier, last, holds_head, flaw } = self;
        let missed = head.filter(|_| !holds_head).map(|&AuditLink { sequence, .. }| {
            let kind = if sequence < earlier { Kind::HeadTooOld } else { Kind::HeadMissing };
            AuditFlaw { kind, sequence, id: None }
        });
        let (flaw, entries) = (flaw.or(missed), last.sequence - earlier);
        let head = (entries > 0).then(|| last.to_string());
        AuditVerdict { tenant, chain, intact: flaw.is_none(), entries, earlier, head, flaw }
    }
}
