//! A build's state and log, for a client that polls.

use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use blastwall_protocol::rest::{BuildEvent, TemplateState};
use chrono::Utc;
use futures::StreamExt;
use serde_json::{Value, json};

use crate::api::Shared;
use crate::api::extract::{Path, Query};
use crate::api::problem::Result;
use crate::sandbox::Caller;

const LINES: usize = 100;
/// How long an answer waits for more lines of a build that goes on.
const GATHERING: Duration = Duration::from_secs(1);

pub async fn read(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((name, id)): Path<(String, String)>,
    mut query: Query,
) -> Result<Json<Value>> {
    let skip = query.optional("logsOffset")?.unwrap_or(0);
    let mut answer = json!({"templateID": name, "buildID": id, "status": "waiting", "logs": [], "logEntries": []});
    let Some(started) = api.e2b.builds.with(&caller, &id, |build| build.started.clone())? else {
        return Ok(Json(answer));
    };
    // Before the log is read, so that no line comes after the end has been told.
    let template = api.builds.inspect(&caller, &started).await?;
    let patience = if template.state.is_pending() { GATHERING } else { Duration::from_secs(3600) };
    let lines = api.builds.follow(&caller, &started, skip).await?;
    let lines: Vec<_> = lines.take(LINES).take_until(tokio::time::sleep(patience)).collect().await;
    let mut entries = Vec::new();
    for line in lines {
        // The client counts these, so each line of the log must give one.
        let (level, at, message) = match line? {
            BuildEvent::End { .. } => break,
            BuildEvent::Step { at, text } => ("info", at, text),
            BuildEvent::Output { text } => ("info", Utc::now(), text.trim_end().into()),
            BuildEvent::Progress { done_bytes, total_bytes } => {
                ("debug", Utc::now(), format!("{done_bytes} of {total_bytes} bytes"))
            }
            BuildEvent::Unknown => ("debug", Utc::now(), String::new()),
        };
        entries.push(json!({"timestamp": at, "level": level, "message": message}));
    }
    answer["logEntries"] = entries.into();
    answer["status"] = match template.state {
        TemplateState::Queued | TemplateState::Building => "building",
        TemplateState::Ready | TemplateState::Replaced => "ready",
        TemplateState::Failed | TemplateState::Unknown => "error",
    }
    .into();
    if let Some(failure) = template.failure {
        answer["reason"] = json!({"message": failure.detail});
    }
    Ok(Json(answer))
}
