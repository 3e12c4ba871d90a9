//! The part of a summary that is about traffic. A guest chooses these names, so every list is
//! bounded, and what does not fit is counted under a wider name.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;

use blastwall_protocol::rest::{HostSummary, HttpRequest, SecretSummary};

use super::lines::{Key, Line, Lines, List};

const ANY: &str = "*";

/// Changes the host's line, or else its domain's, or else that of `*`. Says if it had its own.
pub fn count(
    lines: &mut Lines,
    list: List,
    (host, port): (&str, Option<u16>),
    change: impl Fn(&mut HostSummary),
) -> bool {
    let mut count_as = |list, host: &str, port| {
        let new = || Line::Host(HostSummary { host: host.into(), port, ..Default::default() });
        let listed = lines.has(Key::Host(host, port)) || lines.add(list, new());
        lines.change(Key::Host(host, port), |line| {
            if let Line::Host(line) = line {
                change(line);
            }
        });
        listed
    };
    if count_as(list, host, port) {
        return true;
    }
    let domain = psl::domain_str(host).filter(|_| host.parse::<IpAddr>().is_err());
    if !domain.is_some_and(|domain| count_as(List::Domains, &format!("*.{domain}"), port)) {
        count_as(List::Remainders, ANY, None);
    }
    false
}

pub fn count_secret(lines: &mut Lines, secret: &str, host: &str) {
    for (list, host) in [(List::Secrets, host), (List::Remainders, ANY)] {
        let new = Line::Secret(SecretSummary { secret: secret.into(), host: host.into(), uses: 0 });
        if lines.has(Key::Secret(secret, host)) || lines.add(list, new) {
            return lines.change(Key::Secret(secret, host), |line| {
                if let Line::Secret(line) = line {
                    line.uses += 1;
                }
            });
        }
    }
}

/// Keeps one line for each different thing that was let through.
#[derive(Default)]
pub struct Passed {
    known: HashSet<u64>,
    hasher: RandomState,
}

impl Passed {
    pub fn connection(&mut self, lines: &mut Lines, host: &str, port: u16) {
        let line = Line::Connection { host: host.into(), port };
        if self.is_new((host, port)) && lines.add(List::Connections, line.clone()) {
            self.learn(&line);
        }
    }

    /// Once one list is full, thousands of downloads from one place cannot fill the other.
    pub fn request(&mut self, lines: &mut Lines, request: &HttpRequest) {
        if self.is_new(request) {
            let line = Line::Request(request.clone());
            if lines.add(List::Requests, line.clone())
                || (self.is_new(outline(request)) && lines.add(List::UnusualRequests, line.clone()))
            {
                self.learn(&line);
            }
        }
    }

    pub fn learn(&mut self, line: &Line) {
        let hasher = &self.hasher;
        match line {
            Line::Connection { host, port } => self.known.extend([hasher.hash_one((host, port))]),
            Line::Request(request) => {
                self.known.extend([hasher.hash_one(request), hasher.hash_one(outline(request))]);
            }
            _ => {}
        }
    }

    fn is_new(&self, what: impl Hash) -> bool {
        !self.known.contains(&self.hasher.hash_one(what))
    }
}

/// A request without all but the first segment of its path.
fn outline(request: &HttpRequest) -> impl Hash {
    let HttpRequest { host, port, method, path, acts } = request;
    (method, host, port, acts, path.split('/').nth(1))
}
