//! Watches of a directory, as a stream or by polling.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use blastwall_protocol::rest::WatchEvent;
use futures::StreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Call, entries, wire};
use crate::api::extract::Input;
use crate::api::problem::{Problem, Result};
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Error, Watch};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Asked {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

/// The polled ones, by sandbox and id.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<(String, String), Arc<Watcher>>>);

struct Watcher {
    tenant: String,
    asked: Asked,
    user: Option<String>,
    /// With the events that no answer has carried yet.
    watch: tokio::sync::Mutex<(Watch, Vec<WatchEvent>)>,
    used: Notify,
}

fn ended(why: &str) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "watch_ended", why)
}

/// `None` for what is no change.
async fn change(call: &Call, asked: &Asked, event: WatchEvent) -> Result<Option<Value>> {
    let (kind, name) = match event {
        WatchEvent::Created { path } | WatchEvent::MovedTo { path } => ("CREATE", path),
        WatchEvent::Modified { path } => ("WRITE", path),
        WatchEvent::Removed { path } => ("REMOVE", path),
        WatchEvent::MovedFrom { path } => ("RENAME", path),
        WatchEvent::Attributes { path } => ("CHMOD", path),
        WatchEvent::Gap => return Err(ended("changes were missed; list the directory again")),
        WatchEvent::End { reason } => return Err(ended(&reason)),
        WatchEvent::Start | WatchEvent::Keepalive | WatchEvent::Unknown => return Ok(None),
    };
    let mut change = json!({"type": format!("EVENT_TYPE_{kind}"), "name": name});
    let path = std::path::Path::new(&asked.path).join(name);
    if asked.include_entry
        && let Ok(info) = call.stat(&path.to_string_lossy()).await
    {
        change["entry"] = entries::show(&info);
    }
    Ok(Some(change))
}

pub(super) async fn stream(call: Call, body: Body) -> Result<Response> {
    let asked: Asked = wire::first(&mut wire::messages(body)).await?;
    let watch = call.api.service.watch_files(call.target(&asked.path), asked.recursive).await?;
    let shared = Arc::new((call, asked));
    let messages = watch.into_events().then(move |event| {
        let shared = shared.clone();
        async move {
            let change = change(&shared.0, &shared.1, event).await?;
            Ok(change.map_or(json!({"start": {}}), |change| json!({"filesystem": change})))
        }
    });
    Ok(wire::respond(messages, json!({"keepalive": {}})))
}

pub(super) async fn create(call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    let watch = call.api.service.watch_files(call.target(&asked.path), asked.recursive).await?;
    let Call { api, caller, sandbox, user } = call;
    let (key, cut) = ((sandbox, Id::generate().to_string()), watch.cut());
    let watch = tokio::sync::Mutex::new((watch, Vec::new()));
    let watcher =
        Arc::new(Watcher { tenant: caller.tenant, asked, user, watch, used: Notify::new() });
    {
        let (mut all, most) = (api.e2b.watchers.0.lock(), limits::WATCHERS);
        if all.values().filter(|other| other.tenant == watcher.tenant).count() >= most {
            return Err(Error::TooMany(format!("a tenant may have {most} polled watches")).into());
        }
        all.insert(key.clone(), watcher.clone());
    }
    let answer = Json(json!({"watcherId": key.1}));
    tokio::spawn(async move {
        let forgotten = async {
            let patience = Duration::from_secs(limits::WATCHER_SECONDS);
            while tokio::time::timeout(patience, watcher.used.notified()).await.is_ok()
                && api.e2b.watchers.0.lock().contains_key(&key)
            {}
        };
        tokio::select! {
            () = cut => {}
            () = forgotten => {}
        }
        api.e2b.watchers.0.lock().remove(&key);
    });
    Ok(answer)
}

pub(super) async fn poll(mut call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    let key = (call.sandbox.clone(), asked.watcher_id);
    let watcher = call.api.e2b.watchers.0.lock().get(&key).cloned();
    let watcher = watcher.ok_or_else(|| ended("there is no such watch; a pause ends one"))?;
    watcher.used.notify_one();
    call.user.clone_from(&watcher.user);
    let (watch, events) = &mut *watcher.watch.lock().await;
    let caught_up = watch.catch_up(events).await;
    // What came before an ending or a gap is given first.
    let count = events
        .iter()
        .position(|event| *event == WatchEvent::Gap)
        .map_or(events.len(), |at| at.max(1));
    if count == 0 {
        caught_up?;
    }
    let mut changes = Vec::new();
    for event in events.drain(..count).collect::<Vec<_>>() {
        changes.extend(change(&call, &watcher.asked, event).await?);
    }
    Ok(Json(json!({"events": changes})))
}

pub(super) async fn remove(call: Call, Input(asked, _): Input<Asked>) -> Json<Value> {
    let removed = call.api.e2b.watchers.0.lock().remove(&(call.sandbox, asked.watcher_id));
    removed.inspect(|watcher| watcher.used.notify_one());
    Json(json!({}))
}
