//! From a decision to a permit or a denial, by way of the overseer when the rules ask.
//!
//! Whatever was held is judged again afterwards, so an approval never outranks a newer policy.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{BlockedReason, Outcome, Subject, Verdict};

use super::Grounds;
use super::Ruling;
use super::ledger::Ledger;
use super::policy::Decision;
use super::policy::Refusal;
use super::report::passed;
use super::session::Session;

pub struct Permit {
    pub verdict: Verdict,
    /// How long its approval lasts, if that is for a period.
    pub remaining: Option<Duration>,
}

pub struct Denial {
    pub refusal: Refusal,
    /// For the guest to read, where the reason alone says too little.
    pub why: Option<String>,
}

impl Denial {
    pub fn because(reason: BlockedReason, why: impl ToString) -> Denial {
        Denial { refusal: reason.into(), why: Some(why.to_string()) }
    }
}

impl Session {
    /// `enter` runs under the same lock as the `decide` that let it through, and is told whether that
    /// took an approval. `None` means that `left` completed during a hold, which withdraws the question.
    pub(super) async fn permit(
        &self,
        decide: impl Fn(&Ledger) -> Decision,
        enter: impl FnOnce(&mut Ledger, bool),
        subject: impl Fn() -> Subject,
        excerpt: impl Fn() -> Option<String>,
        left: impl Future<Output = ()>,
    ) -> Option<Result<Permit, Denial>> {
        let mut left = pin!(left);
        let mut question = None;
        let mut approval = None;
        loop {
            let changed = self.changed.notified();
            if let Err(denial) = self.check_suspension() {
                return Some(Err(denial));
            }
            let rule = {
                let mut ledger = self.ledger.lock();
                let through = match (decide(&ledger), approval) {
                    (Decision::Deny(refusal), _) => {
                        return Some(Err(Denial { refusal, why: None }));
                    }
                    (Decision::Allow(rule), _) => Ok((Outcome::Allowed, rule, None)),
                    (Decision::Observe, _) => Ok((Outcome::Observed, None, None)),
                    (Decision::Ask(rule), Some(period)) => Ok((Outcome::Approved, rule, period)),
                    (Decision::Ask(rule), None) => Err(rule),
                };
                match through {
                    Ok((outcome, rule, remaining)) => {
                        enter(&mut ledger, outcome == Outcome::Approved);
                        return Some(Ok(Permit { verdict: passed(outcome, rule), remaining }));
                    }
                    Err(rule) => rule,
                }
            };
            let ask = || {
                let rule = rule.as_deref().map(str::to_owned);
                self.overseer.ask(subject(), Grounds { rule, reason: None, excerpt: excerpt() })
            };
            tokio::select! {
                biased;
                () = &mut left => return None,
                () = changed => {}
                ruling = question.get_or_insert_with(ask) => match ruling {
                    Ruling::Approved { remaining } => approval = Some(remaining),
                    Ruling::Denied { why } => return Some(Err(not_approved(rule, why))),
                },
            }
        }
    }
}

fn not_approved(rule: Option<Arc<str>>, why: String) -> Denial {
    Denial { refusal: Refusal { reason: BlockedReason::NotApproved, rule }, why: Some(why) }
}
