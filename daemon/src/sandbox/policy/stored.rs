//! Policies under a name. A sandbox takes a copy, so a later change does not reach it.

use std::sync::Arc;

use blastwall_protocol::rest::{self, FilesystemPolicy, Page, Policy, StoredPolicy};
use chrono::Utc;

use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Idempotency, Result, Scope, Service, check};
use crate::store::{PolicyRecord, RECORD_VERSION};

/// Each name, and what it leaves writable. Neither opens the network.
const BUILT_IN: [(&str, &[&str]); 2] = [("read-only", &["/tmp"]), ("workspace", &[".", "/tmp"])];

impl Service {
    pub async fn create_policy(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreatePolicy,
        once: Option<Idempotency>,
    ) -> Result<StoredPolicy> {
        caller.need(Scope::Policy)?;
        let reserved = self.reserve(caller, once, 1).await?;
        self.save_policy(caller, &request.name, request.policy, Some(reserved.ids[0])).await
    }

    pub async fn put_policy(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        policy: Policy,
    ) -> Result<StoredPolicy> {
        caller.need(Scope::Policy)?;
        self.save_policy(caller, name, policy, None).await
    }

    /// With `new`, the name must be free, or taken under that id.
    async fn save_policy(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        policy: Policy,
        new: Option<Id>,
    ) -> Result<StoredPolicy> {
        check::name("name", name)?;
        refuse_built_in(name)?;
        self.compile(&policy)?;
        self.authorise(caller, &policy, &Policy::default())?;
        let (this, turn) = (self.clone(), self.exclusive("policies", &caller.tenant).await?);
        caller.check()?;
        match (self.store.policy(&caller.tenant, name).await?, new) {
            (Some(first), Some(id)) if first.id == id => return Ok(show(first)),
            (Some(_), Some(_)) => return Err(Error::PolicyExists(name.into())),
            (Some(_), None) => {}
            (None, _) => {
                let most = limits::STORED_POLICIES;
                check::require(self.store.count_policies(&caller.tenant).await? < most, || {
                    format!("a tenant may have at most {most} stored policies")
                })?;
            }
        }
        let record = PolicyRecord {
            version: RECORD_VERSION,
            id: new.unwrap_or_else(Id::generate),
            tenant: caller.tenant.clone(),
            name: name.into(),
            policy,
            updated_at: Utc::now(),
        };
        self.detach(async move {
            let _turn = turn;
            this.store.save_policy(&record).await?;
            Ok(show(record))
        })
        .await
    }

    pub async fn delete_policy(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.need(Scope::Policy)?;
        refuse_built_in(name)?;
        let deleted = self.store.delete_policy(&caller.tenant, name).await?;
        deleted.then_some(()).ok_or_else(|| Error::PolicyNotFound(check::excerpt(name)))
    }

    pub async fn inspect_policy(&self, caller: &Caller, name: &str) -> Result<StoredPolicy> {
        caller.need(Scope::Read)?;
        self.named_policy(caller, name).await
    }

    /// In the order of their names. The cursor is the last name of the page before.
    pub async fn list_policies(
        &self,
        caller: &Caller,
        limit: u32,
        cursor: Option<String>,
    ) -> Result<Page<StoredPolicy>> {
        caller.need(Scope::Read)?;
        let after = cursor.unwrap_or_default();
        let stored = self.store.policies(&caller.tenant, &after, limit + 1).await?;
        let mut items: Vec<_> = stored.into_iter().map(show).collect();
        items.extend(built_in().filter(|policy| policy.name > after));
        items.sort_by(|a, b| a.name.cmp(&b.name));
        let more = items.len() > limit as usize;
        items.truncate(limit as usize);
        let next_cursor = items.last().filter(|_| more).map(|last| last.name.clone());
        Ok(Page { items, next_cursor })
    }

    /// The policy that a request gives, in full or by name.
    pub(in crate::sandbox) async fn chosen_policy(
        &self,
        caller: &Caller,
        policy: Option<Policy>,
        name: Option<&str>,
    ) -> Result<Option<Policy>> {
        match (policy, name) {
            (Some(_), Some(_)) => {
                Err(Error::Invalid("give either `policy` or `policy_name`".into()))
            }
            (None, Some(_)) if caller.sandbox.is_some() => Err(Error::KeyLimited),
            (None, Some(name)) => Ok(Some(self.named_policy(caller, name).await?.policy)),
            (policy, None) => Ok(policy),
        }
    }

    async fn named_policy(&self, caller: &Caller, name: &str) -> Result<StoredPolicy> {
        if let Some(policy) = built_in().find(|policy| policy.name == name) {
            return Ok(policy);
        }
        let record = self.store.policy(&caller.tenant, name).await?;
        record.map(show).ok_or_else(|| Error::PolicyNotFound(check::excerpt(name)))
    }
}

fn built_in() -> impl Iterator<Item = StoredPolicy> {
    BUILT_IN.into_iter().map(|(name, writable)| {
        let writable = Some(writable.iter().map(|&path| path.into()).collect());
        let filesystem = FilesystemPolicy { writable, hidden: Vec::new() };
        let policy = Policy { filesystem, ..Policy::default() };
        StoredPolicy { name: name.into(), policy, built_in: true, updated_at: None }
    })
}

fn refuse_built_in(name: &str) -> Result<()> {
    let taken = BUILT_IN.iter().any(|(other, _)| *other == name);
    if taken { Err(Error::PolicyBuiltIn(name.into())) } else { Ok(()) }
}

fn show(record: PolicyRecord) -> StoredPolicy {
    let PolicyRecord { name, policy, updated_at, .. } = record;
    StoredPolicy { name, policy, built_in: false, updated_at: Some(updated_at) }
}
