//! The policies that hold for one sandbox, below the operator's: its tenant's, its key's and its
//! own. Each judges alone and the strictest answer stands, so none can widen another.

use std::sync::Arc;

use blastwall_protocol::guest::PathRules;
use blastwall_protocol::rest::{CommandPolicy, FilesystemPolicy, Policy};

use super::{Compiled, paths};
use crate::commands::Rules;
use crate::egress::{Layers, PolicyError};
use crate::sandbox::handle::Sandbox;
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Caller, Error, Result, Service};
use crate::snapshot::TemplateInfo;
use crate::store::SnapshotRecord;

/// A tenant's or a key's policy.
pub struct Ceiling {
    pub policy: Policy,
    pub compiled: Compiled,
}

#[derive(Clone)]
pub struct Stack {
    pub tenant: Option<Arc<Ceiling>>,
    pub keys: Vec<Arc<Ceiling>>,
    pub own: Compiled,
}

impl Stack {
    pub fn ceilings(&self) -> impl Iterator<Item = &Ceiling> {
        self.tenant.iter().chain(&self.keys).map(Arc::as_ref)
    }

    pub fn layers(&self) -> Layers {
        let ceilings = self.ceilings().map(|ceiling| ceiling.compiled.layer.clone()).collect();
        Layers { ceilings, sandbox: self.own.layer.clone() }
    }

    /// The sandbox's own come first.
    pub fn commands(&self) -> Vec<Arc<Rules>> {
        let ceilings = self.ceilings().map(|ceiling| &ceiling.compiled);
        [&self.own].into_iter().chain(ceilings).map(|one| one.commands.clone()).collect()
    }
}

/// A snapshot's processes run on as they were started, past any command or filesystem rule.
pub fn check_processes(ceilings: &[Policy], snapshot: &SnapshotRecord) -> Result<()> {
    let is_escaped = |ceiling: &Policy| {
        let limits_guest = ceiling.commands != CommandPolicy::default()
            || ceiling.filesystem != FilesystemPolicy::default();
        limits_guest && !snapshot.ceilings.contains(ceiling)
    };
    if snapshot.processes.is_empty() || !ceilings.iter().any(is_escaped) {
        return Ok(());
    }
    Err(Error::OutsideCeiling(
        "the snapshot holds processes that were not started under the key's policy; \
         a create with `boot` takes its files without them"
            .into(),
    ))
}

impl Service {
    /// Those of the caller's tenant and of its key.
    pub fn ceilings_over(&self, caller: &Caller) -> Result<Vec<Policy>> {
        let tenant = self.tenants.get(&caller.tenant)?.terms().record.policy.clone();
        Ok(tenant.into_iter().chain(caller.ceilings.iter().cloned()).collect())
    }

    pub(in crate::sandbox) fn compile_ceiling(&self, policy: &Policy) -> Result<Arc<Ceiling>> {
        if !policy.secrets.is_empty() {
            let cause = "a tenant's or a key's policy only limits, and attaches no secret".into();
            return Err(PolicyError::at("secrets".into(), cause).into());
        }
        Ok(Arc::new(Ceiling { compiled: self.compile(policy)?, policy: policy.clone() }))
    }

    pub(in crate::sandbox) fn stored_ceiling(&self, whose: &str, policy: &Policy) -> Arc<Ceiling> {
        Arc::new(Ceiling { compiled: self.compile_or_close(whose, policy), policy: policy.clone() })
    }

    pub(in crate::sandbox) fn stack(
        &self,
        tenant: &Tenant,
        keys: &[Policy],
        own: Compiled,
    ) -> Stack {
        let keys = keys.iter().map(|policy| self.stored_ceiling("a key", policy));
        Stack { tenant: tenant.terms().ceiling.clone(), keys: keys.collect(), own }
    }
}

impl Sandbox {
    /// Takes up the tenant's present ceiling, and with `own` a new policy of its own. They hold at
    /// once. The future completes when the connections that they forbid have closed.
    pub fn restack(&self, own: Option<Compiled>) -> impl Future<Output = ()> + Send + use<> {
        let _in_order = self.restacking.lock();
        let (before, tenant) = (self.policy.borrow().clone(), self.account.terms().ceiling.clone());
        let address = |ceiling: &Option<Arc<Ceiling>>| ceiling.as_ref().map(Arc::as_ptr);
        let is_new_ceiling = address(&before.tenant) != address(&tenant);
        if is_new_ceiling {
            self.desk.forget_approved();
        }
        let closed = (is_new_ceiling || own.is_some()).then(|| {
            let stack = Stack { tenant, keys: before.keys, own: own.unwrap_or(before.own) };
            self.policy.send_replace(stack.clone());
            self.egress.switch_layers(stack.layers())
        });
        async move {
            for connection in closed.unwrap_or_default() {
                connection.cancelled().await;
            }
        }
    }

    /// The filesystem rules of every layer, all of which the guest enforces.
    pub fn path_rules(&self, template: &TemplateInfo) -> Vec<PathRules> {
        let convert = |policy: &Policy| paths::for_guest(&policy.filesystem, template);
        let own = convert(&self.record.borrow().settings.policy);
        let stack = self.policy.borrow();
        stack.ceilings().filter_map(|ceiling| convert(&ceiling.policy)).chain(own).collect()
    }
}
