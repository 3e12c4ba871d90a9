//! The keys in memory. Only their hashes are held, so a lookup's timing says nothing about a key.
//!
//! Keys form trees, each under the key that made it. A revoked key stays, refused, until the store
//! has let go of it, so that a revocation which could not be stored can be repeated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use blastwall_protocol::rest::Policy;
use chrono::Utc;
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use crate::id::{Id, sha256};
use crate::limits;
use crate::sandbox::caller::{ADMIN, Validity};
use crate::sandbox::tenants::Tenants;
use crate::sandbox::{Caller, Error, Result, Scope};
use crate::store::{DEFAULT_TENANT, KeyRecord};

pub struct Keys {
    table: RwLock<Table>,
    tenants: Tenants,
}

#[derive(Default)]
struct Table {
    admin_hash: String,
    by_hash: HashMap<String, Id>,
    by_id: HashMap<Id, Held>,
    children: HashMap<Id, HashSet<Id>>,
    /// What each tenant's keys count for.
    weights: HashMap<String, usize>,
}

struct Held {
    record: KeyRecord,
    /// The record's, for callers to share.
    ceilings: Arc<[Policy]>,
    weight: usize,
    revoked: CancellationToken,
}

impl Keys {
    pub(in crate::sandbox) fn new(tenants: Tenants) -> Self {
        Self { table: RwLock::default(), tenants }
    }

    /// Also for a key that no longer works: `Caller::check` says why.
    pub fn holder(&self, key: &str) -> Option<Caller> {
        let (hash, table) = (sha256(key.as_bytes()), self.table.read());
        if hash == table.admin_hash {
            return Some(Caller::admin(DEFAULT_TENANT));
        }
        self.caller(table.by_id.get(table.by_hash.get(&hash)?)?)
    }

    /// By a caller's `key`, for work that outlasts its request. `None` once it no longer works.
    pub fn by_id(&self, key: &str) -> Option<Caller> {
        let (id, acting) = key.split_once('@').map_or((key, None), |(id, name)| (id, Some(name)));
        let mut caller = match id {
            ADMIN => Caller::admin(DEFAULT_TENANT),
            id => self.caller(self.table.read().by_id.get(&id.parse().ok()?)?)?,
        };
        if let Some(tenant) = acting {
            caller = self.act_as(caller, tenant).ok()?;
        }
        caller.check().is_ok().then_some(caller)
    }

    pub fn is_revoked(&self, caller: &Caller) -> bool {
        caller.check().is_err()
    }

    /// Lets an operator look at and clean up what a tenant has, also while it is suspended.
    pub fn act_as(&self, mut caller: Caller, name: &str) -> Result<Caller> {
        if name != caller.tenant {
            caller.need(Scope::Operator)?;
            caller.validity.stopped = self.tenants.undeleted(name)?.deleted.clone();
            (caller.key, caller.tenant) = (format!("{}@{name}", caller.key), name.into());
        }
        Ok(caller)
    }

    fn caller(&self, held: &Held) -> Option<Caller> {
        let Held { record, ceilings, revoked, .. } = held;
        let stopped = self.tenants.get(&record.tenant).ok()?.terms().stopped.clone();
        Some(Caller {
            tenant: record.tenant.clone(),
            key: record.id.into(),
            scopes: record.scopes.clone(),
            secrets: record.secrets.clone(),
            sandbox: record.sandbox_id,
            ceilings: ceilings.clone(),
            work: None,
            validity: Validity { expires_at: record.expires_at, revoked: revoked.clone(), stopped },
        })
    }

    pub(super) fn load(&self, admin_key: &str, records: Vec<KeyRecord>) {
        let mut table = self.table.write();
        table.admin_hash = sha256(admin_key.as_bytes());
        records.into_iter().for_each(|record| table.put(record));
    }

    /// For a key that another node has made, given another maker, or revoked.
    pub(in crate::sandbox) fn take_up(&self, id: Id, record: Option<KeyRecord>) {
        let is_stored = record.is_some();
        let works = record.is_some_and(|record| {
            let mut table = self.table.write();
            let has_maker = table.has_maker(&record);
            table.put(record);
            has_maker
        });
        // The node that revoked its maker may not have known of it yet.
        if !works {
            self.revoke(vec![id]);
        }
        if !is_stored {
            self.remove(&[id]);
        }
    }

    pub(super) fn record(&self, id: Id) -> Option<KeyRecord> {
        self.table.read().by_id.get(&id).map(|held| held.record.clone())
    }

    /// Its maker's revocation either comes first and refuses it, or comes second and finds it.
    /// Gives the token that tells of the latter.
    pub(super) fn add(&self, record: KeyRecord) -> Result<CancellationToken> {
        let (weight, mut table) = (weight(&record), self.table.write());
        if !table.has_maker(&record) {
            return Err(Error::KeyRevoked);
        }
        self.tenants.undeleted(&record.tenant)?;
        if table.weights.get(&record.tenant).unwrap_or(&0) + weight > limits::KEYS {
            return Err(Error::TooMany(format!("a tenant may have {} keys", limits::KEYS)));
        }
        Ok(table.insert(weight, record))
    }

