//! Words for how a command ended, and for what the policy blocked or holds.

use blastwall_protocol::rest::{
    Approval, Blocked, BlockedReason, Exit, ExitReason, HttpRequest, Subject,
};

use crate::bounded::name;

const LISTED: usize = 10;

pub fn ending(exit: &Exit) -> String {
    let number = |number: Option<i32>| number.map_or("unknown".into(), |it| it.to_string());
    let cause = exit.error.as_deref().map_or("no cause was given".into(), name);
    match exit.reason {
        ExitReason::Exited => format!("exit code {}", number(exit.exit_code)),
        ExitReason::Signaled => format!("killed by signal {}", number(exit.signal)),
        ExitReason::Timeout => "killed: its time was up".into(),
        ExitReason::OutOfMemory => "killed: the sandbox ran out of memory".into(),
        ExitReason::FailedToStart => format!("could not start: {cause}"),
        ExitReason::SandboxEnded | ExitReason::Unknown => format!("cut short: {cause}"),
    }
}

pub fn blocked(entries: &[Blocked]) -> Vec<String> {
    let advice = "The sandbox's network policy did this, and only the user can change it.";
    listed(entries.iter().map(refusal).collect(), advice)
}

pub fn held(approvals: &[Approval]) -> Vec<String> {
    let line = |approval: &Approval| {
        let what = match &approval.subject {
            Subject::Connection { host, port } => format!("connection to {host}:{port}"),
            Subject::Request(HttpRequest { host, port, method, path, .. }) => {
                format!("{method} {host}:{port}{path}")
            }
            _ => return None,
        };
        Some(format!("held: {} (approval {})", name(&what), approval.id))
    };
    let advice = "It waits for the user's approval, so tell the user.";
    listed(approvals.iter().filter_map(line).collect(), advice)
}

fn listed(mut lines: Vec<String>, advice: &str) -> Vec<String> {
    if lines.len() > LISTED {
        let more = lines.split_off(LISTED).len();
        lines.push(format!("and {more} more"));
    }
    if !lines.is_empty() {
        lines.push(advice.into());
    }
    lines
}

fn refusal(entry: &Blocked) -> String {
    let host = name(&entry.host);
    let what = match (&entry.request, entry.port) {
        (Some(request), _) => format!("{} on {host}", name(request)),
        (None, Some(port)) => format!("connection to {host}:{port}"),
        (None, None) => format!("lookup of {host}"),
    };
    let why = match (entry.reason, &entry.rule) {
        (BlockedReason::Denied, Some(rule)) => &format!("the rule `{}` denies it", name(rule)),
        (BlockedReason::Denied | BlockedReason::Unknown, _) => "the policy denies it",
        (BlockedReason::NotAllowed, _) => "no rule allows it",
        (BlockedReason::AboveCeiling, _) => "the operator's, tenant's or key's policy forbids it",
        (BlockedReason::PrivateAddress, _) => "its address is not public",
        (BlockedReason::NameMismatch, _) => "the TLS name or Host header was another host's",
        (BlockedReason::Malformed, _) => "what was sent could not be checked",
        (BlockedReason::LimitReached, _) => "too many names, lookups or connections",
        (BlockedReason::NotApproved, _) => "it needed an approval, and did not get one",
        (BlockedReason::MisplacedSecret, _) => "it carried a secret that may not go there",
        (BlockedReason::RevokedSecret, _) => "it carried a secret that has been revoked",
        (BlockedReason::Suspended, _) => "a violation is stopping the sandbox",
    };
    format!("blocked: {what}: {why}")
}
