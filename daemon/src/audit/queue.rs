//! Entries that have their id and their chain, and wait to be stored.
//!
//! One leaves only once it is stored. What finds the queue full is counted, and the count becomes
//! an entry when there is room again.

use std::collections::{HashMap, VecDeque};

use blastwall_protocol::rest::{AUDIT_VERSION, AuditEntry};
use chrono::{DateTime, SubsecRound, Utc};
use serde_json::{Value, json};

use crate::id::Id;
use crate::limits;
use crate::metrics::METRICS;
use crate::store::{Account, AuditFilter, Store};

pub const NEW_TENANT: &str = "tenant.created";
/// The chain of a tenant that no request created. Any other is named after its first entry.
pub const FIRST_CHAIN: &str = "00000000000000000000000000000000";
const MOST_ITEMS: usize = 128;

/// What happened, without its place in the log.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub tenant: String,
    pub kind: String,
    pub key: Option<String>,
    pub sandbox: Option<String>,
    pub object: Option<String>,
    pub request: Option<String>,
    pub client: Option<String>,
    pub detail: Value,
}

impl Draft {
    pub fn new(tenant: &str, kind: impl Into<String>, detail: Value) -> Self {
        Self { tenant: tenant.into(), kind: kind.into(), detail, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Queue {
    entries: VecDeque<AuditEntry>,
    waiting: HashMap<String, usize>,
    /// How many were lost, and since when.
    gaps: HashMap<Account, (u64, DateTime<Utc>)>,
    chains: HashMap<String, String>,
    last: Option<Id>,
}

/// Sorts after the ids made before this time, and before all others.
pub fn bound_at(time: DateTime<Utc>) -> String {
    format!("{:012x}", time.timestamp_millis().clamp(0, (1 << 48) - 1))
}

impl Queue {
    pub async fn open(store: &Store) -> anyhow::Result<Self> {
        let newest_first = AuditFilter { newest_first: true, ..AuditFilter::default() };
        let newest = store.audit_rows(&newest_first, 1).await?;
        let chains = store.audit_chains(None).await?;
        Ok(Self {
            chains: chains.into_iter().map(|row| (row.tenant, row.chain)).collect(),
            last: newest.first().and_then(|row| row.id.parse().ok()),
            ..Self::default()
        })
    }

    pub fn account(&self, tenant: &str) -> Account {
        let chain = self.chains.get(tenant).map_or(FIRST_CHAIN, String::as_str);
        Account { tenant: tenant.into(), chain: chain.into() }
    }

    /// Every later entry has a greater id.
    pub fn cursor(&self) -> String {
        self.last.map(String::from).unwrap_or_default()
    }

    pub fn pass(&mut self, stored: Option<Id>) {
        self.last = self.last.max(stored);
    }

    /// A name's latest chain stands.
    pub fn learn_chain(&mut self, tenant: &str, chain: &str) {
        if *self.account(tenant).chain < *chain {
            self.chains.insert(tenant.into(), chain.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn push(&mut self, draft: Draft) {
        let own = self.waiting.get(&draft.tenant).copied().unwrap_or(0);
        let is_full = own >= limits::AUDIT_QUEUE_PER_TENANT || self.len() >= limits::AUDIT_QUEUE;
        // Without that one, a new tenant would be shown an old one's entries.
        if is_full && draft.kind != NEW_TENANT {
            self.gaps.entry(self.account(&draft.tenant)).or_insert((0, Utc::now())).0 += 1;
            return METRICS.audit_dropped.inc();
        }
        self.report_gap(self.account(&draft.tenant));
        self.append(draft);
    }

    fn report_gap(&mut self, account: Account) {
        if let Some((count, since)) = self.gaps.remove(&account) {
            let detail = json!({"count": count, "since": since});
            self.append(Draft::new(&account.tenant, "audit.gap", detail));
        }
    }

    fn append(&mut self, mut draft: Draft) {
        let (at, id) = (Utc::now().trunc_subsecs(3), Id::after(self.last));
        self.last = Some(id);
        // The id's own time, so that filters by time are exact. It is ahead if the clock went back.
        let of_id = i64::from_str_radix(&id.to_string()[..12], 16).ok();
        let of_id = of_id.and_then(DateTime::from_timestamp_millis);
        let at = of_id.filter(|time| *time <= Utc::now()).unwrap_or(at);
        if draft.kind == NEW_TENANT {
            self.chains.insert(draft.tenant.clone(), id.into());
        }
        *self.waiting.entry(draft.tenant.clone()).or_default() += 1;
        fit(&mut draft.detail);
        self.entries.push_back(AuditEntry {
            version: AUDIT_VERSION,
            id: id.into(),
            at,
            chain: self.account(&draft.tenant).chain,
            tenant: draft.tenant,
            kind: draft.kind,
            key_id: draft.key,
            sandbox_id: draft.sandbox,
            object_id: draft.object,
            request_id: draft.request,
            client: draft.client,
            detail: if draft.detail.is_object() { draft.detail } else { json!({}) },
            ..AuditEntry::default()
        });
        METRICS.audit_unwritten.set(self.len() as i64);
    }

    pub fn oldest(&self, most: usize) -> Vec<AuditEntry> {
        self.entries.iter().take(most).cloned().collect()
    }

    pub fn stored(&mut self, count: usize) {
        for entry in self.entries.drain(..count) {
            self.waiting.entry(entry.tenant).and_modify(|waiting| *waiting -= 1);
        }
        self.waiting.retain(|_, waiting| *waiting > 0);
        if self.is_empty() {
            self.entries.shrink_to(MOST_ITEMS);
            let with_gaps: Vec<_> = self.gaps.keys().cloned().collect();
            with_gaps.into_iter().for_each(|account| self.report_gap(account));
        }
        METRICS.audit_unwritten.set(self.len() as i64);
    }
}

/// Bounds a detail's texts and lists. Fractions become text, since JSON writers spell them in
/// different ways and a hash must come out the same in any of them.
fn fit(value: &mut Value) {
    match value {
        Value::String(text) if text.len() > limits::AUDIT_TEXT_BYTES => {
            text.replace_range(text.floor_char_boundary(limits::AUDIT_TEXT_BYTES).., "…");
            text.shrink_to_fit();
        }
        Value::Number(number) if number.is_f64() => *value = number.to_string().into(),
        Value::Array(items) => {
            items.truncate(MOST_ITEMS);
            items.iter_mut().for_each(fit);
        }
        Value::Object(fields) => fields.values_mut().for_each(fit),
        _ => {}
    }
}
