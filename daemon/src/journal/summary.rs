//! Sums events up. It sees every one, also those that are then dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use blastwall_protocol::rest::{
    Approval, ApprovalState, CommandSummary, EventKind, ExitReason, Omitted, Outcome,
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::hosts::{self, Passed};
use super::lines::{Key, Line, Lines, List};
use super::meter::Meter;

/// Several times what a sandbox can run, for commands that are recorded and then fail to be stored.
const MOST_RUNNING: usize = 4 * crate::limits::RUNNING_PROCESSES;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub image_digest: Option<String>,
    pub policy_changes: u64,
    pub meter: Meter,
    pub omitted: Omitted,
    /// The processes that have a `Command` and no `CommandExited`.
    pub running: BTreeMap<String, DateTime<Utc>>,
}

#[derive(Default)]
pub struct Summary {
    pub totals: Totals,
    pub lines: Lines,
    passed: Passed,
    open_connections: usize,
    pending_approvals: BTreeSet<String>,
}

impl Summary {
    pub fn restore(&mut self, number: u32, line: Line) {
        self.passed.learn(&line);
        self.lines.restore(number, Arc::new(line));
    }

    /// Whether every connection and approval that has begun has been reported to end.
    pub fn is_settled(&self) -> bool {
        self.open_connections == 0 && self.pending_approvals.is_empty()
    }

    /// False for the start or the exit of a process that is known already.
    pub fn is_news(&self, kind: &EventKind) -> bool {
        let runs = |id| self.totals.running.contains_key(id);
        match kind {
            EventKind::Command { process_id: Some(id), .. } => !runs(id),
            EventKind::CommandExited { process_id, .. } => runs(process_id),
            _ => true,
        }
    }

    /// Takes the event before it is cut, since a rule for half a path would allow nothing.
    pub fn note_passage(&mut self, kind: &EventKind) {
        match kind {
            EventKind::Connection { host, port, verdict, .. }
                if verdict.outcome != Outcome::Blocked =>
            {
                self.open_connections += 1;
                self.passed.connection(&mut self.lines, host, *port);
            }
            EventKind::Request { request, verdict } if verdict.outcome != Outcome::Blocked => {
                self.passed.request(&mut self.lines, request);
            }
            _ => {}
        }
    }

    pub fn take(&mut self, at: DateTime<Utc>, kind: &EventKind) {
        match kind {
            EventKind::PolicyChanged { .. } => self.totals.policy_changes += 1,
            EventKind::Command { process_id, command, argv, outcome, .. } => {
                self.command(CommandSummary {
                    process_id: process_id.clone(),
                    command: command.clone(),
                    argv: argv.clone(),
                    at,
                    outcome: *outcome,
                    reason: None,
                    exit_code: None,
                    signal: None,
                    duration_ms: None,
                });
            }
            EventKind::CommandExited { process_id, reason, exit_code, signal, duration_ms } => {
                self.totals.running.remove(process_id);
                self.lines.change(Key::Command(process_id), |line| {
                    if let Line::Command(line) = line {
                        (line.reason, line.duration_ms) = (Some(*reason), Some(*duration_ms));
                        (line.exit_code, line.signal) = (*exit_code, *signal);
                    }
                });
            }
            EventKind::Lookup { host, verdict } => self.attempt(host, None, verdict.outcome),
            EventKind::Connection { host, port, verdict, .. } => {
                self.attempt(host, Some(*port), verdict.outcome);
            }
            EventKind::Request { request, verdict } => {
                self.attempt(&request.host, Some(request.port), verdict.outcome);
            }
            EventKind::ConnectionClosed { host, port, sent_bytes, received_bytes, .. } => {
                self.open_connections = self.open_connections.saturating_sub(1);
                hosts::count(&mut self.lines, List::Reached, (host, Some(*port)), |line| {
                    line.sent_bytes += sent_bytes;
                    line.received_bytes += received_bytes;
                });
            }
            EventKind::SecretUsed { secret, request } => {
                hosts::count_secret(&mut self.lines, secret, &request.host);
            }
            EventKind::Approval { approval } => self.approval(approval),
            EventKind::Violation(violation) => {
                let listed = self.lines.add(List::Violations, Line::Violation(violation.clone()));
                self.totals.omitted.violations += u64::from(!listed);
            }
            _ => {}
        }
    }

    fn command(&mut self, line: CommandSummary) {
        let running = &mut self.totals.running;
        running.extend(line.process_id.clone().map(|id| (id, line.at)));
        if running.len() > MOST_RUNNING {
            running.pop_first();
        }
        self.totals.omitted.commands +=
            u64::from(!self.lines.add(List::Commands, Line::Command(line)));
    }

    fn attempt(&mut self, host: &str, port: Option<u16>, outcome: Outcome) {
        let list = match (port, outcome) {
            (None, _) => List::LookedUp,
            (_, Outcome::Blocked) => List::Refused,
            _ => List::Reached,
        };
        let listed = hosts::count(&mut self.lines, list, (host, port), |line| match outcome {
            Outcome::Allowed | Outcome::Approved => line.allowed += 1,
            Outcome::Observed => line.observed += 1,
            Outcome::Blocked | Outcome::Unknown => line.blocked += 1,
        });
        self.totals.omitted.hosts += u64::from(!listed);
    }

    fn approval(&mut self, approval: &Approval) {
        let known = self.pending_approvals.remove(&approval.id);
        if approval.state == ApprovalState::Pending {
            self.pending_approvals.insert(approval.id.clone());
        }
        let latest = Line::Approval(approval.clone().into());
        if self.lines.has(Key::Approval(&approval.id)) {
            self.lines.change(Key::Approval(&approval.id), |line| *line = latest);
        } else if known {
            // It was counted as left out when it was asked.
            let listed = approval.answer.is_some() && self.lines.add(List::Answers, latest);
            self.totals.omitted.approvals =
                self.totals.omitted.approvals.saturating_sub(listed.into());
        } else if !self.lines.add(List::Approvals, latest) {
            self.totals.omitted.approvals += 1;
        }
    }

    /// The events that close the commands which have not been reported to end.
    pub fn cut_off_commands(&self, at: DateTime<Utc>) -> Vec<(String, EventKind)> {
        let exit = |(id, started): (&String, &DateTime<Utc>)| {
            let exit = EventKind::CommandExited {
                process_id: id.clone(),
                reason: ExitReason::SandboxEnded,
                exit_code: None,
                signal: None,
                duration_ms: (at - started).num_milliseconds().max(0) as u64,
            };
            (id.clone(), exit)
        };
        self.totals.running.iter().map(exit).collect()
    }

    /// The events that close the approvals which have not been reported to end.
    pub fn withdrawals(&self) -> Vec<EventKind> {
        let withdraw = |approval: &Approval| EventKind::Approval {
            approval: Approval { state: ApprovalState::Withdrawn, ..approval.clone() }.into(),
        };
        self.lines.pending_approvals().map(withdraw).collect()
    }
}
