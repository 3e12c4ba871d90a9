//! Whom a request is made for, and what they may do.

use std::collections::BTreeSet;

pub use blastwall_protocol::rest::Scope;

use super::{Error, Result};

#[derive(Clone, Debug)]
pub struct Caller {
    pub tenant: String,
    /// The key's id.
    pub key: String,
    pub scopes: BTreeSet<Scope>,
    /// The secrets that it may attach without the `secrets` scope.
    pub secrets: BTreeSet<String>,
}

impl Caller {
    /// The holder of `admin.key`.
    pub fn admin(tenant: &str) -> Self {
        let (scopes, secrets) = ([Scope::Operator].into(), BTreeSet::new());
        Self { tenant: tenant.into(), key: "admin".into(), scopes, secrets }
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&Scope::Operator)
    }

    /// Comes before anything is looked up, so that a refusal tells nothing about what exists.
    pub fn need(&self, scope: Scope) -> Result<()> {
        if self.has(scope) { Ok(()) } else { Err(Error::ScopeMissing(scope)) }
    }

    pub fn need_secret(&self, name: &str) -> Result<()> {
        let granted = self.has(Scope::Secrets) || self.secrets.contains(name);
        if granted { Ok(()) } else { Err(Error::SecretNotGranted(super::excerpt(name))) }
    }
}
