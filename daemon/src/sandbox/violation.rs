//! Answers a violation as the strictest of the sandbox's policies says. Its event comes first, then its reaction.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use blastwall_protocol::rest::{
    EndReason, EventKind, Reaction, Violation, ViolationKind, ViolationPolicy,
};

use super::Error;
use super::handle::{Job, Sandbox};
use super::owner::Owner;
use crate::journal::Journal;
use crate::machine::Halt;
use crate::metrics::{METRICS, label};

fn reaction(policy: &ViolationPolicy, kind: ViolationKind) -> Reaction {
    let named = match kind {
        ViolationKind::DeniedBurst => policy.denied_burst,
        ViolationKind::RandomNames => policy.random_names,
        ViolationKind::MisplacedSecret => policy.misplaced_secret,
        ViolationKind::AgentProtocol => policy.agent_protocol,
        ViolationKind::VmmSeccomp => Some(Reaction::End),
        ViolationKind::Unknown => None,
    };
    named.unwrap_or(policy.default)
}

impl Sandbox {
    pub(super) fn answer_violations(self: &Arc<Self>) {
        let sandbox = Arc::downgrade(self);
        self.journal.on_violation(move |kind, detail| {
            if let Some(sandbox) = sandbox.upgrade() {
                sandbox.violated(kind, detail);
            }
        });
    }

    fn reaction_to(&self, kind: ViolationKind) -> Reaction {
        let own = reaction(&self.record.borrow().settings.policy.violations, kind);
        let stack = self.policy.borrow();
        stack
            .ceilings()
            .map(|ceiling| reaction(&ceiling.policy.violations, kind))
            .fold(own, Ord::max)
    }

    fn violated(&self, kind: ViolationKind, detail: String) {
        let reaction = self.reaction_to(kind);
        self.report(Violation { kind, detail: detail.clone(), reaction });
        let job: Job = match reaction {
            Reaction::Record => return,
            Reaction::Pause => Box::new(move |owner| Box::pin(owner.detain(kind))),
            Reaction::End => Box::new(move |owner| Box::pin(owner.end_for_violation(kind, detail))),
        };
        // The owner may be in the middle of a pause or a snapshot, which a guest can draw out.
        self.condemned.store(true, Ordering::SeqCst);
        self.egress.suspend(true);
        // Queued at once where it can be, so that it comes before the client's next request.
        if let Err(refused) = self.mailbox.try_send(job) {
            let mailbox = self.mailbox.clone();
            tokio::spawn(async move { mailbox.send(refused.into_inner()).await.ok() });
        }
    }

    fn report(&self, violation: Violation) {
        let (kind, reaction) = (label(violation.kind), label(violation.reaction));
        tracing::warn!(sandbox = %self.id, kind, reaction, "violation");
        METRICS.violations.with_label_values(&[&kind, &reaction]).inc();
        self.journal.record(EventKind::Violation(violation));
    }
}

impl Owner {
    /// Pauses the sandbox until it is explicitly resumed. A guest may be able to make a
    /// pause fail, so one that cannot be paused is ended.
    pub async fn detain(&mut self, kind: ViolationKind) {
        self.sandbox.record.send_modify(|record| record.paused_for = Some(kind));
        let Some(running) = &mut self.running else {
            return self.announce(self.record().state).await;
        };
        // The guest runs on until it has synced, and can draw that out.
        running.machine.remove_gate();
        if let Err(error) = self.pause().await {
            self.end_for_violation(kind, format!("it could not be paused: {error}")).await;
        }
    }

    async fn end_for_violation(&mut self, kind: ViolationKind, detail: String) {
        self.end_for(EndReason::PolicyViolation, Some(format!("{}: {detail}", label(kind)))).await;
    }

    /// Ends a sandbox whose machine has stopped, or can no longer be spoken to.
    pub async fn halted(&mut self, mut halt: Halt) {
        if let Ok(machine) = self.machine() {
            halt = machine.assign_blame(halt).await;
        }
        if let Some(kind) = halt.violation {
            if self.sandbox.journal.begins_episode(kind) {
                let detail = halt.detail.clone();
                self.sandbox.report(Violation { kind, detail, reaction: Reaction::End });
            }
            if self.sandbox.reaction_to(kind) != Reaction::Record {
                return self.end_for_violation(kind, halt.detail).await;
            }
        }
        self.end_for(halt.reason, Some(halt.detail)).await;
    }
}

/// Reports that the guest has answered `request` with something that the protocol does not allow.
pub fn misspoke(journal: &Journal, request: &str) {
    let detail = format!("the guest's answer to {request} broke the agent's protocol");
    journal.suspect(ViolationKind::AgentProtocol, detail);
}

/// For `inspect_err`: as `misspoke`, if the error says so.
pub fn check(journal: &Journal, request: &str) -> impl Fn(&Error) {
    move |error| {
        if matches!(error, Error::GuestMisbehaved) {
            misspoke(journal, request);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_reaction_beats_the_default_and_seccomp_always_ends() {
        let policy = ViolationPolicy {
            default: Reaction::Pause,
            denied_burst: Some(Reaction::Record),
            misplaced_secret: Some(Reaction::End),
            ..Default::default()
        };
        for (kind, expected) in [
            (ViolationKind::DeniedBurst, Reaction::Record),
            (ViolationKind::MisplacedSecret, Reaction::End),
            (ViolationKind::RandomNames, Reaction::Pause),
            (ViolationKind::AgentProtocol, Reaction::Pause),
            (ViolationKind::VmmSeccomp, Reaction::End),
        ] {
            assert_eq!(reaction(&policy, kind), expected, "{kind:?}");
        }
    }
}
