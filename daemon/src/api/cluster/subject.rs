//! What a request is about, as far as that decides its node.

use axum::extract::Request;
use axum::http::{Method, header};

use crate::api::e2b::SANDBOX_HEADER;
use crate::cluster::Listener;
use crate::id::Id;

#[derive(Debug, PartialEq)]
pub enum Subject {
    /// This node itself, which can answer without its database.
    Open,
    /// Any node can answer.
    Shared,
    /// The chores that one node does for all.
    Leader,
    Sandbox {
        id: Id,
        may_wake: bool,
    },
    Approval(Id),
    Preview(String),
    Signed {
        writes: bool,
    },
    Run(Id),
    /// By the template's name or id.
    Build(String),
    NewSandbox,
    NewRun,
    NewBuild,
    /// Requests with the same topic share something that is only in one node's memory.
    Conversation(Vec<u8>),
}

impl Subject {
    /// Whether the node that is asked chooses one for it.
    pub fn is_placed(&self) -> bool {
        matches!(self, Self::NewSandbox | Self::NewRun | Self::NewBuild | Self::Conversation(_))
    }

    pub fn of(listener: Listener, request: &Request) -> Self {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let sandbox = |id: &str, may_wake| {
            id.parse().map_or(Self::Shared, |id| Self::Sandbox { id, may_wake })
        };
        if listener == Listener::Previews {
            let label = text("host").unwrap_or_default().split('.').next().unwrap_or_default();
            let label = label.to_ascii_lowercase();
            return match label.split_once('-') {
                Some((_, id)) => sandbox(id, false),
                None => Self::Preview(label),
            };
        }
        if let Some(id) = text(SANDBOX_HEADER) {
            return sandbox(id.trim(), false);
        }
        let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy();
        let parts: Vec<_> = request.uri().path().split('/').skip(1).take(5).map(decode).collect();
        let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
        let is_post = request.method() == Method::POST;
        match parts[..] {
            ["healthz" | "readyz" | "metrics" | "openapi.json"] | ["console", ..] => Self::Open,
            ["v1" | "v2", "sandboxes"] | ["sandboxes"] if is_post => Self::NewSandbox,
            ["v1" | "v2", "sandboxes", id, ref rest @ ..] | ["sandboxes", id, ref rest @ ..] => {
                let wakes = |part: &&str| match *part {
                    "files" | "archive" | "ports" | "tunnels" => true,
                    "resume" | "connect" | "exec" | "processes" | "fork" | "rollback" => is_post,
                    _ => false,
                };
                sandbox(id, rest.first().is_some_and(wakes))
            }
            ["v1", "approvals", id, _] => id.parse().map_or(Self::Shared, Self::Approval),
            ["v1", "runs"] if is_post => Self::NewRun,
            ["v1", "runs", id, ..] => id.parse().map_or(Self::Shared, Self::Run),
            ["v1", "templates"] if is_post => Self::NewBuild,
            ["v1", "templates", name, ..] => Self::Build(name.into()),
            ["v2" | "v3", "templates", ..] | ["templates", ..] => Self::Conversation(b"e2b".into()),
            ["v1", "webhooks"] => Self::Leader,
            ["files"] => Self::Signed { writes: is_post },
            ["mcp"] => match request.headers().get(header::AUTHORIZATION) {
                Some(key) => Self::Conversation(key.as_bytes().into()),
                None => Self::Shared,
            },
            _ => Self::Shared,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_of_one_sandbox_or_run_goes_to_its_node() {
        let id = Id::generate();
        let (mut sandboxes, mut runs) = (0, 0);
        for route in crate::api::openapi().paths.paths.keys() {
            let path = route.replace("{id}", &id.to_string()).replace(['{', '}', '*'], "");
            let request = Request::get(&path).body(Default::default()).unwrap();
            let subject = Subject::of(Listener::Api, &request);
            if route.starts_with("/v1/sandboxes/") {
                assert!(
                    matches!(subject, Subject::Sandbox { id: its, .. } if its == id),
                    "{route}"
                );
                sandboxes += 1;
            } else if route.starts_with("/v1/runs/") {
                assert_eq!(subject, Subject::Run(id), "{route}");
                runs += 1;
            }
        }
        assert!(sandboxes > 20 && runs > 5);
    }
}
