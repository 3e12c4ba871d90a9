//! The task that owns one pending approval.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{Approval, ApprovalState, EventKind, Lasts, Policy, Subject};
use chrono::{TimeDelta, Utc};
use futures::FutureExt;

use super::desk::{self, Folder, Intake, Response};
use crate::egress::{Grounds, Ruling};
use crate::id::Id;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::{Error, Result, Service, check, deadline};
use crate::store::{ApprovalRecord, RECORD_VERSION};

const SAVE_PAUSE: Duration = Duration::from_secs(30);
const SAVE_ATTEMPTS: u32 = 2880;

struct Case {
    sandbox: Arc<Sandbox>,
    record: ApprovalRecord,
    folder: Folder,
}

/// Holds until there is a ruling. Dropping the future withdraws the question.
pub async fn ask(sandbox: &Arc<Sandbox>, subject: Subject, grounds: Grounds) -> Ruling {
    let id = Id::generate();
    let mut waiting = match sandbox.desk.take_in(id, &subject) {
        Intake::Ruled(ruling) => return ruling,
        Intake::Full(why) => return Ruling::Denied { why },
        Intake::Joined(waiting) => waiting,
        Intake::Opened(waiting, folder) => {
            let seconds = sandbox.service.current().approvals.timeout_seconds;
            let record = draft(sandbox, id, subject, grounds, seconds);
            let case = Case { sandbox: sandbox.clone(), record, folder };
            tokio::spawn(async {
                if case.open().await.is_ok() {
                    case.run().await;
                }
            });
            waiting
        }
    };
    // A pause for idleness would cut what is held.
    let _awake = sandbox.activity.hold();
    let ruling = waiting.wait_for(Option::is_some).await.ok().and_then(|ruling| ruling.clone());
    ruling.unwrap_or_else(|| Ruling::Denied { why: "the question could not be recorded".into() })
}

pub async fn propose(sandbox: Arc<Sandbox>, record: ApprovalRecord) -> Result<Approval> {
    let folder = match sandbox.desk.take_in(record.id, &record.approval.subject) {
        Intake::Opened(_, folder) => folder,
        Intake::Full(why) => return Err(Error::ProposalRefused(why)),
        Intake::Ruled(_) | Intake::Joined(_) => return Err(Error::Interrupted),
    };
    let (approval, case) = (record.approval.clone(), Case { sandbox, record, folder });
    case.open().await?;
    tokio::spawn(case.run());
    Ok(approval)
}

/// After a restart, lasting answers hold again and proposals go on waiting. All else that was
/// pending held a connection to the last daemon.
pub async fn take_up(sandbox: &Arc<Sandbox>, records: Vec<ApprovalRecord>) {
    for record in records {
        let Approval { subject, state, answer, .. } = &record.approval;
        if let Some(answer) = answer {
            let approved = *state == ApprovalState::Approved;
            if !approved || answer.at > sandbox.account.terms().record.policy_since {
                sandbox.desk.remember(subject, approved, answer);
            }
        } else if matches!(subject, Subject::Policy { .. })
            && let Intake::Opened(_, folder) = sandbox.desk.take_in(record.id, subject)
        {
            tokio::spawn(Case { sandbox: sandbox.clone(), record, folder }.run());
        } else {
            report(sandbox, withdraw_stored(&sandbox.service, record).await);
        }
    }
}

pub async fn withdraw_stored(service: &Service, mut record: ApprovalRecord) -> Approval {
    record.approval.state = ApprovalState::Withdrawn;
    save(service, &record).await.ok();
    record.approval
}

pub fn draft(
    sandbox: &Sandbox,
    id: Id,
    subject: Subject,
    grounds: Grounds,
    seconds: u64,
) -> ApprovalRecord {
    let Grounds { rule, reason, excerpt } = grounds;
    let created_at = Utc::now();
    let approval = Approval {
        id: id.into(),
        sandbox_id: sandbox.id.into(),
        state: ApprovalState::Pending,
        subject,
        rule,
        reason,
        excerpt,
        created_at,
        expires_at: created_at + TimeDelta::seconds(seconds as i64),
        answer: None,
    };
    let (version, tenant) = (RECORD_VERSION, sandbox.tenant.clone());
    ApprovalRecord {
        version,
        id,
        tenant,
        sandbox_id: sandbox.id,
        approval,
        kept_secrets: Vec::new(),
    }
}

async fn save(service: &Service, record: &ApprovalRecord) -> Result<()> {
    let saved = service.store.save_approval(record).await.inspect_err(|error| {
        tracing::warn!(sandbox = %record.sandbox_id, "cannot record an approval: {error:#}");
    });
    Ok(saved?)
}

/// No event holds a query or a body.
fn report(sandbox: &Sandbox, approval: Approval) {
    let approval = Approval { excerpt: None, ..approval }.into();
    sandbox.journal.record(EventKind::Approval { approval });
}

