//! Says what a sandbox was refused, and what would let it through.
//! The guest chose these names, so only a plain name or address is ever suggested as a rule.

use std::net::IpAddr;

use blastwall_protocol::rest::{Blocked, BlockedReason};

use super::Owner;
use crate::console::shell_quote;

pub fn explain(blocked: &[Blocked], owner: Owner) -> Vec<String> {
    blocked.iter().flat_map(|entry| lines(entry, owner)).collect()
}

fn lines(entry: &Blocked, owner: Owner) -> Vec<String> {
    let Blocked { host, port, .. } = entry;
    let target = match port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host.clone(),
    };
    let why = match (entry.reason, &entry.rule) {
        (BlockedReason::NotAllowed, _) => "no rule allows it",
        (BlockedReason::Denied, Some(rule)) => &format!("the rule `{rule}` denies it"),
        (BlockedReason::Denied, None) => "a rule denies it",
        (BlockedReason::AboveCeiling, _) => "the operator's, tenant's or key's policy forbids it",
        (BlockedReason::PrivateAddress, _) => "its address is not public",
        (BlockedReason::NameMismatch, _) => "the TLS name or Host header was another host's",
        (BlockedReason::Malformed, _) => "what was sent could not be checked",
        (BlockedReason::LimitReached, _) => "too many names, lookups or connections",
        (BlockedReason::Unknown, _) => "the policy refused it",
    };
    let lookup = if port.is_none() { "lookup of " } else { "" };
    let times = if entry.count > 1 { format!(" ({} times)", entry.count) } else { String::new() };
    let mut lines = vec![format!("blocked: {lookup}{target}{times}: {why}")];

    let address = host.parse::<IpAddr>().ok();
    let is_name = host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match entry.reason {
        _ if address.is_none() && !is_name => {}
        BlockedReason::NotAllowed => {
            let rule = shell_quote(if matches!(port, Some(80 | 443)) { host } else { &target });
            let how = if owner == Owner::Other { "create the sandbox with" } else { "add" };
            lines.push(format!("hint: to let it through, {how} --allow {rule}"));
        }
        BlockedReason::PrivateAddress if owner == (Owner::Run { private_daemon: true }) => {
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

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::BlockedProtocol;

    use super::*;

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
