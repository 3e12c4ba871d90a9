//! Lets a submitted command through, holds it, or refuses it.

use std::collections::BTreeMap;
use std::sync::Arc;

use blastwall_protocol::rest::{self, Action, EventKind, Explanation, Outcome, Subject};

use tokio::sync::Semaphore;

use crate::commands::{Rules, Submitted};
use crate::egress::{Grounds, Ruling};
use crate::id::Id;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::tenants::Tenant;
use crate::sandbox::{Error, Result, approval};

/// A hostile line can keep a thread busy for a second or two.
static JUDGES: Semaphore = Semaphore::const_new(4);

/// A command that may run. Only `Sandbox::clear` makes one.
pub struct Cleared {
    outcome: Outcome,
    rule: Option<String>,
}

impl Cleared {
    pub fn event(self, process: Id, request: &rest::Exec, user: &str) -> EventKind {
        event(Some(process), request, Some(user.into()), self.outcome, self.rule)
    }
}

impl Sandbox {
    /// Dropping the future withdraws the question, if one was asked.
    pub async fn clear(self: &Arc<Self>, request: &rest::Exec) -> Result<Cleared> {
        let mut policy = self.policy.subscribe();
        let (mut question, mut approved) = (None, false);
        // Judged again after an approval, and after each change of policy while it is held.
        let (refusal, rule) = loop {
            let rules = policy.borrow_and_update().commands();
            let judged =
                judge(&self.account, rules, &request.command, &request.argv, &request.env).await?;
            let rule = judged.rule.clone();
            match judged.action {
                Action::Allow => return Ok(Cleared { outcome: Outcome::Allowed, rule }),
                Action::Ask if approved => return Ok(Cleared { outcome: Outcome::Approved, rule }),
                Action::Deny => break (Error::CommandDenied(judged.why), rule),
                Action::Ask => {}
            }
            tokio::select! {
                _ = policy.changed() => {}
                ruling = question.get_or_insert_with(|| Box::pin(self.hold(request, judged))) => {
                    match ruling? {
                        Ruling::Approved { .. } => approved = true,
                        Ruling::Denied { why } => break (Error::CommandNotApproved(why), rule),
                    }
                }
            }
        };
        self.journal.record(event(None, request, request.user.clone(), Outcome::Blocked, rule));
        Err(refusal)
    }

    async fn hold(self: &Arc<Self>, request: &rest::Exec, judged: Explanation) -> Result<Ruling> {
        let rest::Exec { command, argv, env, cwd, user, stdin, filesystem, .. } = request.clone();
        let (interactive, filesystem) =
            (request.open_stdin || request.pty.is_some(), filesystem.map(Box::new));
        let subject =
            Subject::Command { command, argv, env, cwd, user, stdin, interactive, filesystem };
        let grounds = Grounds { rule: judged.rule, reason: Some(judged.why), excerpt: None };
        let ruling = approval::ask(self, subject, grounds).await;
        if self.service.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        if self.record.borrow().ended.is_some() {
            return Err(self.gone());
        }
        Ok(ruling)
    }
}

/// Takes `command`, or else `argv`. The strictest of the layers stands. All but the first are
/// ceilings.
pub async fn judge(
    tenant: &Tenant,
    layers: Vec<Arc<Rules>>,
    command: &Option<String>,
    argv: &Option<Vec<String>>,
    env: &BTreeMap<String, String>,
) -> Result<Explanation> {
    let mut layers = layers.into_iter();
    let mut strictest =
        judge_one(tenant, layers.next().unwrap_or_default(), command, argv, env).await?;
    for ceiling in layers {
        let judged = judge_one(tenant, ceiling, command, argv, env).await?;
        if judged.action > Action::Allow && judged.action >= strictest.action {
            let why = format!("{} That is the tenant's or the key's policy.", judged.why);
            strictest = Explanation { why, ..judged };
        }
    }
    Ok(strictest)
}

async fn judge_one(
    tenant: &Tenant,
    rules: Arc<Rules>,
    command: &Option<String>,
    argv: &Option<Vec<String>>,
    env: &BTreeMap<String, String>,
) -> Result<Explanation> {
    if rules.is_open() {
        return Ok(rules.judge(Submitted::Argv(&[]), env));
    }
    let (command, argv, env) = (command.clone(), argv.clone().unwrap_or_default(), env.clone());
    let own_turn = tenant.judges.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
    let turn = JUDGES.acquire().await.map_err(anyhow::Error::from)?;
    let judged = tokio::task::spawn_blocking(move || {
        let _turns = (own_turn, turn);
        rules.judge(command.as_deref().map_or(Submitted::Argv(&argv), Submitted::Line), &env)
    });
    Ok(judged.await.map_err(anyhow::Error::from)?)
}

fn event(
    process: Option<Id>,
    request: &rest::Exec,
    user: Option<String>,
    outcome: Outcome,
    rule: Option<String>,
) -> EventKind {
    let (command, argv) = (request.command.clone(), request.argv.clone());
    EventKind::Command { process_id: process.map(String::from), command, argv, user, outcome, rule }
}
