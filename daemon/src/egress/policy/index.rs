//! A list of rules, arranged so that the cost of a match does not depend on the list's length:
//! one hash lookup per label of a name, or per prefix length of an address.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::rule::{Pattern, PolicyError, Rule, trim};
use crate::egress::name::{Host, Name};

pub const MAX_RULES: usize = 10_000;
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// The operator's named lists.
#[derive(Default)]
pub struct Sets(BTreeMap<String, Vec<Rule>>);

impl Sets {
    pub fn parse(sets: &BTreeMap<String, Vec<String>>) -> Result<Sets, PolicyError> {
        let mut parsed = BTreeMap::new();
        for (name, texts) in sets {
            let list = format!("egress.sets.{}", name.escape_debug());
            let rules = texts.iter().enumerate().map(|(position, text)| {
                if position >= MAX_RULES {
                    return Err(too_many(&list, text));
                }
                if trim(text).starts_with('@') {
                    let cause = "a set cannot contain another set".to_owned();
                    return Err(PolicyError::new(&list, text, cause, None));
                }
                Rule::parse(&list, text)
            });
            parsed.insert(name.clone(), rules.collect::<Result<_, _>>()?);
        }
        Ok(Sets(parsed))
    }

    fn expand(&self, list: &str, text: &str) -> Result<Vec<Rule>, PolicyError> {
        let Some(name) = trim(text).strip_prefix('@') else {
            return Ok(vec![Rule::parse(list, text)?]);
        };
        self.0.get(name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.0.keys().map(|name| format!("@{name}")).collect();
            let hint = if known.is_empty() {
                "the operator defines sets under [egress.sets]; there are none".to_owned()
            } else {
                format!("the sets are {}", known.join(", "))
            };
            PolicyError::new(list, text, "there is no such set".to_owned(), Some(hint))
        })
    }
}

fn too_many(list: &str, text: &str) -> PolicyError {
    let cause = format!("a list holds at most {MAX_RULES} rules, counting those in its sets");
    PolicyError::new(list, text, cause, None)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A rule without a port means the web's ports, and no wildcard may span a public suffix.
    Allow,
    /// A rule without a port means every port.
    Select,
}

/// The rules that share one pattern, by port.
#[derive(Debug, Default)]
pub struct Ports {
    every: Option<Arc<str>>,
    single: HashMap<u16, Arc<str>>,
}

impl Ports {
    /// The rule that covers `port`; for `None`, the rule that covers every port.
    fn rule(&self, port: Option<u16>) -> Option<&Arc<str>> {
        port.and_then(|port| self.single.get(&port)).or(self.every.as_ref())
    }
}

#[derive(Debug, Default)]
pub struct Index {
    any_name: Option<Ports>,
    exact: HashMap<Box<str>, Ports>,
    below: HashMap<Box<str>, Ports>,
    networks: HashMap<IpNet, Ports>,
    prefix_lengths: BTreeSet<u8>,
}

impl Index {
    pub fn compile(
        list: &str,
        texts: &[String],
        purpose: Purpose,
        sets: &Sets,
    ) -> Result<Index, PolicyError> {
        let mut index = Index::default();
        let mut count = 0;
        for text in texts {
            let rules = sets.expand(list, text)?;
            count += rules.len().max(1);
            if count > MAX_RULES {
                return Err(too_many(list, text));
            }
            for rule in rules {
                if let Pattern::Below(parent) = &rule.pattern
                    && purpose == Purpose::Allow
                    && parent.is_public_suffix()
                {
                    let cause = format!("anyone can register a name under `{parent}`");
                    let hint = format!("name the hosts that you need, as in `example.{parent}`");
                    return Err(PolicyError::new(list, &rule.text, cause, Some(hint)));
                }
                index.insert(rule, purpose);
            }
        }
        Ok(index)
    }

    fn insert(&mut self, rule: Rule, purpose: Purpose) {
        let ports = match &rule.pattern {
            Pattern::AnyName => self.any_name.get_or_insert_default(),
            Pattern::Exact(name) => self.exact.entry(name.as_str().into()).or_default(),
            Pattern::Below(name) => self.below.entry(name.as_str().into()).or_default(),
            Pattern::Network(network) => {
                self.prefix_lengths.insert(network.prefix_len());
                self.networks.entry(*network).or_default()
            }
        };
        match rule.port {
            Some(port) => ports.single.extend([(port, rule.text)]),
            None if purpose == Purpose::Allow && rule.pattern != Pattern::AnyName => {
                ports.single.extend(WEB_PORTS.map(|port| (port, rule.text.clone())));
            }
            None => ports.every = Some(rule.text),
        }
    }

    /// The most specific rule that covers `host` on `port`, or on every port for `None`.
    pub fn find(&self, host: &Host, port: Option<u16>) -> Option<&Arc<str>> {
        match host {
            Host::Name(name) => {
                self.naming(name).chain(&self.any_name).find_map(|ports| ports.rule(port))
            }
            Host::Literal(address) => self.containing(*address).find_map(|ports| ports.rule(port)),
        }
    }

    /// Whether a rule other than `*` covers `name` on some port.
    pub fn names(&self, name: &Name) -> bool {
        self.naming(name).next().is_some()
    }

    pub fn has_any_name(&self) -> bool {
        self.any_name.is_some()
    }

    /// The `*` rule that covers `port`.
    pub fn any_name_on(&self, port: u16) -> Option<&Arc<str>> {
        self.any_name.as_ref()?.rule(Some(port))
    }

    fn naming<'a>(&'a self, name: &Name) -> impl Iterator<Item = &'a Ports> {
        let wildcards = name.parents().filter_map(|parent| self.below.get(parent));
        self.exact.get(name.as_str()).into_iter().chain(wildcards)
    }

    fn containing(&self, address: IpAddr) -> impl Iterator<Item = &Ports> {
        let lengths = self.prefix_lengths.iter().rev();
        lengths.filter_map(move |length| {
            self.networks.get(&IpNet::new(address, *length).ok()?.trunc())
        })
    }
}
