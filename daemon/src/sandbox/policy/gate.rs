//! Lets a submitted command through, holds it, or refuses it.

use std::collections::BTreeMap;
use std::sync::Arc;

use blastwall_protocol::rest::{self, Action, EventKind, Explanation, Outcome, Subject};

use crate::commands::{Rules, Submitted};
use crate::egress::Ruling;
use crate::id::Id;
use crate::limits;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::{Error, Result, approval};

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
        let judged = self.judge(request).await?;
        let mut rule = judged.rule.clone();
        let refusal = match judged.action {
            Action::Allow => return Ok(Cleared { outcome: Outcome::Allowed, rule }),
            Action::Deny => Error::CommandDenied(judged.why),
            Action::Ask => match self.hold(request, judged).await? {
                Ruling::Denied { why } => Error::CommandNotApproved(why),
                // The policy may have changed while the command was held.
                Ruling::Approved { .. } => match self.judge(request).await? {
                    now if now.action == Action::Deny => {
                        rule = now.rule;
                        Error::CommandDenied(now.why)
                    }
                    _ => return Ok(Cleared { outcome: Outcome::Approved, rule }),
                },
            },
        };
        self.journal.record(event(None, request, request.user.clone(), Outcome::Blocked, rule));
        Err(refusal)
    }

    async fn judge(&self, request: &rest::Exec) -> Result<Explanation> {
        let rules = self.policy.lock().commands.clone();
        judge(rules, &request.command, &request.argv, &request.env).await
    }

    async fn hold(self: &Arc<Self>, request: &rest::Exec, judged: Explanation) -> Result<Ruling> {
        let rest::Exec { command, argv, env, cwd, user, stdin, .. } = request.clone();
        let subject = Subject::Command { command, argv, env, cwd, user, stdin };
        let most = limits::HELD_COMMAND_BYTES;
        if serde_json::to_vec(&subject).map_err(anyhow::Error::from)?.len() > most {
            let why = format!("with its variables and input it has more than {most} bytes");
            return Ok(Ruling::Denied { why });
        }
        let ruling = approval::ask(self, subject, judged.rule, Some(judged.why)).await;
        if self.service.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        if self.record.borrow().ended.is_some() {
            return Err(self.gone());
        }
        Ok(ruling)
    }
}

/// Takes `command`, or else `argv`.
pub(super) async fn judge(
    rules: Arc<Rules>,
    command: &Option<String>,
    argv: &Option<Vec<String>>,
    env: &BTreeMap<String, String>,
) -> Result<Explanation> {
    if rules.is_open() {
        return Ok(rules.judge(Submitted::Argv(&[]), env));
    }
    let (command, argv, env) = (command.clone(), argv.clone().unwrap_or_default(), env.clone());
    let judged = tokio::task::spawn_blocking(move || {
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
