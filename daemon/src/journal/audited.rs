//! What the audit log and the meter learn of a sandbox's events: never a command's text or a URL.

use blastwall_protocol::rest::{EventKind, Outcome, Subject};
use serde_json::json;

use super::Journal;
use crate::audit::Draft;
use crate::metrics::label;
use crate::store::Used;

impl Journal {
    pub(super) fn audit(&self, event: &EventKind) {
        let Some(audit) = self.journals.audit.get() else { return };
        let entry = |kind: &str, detail| Draft {
            sandbox: Some(self.sandbox.into()),
            ..Draft::new(&self.tenant, kind, detail)
        };
        let draft = match event {
            EventKind::Created { template, snapshot_id } => {
                audit.count(&self.tenant, Used { sandboxes_started: 1, ..Used::default() });
                entry("sandbox.created", json!({"template": template, "snapshot_id": snapshot_id}))
            }
            EventKind::Paused { reason } => entry("sandbox.paused", json!({"reason": reason})),
            EventKind::Resumed => entry("sandbox.resumed", json!({})),
            EventKind::RolledBack { snapshot_id } => {
                entry("sandbox.rolled_back", json!({"snapshot_id": snapshot_id}))
            }
            EventKind::PolicyChanged { digest } => {
                entry("sandbox.policy_changed", json!({"digest": digest}))
            }
            EventKind::Ended { ended } => {
                let detail = json!({"reason": ended.reason, "cause": ended.cause, "at": ended.at});
                entry("sandbox.ended", detail)
            }
            EventKind::Command { process_id, outcome, .. } if *outcome != Outcome::Blocked => {
                let started = entry("command.started", json!({"outcome": outcome}));
                Draft { object: process_id.clone(), ..started }
            }
            EventKind::Approval { approval } => {
                let subject = match approval.subject {
                    Subject::Connection { .. } => "connection",
                    Subject::Request(_) => "request",
                    Subject::Command { .. } => "command",
                    Subject::Policy { .. } => "policy",
                    Subject::Unknown => "unknown",
                };
                let answer = approval.answer.as_ref();
                let detail = json!({"subject": subject, "lasts": answer.map(|it| it.lasts)});
                Draft {
                    object: Some(approval.id.clone()),
                    key: answer.map(|answer| answer.by.clone()),
                    ..entry(&format!("approval.{}", label(approval.state)), detail)
                }
            }
            EventKind::Violation(violation) => {
                let kind = format!("violation.{}", label(violation.kind));
                entry(&kind, json!({"reaction": violation.reaction}))
            }
            &EventKind::ConnectionClosed { sent_bytes, received_bytes, .. } => {
                let (sent_bytes, received_bytes) = (sent_bytes as i64, received_bytes as i64);
                let used = Used { sent_bytes, received_bytes, ..Used::default() };
                return audit.count(&self.tenant, used);
            }
            _ => return,
        };
        audit.record(draft);
    }
}