impl Case {
    async fn open(&self) -> Result<()> {
        save(&self.sandbox.service, &self.record).await?;
        report(&self.sandbox, self.record.approval.clone());
        Ok(())
    }

    async fn run(mut self) {
        let (sandbox, approval) = (self.sandbox.clone(), self.record.approval.clone());
        let is_proposal = matches!(approval.subject, Subject::Policy { .. });
        let mut webhook = pin!(consult(&sandbox.service, &approval).fuse());
        let mut watched = sandbox.record.subscribe();
        let (state, why) = loop {
            let ended = watched.wait_for(|record| record.ended.is_some()).map(drop);
            let mut response = tokio::select! {
                biased;
                () = ended => break (ApprovalState::Withdrawn, "the sandbox has ended"),
                // Its new node takes up the record.
                () = sandbox.left.cancelled() => {
                    let why = "the sandbox has moved to another node".into();
                    return drop(self.folder.ruling.send_replace(Some(Ruling::Denied { why })));
                }
                () = deadline::reached(Some(approval.expires_at)) => {
                    break (ApprovalState::Expired, "nobody approved it in time");
                }
                () = sandbox.service.closing.cancelled() => match is_proposal {
                    true => return,
                    false => break (ApprovalState::Withdrawn, "the daemon is shutting down"),
                },
                () = self.folder.ruling.closed(), if !is_proposal => {
                    match sandbox.desk.close_if_abandoned(self.record.id) {
                        true => break (ApprovalState::Withdrawn, "it was withdrawn"),
                        false => continue,
                    }
                }
                Some(response) = self.folder.responses.recv() => response,
                Some(response) = &mut webhook => response,
            };
            let reply = response.reply.take();
            let outcome = self.settle(response).await;
            let settled = outcome.is_ok();
            if let Some(reply) = reply {
                reply.send(outcome).ok();
            }
            if settled {
                return;
            }
        };
        self.record.approval.state = state;
        let mut saved = save(&sandbox.service, &self.record).await.is_ok();
        self.finish(Ruling::Denied { why: why.into() });
        // Until the disk has room, lists would show it as pending.
        for _ in 0..SAVE_ATTEMPTS {
            if !saved {
                tokio::time::sleep(SAVE_PAUSE).await;
                saved = save(&sandbox.service, &self.record).await.is_ok();
            }
        }
    }

    /// On failure it stays pending.
    async fn settle(&mut self, Response { approve, mut answer, .. }: Response) -> Result<Approval> {
        let (sandbox, mut record) = (self.sandbox.clone(), self.record.clone());
        let proposed = match &record.approval.subject {
            Subject::Policy { policy } => Some((**policy).clone()),
            _ => None,
        };
        if proposed.is_some() || !sandbox.desk.can_remember() {
            (answer.lasts, answer.until) = (Lasts::Once, None);
        }
        record.approval.state =
            if approve { ApprovalState::Approved } else { ApprovalState::Denied };
        record.approval.answer = Some(answer.clone());
        save(&sandbox.service, &record).await?;
        if let Some(policy) = proposed.filter(|_| approve)
            && let Err(error) = self.install(policy).await
        {
            save(&sandbox.service, &self.record).await.ok();
            return Err(error);
        }
        self.record = record;
        if answer.lasts != Lasts::Once {
            sandbox.desk.remember(&self.record.approval.subject, approve, &answer);
        }
        self.finish(desk::ruling(approve, &answer));
        Ok(self.record.approval.clone())
    }

    async fn install(&self, policy: Policy) -> Result<()> {
        let compiled = self.sandbox.service.compile(&policy)?;
        let kept = self.record.kept_secrets.clone();
        let installed = self.sandbox.ask(move |owner| {
            Box::pin(async move {
                let attached = owner.record().settings.policy.secrets;
                for name in kept {
                    check::require(attached.values().any(|other| *other == name), || {
                        format!("the secret `{name}` was detached after this was proposed")
                    })?;
                }
                owner.replace_policy(policy, compiled).await
            })
        });
        installed.await
    }

    fn finish(&self, ruling: Ruling) {
        self.sandbox.desk.close(self.record.id);
        report(&self.sandbox, self.record.approval.clone());
        self.folder.ruling.send_replace(Some(ruling));
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        self.sandbox.desk.close(self.record.id);
    }
}

/// Announces the approval to the webhook, and gives its decision if it makes one.
async fn consult(service: &Service, approval: &Approval) -> Option<Response> {
    let (approve, terms) = service.webhook.as_ref()?.announce(approval).await?;
    let answer = super::answer("webhook", terms).inspect_err(|error| {
        tracing::warn!(approval = approval.id, "the webhook's answer is not used: {error}");
    });
    Some(Response { approve, answer: answer.ok()?, reply: None })
}
