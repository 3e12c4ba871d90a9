//! Approvals: what an `ask` rule holds until someone answers, and proposals of a whole policy.
//!
//! One task owns each pending approval. An approval is stored before what it holds is let through, and
//! every other way out of `pending` counts as a denial.

mod case;
mod desk;
mod standing;

pub use case::{ask, take_up, withdraw_stored};
pub use desk::Desk;

use std::sync::Arc;

use blastwall_protocol::rest::{self, Answer, Approval, Decide, Lasts, Page, Subject};
use chrono::{TimeDelta, Utc};
use tokio::sync::oneshot;

use self::desk::Response;
use super::service::Found;
use super::{Caller, Error, Idempotency, Result, Scope, Service, check, view};
use crate::egress::Grounds;
use crate::limits;
use crate::store::{ApprovalFilter, ApprovalRecord, Paging};

const PROPOSAL_SECONDS: u64 = 24 * 3600;

impl Service {
    pub async fn list_approvals(
        &self,
        caller: &Caller,
        mut filter: ApprovalFilter,
        paging: Paging,
    ) -> Result<Page<Approval>> {
        caller.need_within(Scope::Approve).or_else(|_| caller.need_within(Scope::Read))?;
        filter.sandbox = filter.sandbox.or(caller.sandbox);
        let mut records =
            self.store.approvals(&caller.tenant, filter, view::one_more(paging)).await?;
        records.retain(|record| caller.sees(record.sandbox_id));
        Ok(view::page(records, paging, |record| record.id, |record| record.approval))
    }

    pub async fn inspect_approval(&self, caller: &Caller, id: &str) -> Result<Approval> {
        caller.need_within(Scope::Approve).or_else(|_| caller.need_within(Scope::Read))?;
        Ok(self.find_approval(caller, id).await?.approval)
    }

    pub async fn answer_approval(
        &self,
        caller: &Caller,
        id: &str,
        approve: bool,
        terms: Decide,
    ) -> Result<Approval> {
        caller.need_within(Scope::Approve)?;
        let answer = answer(&caller.key, terms)?;
        let record = self.find_approval(caller, id).await?;
        if let Found::Live(sandbox) = self.find(caller, &record.sandbox_id.to_string()).await? {
            caller.need_ceilings_in(&sandbox.record.borrow().settings.ceilings)?;
            if approve {
                standing::need(caller, &sandbox, &record.approval.subject).await?;
            }
            let (reply, outcome) = oneshot::channel();
            sandbox.desk.deliver(record.id, Response { approve, answer, reply: Some(reply) }).await;
            if let Ok(outcome) = outcome.await {
                return outcome;
            }
        }
        Err(Error::ApprovalClosed(self.find_approval(caller, id).await?.approval.state))
    }

    pub async fn propose_policy(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::ProposePolicy,
        once: Option<Idempotency>,
    ) -> Result<Approval> {
        caller.need(Scope::Use)?;
        let rest::ProposePolicy { policy, reason, expires_in_seconds } = request;
        let seconds = check::seconds("expires_in_seconds", expires_in_seconds)?;
        check_comment("reason", &reason)?;
        self.compile(&policy)?;
        let found = self.control(caller, id).await?;
        let reserved = self.reserve_here(caller, once, 1).await?;
        if let Some(first) = self.store.approval(&caller.tenant, reserved.ids[0]).await? {
            return Ok(first.approval);
        }
        self.authorise(caller, &policy, &found.settings().policy)?;
        let kept =
            policy.secrets.values().filter(|name| !caller.may_attach(name)).cloned().collect();
        let (sandbox, subject) = (found.live()?, Subject::Policy { policy: policy.into() });
        let grounds = Grounds { reason, ..Grounds::default() };
        let mut record = case::draft(
            &sandbox,
            reserved.ids[0],
            subject,
            grounds,
            seconds.unwrap_or(PROPOSAL_SECONDS),
        );
        record.kept_secrets = kept;
        self.detach(async move {
            let _reserved = reserved;
            case::propose(sandbox, record).await
        })
        .await
    }

    async fn find_approval(&self, caller: &Caller, id: &str) -> Result<ApprovalRecord> {
        let missing = || Error::ApprovalNotFound(check::excerpt(id));
        let id = id.parse().map_err(|_| missing())?;
        let record = self.store.approval(&caller.tenant, id).await?;
        record.filter(|record| caller.sees(record.sandbox_id)).ok_or_else(missing)
    }
}

fn answer(by: &str, terms: Decide) -> Result<Answer> {
    let seconds = check::seconds("period_seconds", terms.period_seconds)?;
    let lasts = terms.lasts.unwrap_or(if seconds.is_some() { Lasts::Period } else { Lasts::Once });
    check::require((lasts == Lasts::Period) == seconds.is_some(), || {
        "`period_seconds` goes with `lasts: period`, and with nothing else".into()
    })?;
    check_comment("comment", &terms.comment)?;
    let at = Utc::now();
    let until = seconds.map(|seconds| at + TimeDelta::seconds(seconds as i64));
    Ok(Answer { at, by: by.into(), lasts, until, comment: terms.comment })
}

fn check_comment(field: &str, text: &Option<String>) -> Result<()> {
    check::c_string(field, text.as_deref().unwrap_or_default().as_bytes(), limits::COMMENT_BYTES)
}
