//! Says what a policy would decide and why, and what in it deserves a second look.

use blastwall_protocol::rest::{
    Act, Action, CheckPolicy, Explanation, Policy, PolicyCheck, PolicyWarning,
};

use super::{Stack, gate};
use crate::commands;
use crate::egress::inspect::graphql;
use crate::egress::policy::{self, Judge, explain};
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Caller, Error, Result, Scope, Service, check};

/// Where commands start in the `base` template, and their `PATH` there.
const HOME: &str = "/home/user";
const PATH: &str =
    "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Service {
    pub async fn check_policy(
        &self,
        caller: &Caller,
        mut asked: CheckPolicy,
    ) -> Result<PolicyCheck> {
        caller.need_within(Scope::Read)?;
        let given = self.chosen_policy(caller, asked.policy.take(), asked.policy_name.as_deref());
        let (policy, ceilings, path) = match (given.await?, &asked.sandbox_id) {
            (Some(policy), None) => (policy, caller.ceilings.to_vec(), None),
            (None, Some(id)) => {
                let settings = self.record_of(caller, id).await?.settings;
                (settings.policy, settings.ceilings, settings.env.get("PATH").cloned())
            }
            _ => {
                return Err(Error::Invalid(
                    "give one of `policy`, `policy_name` and `sandbox_id`".into(),
                ));
            }
        };
        let tenant = self.tenants.get(&caller.tenant)?;
        let compiled = self.stack(&tenant, &ceilings, self.compile(&policy)?);
        let mut warnings = policy::warnings(&policy.egress, self.egress.sets());
        warnings.extend(commands::warnings(&policy, path.as_deref().unwrap_or(PATH), HOME));
        if caller.sandbox.is_none() {
            warnings.extend(self.secret_warnings(caller, &policy, &compiled));
        }
        Ok(PolicyCheck { decision: self.decide(&tenant, &compiled, &asked).await?, warnings })
    }

    async fn decide(
        &self,
        tenant: &Tenant,
        compiled: &Stack,
        asked: &CheckPolicy,
    ) -> Result<Option<Explanation>> {
        let CheckPolicy { host, url, method, graphql, git_push, command, argv, env, .. } = asked;
        let subjects = [host.is_some(), url.is_some(), command.is_some(), argv.is_some()];
        check::require(subjects.iter().filter(|given| **given).count() <= 1, || {
            "give at most one of `host`, `url`, `command` and `argv`".into()
        })?;
        check::require(url.is_some() || [method, graphql, git_push] == [&None; 3], || {
            "`method`, `graphql` and `git_push` need `url`".into()
        })?;
        if command.is_some() || argv.is_some() {
            check::arguments("command", command.iter().chain(argv.iter().flatten()))?;
            check::env(env)?;
            return gate::judge(tenant, compiled.commands(), command, argv, env).await.map(Some);
        }
        let layers = compiled.layers();
        let judge = Judge { operator: self.egress.operator(), layers: &layers };
        let explained = match (host, url) {
            (Some(host), _) => explain::host(judge, host).map_err(|why| format!("`host`: {why}")),
            (_, Some(url)) => explain::url(judge, url, method.as_deref(), &acts(asked)?)
                .map_err(|why| format!("`url`: {why}")),
            (None, None) => return Ok(None),
        };
        explained.map(Some).map_err(Error::Invalid)
    }

    fn secret_warnings(
        &self,
        caller: &Caller,
        policy: &Policy,
        compiled: &Stack,
    ) -> Vec<PolicyWarning> {
        let layers = compiled.layers();
        let judge = Judge { operator: self.egress.operator(), layers: &layers };
        let denied = |host: &String| {
            explain::host(judge, host).is_ok_and(|explained| explained.action == Action::Deny)
        };
        let warning = |(variable, name): (&String, &String)| {
            let message = match self.secrets.get(&caller.tenant, name) {
                None => "No secret is stored under this name.".into(),
                Some(secret) if secret.hosts.iter().all(denied) => format!(
                    "The secret goes only to {}, which this policy does not allow.",
                    check::excerpt(&secret.hosts.join(", "))
                ),
                Some(_) => return None,
            };
            Some(PolicyWarning { field: format!("secrets.{variable}"), message })
        };
        policy.secrets.iter().filter_map(warning).collect()
    }
}

fn acts(asked: &CheckPolicy) -> Result<Vec<Act>> {
    match (&asked.graphql, &asked.git_push) {
        (Some(_), Some(_)) => Err(Error::Invalid("give either `graphql` or `git_push`".into())),
        (Some(document), None) => graphql::acts_of_document(document)
            .map_err(|why| Error::Invalid(format!("`graphql`: {why}"))),
        (None, Some(name)) => {
            let prefix = if name.starts_with("refs/") { "" } else { "refs/heads/" };
            Ok(vec![Act::GitPush { reference: format!("{prefix}{name}"), delete: false }])
        }
        (None, None) => Ok(Vec::new()),
    }
}
