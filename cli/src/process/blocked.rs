//! Says what a sandbox was refused, and what would let it through.
//! The guest chose these names, so only a plain name or address is ever suggested as a rule.

use std::net::IpAddr;

use blastwall_protocol::rest::{Blocked, BlockedReason};

use super::Owner;
use crate::console::shell_quote;
use crate::held::subject::endpoint;
use crate::policy_file::quoted;

pub fn explain(blocked: &[Blocked], owner: Owner) -> Vec<String> {
    blocked.iter().flat_map(|entry| lines(entry, owner)).collect()
}

fn lines(entry: &Blocked, owner: Owner) -> Vec<String> {
    let Blocked { host, port, .. } = entry;
    let target = endpoint(host, *port);
    let why = match (entry.reason, &entry.rule) {
        (BlockedReason::NotAllowed, _) => "no rule allows it",
        (BlockedReason::Denied, Some(rule)) => &format!("the rule `{rule}` denies it"),
        (BlockedReason::Denied, None) => "a rule denies it",
        (BlockedReason::AboveCeiling, _) => "the operator's, tenant's or key's policy forbids it",
        (BlockedReason::PrivateAddress, _) => "its address is not public",
        (BlockedReason::NameMismatch, _) => "the TLS name or Host header was another host's",
        (BlockedReason::Malformed, _) => "what was sent could not be checked",
        (BlockedReason::LimitReached, _) => "too many names, lookups or connections",
        (BlockedReason::NotApproved, _) => "it was held, and not approved",
        (BlockedReason::MisplacedSecret, _) => "it carried a secret that may not go there",
        (BlockedReason::RevokedSecret, _) => "it carried a secret that has been revoked",
        (BlockedReason::Suspended, _) => "a violation is stopping the sandbox",
        (BlockedReason::Unknown, _) => "the policy refused it",
    };
    let what = match (&entry.request, port) {
        (Some(request), _) => format!("{request} on "),
        (None, None) => "lookup of ".to_owned(),
        (None, Some(_)) => String::new(),
    };
    let times = if entry.count > 1 { format!(" ({} times)", entry.count) } else { String::new() };
    let mut lines = vec![format!("blocked: {what}{target}{times}: {why}")];

    let address = host.parse::<IpAddr>().ok();
    let is_name = host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match entry.reason {
        _ if address.is_none() && !is_name => {}
        BlockedReason::NotAllowed => {
            let host = if matches!(port, Some(80 | 443)) { host } else { &target };
            let how = if owner == Owner::Other { "create the sandbox with" } else { "add" };
            let fix = match &entry.request {
                None if matches!(owner, Owner::Step { .. }) => {
                    Some(format!("add {} to the step's `policy.egress.allow`", quoted(host)))
                }
                None => Some(format!("{how} --allow {}", shell_quote(host))),
                Some(request) => request_rule(host, request)
                    .map(|rule| format!("add this to the policy's `allow`: {rule}")),
            };
            lines.extend(fix.map(|fix| format!("hint: to let it through, {fix}")));
        }
        BlockedReason::NotApproved => {
            lines.push("hint: `blastwall approval ls --all` shows each answer".into());
        }
        BlockedReason::MisplacedSecret => {
            lines.push(
                "hint: a secret goes only over HTTPS, to its own hosts, methods and paths".into(),
            );
        }
        BlockedReason::PrivateAddress
            if matches!(
                owner,
                Owner::Run { private_daemon: true } | Owner::Step { private_daemon: true }
            ) =>
        {
            lines.push(format!(
                "hint: to let it through, add --allow-private {}",
                shell_quote(host)
            ));
        }
        BlockedReason::PrivateAddress => lines.extend([
            "hint: to let it through, add this to the daemon's configuration and restart it:"
                .into(),
            "  [[egress.private]]".into(),
            match address {
                Some(IpAddr::V4(address)) => format!("  networks = [\"{address}/32\"]"),
                Some(IpAddr::V6(address)) => format!("  networks = [\"{address}/128\"]"),
                None => format!("  hosts = [\"{host}\"]"),
            },
        ]),
        BlockedReason::Denied => lines.push("hint: deny beats allow, so narrow that rule".into()),
        BlockedReason::AboveCeiling => {
            lines.push("hint: --allow cannot widen that policy; ask the operator".into());
        }
        _ => {}
    }
    lines
}

/// `--allow` would open the whole host. A path that could be read as a pattern gets no rule.
fn request_rule(host: &str, request: &str) -> Option<String> {
    let (method, path) = request.split_once(' ')?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.~%@:+".contains(c);
    let is_plain = method.chars().all(|c| c.is_ascii_uppercase()) && path.chars().all(is_plain);
    let [host, method, path] = [host, method, path].map(quoted);
    is_plain.then(|| format!("{{ host = {host}, methods = [{method}], paths = [{path}] }}"))
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::BlockedProtocol;

    use super::*;

    #[test]
    fn a_request_gets_a_rule_for_itself_alone() {
        let rule = r#"{ host = "a.test", methods = ["PUT"], paths = ["/v1/x"] }"#;
        for (request, ending) in [("PUT /v1/x", rule), ("PUT /**", "no rule allows it")] {
            let entry = Blocked {
                host: "a.test".into(),
                port: Some(443),
                protocol: BlockedProtocol::Http,
                reason: BlockedReason::NotAllowed,
                rule: None,
                request: Some(request.into()),
                count: 1,
            };
            let lines = lines(&entry, Owner::Other);
            assert!(lines[0].starts_with(&format!("blocked: {request} on a.test:443: ")));
            assert!(lines.last().unwrap().ends_with(ending), "{lines:?}");
        }
    }

    #[test]
    fn the_last_line_is_the_fix() {
        use BlockedReason::*;
        for (host, port, reason, private_daemon, ending) in [
            ("a.test", None, NotAllowed, false, "--allow a.test"),
            ("a.test", Some(443), NotAllowed, false, "--allow a.test"),
            ("a.test", Some(22), NotAllowed, false, "--allow a.test:22"),
            ("2001:db8::1", Some(22), NotAllowed, false, "--allow '[2001:db8::1]:22'"),
            ("*", None, NotAllowed, false, "no rule allows it"),
            ("$(id).test", None, NotAllowed, false, "no rule allows it"),
            ("a.test", Some(80), PrivateAddress, true, "--allow-private a.test"),
            ("a.test", Some(80), PrivateAddress, false, r#"hosts = ["a.test"]"#),
            ("127.0.0.2", Some(80), PrivateAddress, false, r#"networks = ["127.0.0.2/32"]"#),
        ] {
            let protocol = BlockedProtocol::Tcp;
            let entry = Blocked {
                host: host.into(),
                port,
                protocol,
                reason,
                rule: None,
                request: None,
                count: 1,
            };
            let lines = lines(&entry, Owner::Run { private_daemon });
            assert!(lines.last().unwrap().ends_with(ending), "{lines:?}");
        }
    }
}
