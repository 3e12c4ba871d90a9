//! Where a secret may go. It matches as narrowly as an `allow` rule does.

use super::automaton::Budget;
use super::glob::{Glob, Globs};
use super::index::{Index, Purpose, Sets, Tally};
use super::path::Path;
use super::reading::{self, Width};
use super::request_rule::{self, MAX_ITEMS};
use super::rule::{Fault, Pattern, PolicyError, Rule};
use crate::egress::name::Host;

/// A secret travels only over TLS.
const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug)]
pub struct Scope {
    /// Each with a port.
    hosts: Vec<Rule>,
    index: Index,
    methods: Option<Vec<String>>,
    paths: Vec<Glob>,
    matcher: Globs,
}

impl Scope {
    pub fn compile(
        hosts: &[String],
        methods: Option<&[String]>,
        paths: Option<&[String]>,
        sets: &Sets,
    ) -> Result<Scope, PolicyError> {
        if !(1..=MAX_ITEMS).contains(&hosts.len()) {
            let fault = Fault::new(format!("a secret needs from 1 to {MAX_ITEMS} hosts"));
            return Err(fault.hint("name those that take it, as in `api.example.com`").at("hosts"));
        }
        let mut tally = Tally::new(Purpose::Allow, sets);
        let mut rules = Vec::new();
        for (position, text) in hosts.iter().enumerate() {
            let located = |fault: Fault| fault.in_rule("hosts", position, text);
            for rule in tally.expand(text).map_err(located)? {
                check_owner(&rule.pattern).map_err(located)?;
                rules.push(Rule { port: rule.port.or(Some(DEFAULT_PORT)), ..rule });
            }
        }
        let mut index = Index::default();
        index.add(&rules, Purpose::Allow);
        let methods = request_rule::methods(methods).map_err(|fault| fault.at("methods"))?;
        let paths = request_rule::paths(paths).map_err(|fault| fault.at("paths"))?;
        let paths = paths.unwrap_or_else(|| Glob::parse("/**").into_iter().collect());
        Ok(Scope {
            hosts: rules,
            index,
            methods,
            matcher: Globs::new(&paths, Width::Narrow),
            paths,
        })
    }

    pub fn covers_host(&self, host: &Host, port: u16) -> bool {
        self.index.find(host, Some(port)).is_some()
    }

    pub fn covers(&self, host: &Host, port: u16, method: &str, path: &Path) -> bool {
        self.covers_host(host, port)
            && self.covers_method(method)
            && self.matcher.matches(&reading::narrow(path.segments()), &Budget::new())
    }

    /// True only if `other` covers all that this does. It may be false although `other` does.
    pub fn is_within(&self, other: &Scope) -> bool {
        let budget = Budget::new();
        let methods_fit = match &self.methods {
            Some(methods) => methods.iter().all(|method| other.covers_method(method)),
            None => other.methods.is_none(),
        };
        methods_fit
            && self.hosts.iter().all(|r| other.index.containing(&r.pattern, r.port).is_some())
            && self.paths.iter().all(|path| other.matcher.contain(path, &budget))
    }

    fn covers_method(&self, method: &str) -> bool {
        self.methods.as_ref().is_none_or(|methods| methods.iter().any(|own| own == method))
    }
}

/// Refuses what stands for the hosts of many owners.
fn check_owner(pattern: &Pattern) -> Result<(), Fault> {
    let cause = match pattern {
        Pattern::AnyName => "`*` would give the secret to any host",
        Pattern::Network(range) if range.prefix_len() < range.max_prefix_len() => {
            "a range would give the secret to any host in it"
        }
        Pattern::Exact(name) if name.is_public_suffix() && name.shared_suffix().is_none() => {
            "it is a public suffix, not a host"
        }
        _ => return Ok(()),
    };
    Err(Fault::new(cause).hint("name the hosts that take it, as in `api.example.com`"))
}
