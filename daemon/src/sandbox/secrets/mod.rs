//! Secrets: stored, changed and shown, never with their values.
//!
//! Changes to one tenant's secrets take turns, and each reaches every sandbox before it is answered.

mod headers;
mod shelf;

pub use headers::Header;
pub use shelf::{SecretsClaim, Shelf};

use std::sync::Arc;

use blastwall_protocol::rest::{self, Page, SecretValue};
use chrono::{TimeDelta, Utc};

use super::{Caller, Error, Idempotency, Result, Scope, Service, check, view};
use crate::egress::policy::Scope as Destinations;
use crate::egress::{PolicyError, secret};
use crate::limits;
use crate::store::{Paging, RECORD_VERSION, SecretRecord};

/// How long a temporary secret may wait for its sandbox.
const TEMPORARY_GRACE: TimeDelta = TimeDelta::minutes(10);

impl Service {
    pub async fn create_secret(
        self: &Arc<Self>,
        caller: &Caller,
        request: rest::CreateSecret,
        once: Option<Idempotency>,
    ) -> Result<rest::Secret> {
        caller.need(Scope::Secrets)?;
        let rest::CreateSecret { name, value, hosts, methods, paths, temporary } = request;
        check::name("name", &name)?;
        let reserved = self.reserve(caller, once, 1).await?;
        let now = Utc::now();
        let mut record = SecretRecord {
            version: RECORD_VERSION,
            id: reserved.ids[0],
            tenant: caller.tenant.clone(),
            name,
            sealed: String::new(),
            hosts,
            methods,
            paths,
            temporary,
            revision: 0,
            created_at: now,
            updated_at: now,
        };
        self.destinations(&record)?;
        self.seal(&mut record, &value)?;
        let (this, turn) = (self.clone(), self.exclusive("secrets", &caller.tenant).await?);
        caller.check()?;
        match self.secrets.get(&record.tenant, &record.name) {
            Some(first) if first.id == record.id => return Ok(show(first)),
            Some(_) => return Err(Error::SecretExists(record.name)),
            None => {
                check::require(self.secrets.of(&record.tenant).len() < limits::SECRETS, || {
                    format!("a tenant may have at most {} secrets", limits::SECRETS)
                })?
            }
        }
        self.detach(async move {
            let _held = (reserved, turn);
            this.save_secret(record).await
        })
        .await
    }

    pub async fn update_secret(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        change: rest::UpdateSecret,
    ) -> Result<rest::Secret> {
        caller.need(Scope::Secrets)?;
        let (this, turn) = (self.clone(), self.exclusive("secrets", &caller.tenant).await?);
        let before = self.find_secret(caller, name)?;
        let mut record = SecretRecord {
            hosts: change.hosts.unwrap_or_else(|| before.hosts.clone()),
            methods: change.methods.unwrap_or_else(|| before.methods.clone()),
            paths: change.paths.unwrap_or_else(|| before.paths.clone()),
            updated_at: Utc::now(),
            ..before.clone()
        };
        let wanted = self.destinations(&record)?;
        match &change.value {
            Some(value) => self.seal(&mut record, value)?,
            // Otherwise whoever may change a secret could read it, by sending it to themselves.
            None => {
                let narrows = self.destinations(&before).is_ok_and(|now| wanted.is_within(&now));
                check::require(narrows, || {
                    "`value` must be sent again to widen where the secret may go".into()
                })?;
            }
        }
        self.detach(async move {
            let _turn = turn;
            this.save_secret(record).await
        })
        .await
    }

    pub async fn delete_secret(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        caller.need(Scope::Secrets)?;
        let (this, turn) = (self.clone(), self.exclusive("secrets", &caller.tenant).await?);
        let record = self.find_secret(caller, name)?;
        self.detach(async move {
            let _turn = turn;
            Ok(this.revoke_secret(&record).await?)
        })
        .await
    }

    pub fn inspect_secret(&self, caller: &Caller, name: &str) -> Result<rest::Secret> {
        caller.need(Scope::Secrets).or_else(|_| caller.need(Scope::Read))?;
        self.find_secret(caller, name).map(show)
    }

    pub fn list_secrets(&self, caller: &Caller, paging: Paging) -> Result<Page<rest::Secret>> {
        caller.need(Scope::Secrets).or_else(|_| caller.need(Scope::Read))?;
        let mut records = self.secrets.of(&caller.tenant);
        records.retain(|record| paging.before.is_none_or(|before| record.id < before));
        records.sort_by_key(|record| std::cmp::Reverse(record.id));
        Ok(view::page(records, paging, |record| record.id, show))
    }

    /// Deletes the temporary secrets that no sandbox has.
    pub(super) async fn collect_secrets(&self) -> anyhow::Result<()> {
        for record in self.secrets.temporary_before(Utc::now() - TEMPORARY_GRACE) {
            let SecretRecord { tenant, name, .. } = &record;
            if let Some(cluster) = &self.cluster
                && (!cluster.leads() || self.store.is_secret_wanted(tenant, name).await?)
            {
                continue;
            }
            let _turn = self.exclusive("secrets", tenant).await?;
            let current = self.secrets.get(tenant, name);
            if current.is_some_and(|now| now.id == record.id)
                && self.holders(tenant, name).is_empty()
            {
                self.revoke_secret(&record).await?;
            }
        }
        Ok(())
    }

    fn find_secret(&self, caller: &Caller, name: &str) -> Result<SecretRecord> {
        let found = self.secrets.get(&caller.tenant, name);
        found.ok_or_else(|| Error::SecretNotFound(check::excerpt(name)))
    }

    async fn save_secret(&self, record: SecretRecord) -> Result<rest::Secret> {
        self.store.save_secret(&record).await?;
        self.take_up_secret(&record.tenant, &record.name, Some(record.clone()));
        self.spread().await;
        Ok(show(record))
    }

    async fn revoke_secret(&self, record: &SecretRecord) -> anyhow::Result<()> {
        // The value goes first, so that a full disk does not keep it in use. The record stays for a
        // second try.
        let emptied = SecretRecord { sealed: String::new(), ..record.clone() };
        self.take_up_secret(&record.tenant, &record.name, Some(emptied));
        self.store.delete_secret(record.id).await?;
        self.secrets.remove(&record.tenant, &record.name);
        self.spread().await;
        Ok(())
    }

    fn destinations(&self, record: &SecretRecord) -> Result<Destinations, PolicyError> {
        let (methods, paths) = (record.methods.as_deref(), record.paths.as_deref());
        Destinations::compile(&record.hosts, methods, paths, self.egress.sets())
    }

    fn seal(&self, record: &mut SecretRecord, value: &SecretValue) -> Result<()> {
        // A header has no space around its value, so these came from a file or a paste.
        let value = value.0.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        secret::check_value(value).map_err(Error::Invalid)?;
        record.sealed = self.vault.seal(&purpose(record), value);
        record.revision = record.revision.saturating_add(1);
        Ok(())
    }
}

fn purpose(record: &SecretRecord) -> String {
    format!("secret {} {}", record.tenant, record.id)
}

fn show(record: SecretRecord) -> rest::Secret {
    let SecretRecord {
        id,
        name,
        hosts,
        methods,
        paths,
        temporary,
        revision,
        created_at,
        updated_at,
        ..
    } = record;
    let id = id.into();
    rest::Secret { id, name, hosts, methods, paths, temporary, revision, created_at, updated_at }
}
