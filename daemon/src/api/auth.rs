//! API keys. Only their hashes are held, so a lookup's timing says nothing about a key.

use std::collections::HashMap;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::Shared;
use super::problem::Problem;
use crate::id::sha256;
use crate::sandbox::Caller;
use crate::store::Store;

pub struct Keys(HashMap<String, Caller>);

impl Keys {
    /// `admin_key` replaces the one before it, so deleting `admin.key` and restarting rotates it.
    pub async fn load(store: &Store, admin_key: &str) -> anyhow::Result<Self> {
        store.set_admin_key(&sha256(admin_key.as_bytes())).await?;
        let keys = store.api_keys().await?.into_iter();
        Ok(Self(keys.map(|(hash, tenant)| (hash, Caller { tenant })).collect()))
    }

    fn caller(&self, request: &Request) -> Result<Caller, Problem> {
        let refuse = |detail| {
            Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail)
                .hint("send `Authorization: Bearer KEY`; the first key is in admin.key in the state directory")
        };
        let value = request
            .headers()
            .get(header::AUTHORIZATION)
            .ok_or_else(|| refuse("the request has no API key"))?;
        let bearer = value.to_str().ok().and_then(|value| value.split_once(' '));
        let (_, key) = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refuse("the Authorization header does not hold a Bearer key"))?;
        self.0
            .get(&sha256(key.trim().as_bytes()))
            .cloned()
            .ok_or_else(|| refuse("the API key is not valid"))
    }
}

pub async fn require_key(
    State(api): State<Shared>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let caller = api.keys.caller(&request)?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}
