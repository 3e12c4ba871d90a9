//! A list of rules, arranged so that the cost of a match does not depend on the list's length:
//! one hash lookup per label of a name, or per prefix length of an address.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::rule::{Fault, Pattern, PolicyError, Rule, trim};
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
                let rule = if position >= MAX_RULES {
                    Err(too_many())
                } else if trim(text).starts_with('@') {
                    Err(Fault::new("a set cannot contain another set"))
                } else {
                    Rule::parse(text)
                };
                rule.map_err(|fault| fault.in_rule(&list, position, text))
            });
            parsed.insert(name.clone(), rules.collect::<Result<_, _>>()?);
        }
        Ok(Sets(parsed))
    }

    pub(super) fn expand(&self, text: &str) -> Result<Vec<Rule>, Fault> {
        let Some(name) = trim(text).strip_prefix('@') else {
            return Ok(vec![Rule::parse(text)?]);
        };
        self.0.get(name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.0.keys().map(|name| format!("@{name}")).collect();
            Fault::new("there is no such set").hint(if known.is_empty() {
                "the operator defines sets under [egress.sets]; there are none".to_owned()
            } else {
                format!("the sets are {}", known.join(", "))
            })
        })
    }
}

fn too_many() -> Fault {
    Fault::new(format!("a list holds at most {MAX_RULES} rules, counting those in its sets"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A rule without a port means the web's ports, and no wildcard may span a public suffix.
    Allow,
    /// A rule without a port means every port.
    Select,
}

/// Expands the hosts of one list, and keeps their number within the limit.
pub(super) struct Tally<'a> {
    purpose: Purpose,
    sets: &'a Sets,
    count: usize,
}

impl<'a> Tally<'a> {
    pub fn new(purpose: Purpose, sets: &'a Sets) -> Tally<'a> {
        Tally { purpose, sets, count: 0 }
    }

    pub fn expand(&mut self, text: &str) -> Result<Vec<Rule>, Fault> {
        let rules = self.sets.expand(text)?;
        self.count += rules.len().max(1);
        if self.count > MAX_RULES {
            return Err(too_many());
        }
        for rule in &rules {
            if let Pattern::Below(parent) = &rule.pattern
                && self.purpose == Purpose::Allow
                && parent.is_public_suffix()
            {
                return Err(Fault::new(format!("anyone can register a name under `{parent}`"))
                    .hint(format!("name the hosts that you need, as in `example.{parent}`")));
            }
        }
        Ok(rules)
    }
}

/// The rules that share one pattern, by port.
#[derive(Clone, Debug)]
struct Ports<T> {
    every: Option<T>,
    web: Option<T>,
    single: HashMap<u16, T>,
}

impl<T> Default for Ports<T> {
    fn default() -> Self {
        Ports { every: None, web: None, single: HashMap::new() }
    }
}

impl<T> Ports<T> {
    /// Those that cover `port`; for `None`, the one that covers every port.
    fn covering(&self, port: Option<u16>) -> impl Iterator<Item = &T> {
        let web = self.web.as_ref().filter(|_| port.is_some_and(|port| WEB_PORTS.contains(&port)));
        port.and_then(|port| self.single.get(&port)).into_iter().chain(web).chain(&self.every)
    }
}

/// Holds a `T` for each host pattern and port: by default, the text of the first such rule.
#[derive(Clone, Debug)]
pub struct Index<T = Arc<str>> {
    any_name: Option<Ports<T>>,
    exact: HashMap<Box<str>, Ports<T>>,
    below: HashMap<Box<str>, Ports<T>>,
    networks: HashMap<IpNet, Ports<T>>,
    prefix_lengths: BTreeSet<u8>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        let (any_name, exact, below, networks, prefix_lengths) = Default::default();
        Index { any_name, exact, below, networks, prefix_lengths }
    }
}

impl Index {
    pub fn compile(
        list: &str,
        texts: &[String],
        purpose: Purpose,
        sets: &Sets,
    ) -> Result<Index, PolicyError> {
        let (mut index, mut tally) = (Index::default(), Tally::new(purpose, sets));
        for (position, text) in texts.iter().enumerate() {
            let rules = tally.expand(text).map_err(|fault| fault.in_rule(list, position, text))?;
            index.add(&rules, purpose);
        }
        Ok(index)
    }

    pub(super) fn add(&mut self, rules: &[Rule], purpose: Purpose) {
        for rule in rules {
            self.get_or_insert(rule, purpose, || rule.text.clone());
        }
    }
}

impl<T> Index<T> {
    pub(super) fn get_or_insert(
        &mut self,
        rule: &Rule,
        purpose: Purpose,
        make: impl FnOnce() -> T,
    ) -> &T {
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
            Some(port) => ports.single.entry(port).or_insert_with(make),
            None if purpose == Purpose::Allow && rule.pattern != Pattern::AnyName => {
                ports.web.get_or_insert_with(make)
            }
            None => ports.every.get_or_insert_with(make),
        }
    }

    /// The most specific rule that covers `host` on `port`, or on every port for `None`.
    pub fn find(&self, host: &Host, port: Option<u16>) -> Option<&T> {
        self.of_host(host).find_map(|ports| ports.covering(port).next())
    }

    /// Every rule that covers `host` on `port`.
    pub(super) fn all(&self, host: &Host, port: u16) -> impl Iterator<Item = &T> {
        self.of_host(host).flat_map(move |ports| ports.covering(Some(port)))
    }

    /// A rule that covers all the hosts of `pattern` on `port`, or on every port for `None`.
    pub(super) fn containing(&self, pattern: &Pattern, port: Option<u16>) -> Option<&T> {
        let wider: Vec<_> = match pattern {
            Pattern::AnyName => self.any_name.iter().collect(),
            Pattern::Exact(name) => self.naming(name).chain(&self.any_name).collect(),
            Pattern::Below(name) => {
                let parents = [name.as_str()].into_iter().chain(name.parents());
                parents.filter_map(|parent| self.below.get(parent)).chain(&self.any_name).collect()
            }
            Pattern::Network(range) => self.ranges(range.addr(), range.prefix_len()).collect(),
        };
        wider.into_iter().find_map(|ports| ports.covering(port).next())
    }

    /// Whether a rule other than `*` covers `name` on some port.
    pub fn names(&self, name: &Name) -> bool {
        self.naming(name).next().is_some()
    }

    pub fn has_any_name(&self) -> bool {
        self.any_name.is_some()
    }

    /// The `*` rule that covers `port`.
    pub fn any_name_on(&self, port: u16) -> Option<&T> {
        self.any_name.as_ref()?.covering(Some(port)).next()
    }

    fn of_host<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a Ports<T>> {
        let (names, ranges) = match host {
            Host::Name(name) => (Some(self.naming(name).chain(&self.any_name)), None),
            Host::Literal(address) => (None, Some(self.ranges(*address, u8::MAX))),
        };
        names.into_iter().flatten().chain(ranges.into_iter().flatten())
    }

    fn naming<'a>(&'a self, name: &Name) -> impl Iterator<Item = &'a Ports<T>> {
        let wildcards = name.parents().filter_map(|parent| self.below.get(parent));
        self.exact.get(name.as_str()).into_iter().chain(wildcards)
    }

    fn ranges(&self, address: IpAddr, longest: u8) -> impl Iterator<Item = &Ports<T>> {
        let lengths = self.prefix_lengths.range(..=longest).rev();
        lengths.filter_map(move |length| {
            self.networks.get(&IpNet::new(address, *length).ok()?.trunc())
        })
    }
}
