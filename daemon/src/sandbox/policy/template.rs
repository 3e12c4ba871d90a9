//! Holds a template's own commands to the ceilings of whoever asks for its build.
//!
//! They run in a machine that has no owner yet: nobody can be asked, and no filesystem rule binds
//! them. So every ceiling must allow them outright, and have no filesystem rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use blastwall_protocol::rest::{Action, CommandLine, FilesystemPolicy};

use super::judge;
use crate::sandbox::{Caller, Error, Result, Service};
use crate::snapshot::Commands;

impl Service {
    pub async fn clear_template_commands(
        &self,
        caller: &Caller,
        commands: &Commands,
    ) -> Result<()> {
        let tenant = self.tenants.get(&caller.tenant)?;
        let probe = commands.ready.as_ref().and_then(|ready| ready.command.as_ref());
        for (field, line) in [
            ("start", commands.start.as_ref()),
            ("ready.command", probe),
            ("after_clone", commands.after_clone.as_ref()),
        ] {
            let (command, argv) = match line.cloned() {
                None => continue,
                Some(CommandLine::Shell(line)) => (Some(line), None),
                Some(CommandLine::Argv(argv)) => (None, Some(argv)),
            };
            let mut layers = vec![Arc::default()];
            let mut ceilings = Vec::from_iter(tenant.terms().ceiling.clone());
            for policy in caller.ceilings.iter() {
                ceilings.push(self.stored_ceiling("a key", policy));
            }
            for ceiling in ceilings {
                if ceiling.policy.filesystem != FilesystemPolicy::default() {
                    return Err(Error::OutsideCeiling(format!(
                        "`{field}` would run outside the filesystem rules of the tenant's or the \
                         key's policy; start it in the sandbox instead"
                    )));
                }
                layers.push(ceiling.compiled.commands.clone());
            }
            let judged = judge(&tenant, layers, &command, &argv, &BTreeMap::new()).await?;
            if judged.action != Action::Allow {
                let problem = format!("`{field}` is not allowed outright. {}", judged.why);
                return Err(Error::OutsideCeiling(problem));
            }
        }
        Ok(())
    }
}
