//! Says in words what the proxy would decide, by asking the same judge.

use std::sync::Arc;

use blastwall_protocol::rest::{Act, Action, BlockedReason, Explanation};
use url::Url;

use super::judge::{Decision, Judge, Refusal};
use super::path::{MAX_PATH_BYTES, Path};
use super::probe::{Asked, BodyNeed, RECEIVE_PACK};
use super::request_rule::parse_method;
use super::rule::{Pattern, Rule, clip, trim};
use crate::egress::name::Host;

const DEFAULT_PORT: u16 = 443;

/// `text` is a name or an address, with an optional port.
pub fn host(judge: Judge, text: &str) -> Result<Explanation, String> {
    let (host, port) = parse_host(text)?;
    let decision = judge.admit(&host, port);
    let mut explanation = describe(&decision, &format!("connections to {}", place(&host, port)));
    if explanation.action != Action::Deny && judge.sees_requests(&host, port) {
        explanation.why += " Request rules judge each request in them, so check a URL as well.";
    }
    Ok(explanation)
}

/// With the acts of a push, `url` may be the repository's.
pub fn url(
    judge: Judge,
    url: &str,
    method: Option<&str>,
    acts: &[Act],
) -> Result<Explanation, String> {
    let url = parse_url(url)?;
    let (host, _) = parse_host(url.host_str().unwrap_or_default())?;
    let port = url.port_or_known_default().unwrap_or(DEFAULT_PORT);
    let method = match method {
        Some(text) => parse_method(trim(text))
            .map_err(|_| format!("{:?} is not a method such as GET", clip(text)))?,
        None => if acts.is_empty() { "GET" } else { "POST" }.to_owned(),
    };
    let mut path = url.path().to_owned();
    if acts.iter().any(|act| matches!(act, Act::GitPush { .. })) && !path.ends_with(RECEIVE_PACK) {
        path = format!("{}/{RECEIVE_PACK}", path.trim_end_matches('/'));
    }
    let connection = judge.admit(&host, port);
    let of_connection = describe(&connection, &format!("connections to {}", place(&host, port)));
    if of_connection.action == Action::Deny {
        return Ok(of_connection);
    }
    let path = match Path::normalise(&path) {
        Ok(path) => path,
        Err(_) if !judge.sees_requests(&host, port) => return Ok(of_connection),
        Err(cause) => {
            let why = format!("The request is refused as malformed: {cause}.");
            return Ok(Explanation { action: Action::Deny, rule: None, why });
        }
    };
    let foreign_credential = !url.username().is_empty() || url.password().is_some();
    let (host, path, query) = (&host, &path, url.query());
    let asked = Asked { host, port, method: &method, path, query, acts, foreign_credential };
    // The proxy finds acts only where a rule makes it look.
    let need = judge.body_need(&asked);
    let asked = Asked { acts: if need == BodyNeed::None { &[] } else { acts }, ..asked };
    let subject = format!("{method} {} on {}", clip(path.as_str()), place(host, port));
    let mut explanation = describe(&judge.request(&asked), &subject);
    if explanation.action < of_connection.action {
        return Ok(of_connection);
    }
    explanation.why += match need {
        BodyNeed::Graphql if acts.is_empty() => " Give a GraphQL document to check what it asks.",
        BodyNeed::GitPush if acts.is_empty() => " Give a branch to check a push to it.",
        _ => "",
    };
    Ok(explanation)
}

pub(super) fn parse_host(text: &str) -> Result<(Host, u16), String> {
    let quoted = format!("{:?}", clip(trim(text)));
    let rule = Rule::parse(text).map_err(|fault| fault.at(&quoted).with_hint())?;
    let host = match rule.pattern {
        Pattern::Exact(name) => Host::Name(name),
        Pattern::Network(range) if range.prefix_len() == range.max_prefix_len() => {
            Host::Literal(range.addr())
        }
        _ => return Err(format!("{quoted} stands for many hosts; check one of them")),
    };
    Ok((host, rule.port.unwrap_or(DEFAULT_PORT)))
}

/// Errors do not quote the URL, which may hold a password.
fn parse_url(text: &str) -> Result<Url, String> {
    let text = trim(text);
    if text.len() > 2 * MAX_PATH_BYTES {
        return Err(format!("the URL is longer than {} bytes", 2 * MAX_PATH_BYTES));
    }
    let has_scheme = text.split_once("://").is_some_and(|(before, _)| !before.contains('/'));
    let url = Url::parse(&if has_scheme { text.to_owned() } else { format!("https://{text}") })
        .map_err(|error| format!("the URL is not valid: {error}"))?;
    match url.scheme() {
        "http" | "https" | "ws" | "wss" if url.port() == Some(0) => {
            Err("the port must be a number from 1 to 65535".to_owned())
        }
        "http" | "https" | "ws" | "wss" => Ok(url),
        _ => Err("the URL is not one of HTTP or WebSocket; check its host and port".to_owned()),
    }
}

/// As a rule would name it.
pub(super) fn place(host: &Host, port: u16) -> String {
    match host {
        Host::Literal(address) if address.is_ipv6() => format!("[{address}]:{port}"),
        host => format!("{host}:{port}"),
    }
}

fn describe(decision: &Decision, subject: &str) -> Explanation {
    let (action, rule, why) = match decision {
        Decision::Allow(rule) => (Action::Allow, rule, format!("The policy allows {subject}.")),
        Decision::Observe => (
            Action::Allow,
            &None,
            format!("No rule allows {subject}, but observe mode lets that through and records it."),
        ),
        Decision::Ask(None) => {
            (Action::Ask, &None, format!("No rule allows {subject}, and the default is to ask."))
        }
        Decision::Ask(rule) => {
            (Action::Ask, rule, format!("An `ask` rule holds {subject} for an approval."))
        }
        Decision::Deny(refusal) => (Action::Deny, &refusal.rule, why_refused(refusal, subject)),
    };
    Explanation { action, rule: rule.as_ref().map(Arc::to_string), why }
}

fn why_refused(refusal: &Refusal, subject: &str) -> String {
    match (refusal.reason, &refusal.rule) {
        (BlockedReason::Denied, _) => format!("A `deny` rule matches {subject}."),
        (BlockedReason::AboveCeiling, _) => format!(
            "The operator's, the tenant's or the key's policy does not allow {subject}, \
             and a sandbox's own cannot widen it."
        ),
        (BlockedReason::NotAllowed, Some(_)) => {
            format!("The rule allows {subject} only with no credential but a secret's placeholder.")
        }
        (BlockedReason::Malformed, Some(_)) => {
            format!("The rule must read the body of {subject}, and refuses one of another kind.")
        }
        (BlockedReason::LimitReached, _) => {
            format!("Too many wildcards fit {subject} for it to be judged.")
        }
        _ => format!("No rule allows {subject}."),
    }
}
