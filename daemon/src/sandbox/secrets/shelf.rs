//! The sealed secrets in memory, and the keyrings that sandboxes' proxies get from them.
//!
//! A keyring is built and installed under the shelf's lock, so a stale one never follows a fresh one.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::purpose;
use crate::egress::secret::{Granted, Keyring, PREFIX};
use crate::sandbox::Service;
use crate::sandbox::handle::Sandbox;
use crate::store::SecretRecord;

/// By tenant, then by name.
#[derive(Default)]
pub struct Shelf(
    Mutex<HashMap<String, HashMap<String, SecretRecord>>>,
    Mutex<Vec<Weak<SecretsClaim>>>,
);

/// Keeps temporary secrets from expiring while work that needs them has no sandbox.
pub struct SecretsClaim {
    tenant: String,
    names: Vec<String>,
}

impl Shelf {
    pub fn get(&self, tenant: &str, name: &str) -> Option<SecretRecord> {
        self.0.lock().get(tenant)?.get(name).cloned()
    }

    pub fn put(&self, record: SecretRecord) {
        self.0.lock().entry(record.tenant.clone()).or_default().insert(record.name.clone(), record);
    }

    pub fn forget(&self, tenant: &str) {
        self.0.lock().remove(tenant);
    }

    pub(super) fn remove(&self, tenant: &str, name: &str) {
        self.0.lock().get_mut(tenant).and_then(|named| named.remove(name));
    }

    pub(super) fn of(&self, tenant: &str) -> Vec<SecretRecord> {
        self.0.lock().get(tenant).into_iter().flat_map(HashMap::values).cloned().collect()
    }

    fn claim(&self, tenant: &str, names: Vec<String>) -> Arc<SecretsClaim> {
        let claim = Arc::new(SecretsClaim { tenant: tenant.into(), names });
        let mut claims = self.1.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    /// Without those that are claimed.
    pub(super) fn temporary_before(&self, time: DateTime<Utc>) -> Vec<SecretRecord> {
        let claims: Vec<_> = self.1.lock().iter().filter_map(Weak::upgrade).collect();
        let is_claimed = |record: &SecretRecord| {
            claims.iter().any(|it| it.tenant == record.tenant && it.names.contains(&record.name))
        };
        let shelf = self.0.lock();
        let all = shelf.values().flat_map(HashMap::values);
        let old = all.filter(|record| record.temporary && record.created_at < time);
        old.filter(|record| !is_claimed(record)).cloned().collect()
    }
}

impl Service {
    /// The claim grants nothing, and ends when it is dropped.
    pub fn claim_secrets(&self, tenant: &str, names: Vec<String>) -> Arc<SecretsClaim> {
        self.secrets.claim(tenant, names)
    }

    /// The same for every sandbox and every value, so that it outlasts forks and rotations. It is no
    /// credential: it works only in a sandbox whose policy names the secret.
    pub(in crate::sandbox) fn placeholder(&self, tenant: &str, name: &str) -> String {
        let derived = self.vault.derive(&format!("placeholder {tenant} {name}"));
        format!("{PREFIX}{}", hex::encode(&derived[..16]))
    }

    /// Gives the sandbox's proxy the secrets that its policy names, as they are now.
    pub(in crate::sandbox) fn attach_secrets(&self, sandbox: &Sandbox) {
        let shelf = self.secrets.0.lock();
        let names: BTreeSet<_> =
            sandbox.record.borrow().settings.policy.secrets.values().cloned().collect();
        let (mut granted, mut revoked) = (Vec::new(), Vec::new());
        for name in names {
            let withheld = |error: &anyhow::Error| {
                tracing::warn!(sandbox = %sandbox.id, secret = name, "withheld: {error:#}");
            };
            let record = shelf.get(&sandbox.tenant).and_then(|named| named.get(&name));
            let record = record.filter(|record| !record.sealed.is_empty());
            match record.and_then(|record| self.grant(record).inspect_err(withheld).ok()) {
                Some(secret) => granted.push(secret),
                None => revoked.push(self.placeholder(&sandbox.tenant, &name)),
            }
        }
        let withheld = |error: &anyhow::Error| tracing::warn!(sandbox = %sandbox.id, "withheld a header: {error:#}");
        let headers = sandbox.record.borrow().settings.headers.clone();
        let open = |header| self.open_header(&sandbox.tenant, header).inspect_err(withheld).ok();
        let keyring = Keyring::new(granted).with_revoked(revoked);
        sandbox
            .egress
            .set_secrets(Arc::new(keyring.with_added(headers.iter().filter_map(open).collect())));
    }

    /// Gives this node's sandboxes the secret as it now is.
    pub(in crate::sandbox) fn take_up_secret(
        &self,
        tenant: &str,
        name: &str,
        record: Option<SecretRecord>,
    ) {
        match record {
            Some(record) => self.secrets.put(record),
            None => self.secrets.remove(tenant, name),
        }
        self.holders(tenant, name).iter().for_each(|sandbox| self.attach_secrets(sandbox));
    }

    pub(super) fn holders(&self, tenant: &str, secret: &str) -> Vec<Arc<Sandbox>> {
        self.select(|record| {
            let mut names = record.settings.policy.secrets.values();
            record.tenant == tenant && names.any(|name| name == secret)
        })
    }

    fn grant(&self, record: &SecretRecord) -> anyhow::Result<Granted> {
        Ok(Granted {
            name: record.name.clone(),
            placeholder: self.placeholder(&record.tenant, &record.name),
            value: self.vault.open(&purpose(record), &record.sealed)?,
            scope: self.destinations(record)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::Id;

    #[test]
    fn a_temporary_secret_stays_while_its_own_tenant_claims_it() {
        let (shelf, long_ago) = (Shelf::default(), DateTime::UNIX_EPOCH);
        shelf.put(SecretRecord {
            version: 1,
            id: Id::generate(),
            tenant: "a".into(),
            name: "token".into(),
            sealed: String::new(),
            hosts: Vec::new(),
            methods: None,
            paths: None,
            temporary: true,
            revision: 1,
            created_at: long_ago,
            updated_at: long_ago,
        });
        let [own, _foreign] = ["a", "b"].map(|tenant| shelf.claim(tenant, vec!["token".into()]));
        assert!(shelf.temporary_before(Utc::now()).is_empty());
        drop(own);
        assert_eq!(shelf.temporary_before(Utc::now()).len(), 1);
    }
}
