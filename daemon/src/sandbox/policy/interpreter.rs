//! Keeps the code interpreter from being a way round a sandbox's rules.
//!
//! Its kernels were started before the sandbox had any, and run whatever they are sent. So no
//! layer may have filesystem rules, and every layer must allow Python outright.

use std::collections::BTreeMap;

use blastwall_protocol::rest::{Action, FilesystemPolicy, Policy};

use super::{Stack, judge};
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Error, Result};
use crate::snapshot::TemplateInfo;

/// `own` is the policy that the stack's own layer was compiled from.
pub async fn check_interpreter(
    template: &TemplateInfo,
    tenant: &Tenant,
    stack: &Stack,
    own: &Policy,
) -> Result<()> {
    let has_rules = |policy: &Policy| policy.filesystem != FilesystemPolicy::default();
    let problem = |whose: &str| {
        format!(
            "the code interpreter of `{}` would run code outside the filesystem rules of {whose} \
             policy; run Python as a command in another template instead",
            template.name
        )
    };
    if stack.ceilings().any(|ceiling| has_rules(&ceiling.policy)) {
        return Err(Error::OutsideCeiling(problem("the tenant's or the key's")));
    }
    if has_rules(own) {
        return Err(Error::Invalid(problem("the sandbox's")));
    }
    let python = Some(["python3", "-m", "ipykernel"].map(String::from).into());
    let judged = judge(tenant, stack.commands(), &None, &python, &BTreeMap::new()).await?;
    if judged.action != Action::Allow {
        let need = "The code interpreter needs `python3 -m ipykernel` to be allowed outright.";
        return Err(Error::CommandDenied(format!("{need} {}", judged.why)));
    }
    Ok(())
}
