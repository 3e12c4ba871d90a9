//! Template builds. The SDKs ask for one, upload its files, send its steps and poll its log.
//!
//! Until its steps come, a build is only in memory. It then becomes a Dockerfile's build.

mod context;
mod dockerfile;
mod status;

use std::collections::HashMap;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use blastwall_protocol::rest::{ImageConfig, TemplateState};
use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{self, Grant};
use super::{Others, refuse_others, unsupported};
use crate::api::extract::{Input, Path, Query};
use crate::api::problem::{Problem, Result};
use crate::api::{Shared, auth};
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Scope, check};

/// A template has no size of its own, so its image's variables keep what was asked for.
const SIZE_VARIABLES: [&str; 2] = ["E2B_CPU_COUNT", "E2B_MEMORY_MB"];
const REMEMBERED: TimeDelta = TimeDelta::days(1);

/// By the id that the client was given.
#[derive(Default)]
pub struct Requested(Mutex<HashMap<Id, Build>>);

#[derive(Clone)]
struct Build {
    tenant: String,
    key: String,
    name: String,
    size: [Option<u32>; 2],
    requested_at: DateTime<Utc>,
    /// Uploads' ids, by the hash that the client gave.
    uploads: HashMap<String, String>,
    /// The template's id, once it is being built.
    started: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Asked {
    #[serde(alias = "alias")]
    name: String,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub fn routes() -> Router<Shared> {
    Router::new()
        .route("/v3/templates", post(request))
        .route("/templates/{template}/files/{hash}", get(offer_upload))
        .route("/v2/templates/{template}/builds/{build}", post(dockerfile::start))
        .route("/templates/{template}/builds/{build}/status", get(status::read))
        .route("/templates/aliases/{template}", get(exists))
}

pub fn upload_route() -> Router<Shared> {
    Router::new().route("/templates/{template}/uploads/{build}/{hash}", put(upload))
}

/// Every name has one version, which E2B would call `default`.
pub fn untagged(name: &str) -> Result<&str> {
    match name.split_once(':') {
        None => Ok(name),
        Some((name, "default")) => Ok(name),
        Some(_) => Err(unsupported("template tags")),
    }
}

/// The vCPUs and the memory that its build asked for.
pub fn size(config: &ImageConfig) -> [Option<u32>; 2] {
    SIZE_VARIABLES.map(|name| config.env.get(name)?.parse().ok())
}

impl Requested {
    /// Only the key that asked for a build can see it.
    fn with<T>(&self, caller: &Caller, id: &str, work: impl FnOnce(&mut Build) -> T) -> Result<T> {
        let mut all = self.0.lock();
        let build = id.parse().ok().and_then(|id| all.get_mut(&id));
        build.filter(|build| build.key == caller.key).map(work).ok_or_else(unknown)
    }
}

fn unknown() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "build_not_found", "there is no such build")
        .hint("a restart of the daemon forgets them; `blastwall template ls --all` has the outcome")
}

async fn request(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(asked, _): Input<Asked>,
) -> Result<(StatusCode, Json<Value>)> {
    caller.need(Scope::Templates)?;
    refuse_others(&asked.others)?;
    let (name, id, now) = (untagged(&asked.name)?, Id::generate(), Utc::now());
    check::name("name", name)?;
    api.service.current().shape(asked.cpu_count, asked.memory_mib).map_err(Error::Invalid)?;
    let (mut all, most) = (api.e2b.builds.0.lock(), limits::REQUESTED_BUILDS);
    all.retain(|_, build| now - build.requested_at < REMEMBERED);
    if all.values().filter(|build| build.tenant == caller.tenant).count() >= most {
        return Err(Error::TooMany(format!("a tenant may ask for {most} builds a day")).into());
    }
    let build = Build {
        tenant: caller.tenant,
        key: caller.key,
        name: name.into(),
        size: [asked.cpu_count, asked.memory_mib],
        requested_at: now,
        uploads: HashMap::new(),
        started: None,
    };
    all.insert(id, build);
    let answer = json!({
        "templateID": name, "buildID": id, "public": false,
        "names": [name], "aliases": [name], "tags": [],
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// The request names no build, so it is for the key's latest of this name that has not started.
async fn offer_upload(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((name, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    check::require(hash.len() <= 128 && hex::decode(&hash).is_ok(), || {
        "the hash is not hex".into()
    })?;
    let waits =
        |build: &Build| build.key == caller.key && build.name == name && build.started.is_none();
    let latest =
        api.e2b.builds.0.lock().iter().filter(|(_, it)| waits(it)).map(|(id, _)| *id).max();
    let id = latest.ok_or_else(unknown)?;
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure = api.service.config.tls.is_some() || text("x-forwarded-proto") == Some("https");
    let scheme = if is_secure { "https" } else { "http" };
    let host = text(header::HOST.as_str()).ok_or_else(|| Problem::invalid("`Host` is required"))?;
    let path = format!("/templates/{name}/uploads/{id}/{hash}");
    let token = access::token(&api.service, Grant::Upload, &path, &caller.key);
    let url = format!("{scheme}://{host}{path}?token={token}");
    Ok((StatusCode::CREATED, Json(json!({"present": false, "url": url}))))
}

/// The SDKs send no key with an upload.
pub async fn by_url(
    State(api): State<Shared>,
    mut query: Query,
    request: Request,
    next: Next,
) -> Result<Response> {
    let token = query.optional::<String>("token")?.unwrap_or_default();
    let caller = access::holder(&api.service, Grant::Upload, request.uri().path(), &token);
    let caller = caller.ok_or_else(|| access::refuse("the URL's token is not valid"))?;
    Ok(auth::run_as(&api, caller, request, next).await)
}

async fn upload(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((_, build, hash)): Path<(String, String, String)>,
    body: Body,
) -> Result<StatusCode> {
    let builds = &api.e2b.builds;
    builds
        .with(&caller, &build, |build| build.started.is_none())?
        .then_some(())
        .ok_or_else(unknown)?;
    let upload = context::receive(&api.service, &caller, body).await?;
    if let Some(earlier) =
        builds.with(&caller, &build, |build| build.uploads.insert(hash, upload))?
    {
        api.service.delete_upload(&caller, &earlier).await.ok();
    }
    Ok(StatusCode::OK)
}

async fn exists(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let template = api.builds.inspect(&caller, untagged(&name)?).await?;
    if template.state != TemplateState::Ready && template.created_at.is_some() {
        return Err(api.service.no_template(&caller, &name).into());
    }
    Ok(Json(json!({"templateID": template.name, "public": false})))
}
