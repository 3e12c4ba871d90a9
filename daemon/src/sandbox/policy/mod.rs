//! A sandbox's policy: checked, compiled, and replaced while the sandbox runs.

mod explain;
mod gate;
mod interpreter;
pub(super) mod paths;
mod stack;
mod stored;
mod template;

pub use gate::{Cleared, judge};
pub use interpreter::check_interpreter;
pub use stack::{Ceiling, Stack, check_processes};

use std::sync::Arc;

use blastwall_protocol::rest::{self, Action, CommandPolicy, EventKind, Policy};

use super::owner::Owner;
use super::state::Request;
use super::{Caller, Result, Scope, Service, check};
use crate::commands::Rules;
use crate::egress::{Layer, PolicyError};
use crate::id::sha256;
use crate::limits;
use crate::store::SandboxRecord;

#[derive(Clone)]
pub struct Compiled {
    pub layer: Arc<Layer>,
    pub commands: Arc<Rules>,
}

impl Service {
    /// Checks all that a policy says by itself.
    pub(super) fn compile(&self, policy: &Policy) -> Result<Compiled, PolicyError> {
        paths::check(&policy.filesystem)?;
        check_secrets(policy)?;
        Ok(Compiled { layer: self.egress.compile(policy)?, commands: compile_commands(policy)? })
    }

    /// For a stored policy. A part that no longer compiles, as when a set has gone, allows nothing.
    pub(super) fn compile_or_close(&self, whose: &str, policy: &Policy) -> Compiled {
        let warn = |error: PolicyError| {
            tracing::warn!(
                "a part of the policy of {whose} no longer holds, and is closed: {error}"
            );
        };
        let closed = || {
            let commands = CommandPolicy { default: Action::Deny, ..Default::default() };
            Arc::new(Rules::compile(&commands).expect("there is no rule to be wrong"))
        };
        Compiled {
            layer: self.egress.compile(policy).map_err(warn).unwrap_or_else(|()| Layer::closed()),
            commands: compile_commands(policy).map_err(warn).unwrap_or_else(|()| closed()),
        }
    }

    /// Refuses a policy that `create` would refuse.
    pub fn validate_policy(&self, caller: &Caller, policy: &Policy) -> Result<()> {
        self.compile(policy)?;
        self.authorise(caller, policy, &Policy::default())
    }

    /// Checks that the caller may attach each secret that `policy` adds to `before`.
    pub(super) fn authorise(
        &self,
        caller: &Caller,
        policy: &Policy,
        before: &Policy,
    ) -> Result<()> {
        for (variable, name) in &policy.secrets {
            if before.secrets.values().any(|had| had == name) {
                continue;
            }
            caller.need_secret(name, variable)?;
            if self.secrets.get(&caller.tenant, name).is_none() {
                let cause = "no secret is stored under this name".into();
                return Err(PolicyError::at(format!("secrets.{variable}"), cause).into());
            }
        }
        Ok(())
    }

    pub async fn replace_policy(
        &self,
        caller: &Caller,
        id: &str,
        policy: Policy,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Policy)?;
        let compiled = self.compile(&policy)?;
        let asking = caller.clone();
        self.change(caller, id, move |owner| {
            Box::pin(async move {
                owner.service.authorise(&asking, &policy, &owner.record().settings.policy)?;
                owner.replace_policy(policy, compiled).await
            })
        })
        .await
    }
}

impl Owner {
    /// Returns once the connections that the new policy forbids are closed.
    pub async fn replace_policy(&mut self, policy: Policy, compiled: Compiled) -> Result<()> {
        let mut record = self.record();
        record.settings.policy = policy;
        self.take_up_policy(record, compiled).await
    }

    /// `compiled` is the policy that `record` has.
    pub async fn take_up_policy(
        &mut self,
        record: SandboxRecord,
        compiled: Compiled,
    ) -> Result<()> {
        self.admit(Request::Update)?;
        let json = serde_json::to_vec(&record.settings.policy).map_err(anyhow::Error::from)?;
        self.commit(record, &[]).await?;
        let sandbox = &self.sandbox;
        sandbox
            .journal
            .record(EventKind::PolicyChanged { digest: format!("sha256:{}", sha256(&json)) });
        let closed = sandbox.restack(Some(compiled));
        self.service.attach_secrets(sandbox);
        closed.await;
        Ok(())
    }
}

fn compile_commands(policy: &Policy) -> Result<Arc<Rules>, PolicyError> {
    let rules = Rules::compile(&policy.commands);
    rules.map(Arc::new).map_err(|mistake| PolicyError::at(mistake.field, mistake.message))
}

fn check_secrets(policy: &Policy) -> Result<(), PolicyError> {
    let most = limits::SECRETS_PER_POLICY;
    if policy.secrets.len() > most {
        return Err(PolicyError::at("secrets".into(), format!("there may be at most {most}")));
    }
    for (variable, name) in &policy.secrets {
        let mistake = |cause: &str| {
            Err(PolicyError::at(format!("secrets.{}", check::excerpt(variable)), cause.into()))
        };
        let plain = variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !plain || !(1..=limits::USER_BYTES).contains(&variable.len()) {
            return mistake("a variable's name has only letters, digits and `_`");
        }
        // Not quoted, since it may be a value that was pasted in the name's place.
        if check::name("secrets", name).is_err() {
            return mistake("this takes the name of a stored secret, never its value");
        }
    }
    Ok(())
}
