//! A request as the rules see it, and what its target says about its protocol.

use std::cell::OnceCell;
use std::sync::LazyLock;

use blastwall_protocol::rest::Act;
use url::form_urlencoded;

use super::automaton::{Budget, Text};
use super::glob::{Glob, Globs};
use super::path::{Path, decode};
use super::reading::{self, Width};
use crate::egress::name::Host;

pub const RECEIVE_PACK: &str = "git-receive-pack";

static PUSH_PATHS: LazyLock<Globs> = LazyLock::new(|| wide(&["/**/git-receive-pack"]));
static GRAPHQL_PATHS: LazyLock<Globs> = LazyLock::new(|| {
    wide(&["/**/graphql", "/**/gql", "/graphql/**", "/gql/**", "/api/graphql/**"])
});

fn wide(patterns: &[&str]) -> Globs {
    let globs: Vec<_> = patterns.iter().flat_map(|pattern| Glob::parse(pattern)).collect();
    Globs::new(&globs, Width::Wide)
}

#[derive(Clone, Copy, Debug)]
pub struct Asked<'a> {
    pub host: &'a Host,
    pub port: u16,
    /// As it was sent. The caller refuses a header or a parameter that overrides it.
    pub method: &'a str,
    pub path: &'a Path,
    pub query: Option<&'a str>,
    /// What the body asks for. Empty unless `Judge::body_need` called for a look.
    pub acts: &'a [Act],
    /// Whether it carries a credential other than a secret's placeholder.
    pub foreign_credential: bool,
}

/// How to read a request's body before it is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    None,
    Graphql,
    GitPush,
}

/// A request of git's smart HTTP protocol, spelled as git spells it.
#[derive(Clone, Copy, PartialEq)]
pub enum GitCall {
    Fetch,
    /// Asks for the refs that a push can update.
    Prepare,
    Push,
}

impl Asked<'_> {
    /// Some servers also split a query at `;`.
    fn parameters(&self) -> impl Iterator<Item = (String, String)> {
        let parts = self.query.into_iter().flat_map(|query| query.split(';'));
        parts.flat_map(|part| form_urlencoded::parse(part.as_bytes()).into_owned())
    }

    /// The call, and the path of its repository.
    pub(super) fn git_call(&self) -> Option<(GitCall, &str)> {
        let (call, ending) = match (self.method, self.query) {
            ("GET" | "HEAD", None | Some("service=git-upload-pack")) => {
                (GitCall::Fetch, "/info/refs")
            }
            ("GET" | "HEAD", Some("service=git-receive-pack")) => (GitCall::Prepare, "/info/refs"),
            ("POST", None) if self.path.as_str().ends_with(RECEIVE_PACK) => {
                (GitCall::Push, "/git-receive-pack")
            }
            ("POST", None) => (GitCall::Fetch, "/git-upload-pack"),
            _ => return None,
        };
        Some((call, self.path.as_str().strip_suffix(ending)?))
    }

    /// Whether the path is one that nothing but GraphQL is served at.
    pub(super) fn is_at_usual_graphql_path(&self) -> bool {
        let is_version = |segment: &str| {
            segment.strip_prefix('v').is_some_and(|number| number.parse::<u8>().is_ok())
        };
        let segments: Vec<_> = self.path.segments().filter(|s| !s.is_empty()).take(4).collect();
        match segments.strip_prefix(&["api"]).unwrap_or(&segments) {
            ["graphql" | "gql"] => true,
            ["graphql", version] | [version, "graphql"] => is_version(version),
            _ => false,
        }
    }

    /// Whether a GraphQL server would run it, at whatever path it listens.
    pub(super) fn could_carry_graphql(&self) -> bool {
        self.method.eq_ignore_ascii_case("POST")
            || self.parameters().any(|(key, value)| {
                let is_graphql =
                    ["query", "extensions"].iter().any(|k| key.eq_ignore_ascii_case(k));
                is_graphql && value.contains('{')
            })
    }
}

/// Works out each reading of the path once, and only if a rule needs it.
pub struct Probe<'a> {
    pub asked: Asked<'a>,
    pub budget: &'a Budget,
    narrow: OnceCell<Text>,
    wide: OnceCell<Vec<Text>>,
}

impl<'a> Probe<'a> {
    pub fn new(asked: Asked<'a>, budget: &'a Budget) -> Probe<'a> {
        Probe { asked, budget, narrow: OnceCell::new(), wide: OnceCell::new() }
    }

    pub fn readings(&self, width: Width) -> &[Text] {
        let path = self.asked.path;
        match width {
            Width::Narrow => {
                std::slice::from_ref(self.narrow.get_or_init(|| reading::narrow(path.segments())))
            }
            Width::Wide => self.wide.get_or_init(|| reading::wide(path)),
        }
    }

    pub fn could_be_push(&self) -> bool {
        let by_query = |query| decode(query).to_ascii_lowercase().contains(RECEIVE_PACK);
        self.resembles(&PUSH_PATHS)
            || (!matches!(self.asked.method, "GET" | "HEAD")
                && self.asked.query.is_some_and(by_query))
    }

    pub fn resembles_graphql_path(&self) -> bool {
        self.asked.is_at_usual_graphql_path() || self.resembles(&GRAPHQL_PATHS)
    }

    fn resembles(&self, globs: &Globs) -> bool {
        self.readings(Width::Wide).iter().any(|text| globs.matches(text, self.budget))
    }
}
