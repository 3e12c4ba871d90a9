//! Creating, connecting to, pausing and killing sandboxes.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, CreateSandbox, OnExpiry, ResumeSandbox, UpdateSandbox};
use chrono::{TimeDelta, Utc};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::access::unended;
use super::network::{self, Network};
use super::notes::{Note, is_paused};
use super::{Others, refuse_others, snapshots, templates, view};
use crate::api::Shared;
use crate::api::extract::{Input, Path};
use crate::api::problem::{Problem, Result};
use crate::sandbox::{Caller, Error, Extras, Scope, check};

const DEFAULT_TIMEOUT: u64 = 300;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    /// Every sandbox needs its token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDK starts the gateway itself, with a command.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// For each request that changes a sandbox's state or deadline.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Change {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

/// The shortest deadline is a second.
pub fn ttl(timeout: Option<u64>) -> Option<Option<u64>> {
    Some(Some(timeout.unwrap_or(DEFAULT_TIMEOUT).max(1)))
}

pub async fn create(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(asked, once): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    caller.need(Scope::Sandboxes)?;
    refuse_others(&asked.others)?;
    let (service, network) = (&api.service, asked.network.unwrap_or_default());
    let mut policy = network::default_policy(service, &caller)?;
    policy.egress = network.egress(policy.egress, asked.allow_internet_access)?;
    let pauses = asked.auto_pause == Some(true);
    let mut request = CreateSandbox {
        vcpus: asked.cpu_count,
        memory_mib: asked.memory_mib,
        ttl_seconds: ttl(asked.timeout),
        on_expiry: pauses.then_some(OnExpiry::Pause),
        env: asked.env_vars.unwrap_or_default(),
        labels: asked.metadata.unwrap_or_default(),
        policy: Some(policy),
        ..CreateSandbox::default()
    };
    let name = templates::untagged(asked.template.as_deref().unwrap_or("base"))?;
    match service.find_template(&caller, name).await {
        Ok(template) => {
            let [vcpus, memory_mib] = templates::size(&template.config);
            request.vcpus = request.vcpus.or(vcpus);
            request.memory_mib = request.memory_mib.or(memory_mib);
            request.template = Some(name.into());
        }
        Err(missing @ Error::TemplateNotFound { .. }) => {
            let snapshot = service.inspect_snapshot(&caller, name).await.map_err(|_| missing)?;
            request.boot = snapshot.labels.contains_key(snapshots::DISK_ONLY);
            request.snapshot_id = Some(snapshot.id);
        }
        Err(error) => return Err(error.into()),
    }
    let is_public = network.allow_public_traffic != Some(false) && caller.has(Scope::Use);
    let note = Note {
        keys: vec![caller.key.clone()],
        public_by: is_public.then(|| caller.key.clone()),
        masked_host: network.masked_host()?,
        auto_resume: asked.auto_resume.is_some_and(|auto| auto.enabled),
        boots_after_expiry: pauses && asked.auto_pause_memory == Some(false),
        boots_after_pause: None,
    };
    let mut notes = note.into_notes();
    network.note_in(&mut notes);
    let extras = Extras { notes, headers: network.headers()? };
    let sandbox = service.create_with(&caller, request, extras, once).await?;
    Ok((StatusCode::CREATED, Json(view::connection(&api, &caller, &sandbox))))
}

/// Resumes a paused sandbox, and only ever extends the deadline of a running one.
pub async fn connect(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(asked, _): Input<Change>,
) -> Result<(StatusCode, Json<Value>)> {
    caller.need_within(Scope::Sandboxes)?;
    refuse_others(&asked.others)?;
    let (service, ttl_seconds) = (&api.service, ttl(asked.timeout));
    let seconds = check::seconds("timeout", ttl_seconds.flatten())?.unwrap_or_default();
    let sandbox = unended(service.inspect(&caller, &id).await?)?;
    let was_paused = is_paused(&sandbox);
    let wanted = Utc::now() + TimeDelta::seconds(seconds as i64);
    if was_paused || sandbox.expires_at.is_some_and(|time| time < wanted) {
        service.update(&caller, &id, UpdateSandbox { ttl_seconds, labels: None }).await?;
    }
    if was_paused {
        let boot = asked.memory == Some(false) || Note::of(service, &id).boots();
        service.resume(&caller, &id, ResumeSandbox { boot, wait_seconds: None }).await?;
    }
    let key = caller.key.clone();
    let connected = |note: &mut Note| {
        note.boots_after_pause = None;
        note.add_key(key);
    };
    let sandbox = Note::edit(service, &caller, &id, connected).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(view::connection(&api, &caller, &sandbox))))
}

pub async fn set_timeout(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(asked, _): Input<Change>,
) -> Result<StatusCode> {
    refuse_others(&asked.others)?;
    let timeout = asked.timeout.ok_or_else(|| Problem::invalid("`timeout` is required"))?;
    let change = UpdateSandbox { ttl_seconds: ttl(Some(timeout)), labels: None };
    api.service.update(&caller, &id, change).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(asked, _): Input<Change>,
) -> Result<StatusCode> {
    caller.need_within(Scope::Sandboxes)?;
    refuse_others(&asked.others)?;
    let service = api.service.clone();
    let sandbox = unended(service.inspect(&caller, &id).await?)?;
    if sandbox.state == rest::State::Paused && Note::of(&service, &id).sleeps(&sandbox) {
        return Err(Error::Paused.into());
    }
    // The note comes first, or a request could wake the sandbox before it is written.
    let pause = async move {
        let note = async |boots| {
            Note::edit(&service, &caller, &id, move |note| note.boots_after_pause = boots).await
        };
        note(Some(asked.memory == Some(false))).await?;
        let paused = service.pause(&caller, &id).await;
        if paused.is_err() {
            note(None).await.ok();
        }
        paused
    };
    api.service.detach(pause).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn kill(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    caller.need_within(Scope::Sandboxes)?;
    unended(api.service.inspect(&caller, &id).await?)?;
    api.service.destroy(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
