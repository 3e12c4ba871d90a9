//! The routes of policies and approvals that more than one command uses.

use anyhow::Result;
use blastwall_protocol::rest::{Approval, CheckPolicy, Decide, Policy, PolicyCheck, StoredPolicy};
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sandboxes::{ID_LENGTH, PAGE_SIZE, SEARCH_DEPTH};
use super::{Client, decode, encode};
use crate::failure::hinted;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Approve,
    Deny,
}

/// The route of one of a list's items.
pub fn named(list: &str, name: &str) -> String {
    format!("{list}/{}", encode(name.trim()))
}

impl Client {
    pub async fn all<T: DeserializeOwned>(&self, list: &str) -> Result<Vec<T>> {
        self.collect(&format!("{list}?limit={PAGE_SIZE}"), usize::MAX, |_| true).await
    }

    pub async fn put<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        Ok(decode(self.call(|| self.bounded(Method::PUT, route).json(body)).await?).await?)
    }

    pub async fn stored_policy(&self, name: &str) -> Result<StoredPolicy> {
        Ok(self.get(&named("policies", name)).await?)
    }

    pub async fn check_policy(&self, check: &CheckPolicy) -> Result<PolicyCheck> {
        let request = || self.bounded(Method::POST, "policy-checks").json(check);
        Ok(decode(self.call(request).await?).await?)
    }

    pub async fn validate_policy(&self, policy: &Policy) -> Result<PolicyCheck> {
        let check = CheckPolicy { policy: Some(policy.clone()), ..CheckPolicy::default() };
        self.check_policy(&check).await
    }

    pub async fn decide(&self, id: &str, verdict: Verdict, answer: &Decide) -> Result<Approval> {
        let verb = if verdict == Verdict::Approve { "approve" } else { "deny" };
        let request = self.request(Method::POST, &format!("{}/{verb}", named("approvals", id)));
        Ok(decode(self.once(request.json(answer)).await?).await?)
    }

    /// The whole id of an approval or a key, for an id or a unique start or end of one.
    pub async fn resolve_among(&self, kind: &str, given: &str) -> Result<String> {
        #[derive(serde::Deserialize)]
        struct Item {
            id: String,
        }

        let part = given.trim().to_lowercase();
        let hint = format!("`blastwall {kind} ls` shows the ids");
        // Not repeated, since it may be a key itself.
        if !(1..=ID_LENGTH).contains(&part.len()) || !part.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(hinted(format!("that is no {kind}'s id"), hint));
        }
        if part.len() == ID_LENGTH {
            return Ok(part);
        }
        let route = format!("{kind}s?limit={PAGE_SIZE}");
        let mut found: Vec<Item> = self.collect(&route, SEARCH_DEPTH, |_| true).await?;
        found.retain(|Item { id }| id.starts_with(&part) || id.ends_with(&part));
        match found.len() {
            1 => Ok(found.remove(0).id),
            0 => Err(hinted(format!("no {kind}'s id starts or ends with `{given}`"), hint)),
            count => Err(hinted(format!("`{given}` matches {count} {kind}s"), hint)),
        }
    }
}
