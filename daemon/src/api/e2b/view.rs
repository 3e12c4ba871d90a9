//! Sandboxes as the SDKs read them.

use blastwall_protocol::rest::{OnExpiry, Sandbox};
use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::access::{Grant, token};
use super::notes::{NETWORK, NOTE, Note, is_paused};
use crate::api::Api;
use crate::limits;
use crate::sandbox::Caller;

/// The lowest that makes the SDKs use all that is here. They refuse later features themselves.
const ENVD_VERSION: &str = "0.6.4";

pub fn template_id(sandbox: &Sandbox) -> &str {
    sandbox.snapshot_id.as_ref().unwrap_or(&sandbox.template)
}

/// For a client that is about to use it.
pub fn connection(api: &Api, caller: &Caller, sandbox: &Sandbox) -> Value {
    let mut fields = identity(api, sandbox);
    for (name, grant) in
        [("envdAccessToken", Grant::Access), ("trafficAccessToken", Grant::Traffic)]
    {
        fields[name] = token(&api.service, grant, &sandbox.id, &caller.key).into();
    }
    fields
}

pub async fn detail(api: &Api, caller: &Caller, sandbox: &Sandbox) -> Value {
    let notes = api.service.notes(caller, &sandbox.id).await.unwrap_or_default();
    let (note, paused) = (Note::parse(notes.get(NOTE).map(String::as_str)), is_paused(sandbox));
    let without_deadline = if paused { 0 } else { limits::SECONDS as i64 };
    let on_timeout = if sandbox.on_expiry == OnExpiry::Pause { "pause" } else { "kill" };
    let egress = &sandbox.policy.egress;
    let details = json!({
        "startedAt": sandbox.created_at,
        "endAt": sandbox.expires_at.unwrap_or(Utc::now() + TimeDelta::seconds(without_deadline)),
        "diskSizeMB": sandbox.disk_mib,
        "state": if paused { "paused" } else { "running" },
        "metadata": sandbox.labels,
        "lifecycle": {"onTimeout": on_timeout, "autoResume": note.auto_resume},
        "allowInternetAccess": egress.allow.contains(&"*".into()),
        "pausedRetentionSeconds": api.service.current().retention.paused_seconds,
        "expiresAt": null,
    });
    let mut fields = identity(api, sandbox);
    for (name, value) in details.as_object().into_iter().flatten() {
        fields[name] = value.clone();
    }
    fields["network"] = notes.get(NETWORK).and_then(|text| text.parse().ok()).unwrap_or(json!({}));
    fields
}

fn identity(api: &Api, sandbox: &Sandbox) -> Value {
    json!({
        "sandboxID": sandbox.id,
        "templateID": template_id(sandbox),
        "alias": sandbox.template,
        "clientID": "blastwall",
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
        "domain": api.preview_url.split_once("*.").map(|(_, rest)| rest.trim_end_matches('/')),
    })
}