    /// Whether `key` is `ancestor`, or was made by it through any number of others.
    pub(super) fn descends(&self, key: Option<Id>, ancestor: Id) -> bool {
        let table = self.table.read();
        let maker = |id: &Id| table.by_id.get(id)?.record.made_by;
        std::iter::successors(key, maker).any(|id| id == ancestor)
    }

    /// Hands the keys that this one made to its own maker, and gives them as they now are.
    pub(super) fn disown(&self, id: Id) -> Vec<KeyRecord> {
        let table = &mut *self.table.write();
        let maker = table.by_id.get(&id).and_then(|held| held.record.made_by);
        let children = table.children.remove(&id).unwrap_or_default();
        if let Some(maker) = maker {
            table.children.entry(maker).or_default().extend(&children);
        }
        let adopt = |child: &Id| {
            let record = &mut table.by_id.get_mut(child)?.record;
            record.made_by = maker;
            Some(record.clone())
        };
        children.iter().filter_map(adopt).collect()
    }

    /// Stops these keys and all that they made, and gives them all.
    pub(super) fn revoke(&self, mut roots: Vec<Id>) -> Vec<Id> {
        let (table, mut all) = (self.table.read(), HashSet::new());
        while let Some(id) = roots.pop() {
            if let Some(held) = table.by_id.get(&id).filter(|_| all.insert(id)) {
                held.revoked.cancel();
                roots.extend(table.children.get(&id).into_iter().flatten());
            }
        }
        all.into_iter().collect()
    }

    pub(super) fn remove(&self, ids: &[Id]) {
        let mut table = self.table.write();
        ids.iter().for_each(|id| table.remove(*id));
    }

    /// Those that can never work again.
    pub(super) fn spent(&self) -> Vec<Id> {
        let (table, now) = (self.table.read(), Utc::now());
        let is_spent = |Held { record, revoked, .. }: &&Held| {
            revoked.is_cancelled()
                || record.expires_at.is_some_and(|time| time <= now)
                || !table.has_maker(record)
                || self.tenants.undeleted(&record.tenant).is_err()
        };
        table.by_id.values().filter(is_spent).map(|held| held.record.id).collect()
    }
}

impl Table {
    fn has_maker(&self, record: &KeyRecord) -> bool {
        let works = |id| self.by_id.get(&id).is_some_and(|maker| !maker.revoked.is_cancelled());
        record.made_by.is_none_or(works)
    }

    /// Of a key that is here already, only the maker can differ.
    fn put(&mut self, record: KeyRecord) {
        let Some(held) = self.by_id.get_mut(&record.id) else {
            return drop(self.insert(weight(&record), record));
        };
        let before = std::mem::replace(&mut held.record.made_by, record.made_by);
        if let Some(siblings) = before.and_then(|maker| self.children.get_mut(&maker)) {
            siblings.remove(&record.id);
        }
        if let Some(maker) = record.made_by {
            self.children.entry(maker).or_default().insert(record.id);
        }
    }

    fn insert(&mut self, weight: usize, record: KeyRecord) -> CancellationToken {
        let (id, revoked) = (record.id, CancellationToken::new());
        if let Some(maker) = record.made_by {
            self.children.entry(maker).or_default().insert(id);
        }
        *self.weights.entry(record.tenant.clone()).or_default() += weight;
        self.by_hash.insert(record.hash.clone(), id);
        let ceilings = record.ceilings.as_slice().into();
        self.by_id.insert(id, Held { record, ceilings, weight, revoked: revoked.clone() });
        revoked
    }

    fn remove(&mut self, id: Id) {
        let Some(Held { record, weight, .. }) = self.by_id.remove(&id) else { return };
        self.by_hash.remove(&record.hash);
        self.children.remove(&id);
        if let Some(siblings) = record.made_by.and_then(|maker| self.children.get_mut(&maker)) {
            siblings.remove(&id);
        }
        match self.weights.get_mut(&record.tenant) {
            Some(total) if *total > weight => *total -= weight,
            _ => drop(self.weights.remove(&record.tenant)),
        }
    }
}

fn weight(record: &KeyRecord) -> usize {
    let json = serde_json::to_vec(&(&record.ceilings, &record.secrets));
    1 + json.map_or(0, |json| json.len() / 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(made_by: Option<Id>) -> KeyRecord {
        let id = Id::generate();
        KeyRecord {
            version: 1,
            id,
            tenant: DEFAULT_TENANT.into(),
            hash: id.into(),
            scopes: [].into(),
            secrets: [].into(),
            created_at: Utc::now(),
            expires_at: None,
            sandbox_id: None,
            ceilings: Vec::new(),
            made_by,
        }
    }

    #[test]
    fn a_key_that_another_node_made_during_its_makers_revocation_does_not_work() {
        let (keys, maker) = (Keys::new(Tenants::default()), key(None));
        let [early, late, adopted] = [(); 3].map(|()| key(Some(maker.id)));
        for record in [&maker, &early, &adopted, &KeyRecord { made_by: None, ..adopted.clone() }] {
            keys.take_up(record.id, Some(record.clone()));
        }
        keys.take_up(maker.id, None);
        keys.take_up(late.id, Some(late.clone()));
        let works = |key: &KeyRecord| {
            keys.table.read().by_id.get(&key.id).is_some_and(|held| !held.revoked.is_cancelled())
        };
        assert_eq!([&maker, &early, &late, &adopted].map(works), [false, false, false, true]);
    }
}
