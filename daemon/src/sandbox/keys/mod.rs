//! Makes and revokes API keys. No key is wider than its maker, or outlives it.

mod table;

pub use table::Keys;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{self, Page, Policy};
use chrono::{DateTime, TimeDelta, Utc};

use super::{Caller, Error, Idempotency, Result, Scope, Service, check, view};
use crate::id::{Id, random, sha256};
use crate::limits;
use crate::metrics::label;
use crate::store::{DEFAULT_TENANT, KeyRecord, Paging, RECORD_VERSION};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The scopes that mean something within one sandbox.
const FOR_ONE_SANDBOX: [Scope; 6] =
    [Scope::Read, Scope::Use, Scope::Sandboxes, Scope::Policy, Scope::Approve, Scope::Keys];

impl Service {
    /// `admin_key` is not stored, so deleting `admin.key` and restarting rotates it.
    pub async fn load_keys(self: &Arc<Self>, admin_key: &str) -> anyhow::Result<()> {
        let loading = self.feed.hold().await?;
        self.keys.load(admin_key, self.store.all_keys().await?);
        drop(loading);
        // Or the key of a tenant that another node has just made would look spent.
        self.catch_up().await?;
        self.keys.revoke(self.keys.spent());
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                if let Err(error) = this.sweep_keys().await {
                    tracing::warn!("cannot delete the keys that no longer work: {error:#}");
                }
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        });
        Ok(())
    }

    pub(super) async fn sweep_keys(&self) -> anyhow::Result<()> {
        let mut spent = self.keys.spent();
        spent.extend(self.store.keys_without_sandbox().await?);
        if spent.is_empty() { Ok(()) } else { self.delete_keys(spent, &[]).await }
    }

    pub async fn create_key(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreateKey,
        once: Option<Idempotency>,
    ) -> Result<rest::Key> {
        caller.need_within(Scope::Keys)?;
        let key = format!("bw_{}", hex::encode(random::<32>()));
        let mut record = self.draft_key(caller, request, sha256(key.as_bytes())).await?;
        let reserved = self.reserve(caller, once, 1).await?;
        record.id = reserved.ids[0];
        if let Some(first) = self.keys.record(record.id) {
            return Ok(show(first));
        }
        let this = self.clone();
        self.detach(async move {
            let _reserved = reserved;
            let revoked = this.keys.add(record.clone())?;
            let stored = this.store.add_key(&record).await;
            if stored.is_err() || revoked.is_cancelled() {
                this.delete_keys(vec![record.id], &[]).await.ok();
                return Err(stored.map_or_else(Error::from, |()| Error::KeyRevoked));
            }
            this.spread().await;
            Ok(rest::Key { key: Some(key), ..show(record) })
        })
        .await
    }

    /// What the request leaves out of the maker's sandbox, ceilings and expiry is inherited.
    async fn draft_key(
        &self,
        maker: &Caller,
        request: rest::CreateKey,
        hash: String,
    ) -> Result<KeyRecord> {
        let rest::CreateKey { tenant, scopes, sandbox_id, secrets, policy, expires_in_seconds } =
            request;
        let tenant = tenant.unwrap_or_else(|| maker.tenant.clone());
        let mut holder = self.keys.act_as(maker.clone(), &tenant)?;
        check::require(secrets.len() <= limits::SECRETS, || {
            format!("`secrets` has more than {} names", limits::SECRETS)
        })?;
        secrets.iter().try_for_each(|name| check::name("secrets", name))?;
        holder.ceilings = self.key_ceilings(maker, policy)?.into();
        if let Some(id) = sandbox_id {
            let found = self.record_of(&holder, &id).await?;
            holder.need_ceilings_in(&found.settings.ceilings)?;
            holder.sandbox = Some(found.id);
        }
        let record = KeyRecord {
            version: RECORD_VERSION,
            id: Id::generate(),
            tenant,
            hash,
            scopes: checked_scopes(scopes, &holder)?,
            secrets,
            created_at: Utc::now(),
            expires_at: expiry(maker, expires_in_seconds)?,
            sandbox_id: holder.sandbox,
            ceilings: holder.ceilings.to_vec(),
            made_by: maker.key_id(),
        };
        no_wider(&record, maker)?;
        let is_plain = record.tenant == DEFAULT_TENANT && record.ceilings.is_empty();
        check::require(is_plain || !record.scopes.contains(&Scope::Operator), || {
            "`scopes`: `operator` is only for a key of the tenant `default`, with no `policy`"
                .into()
        })?;
        Ok(record)
    }

    fn key_ceilings(&self, maker: &Caller, policy: Option<Policy>) -> Result<Vec<Policy>> {
        let mut ceilings = maker.ceilings.to_vec();
        ceilings.extend(policy.filter(|policy| !maker.ceilings.contains(policy)));
        let (most, most_bytes) = (limits::KEY_POLICIES, limits::KEY_POLICY_BYTES);
        let bytes = serde_json::to_vec(&ceilings).map_err(anyhow::Error::from)?.len();
        check::require(ceilings.len() <= most && bytes <= most_bytes, || {
            format!("`policy`: with its makers', a key has at most {most}, of {most_bytes} bytes")
        })?;
        ceilings.last().map(|policy| self.compile_ceiling(policy)).transpose()?;
        Ok(ceilings)
    }

    /// An operator gets every tenant's, unless it names one or acts as one.
    pub async fn list_keys(
        &self,
        caller: &Caller,
        tenant: Option<&str>,
        paging: Paging,
    ) -> Result<Page<rest::Key>> {
        caller.need_within(Scope::Keys)?;
        tenant.map(|name| self.keys.act_as(caller.clone(), name)).transpose()?;
        let tenant = tenant.or((!oversees_all(caller)).then_some(&caller.tenant));
        let records = self.store.keys(tenant, caller.sandbox, view::one_more(paging)).await?;
        Ok(view::page(records, paging, |record| record.id, show))
    }

    /// Also revokes the keys that it made, unless `keep_children` hands them to its own maker.
    pub async fn revoke_key(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        keep_children: bool,
    ) -> Result<()> {
        caller.need_within(Scope::Keys)?;
        let is_visible = |record: &KeyRecord| {
            (record.tenant == caller.tenant || oversees_all(caller))
                && caller.sandbox.is_none_or(|own| record.sandbox_id == Some(own))
        };
        let record = id.parse().ok().and_then(|id| self.keys.record(id)).filter(is_visible);
        let record = record.ok_or_else(|| Error::KeyNotFound(check::excerpt(id)))?;
        no_wider(&record, caller)?;
        // Or whoever stole a key could put a copy out of its revocation's reach.
        if keep_children && self.keys.descends(caller.key_id(), record.id) {
            return Err(Error::Wider(
                "a key cannot free itself, or its own, from its maker".into(),
            ));
        }
        let this = self.clone();
        self.detach(async move {
            let adopted = if keep_children { this.keys.disown(record.id) } else { Vec::new() };
            this.delete_keys(vec![record.id], &adopted).await?;
            this.spread().await;
            Ok(())
        })
        .await
    }

    async fn delete_keys(&self, roots: Vec<Id>, adopted: &[KeyRecord]) -> anyhow::Result<()> {
        // First, so that a full disk does not keep a stolen key alive.
        let all = self.keys.revoke(roots);
        self.store.delete_keys(&all, adopted).await?;
        self.keys.remove(&all);
        Ok(())
    }
}

