//! Keeps a flood of refusals from filling the log. A window's first few pass, and the rest are
//! summed up when it closes.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Utc};
use serde_json::json;

use super::Draft;
use crate::limits;

const CLIENTS_NAMED: usize = 32;

/// Grows with the number of keys, which no stranger can add to.
#[derive(Default)]
pub struct Repeats(HashMap<(String, Option<String>, &'static str), Tally>);

struct Tally {
    seen: u64,
    since: DateTime<Utc>,
    clients: BTreeMap<String, u64>,
}

impl Repeats {
    /// Whether it gets an entry of its own.
    pub fn admit(&mut self, reason: &'static str, draft: &Draft) -> bool {
        let tally = self.0.entry((draft.tenant.clone(), draft.key.clone(), reason));
        let tally = tally.or_insert(Tally { seen: 0, since: Utc::now(), clients: BTreeMap::new() });
        tally.seen += 1;
        if tally.seen <= limits::AUDIT_REPEATS_PER_MINUTE {
            return true;
        }
        if let Some(client) = &draft.client
            && (tally.clients.len() < CLIENTS_NAMED || tally.clients.contains_key(client))
        {
            *tally.clients.entry(client.clone()).or_default() += 1;
        }
        false
    }

    pub fn close_window(&mut self) -> Vec<Draft> {
        let summaries = self.0.drain().filter_map(|((tenant, key, reason), tally)| {
            let Tally { seen, since, clients } = tally;
            let count = seen.checked_sub(limits::AUDIT_REPEATS_PER_MINUTE).filter(|n| *n > 0)?;
            let detail =
                json!({"reason": reason, "count": count, "since": since, "clients": clients});
            Some(Draft { key, ..Draft::new(&tenant, "audit.coalesced", detail) })
        });
        summaries.collect()
    }
}
