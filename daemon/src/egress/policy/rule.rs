//! The syntax of one rule, and the errors that explain it.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use crate::egress::name::Name;

const MAX_RULE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    AnyName,
    Exact(Name),
    /// Every name below this one, at any depth, but not this one.
    Below(Name),
    Network(IpNet),
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub pattern: Pattern,
    pub port: Option<u16>,
    /// As written, for reports.
    pub text: Arc<str>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{list}: rule {rule:?}: {cause}")]
pub struct PolicyError {
    list: String,
    rule: String,
    cause: String,
    hint: Option<String>,
}

impl PolicyError {
    pub(in crate::egress) fn new(
        list: &str,
        rule: &str,
        cause: String,
        hint: Option<String>,
    ) -> PolicyError {
        PolicyError { list: list.to_owned(), rule: rule.chars().take(300).collect(), cause, hint }
    }

    pub fn hint(&self) -> Option<String> {
        self.hint.clone()
    }

    pub(in crate::egress) fn with_hint(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{self}; {hint}"),
            None => self.to_string(),
        }
    }
}

/// Drops what editors and copying leave around a value.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

impl Rule {
    pub fn parse(list: &str, text: &str) -> Result<Rule, PolicyError> {
        let text = trim(text);
        match parse_parts(text) {
            Ok((pattern, port)) => Ok(Rule { pattern, port, text: text.into() }),
            Err(cause) => Err(match host_of_url(text) {
                Some(meant) => PolicyError::new(
                    list,
                    text,
                    "a rule names a host, not a URL".to_owned(),
                    Some(format!("write `{meant}`")),
                ),
                None => PolicyError::new(list, text, cause, None),
            }),
        }
    }
}

fn parse_parts(text: &str) -> Result<(Pattern, Option<u16>), String> {
    if text.len() > MAX_RULE_BYTES {
        return Err(format!("a rule has at most {MAX_RULE_BYTES} bytes"));
    }
    if let Some(network) = parse_network(text) {
        return Ok((Pattern::Network(network), None));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(parse_port(port)?)),
        _ => (text, None),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let network = match bracketed {
        Some(inner) if inner.contains(':') => parse_network(inner),
        _ if host.contains(':') => None,
        _ => parse_network(host),
    };
    let name = |text| Name::parse(text).map_err(|error| error.to_string());
    let below = host.strip_prefix("*.");
    let pattern = match (network, below) {
        (Some(network), _) => Pattern::Network(network),
        _ if host == "*" => Pattern::AnyName,
        _ if below.unwrap_or(host).contains('*') => {
            return Err("`*` stands alone or comes first, as in `*.example.com`".to_owned());
        }
        _ if host.contains('/') => {
            return Err("it is not an address range such as `192.0.2.0/24`".to_owned());
        }
        (None, Some(parent)) => Pattern::Below(name(parent)?),
        (None, None) => Pattern::Exact(name(host)?),
    };
    Ok((pattern, port))
}

fn parse_port(text: &str) -> Result<u16, String> {
    text.parse()
        .ok()
        .filter(|port| *port != 0 && !text.starts_with('+'))
        .ok_or_else(|| "the port must be a number from 1 to 65535".to_owned())
}

/// An address or a range. IPv4 written as mapped IPv6 becomes IPv4, the form in which it is judged.
pub fn parse_network(text: &str) -> Option<IpNet> {
    // The standard parser refuses leading zeros, which other programs read as octal.
    let network = match text.split_once('/') {
        Some((address, length)) => IpNet::new(address.parse().ok()?, length.parse().ok()?).ok()?,
        None => IpNet::from(text.parse::<IpAddr>().ok()?),
    };
    match network.trunc() {
        IpNet::V6(network) if let Some(address) = network.addr().to_ipv4_mapped() => {
            Ipv4Net::new(address, network.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        network => Some(network),
    }
}

/// The rule that someone who pasted a URL meant.
fn host_of_url(text: &str) -> Option<String> {
    let rest = match text.split_once("://") {
        Some((_, rest)) => rest,
        None => {
            let (before, _) = text.split_once('/')?;
            let is_range = parse_network(before).is_some();
            (!is_range).then_some(text)?
        }
    };
    let host = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
    parse_parts(host).is_ok().then(|| host.to_lowercase())
}
