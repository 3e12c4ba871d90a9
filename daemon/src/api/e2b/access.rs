//! Who is asking. A token is derived from a sandbox and a key, so it is stored nowhere, lasts
//! through pauses and restarts, and stops working when its key does.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use blastwall_protocol::rest;
use ring::digest::{SHA256, digest};
use tokio::sync::Semaphore;

use super::notes::{NOTE, Note};
use super::{SANDBOX_HEADER, header};
use crate::api::extract::Query;
use crate::api::problem::{Problem, Result};
use crate::api::{Shared, auth};
use crate::id::sha256;
use crate::sandbox::{Caller, Error, Service};

pub const KEY_HEADER: &str = "x-api-key";
pub const TOKEN_HEADER: &str = "x-access-token";
pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

/// Anyone can ask for a search of all sandboxes, so those take turns.
static SEARCH: Semaphore = Semaphore::const_new(1);

#[derive(Clone, Copy, Debug)]
pub enum Grant {
    /// Commands, files and ports.
    Access,
    Traffic,
    /// One file of a build.
    Upload,
}

pub fn token(service: &Service, grant: Grant, subject: &str, key: &str) -> String {
    let derived = service.vault.derive(&format!("e2b {grant:?} {subject} {key}"));
    format!("{}-{key}", hex::encode(&derived[..20]))
}

pub fn holder(service: &Service, grant: Grant, subject: &str, given: &str) -> Option<Caller> {
    let key = given.split_once('-')?.1;
    same(&token(service, grant, subject, key), given).then(|| service.keys.by_id(key))?
}

/// By their hashes, so that the time it takes says nothing.
fn same(ours: &str, theirs: &str) -> bool {
    sha256(ours.as_bytes()) == sha256(theirs.as_bytes())
}

pub fn refuse(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail)
}

pub async fn by_key(State(api): State<Shared>, request: Request, next: Next) -> Result<Response> {
    let key =
        request.headers().get(KEY_HEADER).ok_or_else(|| refuse("the request has no X-API-KEY"))?;
    let caller = key_holder(&api.service, key).ok_or_else(|| refuse("the API key is not valid"))?;
    Ok(auth::run_as(&api, caller, request, next).await)
}

pub fn key_in(service: &Service, headers: &HeaderMap) -> Option<Caller> {
    key_holder(service, headers.get(KEY_HEADER)?)
}

/// Some SDKs insist on their own prefix, so a key may have that in place of ours.
pub fn key_holder(service: &Service, key: &HeaderValue) -> Option<Caller> {
    let key = key.to_str().ok()?.trim();
    service.keys.holder(&key.strip_prefix("e2b_").map_or(key.into(), |rest| format!("bw_{rest}")))
}

/// The caller that handlers get is limited to the one sandbox, which is not asleep.
pub async fn by_token(
    State((api, is_port)): State<(Shared, bool)>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let service = &api.service;
    let (caller, id) = match header(&request, SANDBOX_HEADER) {
        Some(id) => {
            let by = |grant, name| holder(service, grant, id, header(&request, name)?);
            let traffic = || by(Grant::Traffic, TRAFFIC_HEADER).filter(|_| is_port);
            let caller = by(Grant::Access, TOKEN_HEADER).or_else(traffic);
            let problem = "the access token is missing or wrong, or its API key no longer works";
            (caller.ok_or_else(|| refuse(problem))?, id.to_owned())
        }
        None => {
            let query = Query::parse(request.uri().query().unwrap_or_default());
            by_signature(&api, query, request.method() == Method::POST).await?
        }
    };
    let caller = caller.limited_to(id.parse().map_err(|_| Error::SandboxNotFound(id.clone()))?);
    awake(service, &caller, &id).await?;
    Ok(auth::run_as(&api, caller, request, next).await)
}

/// Refuses a sandbox that has ended, or that a request must not wake.
pub async fn awake(service: &Service, caller: &Caller, id: &str) -> Result<()> {
    let sandbox = unended(service.inspect(caller, id).await?)?;
    if Note::of(service, id).sleeps(&sandbox) {
        return Err(Problem::from(Error::Paused).hint("`connect` resumes it"));
    }
    Ok(())
}

pub fn unended(sandbox: rest::Sandbox) -> Result<rest::Sandbox, Error> {
    sandbox.ended.clone().map_or(Ok(sandbox), |ended| Err(Error::Ended(ended)))
}

/// The sandbox of this node's that a URL with this query was signed for, even if that has expired.
pub async fn signed_for(api: &Shared, query: &str, writes: bool) -> Option<String> {
    search(api, Query::parse(query), writes).await.ok().map(|(_, id, _)| id)
}

async fn by_signature(api: &Shared, query: Query, writes: bool) -> Result<(Caller, String)> {
    let (caller, id, expiry) = search(api, query, writes).await?;
    if expiry.is_some_and(|time| time < chrono::Utc::now().timestamp()) {
        return Err(refuse("signature is already expired"));
    }
    Ok((caller, id))
}

/// A signed URL names no sandbox, so each token that was given out is tried.
async fn search(
    api: &Shared,
    mut query: Query,
    writes: bool,
) -> Result<(Caller, String, Option<i64>)> {
    let signature: String =
        query.optional("signature")?.ok_or_else(|| refuse("the request has no signature"))?;
    let expiry: Option<i64> = query.optional("signature_expiration")?;
    let [path, user] = ["path", "username"].map(|name| query.optional::<String>(name));
    let operation = if writes { "write" } else { "read" };
    let before =
        format!("{}:{operation}:{}:", path?.unwrap_or_default(), user?.unwrap_or_default());
    let after = expiry.map(|time| format!(":{time}")).unwrap_or_default();
    crate::sandbox::check::c_string("path", before.as_bytes(), 2 * crate::limits::PATH_BYTES)?;

    let (service, turn) = (api.service.clone(), SEARCH.acquire().await);
    let search = move || {
        let _turn = turn;
        service.notes_called(NOTE).into_iter().find_map(|(id, note)| {
            let id = id.to_string();
            let signed = |key: &&String| {
                let text = format!("{before}{}{after}", token(&service, Grant::Access, &id, key));
                let hash = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, text.as_bytes()));
                // An unescaped `+` has been read as a space.
                same(&format!("v1_{hash}"), &signature.replace(' ', "+"))
            };
            let caller = service.keys.by_id(Note::parse(Some(&note)).keys.iter().find(signed)?)?;
            Some((caller, id))
        })
    };
    let found = tokio::task::spawn_blocking(search).await;
    let found = found.map_err(|error| Error::Internal(error.into()))?;
    found
        .map(|(caller, id)| (caller, id, expiry))
        .ok_or_else(|| refuse("the signature is not valid"))
}
