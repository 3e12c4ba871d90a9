//! API keys. Only their hashes are held, so a lookup's timing says nothing about a key.

use std::collections::HashMap;
use std::sync::Arc;

use blastwall_protocol::rest::{self, Page};
use chrono::Utc;
use parking_lot::RwLock;

use super::{Caller, Error, Idempotency, Result, Scope, Service, check, view};
use crate::id::{Id, random, sha256};
use crate::limits;
use crate::store::{DEFAULT_TENANT, KeyRecord, Paging, RECORD_VERSION};

#[derive(Default)]
pub struct Keys(RwLock<HashMap<String, Caller>>);

impl Keys {
    pub fn holder(&self, key: &str) -> Option<Caller> {
        self.0.read().get(&sha256(key.as_bytes())).cloned()
    }

    /// By the key's id, for work that outlasts its request. `None` once the key no longer works.
    pub fn by_id(&self, id: &str) -> Option<Caller> {
        self.0.read().values().find(|holder| holder.key == id).cloned()
    }

    pub fn is_revoked(&self, caller: &Caller) -> bool {
        !self.0.read().values().any(|holder| holder.key == caller.key)
    }

    fn admit(&self, record: KeyRecord) {
        let KeyRecord { id, tenant, hash, scopes, secrets, .. } = record;
        self.0.write().insert(hash, Caller { tenant, key: id.into(), scopes, secrets, work: None });
    }
}

impl Service {
    /// `admin_key` is not stored, so deleting `admin.key` and restarting rotates it.
    pub async fn load_keys(&self, admin_key: &str) -> anyhow::Result<()> {
        self.store.all_keys().await?.into_iter().for_each(|record| self.keys.admit(record));
        self.keys.0.write().insert(sha256(admin_key.as_bytes()), Caller::admin(DEFAULT_TENANT));
        Ok(())
    }

    pub async fn create_key(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreateKey,
        once: Option<Idempotency>,
    ) -> Result<rest::Key> {
        caller.need(Scope::Keys)?;
        let scopes = request.scopes.unwrap_or([Scope::Read, Scope::Use, Scope::Sandboxes].into());
        check::require(!scopes.is_empty() && !scopes.contains(&Scope::Unknown), || {
            "`scopes` takes one or more of read, use, sandboxes, policy, secrets, approve, keys and operator".into()
        })?;
        check::require(request.secrets.len() <= limits::SECRETS, || {
            format!("`secrets` has more than {} names", limits::SECRETS)
        })?;
        request.secrets.iter().try_for_each(|name| check::name("secrets", name))?;
        let reserved = self.reserve(caller, once, 1).await?;
        let key = format!("bw_{}", hex::encode(random::<32>()));
        let record = KeyRecord {
            version: RECORD_VERSION,
            id: reserved.ids[0],
            tenant: caller.tenant.clone(),
            hash: sha256(key.as_bytes()),
            scopes,
            secrets: request.secrets,
            created_at: Utc::now(),
        };
        no_wider(&record, caller)?;
        if let Some(first) = self.store.key(&caller.tenant, record.id).await? {
            return Ok(show(first));
        }
        let this = self.clone();
        self.detach(async move {
            let _reserved = reserved;
            this.store.add_key(&record).await?;
            this.keys.admit(record.clone());
            Ok(rest::Key { key: Some(key), ..show(record) })
        })
        .await
    }

    pub async fn list_keys(&self, caller: &Caller, paging: Paging) -> Result<Page<rest::Key>> {
        caller.need(Scope::Keys)?;
        let records = self.store.keys(&caller.tenant, view::one_more(paging)).await?;
        Ok(view::page(records, paging, |record| record.id, show))
    }

    pub async fn revoke_key(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        caller.need(Scope::Keys)?;
        let missing = || Error::KeyNotFound(check::excerpt(id));
        let id: Id = id.parse().map_err(|_| missing())?;
        let record = self.store.key(&caller.tenant, id).await?.ok_or_else(missing)?;
        no_wider(&record, caller)?;
        let this = self.clone();
        self.detach(async move {
            // First, so that a full disk does not keep a stolen key alive.
            this.keys.0.write().remove(&record.hash);
            Ok(this.store.delete_key(id).await?)
        })
        .await
    }
}

fn no_wider(record: &KeyRecord, caller: &Caller) -> Result<()> {
    record.scopes.iter().try_for_each(|scope| caller.need(*scope))?;
    record.secrets.iter().try_for_each(|name| caller.need_secret(name, name))
}

fn show(record: KeyRecord) -> rest::Key {
    let KeyRecord { id, tenant, scopes, secrets, created_at, .. } = record;
    rest::Key { id: id.into(), key: None, tenant, scopes, secrets, created_at }
}
