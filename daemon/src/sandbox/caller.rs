//! Whom a request is made for, what they may do, and for how long.

use std::collections::BTreeSet;
use std::sync::Arc;

use blastwall_protocol::rest::Policy;
pub use blastwall_protocol::rest::Scope;
use chrono::{DateTime, Utc};
use tokio_util::sync::CancellationToken;

use super::{Error, Result, deadline};
use crate::id::Id;
use crate::store::Settings;

/// The id of `admin.key`.
pub(super) const ADMIN: &str = "admin";

#[derive(Clone, Debug)]
pub struct Caller {
    pub tenant: String,
    /// The key's id, followed by `@TENANT` when an operator acts as another tenant.
    pub key: String,
    pub scopes: BTreeSet<Scope>,
    /// The secrets that it may attach without the `secrets` scope.
    pub secrets: BTreeSet<String>,
    /// The only sandbox that exists for it.
    pub sandbox: Option<Id>,
    /// The policies that the key is bound to. Its sandboxes keep a copy.
    pub ceilings: Arc<[Policy]>,
    /// The run or build that acts for the key.
    pub work: Option<Id>,
    pub(super) validity: Validity,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Validity {
    pub expires_at: Option<DateTime<Utc>>,
    pub revoked: CancellationToken,
    /// By its tenant's suspension or deletion.
    pub stopped: CancellationToken,
}

impl Caller {
    /// The daemon itself, which nothing revokes or suspends.
    pub fn admin(tenant: &str) -> Self {
        Self {
            tenant: tenant.into(),
            key: ADMIN.into(),
            scopes: [Scope::Operator].into(),
            secrets: BTreeSet::new(),
            sandbox: None,
            ceilings: Arc::default(),
            work: None,
            validity: Validity::default(),
        }
    }

    /// For a run or a build, which handles sandboxes of its own under the key's ceiling and quota.
    pub fn for_work(&self, work: Id) -> Self {
        let mut caller = self.clone();
        caller.scopes.extend([Scope::Read, Scope::Use, Scope::Sandboxes, Scope::Policy]);
        caller.work = Some(work);
        caller
    }

    /// For a token that stands for the key in one sandbox, which the key must be able to see.
    pub fn limited_to(self, sandbox: Id) -> Self {
        Self { sandbox: self.sandbox.or(Some(sandbox)), ..self }
    }

    /// `None` for `admin.key`.
    pub(super) fn key_id(&self) -> Option<Id> {
        self.key.split('@').next()?.parse().ok()
    }

    /// Fails once the key is revoked or has expired, or its tenant is suspended.
    pub fn check(&self) -> Result<()> {
        let Validity { expires_at, revoked, stopped } = &self.validity;
        if revoked.is_cancelled() {
            Err(Error::KeyRevoked)
        } else if expires_at.is_some_and(|time| time <= Utc::now()) {
            Err(Error::KeyExpired)
        } else if stopped.is_cancelled() {
            Err(Error::TenantSuspended)
        } else {
            Ok(())
        }
    }

    /// Completes as soon as `check` would fail. Whatever stays open for the caller must end then.
    pub fn lapsed(&self) -> impl Future<Output = Error> + Send + use<> {
        let Validity { expires_at, revoked, stopped } = self.validity.clone();
        async move {
            tokio::select! {
                biased;
                () = revoked.cancelled() => Error::KeyRevoked,
                () = deadline::reached(expires_at) => Error::KeyExpired,
                () = stopped.cancelled() => Error::TenantSuspended,
            }
        }
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.need(scope).is_ok()
    }

    /// Comes before anything is looked up, so that a refusal tells nothing about what exists.
    ///
    /// It refuses a one-sandbox key, except for `use`, which is always of a sandbox. So such a key
    /// reaches only the requests that have been written with it in mind.
    pub fn need(&self, scope: Scope) -> Result<()> {
        self.need_within(scope)?;
        if self.sandbox.is_some() && scope != Scope::Use { Err(Error::KeyLimited) } else { Ok(()) }
    }

    /// As `need`, for a request that itself keeps a one-sandbox key to its sandbox.
    pub fn need_within(&self, scope: Scope) -> Result<()> {
        let held = self.scopes.contains(&scope) || self.scopes.contains(&Scope::Operator);
        if held { Ok(()) } else { Err(Error::ScopeMissing(scope)) }
    }

    pub(super) fn sees(&self, sandbox: Id) -> bool {
        self.sandbox.is_none_or(|own| own == sandbox)
    }

    /// A key would escape its ceiling in a sandbox, a snapshot or a run that does not have it.
    pub fn need_ceilings_in(&self, ceilings: &[Policy]) -> Result<()> {
        if self.ceilings.iter().all(|own| ceilings.contains(own)) {
            return Ok(());
        }
        let problem = "this key is bound to a policy that this was not created under";
        Err(Error::OutsideCeiling(problem.into()))
    }

    /// For using or changing a sandbox.
    pub(super) fn need_control_of(&self, settings: &Settings) -> Result<()> {
        match settings.work {
            Some(work) if self.work != Some(work) => Err(Error::BelongsToWork(work)),
            _ => self.need_ceilings_in(&settings.ceilings),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_run_controls_a_runs_sandbox() {
        let (operator, run) = (Caller::admin("a"), Id::generate());
        let settings = Settings { work: Some(run), ..Settings::default() };
        operator.for_work(run).need_control_of(&settings).unwrap();
        for other in [operator.for_work(Id::generate()), operator] {
            assert!(matches!(other.need_control_of(&settings), Err(Error::BelongsToWork(_))));
        }
    }
}
