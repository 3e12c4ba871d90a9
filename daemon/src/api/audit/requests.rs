//! Turns requests into entries of the audit log. Of what a client sends, an entry takes only the ids
//! in the route and a file's path.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;
use blastwall_protocol::rest::Problem;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::json;

use crate::api::extract::Query;
use crate::api::{Shared, e2b};
use crate::audit::{Audit, Draft, HOST};
use crate::id::Id;
use crate::sandbox::{Caller, excerpt};

/// A read is recorded if its route has one of these parts, since it takes someone's data out.
const DISCLOSING: [&str; 8] =
    ["files", "archive", "ports", "tunnels", "attach", "output", "artifacts", "export"];
const TO_GUEST: &str = "guest_port";

/// Operations' ids, by route and method.
static OPERATIONS: LazyLock<HashMap<String, Vec<(&str, String)>>> = LazyLock::new(|| {
    let routes = crate::api::openapi().paths.paths.into_iter().map(|(route, item)| {
        let methods = ["GET", "PUT", "POST", "PATCH", "DELETE"].into_iter();
        let operations = methods.zip([item.get, item.put, item.post, item.patch, item.delete]);
        let ids = operations.filter_map(|(method, it)| Some((method, it?.operation_id?)));
        (route.replace("{*", "{"), ids.collect())
    });
    routes.collect()
});

/// A request, as it was before any layer changed it.
pub struct Asked {
    pub id: String,
    pub method: &'static str,
    pub route: Option<MatchedPath>,
    pub uri: Uri,
    pub client: Option<IpAddr>,
}

impl Asked {
    pub fn route(&self) -> &str {
        self.route.as_ref().map_or("unmatched", MatchedPath::as_str)
    }

    pub fn operation(&self) -> &'static str {
        if self.route().starts_with("/v1/sandboxes/{id}/ports/") {
            return TO_GUEST;
        }
        if self.route() == crate::api::mcp::ROUTE {
            return "mcp";
        }
        let method = if self.method == "HEAD" { "GET" } else { self.method };
        if let Some(operation) = e2b::operation(method, self.route()) {
            return operation;
        }
        let mut known = OPERATIONS.get(&self.route().replace("{*", "{")).into_iter().flatten();
        known.find(|(its, _)| *its == method).map_or("unknown", |(_, id)| id)
    }

    fn is_recorded(&self) -> bool {
        // E2B's clients poll with a POST.
        let changes = !matches!(self.method, "GET" | "HEAD" | "OPTIONS")
            && !self.route().ends_with("/GetWatcherEvents");
        changes
            || self.operation() == TO_GUEST
            || self.route().split('/').any(|part| DISCLOSING.contains(&part))
    }

    /// A name is kept only if the request succeeded. Otherwise it may be a secret or a key that was
    /// pasted in its place.
    fn entry(&self, family: &str, caller: Option<&Caller>, response: Option<&Response>) -> Draft {
        let status = response.map(Response::status);
        let problem = response.and_then(|response| response.extensions().get::<Problem>());
        let outcome = match (status, problem) {
            (None, _) => "abandoned",
            (_, Some(_)) if family == "refused" => "refused",
            (_, Some(_)) => "failed",
            (_, None) => "succeeded",
        };
        let mut draft = Draft::new(
            caller.map_or(HOST, |caller| &caller.tenant),
            format!("{family}.{}", self.operation()),
            json!({"method": self.method, "outcome": outcome, "status": status.map(u16::from)}),
        );
        draft.request = Some(self.id.clone());
        draft.client = self.client.map(|address| address.to_string());
        if let Some(problem) = problem {
            draft.detail["code"] = problem.code.as_str().into();
        }
        if let Some(Caller { key, sandbox, .. }) = caller {
            if !self.route().starts_with("/v1/") {
                draft.sandbox = sandbox.map(String::from);
            }
            let acting = key.split_once('@');
            draft.key = Some(acting.map_or(key.as_str(), |(id, _)| id).into());
            if acting.is_some() {
                draft.detail["by_operator"] = true.into();
            }
            if let Ok(Some(path)) = Query::parse(self.uri.query().unwrap_or_default()).bytes("path")
                && self.operation() != TO_GUEST
            {
                draft.detail["path"] = String::from_utf8_lossy(&path).into();
            }
        }
        for (pattern, given) in self.route().split('/').zip(self.uri.path().split('/')) {
            let given = percent_decode_str(given).decode_utf8_lossy();
            let is_safe = outcome == "succeeded" || given.parse::<Id>().is_ok();
            match pattern {
                "{port}" => draft.detail["port"] = given.parse::<u16>().ok().into(),
                _ if !is_safe || !pattern.starts_with('{') || pattern.starts_with("{*") => {}
                "{id}" if self.route().contains("/sandboxes/{id}") => {
                    draft.sandbox = Some(excerpt(&given));
                }
                _ => drop(draft.object.get_or_insert(excerpt(&given))),
            }
        }
        draft
    }
}

