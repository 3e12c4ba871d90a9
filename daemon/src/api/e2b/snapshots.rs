//! Snapshots, which E2B treats as templates, and forks.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, CreateSnapshot, Snapshot};
use serde::Deserialize;
use serde_json::{Value, json};

use super::lifecycle::ttl;
use super::listing::{Paged, paged};
use super::notes::Note;
use super::templates::untagged;
use super::{Others, error, refuse_others, view};
use crate::api::Shared;
use crate::api::extract::{Input, Path, Query};
use crate::api::problem::{Problem, Result};
use crate::sandbox::{Caller, Error};
use crate::store::Paging;

/// The label of a snapshot whose sandboxes boot from its disk.
pub const DISK_ONLY: &str = "e2b.disk_only";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Create {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u64>,
    #[serde(flatten)]
    others: Others,
}

fn show(snapshot: Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": Vec::from_iter(snapshot.name)})
}

pub async fn create(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(asked, once): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    refuse_others(&asked.others)?;
    let disk_only = (asked.memory == Some(false)).then(|| (DISK_ONLY.into(), "true".into()));
    let request = CreateSnapshot {
        name: asked.name.as_deref().map(untagged).transpose()?.map(Into::into),
        protected: false,
        labels: disk_only.into_iter().collect(),
    };
    Ok((StatusCode::CREATED, Json(show(api.service.snapshot(&caller, &id, request, once).await?))))
}

pub async fn list(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Paged> {
    let (sandbox, name) = (query.optional("sandboxID")?, query.optional::<String>("name")?);
    let paging = Paging { limit: query.limit(100)?, before: query.optional("nextToken")? };
    query.finish()?;
    let Some(name) = name else {
        let page = api.service.list_snapshots(&caller, sandbox, paging).await?;
        return Ok(paged(page.items.into_iter().map(show).collect(), page.next_cursor));
    };
    let found = match api.service.inspect_snapshot(&caller, untagged(&name)?).await {
        Err(Error::SnapshotNotFound(_)) => None,
        found => Some(found?),
    };
    let found = found.filter(|found| sandbox.is_none_or(|id| id.to_string() == found.sandbox_id));
    Ok(paged(found.into_iter().map(show).collect(), None))
}

pub async fn delete(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    let name = untagged(&name)?;
    match api.service.delete_snapshot(&caller, name).await {
        Err(missing @ Error::SnapshotNotFound(_)) => {
            api.builds.inspect(&caller, name).await.map_err(|_| missing)?;
            api.builds.delete(&caller, name).await?;
        }
        deleted => deleted?,
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn fork(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(asked, once): Input<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    refuse_others(&asked.others)?;
    let request =
        rest::Fork { count: asked.count, ttl_seconds: ttl(asked.timeout), ..Default::default() };
    let mut results = Vec::new();
    for child in api.service.fork(&caller, &id, request, once).await? {
        results.push(match child {
            Ok(child) => {
                let key = caller.key.clone();
                let own = |note: &mut Note| {
                    note.boots_after_pause = None;
                    note.add_key(key);
                };
                // It exists by now, and only its signed URLs depend on this.
                Note::edit(&api.service, &caller, &child.id, own).await.ok();
                json!({"sandbox": view::connection(&api, &caller, &child)})
            }
            Err(failure) => {
                let Problem(problem) = failure.into();
                json!({"error": error::body(problem.status, error::message(&problem))})
            }
        });
    }
    Ok((StatusCode::CREATED, Json(results)))
}
