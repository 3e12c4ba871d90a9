//! Whom a request is made for, and what they may do.

use std::collections::BTreeSet;

use blastwall_protocol::rest::Policy;
pub use blastwall_protocol::rest::Scope;

use super::{Error, Result};
use crate::id::Id;

#[derive(Clone, Debug)]
pub struct Caller {
    pub tenant: String,
    /// The key's id.
    pub key: String,
    pub scopes: BTreeSet<Scope>,
    /// The secrets that it may attach without the `secrets` scope.
    pub secrets: BTreeSet<String>,
    /// The run or build that acts for the key.
    pub work: Option<Id>,
}

impl Caller {
    /// The holder of `admin.key`.
    pub fn admin(tenant: &str) -> Self {
        let (scopes, secrets) = ([Scope::Operator].into(), BTreeSet::new());
        Self { tenant: tenant.into(), key: "admin".into(), scopes, secrets, work: None }
    }

    /// For a run or a build, which handles sandboxes of its own under the key's ceiling and quota.
    pub fn for_work(&self, work: Id) -> Self {
        let mut caller = self.clone();
        caller.scopes.extend([Scope::Read, Scope::Use, Scope::Sandboxes, Scope::Policy]);
        caller.work = Some(work);
        caller
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&Scope::Operator)
    }

    /// Comes before anything is looked up, so that a refusal tells nothing about what exists.
    pub fn need(&self, scope: Scope) -> Result<()> {
        if self.has(scope) { Ok(()) } else { Err(Error::ScopeMissing(scope)) }
    }

    pub fn may_attach(&self, secret: &str) -> bool {
        self.has(Scope::Secrets) || self.secrets.contains(secret)
    }

    /// The error says `which` and not the name, which may be a value that was pasted in its place.
    pub fn need_secret(&self, name: &str, which: &str) -> Result<()> {
        if self.may_attach(name) { Ok(()) } else { Err(Error::SecretNotGranted(which.into())) }
    }

    /// For giving a sandbox's secrets to other code, as a fork does.
    pub fn need_secrets_of(&self, policy: &Policy) -> Result<()> {
        policy.secrets.iter().try_for_each(|(variable, name)| self.need_secret(name, variable))
    }
}