/// Records a request that is dropped before its answer: what it began may still take effect.
struct Underway<'a>(Option<(&'a Audit, &'a Asked, &'a Caller)>);

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        if let Some((audit, asked, caller)) = self.0 {
            audit.record(asked.entry("request", Some(caller), None));
        }
    }
}

/// Runs once the caller is known. Refusals are left to `record_refusal`, which sees all of them.
pub async fn record(State(api): State<Shared>, request: Request, next: Next) -> Response {
    let known = request.extensions();
    let known = known.get::<Arc<Asked>>().cloned().zip(known.get::<Caller>().cloned());
    let Some((asked, caller)) = known else { return next.run(request).await };
    let audit = &*api.service.audit;
    let mut underway = Underway(asked.is_recorded().then_some((audit, &*asked, &caller)));
    let mut response = next.run(request).await;
    if underway.0.take().is_some() && refusal(&response).is_none() {
        let mut draft = asked.entry("request", Some(&caller), Some(&response));
        let creates = matches!(response.status(), StatusCode::CREATED | StatusCode::ACCEPTED);
        if creates && asked.operation() != TO_GUEST {
            response = name_what_was_made(response, &asked, &mut draft).await;
        }
        audit.record(draft);
    }
    response.extensions_mut().insert(caller.clone());
    response
}

pub fn record_refusal(audit: &Audit, asked: &Asked, response: &Response) {
    if let Some(reason) = refusal(response) {
        let entry = asked.entry("refused", response.extensions().get(), Some(response));
        audit.record_repeatable(reason, entry);
    }
}

/// A guest's server or filesystem may refuse too, but that is not the daemon's doing.
fn refusal(response: &Response) -> Option<&'static str> {
    let problem = response.extensions().get::<Problem>()?;
    match problem.status {
        401 => Some("unauthorized"),
        403 if problem.code != "permission_denied" => Some("forbidden"),
        429 => Some("limited"),
        _ => None,
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Made {
    #[serde(alias = "sandboxID", alias = "snapshotID", alias = "buildID")]
    id: Option<String>,
    name: Option<String>,
    items: Vec<Made>,
    sandbox: Option<Box<Made>>,
}

async fn name_what_was_made(response: Response, asked: &Asked, draft: &mut Draft) -> Response {
    // With an exact size it is in memory already, and no stream.
    if response.body().size_hint().exact().is_none() {
        return response;
    }
    let (head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let made = match bytes.first() {
        Some(b'[') => serde_json::from_slice(&bytes).map(|items| Made { items, ..Made::default() }),
        _ => serde_json::from_slice(&bytes),
    };
    let Made { id, name, items, .. } = made.unwrap_or_default();
    if let Some(name) = &name {
        draft.detail["name"] = name.as_str().into();
    }
    let children: Vec<_> = items.into_iter().filter_map(|item| item.sandbox?.id).collect();
    if !children.is_empty() {
        draft.detail["children"] = children.into();
    }
    match asked.operation() {
        "create_sandbox" => draft.sandbox = id,
        _ => draft.object = id.or(name).or(draft.object.take()),
    }
    Response::from_parts(head, Body::from(bytes))
}
