//! The routes that create, find and destroy sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{CreateSandbox, Sandbox, UpdateSandbox};
use reqwest::Method;

use super::{ANSWER_LIMIT, ApiError, Client, encode};
use crate::failure::hinted;
use crate::options::Pair;

const EXTEND_LIMIT: Duration = Duration::from_secs(15);
pub(super) const ID_LENGTH: usize = 32;
pub(super) const PAGE_SIZE: usize = 100;
/// How much history a short id is looked for in.
pub(super) const SEARCH_DEPTH: usize = 1000;

impl Client {
    pub const LIVE_STATES: [&str; 5] = ["starting", "running", "pausing", "paused", "resuming"];

    pub async fn create(&self, sandbox: &CreateSandbox) -> Result<Sandbox> {
        self.post("sandboxes", sandbox).await
    }

    /// One attempt to move the deadline.
    pub async fn extend(&self, id: &str, ttl: Duration) -> Result<(), ApiError> {
        let update = UpdateSandbox { ttl_seconds: Some(Some(ttl.as_secs())), labels: None };
        let request = self.request(Method::PATCH, &format!("sandboxes/{id}")).json(&update);
        self.send(request.timeout(EXTEND_LIMIT)).await.map(drop)
    }

    pub async fn destroy(&self, id: &str) -> Result<(), ApiError> {
        let route = format!("sandboxes/{id}");
        self.call(|| self.request(Method::DELETE, &route).timeout(ANSWER_LIMIT)).await.map(drop)
    }

    /// Up to `limit` sandboxes, newest first, that have all the labels and are in one of the
    /// states. No states means any.
    pub async fn list(
        &self,
        states: &[&str],
        labels: &[Pair],
        limit: usize,
    ) -> Result<Vec<Sandbox>> {
        let mut filters: Vec<_> = states.iter().map(|state| format!("&state={state}")).collect();
        if filters.is_empty() {
            filters.push(String::new());
        }
        let lists = filters.iter().map(|filter| self.pages(filter, labels, limit));
        let found = futures::future::try_join_all(lists).await?.into_iter().flatten();
        // A sandbox that changes state can be in two lists. Ids sort by time of creation.
        let by_id: BTreeMap<_, _> = found.map(|sandbox| (sandbox.id.clone(), sandbox)).collect();
        Ok(by_id.into_values().rev().take(limit).collect())
    }

    async fn pages(&self, filter: &str, labels: &[Pair], limit: usize) -> Result<Vec<Sandbox>> {
        let mut first = format!("sandboxes?limit={PAGE_SIZE}{filter}");
        if let Some((key, value)) = labels.first() {
            first += &format!("&label={}", encode(format!("{key}={value}")));
        }
        let labelled = |sandbox: &Sandbox| {
            labels.iter().all(|(key, value)| sandbox.labels.get(key) == Some(value))
        };
        self.collect(&first, limit, labelled).await
    }

    /// The whole id for an id, or for a unique start or end of one. Live sandboxes come first.
    pub async fn resolve(&self, given: &str) -> Result<String> {
        let part = given.trim().to_lowercase();
        let hint = "`blastwall ls --all` shows the ids";
        if !(1..=ID_LENGTH).contains(&part.len()) || !part.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(hinted(format!("`{given}` is not a sandbox id"), hint));
        }
        if part.len() == ID_LENGTH {
            return Ok(part);
        }
        for (states, limit) in [(&Self::LIVE_STATES[..], usize::MAX), (&["ended"], SEARCH_DEPTH)] {
            let ids = self.list(states, &[], limit).await?.into_iter().map(|sandbox| sandbox.id);
            let ids: Vec<_> =
                ids.filter(|id| id.starts_with(&part) || id.ends_with(&part)).collect();
            match ids.as_slice() {
                [] => {}
                [id] => return Ok(id.clone()),
                _ => {
                    return Err(hinted(
                        format!("`{given}` matches {} sandboxes", ids.len()),
                        "give more of the id; ids differ most at the end",
                    ));
                }
            }
        }
        Err(hinted(format!("no sandbox's id starts or ends with `{given}`"), hint))
    }
}
