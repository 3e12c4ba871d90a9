//! Listing and inspecting sandboxes. One that has ended does not exist here.

use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue};
use axum::{Extension, Json};
use blastwall_protocol::rest::{self, Sandbox};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::access::unended;
use super::notes::is_paused;
use super::view;
use crate::api::Shared;
use crate::api::extract::{Path, Query};
use crate::api::problem::{Problem, Result};
use crate::id::Id;
use crate::limits;
use crate::sandbox::Caller;
use crate::store::{Paging, SandboxFilter};

/// Between the two readings that give the use of CPU.
const CPU_INTERVAL: Duration = Duration::from_millis(250);
/// A range that ended this long ago, by the client's clock, still means now.
const CLOCK_SLACK_SECONDS: i64 = 5;

pub type Paged = (HeaderMap, Json<Vec<Value>>);

pub fn paged(items: Vec<Value>, next: Option<String>) -> Paged {
    let next = next.and_then(|next| HeaderValue::try_from(next).ok());
    let mut headers = HeaderMap::new();
    next.map(|next| headers.insert("x-next-token", next));
    (headers, Json(items))
}

pub async fn inspect(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(view::detail(&api, &caller, &unended(api.service.inspect(&caller, &id).await?)?).await))
}

pub async fn list(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Paged> {
    let filter = SandboxFilter {
        states: states(query.repeated("state")?.join(","))?,
        labels: labels(&query.optional::<String>("metadata")?.unwrap_or_default()),
    };
    let (limit, token) = (query.limit(100)? as usize, query.optional::<Id>("nextToken")?);
    let since: Option<DateTime<Utc>> = query.optional("startedAfter")?;
    let template: Option<String> = query.optional("template")?;
    let ascending = match query.optional::<String>("order")?.as_deref() {
        None | Some("desc") => false,
        Some("asc") => true,
        Some(_) => return Err(Problem::invalid("`order` must be asc or desc")),
    };
    query.finish()?;
    let after = token.filter(|_| ascending).map(String::from);
    let wanted = |sandbox: &Sandbox| {
        let names = [view::template_id(sandbox), &sandbox.template];
        // The SDKs send a time back with the microseconds that they have kept.
        since.is_none_or(|since| sandbox.created_at.timestamp_micros() >= since.timestamp_micros())
            && template.as_deref().is_none_or(|name| names.contains(&name))
            && after.as_ref().is_none_or(|after| sandbox.id > *after)
    };

    // The store gives the newest first, so the oldest are the last to be found.
    let mut paging = Paging { limit: limits::PAGE, before: token.filter(|_| !ascending) };
    let mut found = Vec::new();
    loop {
        let page = api.service.list(&caller, &filter, paging).await?;
        found.extend(page.items.into_iter().filter(wanted));
        if ascending {
            found.drain(..found.len().saturating_sub(limit + 1));
        }
        paging.before = page.next_cursor.and_then(|cursor| cursor.parse().ok());
        if paging.before.is_none() || (!ascending && found.len() > limit) {
            break;
        }
    }
    if ascending {
        found.reverse();
    }
    let next = (found.len() > limit).then(|| found[limit - 1].id.clone());
    let mut items = Vec::new();
    for sandbox in found.iter().take(limit) {
        items.push(view::detail(&api, &caller, sandbox).await);
    }
    Ok(paged(items, next))
}

fn states(names: String) -> Result<Vec<rest::State>> {
    use rest::State::{Paused, Pausing, Resuming, Running};
    let names = if names.is_empty() { "running,paused" } else { &names };
    let named = |name| match name {
        "running" => Ok([Running, Resuming]),
        "paused" => Ok([Paused, Pausing]),
        _ => Err(Problem::invalid("`state` takes running and paused")),
    };
    let mut pairs = names.split(',').map(named).collect::<Result<Vec<_>>>()?;
    pairs.sort_by_key(|pair| pair[0] == Running);
    pairs.dedup();
    Ok(pairs.concat())
}

/// A form whose names and values were percent-encoded before it was.
fn labels(form: &str) -> Vec<(String, Option<String>)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = url::form_urlencoded::parse(form.as_bytes());
    pairs.map(|(name, value)| (decode(&name), Some(decode(&value)))).collect()
}

/// No history is kept, so there is one sample if the range holds the present, and otherwise none.
pub async fn metrics(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Json<Vec<Value>>> {
    let (start, end) = (query.optional::<i64>("start")?, query.optional::<i64>("end")?);
    query.finish()?;
    let (sandbox, now) =
        (unended(api.service.inspect(&caller, &id).await?)?, Utc::now().timestamp());
    let misses = start.is_some_and(|start| start > now + CLOCK_SLACK_SECONDS)
        || end.is_some_and(|end| end < now - CLOCK_SLACK_SECONDS);
    if misses || is_paused(&sandbox) {
        return Ok(Json(Vec::new()));
    }
    let first = api.service.metrics(&caller, &id).await?;
    tokio::time::sleep(CPU_INTERVAL).await;
    let last = api.service.metrics(&caller, &id).await?;
    let available_ms = (last.at - first.at).num_milliseconds().max(1) * i64::from(sandbox.vcpus);
    let share = last.cpu_ms.saturating_sub(first.cpu_ms) as f64 / available_ms as f64;
    Ok(Json(vec![json!({
        "timestamp": last.at,
        "timestampUnix": last.at.timestamp(),
        "cpuCount": sandbox.vcpus,
        "cpuUsedPct": 100.0 * share.min(1.0),
        "memUsed": last.memory_used_bytes,
        "memTotal": last.memory_total_bytes,
        "memCache": last.memory_cached_bytes,
        "diskUsed": last.disk_used_bytes,
        "diskTotal": last.disk_total_bytes,
    })]))
}