fn oversees_all(caller: &Caller) -> bool {
    caller.has(Scope::Operator) && caller.tenant == DEFAULT_TENANT
}

fn checked_scopes(asked: Option<BTreeSet<Scope>>, holder: &Caller) -> Result<BTreeSet<Scope>> {
    let scopes = asked.unwrap_or_else(|| match holder.sandbox {
        Some(_) => [Scope::Read, Scope::Use].into(),
        None => [Scope::Read, Scope::Use, Scope::Sandboxes, Scope::Runs].into(),
    });
    check::require(!scopes.is_empty() && !scopes.contains(&Scope::Unknown), || {
        "`scopes` takes one or more of read, use, sandboxes, policy, secrets, templates, runs, \
         trusted_runs, approve, keys and operator"
            .into()
    })?;
    scopes.iter().try_for_each(|scope| {
        holder.need_within(*scope)?;
        check::require(holder.sandbox.is_none() || FOR_ONE_SANDBOX.contains(scope), || {
            format!("`scopes`: a key that is limited to one sandbox cannot have `{}`", label(scope))
        })
    })?;
    Ok(scopes)
}

fn expiry(maker: &Caller, seconds: Option<u64>) -> Result<Option<DateTime<Utc>>> {
    let seconds = check::seconds("expires_in_seconds", seconds)?;
    let asked = seconds.map(|seconds| Utc::now() + TimeDelta::seconds(seconds as i64));
    match (asked, maker.validity.expires_at) {
        (Some(asked), Some(own)) if asked > own => Err(Error::Wider(
            "`expires_in_seconds` is past this key's own expiry; leave it out to get that".into(),
        )),
        (asked, own) => Ok(asked.or(own)),
    }
}

fn no_wider(record: &KeyRecord, caller: &Caller) -> Result<()> {
    record.scopes.iter().try_for_each(|scope| caller.need_within(*scope))?;
    record.secrets.iter().try_for_each(|name| caller.need_secret(name, name))?;
    let unbound = |_| Error::Wider("that key is not bound to this key's policy".into());
    caller.need_ceilings_in(&record.ceilings).map_err(unbound)
}

fn show(record: KeyRecord) -> rest::Key {
    rest::Key {
        id: record.id.into(),
        key: None,
        tenant: record.tenant,
        scopes: record.scopes,
        sandbox_id: record.sandbox_id.map(String::from),
        secrets: record.secrets,
        ceilings: record.ceilings,
        made_by: record.made_by.map(String::from),
        created_at: record.created_at,
        expires_at: record.expires_at,
    }
}
