//! The syntax of a host rule, and the errors that explain it.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use crate::egress::name::Name;

pub(super) const MAX_RULE_BYTES: usize = 1024;
const MAX_QUOTED_CHARACTERS: usize = 300;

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

/// What is wrong with a value, before it is known where the value stands.
#[derive(Debug)]
pub(super) struct Fault {
    cause: String,
    hint: Option<String>,
}

impl Fault {
    pub fn new(cause: impl Into<String>) -> Fault {
        Fault { cause: cause.into(), hint: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Fault {
        Fault { hint: Some(hint.into()), ..self }
    }

    /// Names the entry of a rule's own list that is at fault.
    pub fn about(self, key: &str, entry: &str) -> Fault {
        Fault { cause: format!("{:?} in `{key}`: {}", clip(entry), self.cause), ..self }
    }

    pub fn at(self, field: &str) -> PolicyError {
        PolicyError { field: field.to_owned(), cause: self.cause, hint: self.hint }
    }

    pub fn in_rule(self, list: &str, position: usize, rule: &str) -> PolicyError {
        let cause = format!("rule {:?}: {}", clip(trim(rule)), self.cause);
        Fault { cause, ..self }.at(&format!("{list}[{position}]"))
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{field}: {cause}")]
pub struct PolicyError {
    field: String,
    cause: String,
    hint: Option<String>,
}

impl PolicyError {
    pub fn at(field: String, cause: String) -> PolicyError {
        PolicyError { field, cause, hint: None }
    }

    /// Such as `egress.allow[2]`.
    pub fn field(&self) -> &str {
        &self.field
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

/// Shortens a text that goes into messages.
pub(super) fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

impl Rule {
    pub(super) fn parse(text: &str) -> Result<Rule, Fault> {
        let text = trim(text);
        match parse_parts(text) {
            Ok((pattern, port)) => Ok(Rule { pattern, port, text: text.into() }),
            Err(cause) => Err(match host_of_url(text) {
                Some(meant) => {
                    Fault::new("a rule names a host, not a URL").hint(format!("write `{meant}`"))
                }
                None => Fault::new(cause),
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
