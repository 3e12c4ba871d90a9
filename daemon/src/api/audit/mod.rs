//! Routes of the audit log. A tenant sees its own chain, and an operator all of them.

mod requests;
mod usage;

pub use requests::{Asked, record, record_refusal};

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use blastwall_protocol::rest::{AuditEntry, AuditHead, AuditVerdict, Page, WebhookState};
use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use futures::{StreamExt, TryStreamExt};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::Query;
use super::problem::{Problem, Result};
use super::{Shared, ndjson};
use crate::audit::bound_at;
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Scope};
use crate::store::{Account, AuditFilter};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(list_audit))
        .routes(routes!(export_audit))
        .routes(routes!(list_audit_heads))
        .routes(routes!(verify_audit))
        .routes(routes!(list_webhooks))
        .merge(usage::routes())
}

/// Whose records a request is for.
enum Whose {
    Own(Account),
    /// For an operator: all that have had this name, or with none, all tenants.
    Named(Option<String>),
}

impl Whose {
    fn read(api: &Shared, caller: &Caller, query: &mut Query) -> Result<Self> {
        caller.need(Scope::Read)?;
        let tenant = word(query, "tenant")?;
        if caller.has(Scope::Operator) {
            let acting = caller.key.contains('@').then(|| caller.tenant.clone());
            return Ok(Self::Named(tenant.or(acting)));
        }
        if tenant.is_some_and(|tenant| tenant != caller.tenant) {
            caller.need(Scope::Operator)?;
        }
        Ok(Self::Own(api.service.audit.account(&caller.tenant)))
    }

    fn tenant_and_chain(self) -> (Option<String>, Option<String>) {
        match self {
            Self::Own(Account { tenant, chain }) => (Some(tenant), Some(chain)),
            Self::Named(tenant) => (tenant, None),
        }
    }
}

fn word(query: &mut Query, name: &str) -> Result<Option<String>> {
    Ok(query.optional::<String>(name)?.map(|text| text.trim().into()))
}

/// A date means its start, in UTC.
fn time(query: &mut Query, name: &str) -> Result<Option<DateTime<Utc>>> {
    let parse = |text: String| {
        let date = || text.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN).and_utc());
        // A `+` that was not encoded arrives as a space.
        let time = text.parse().or_else(|_| text.replace(' ', "+").parse()).or_else(|_| date());
        time.map_err(|_| Problem::invalid(format!("`{name}` is not an RFC 3339 time or a date")))
    };
    word(query, name)?.map(parse).transpose()
}

/// The filters that leave a chain unbroken.
fn stretch(
    whose: Whose,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
) -> AuditFilter {
    let mut filter = match whose {
        Whose::Own(account) => account.entries(),
        Whose::Named(tenant) => AuditFilter { tenant, ..AuditFilter::default() },
    };
    if let Some(since) = since {
        filter.keep_after(&bound_at(since));
    }
    if let Some(until) = until {
        filter.keep_before(&bound_at(until));
    }
    filter
}

/// List or follow the audit log
#[utoipa::path(get, path = "/v1/events", tag = "audit",
    params(("type" = Option<Vec<String>>, Query, description = "Any of these; `sandbox.*` is all that start so"),
        ("sandbox_id" = Option<String>, Query), ("object_id" = Option<String>, Query), ("key_id" = Option<String>, Query),
        ("tenant" = Option<String>, Query, description = "For an operator. Default: all"),
        ("since" = Option<String>, Query, format = DateTime), ("until" = Option<String>, Query, format = DateTime),
        ("order" = Option<String>, Query, description = "`newest` first, by default, or `oldest`"),
        ("limit" = Option<u32>, Query, description = "Of a page"),
        ("cursor" = Option<String>, Query, description = "Go on past the entry with this id"),
        ("follow" = Option<bool>, Query, description = "Stream them, oldest first, from `cursor`, `since` or now")),
    responses((status = 200, description = "One page, or with `follow` a stream",
        content((Page<AuditEntry> = "application/json"), (AuditEntry = "application/x-ndjson")))))]
async fn list_audit(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Response> {
    let whose = Whose::read(&api, &caller, &mut query)?;
    api.service.audit.settle().await.map_err(Error::from)?;
    let since = time(&mut query, "since")?;
    let mut filter = stretch(whose, since, time(&mut query, "until")?);
    for name in query.repeated("type")?.iter().flat_map(|names| names.split(',')) {
        let pattern = name.parse().map_err(|why| Problem::invalid(format!("`type`: {why}")))?;
        filter.types.push(pattern);
    }
    let most = limits::AUDIT_TYPE_FILTERS;
    if filter.types.len() > most {
        return Err(Problem::invalid(format!("`type` has more than {most} values")));
    }
    filter.sandbox = query.optional::<Id>("sandbox_id")?.map(String::from);
    (filter.object, filter.key) = (word(&mut query, "object_id")?, word(&mut query, "key_id")?);
    let (follow, limit) = (query.flag("follow")?, query.limit(100)?);
    filter.newest_first = match word(&mut query, "order")?.as_deref() {
        None | Some("newest") if !follow => true,
        None | Some("oldest") => false,
        _ => return Err(Problem::invalid("`order` must be oldest, or without `follow`, newest")),
    };
    match query.optional::<Id>("cursor")?.map(String::from) {
        Some(cursor) if filter.newest_first => filter.keep_before(&cursor),
        Some(cursor) => filter.keep_after(&cursor),
        None if follow && since.is_none() => filter.keep_after(&api.service.audit.cursor()),
        None => {}
    }
    query.finish()?;
    if follow && filter.before.is_some() {
        return Err(Problem::invalid("`until` does not go with `follow`"));
    }
    if follow {
        let closing = api.service.closing.clone().cancelled_owned();
        return Ok(ndjson::respond(stream(&api, &caller, filter, true)?.take_until(closing)));
    }
    Ok(Json(api.service.audit.page(&filter, limit).await.map_err(Error::from)?).into_response())
}

fn stream(
    api: &Shared,
    caller: &Caller,
    filter: AuditFilter,
    follow: bool,
) -> Result<impl futures::Stream<Item = Result<serde_json::Value, Error>> + use<>> {
    let most = limits::AUDIT_STREAMS;
    let too_many = || Error::TooMany(format!("{most} follows and exports of the log are open"));
    let entries = api.service.audit.stream(&caller.tenant, filter, follow).ok_or_else(too_many)?;
    Ok(entries.map_err(Error::from))
}

/// Export the audit log, oldest first, in a form that can be checked without the daemon
#[utoipa::path(get, path = "/v1/events/export", tag = "audit",
    params(("tenant" = Option<String>, Query, description = "For an operator. Default: all"),
        ("since" = Option<String>, Query, format = DateTime), ("until" = Option<String>, Query, format = DateTime)),
    responses((status = 200, description = "One entry a line", body = AuditEntry, content_type = "application/x-ndjson")))]
async fn export_audit(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Response> {
    let whose = Whose::read(&api, &caller, &mut query)?;
    api.service.audit.settle().await.map_err(Error::from)?;
    let filter = stretch(whose, time(&mut query, "since")?, time(&mut query, "until")?);
    query.finish()?;
    Ok(ndjson::respond_as_is(stream(&api, &caller, filter, false)?))
}

/// List the chains of the audit log, each with its head
#[utoipa::path(get, path = "/v1/events/heads", tag = "audit",
    params(("tenant" = Option<String>, Query, description = "For an operator. Default: all"),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<AuditHead>)))]
async fn list_audit_heads(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<AuditHead>>> {
    let (tenant, chain) = Whose::read(&api, &caller, &mut query)?.tenant_and_chain();
    let (limit, cursor) = (query.limit(100)? as usize, word(&mut query, "cursor")?);
    query.finish()?;
    let place = |head: &AuditHead| Some(format!("{}.{}", head.chain, head.tenant));
    let mut items = api.service.audit.heads(tenant.as_deref()).await.map_err(Error::from)?;
    items
        .retain(|head| chain.as_ref().is_none_or(|own| *own == head.chain) && place(head) > cursor);
    items.sort_by_cached_key(place);
    let next_cursor = items.get(limit - 1).filter(|_| items.len() > limit).and_then(place);
    items.truncate(limit);
    Ok(Json(Page { items, next_cursor }))
}

/// Check one chain of the audit log, and name its first flaw
#[utoipa::path(get, path = "/v1/events/verify", tag = "audit",
    params(("tenant" = Option<String>, Query, description = "For an operator. Default: the key's own"),
        ("chain" = Option<String>, Query, description = "For an operator. Default: that of the tenant that now has the name"),
        ("head" = Option<String>, Query, description = "A head from earlier, which the chain must still hold")),
    responses((status = 200, description = "The verdict, whether or not the chain is intact", body = AuditVerdict)))]
async fn verify_audit(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<AuditVerdict>> {
    let (tenant, _) = Whose::read(&api, &caller, &mut query)?.tenant_and_chain();
    let mut account = api.service.audit.account(tenant.as_ref().unwrap_or(&caller.tenant));
    let chain = query.optional::<Id>("chain")?.map(String::from);
    if let Some(chain) = chain.filter(|chain| *chain != account.chain) {
        caller.need(Scope::Operator)?;
        account.chain = chain;
    }
    let noted = query.optional("head")?;
    query.finish()?;
    Ok(Json(api.service.audit.verify(account, noted).await.map_err(Error::from)?))
}

/// Show how delivery to each configured webhook is going
#[utoipa::path(get, path = "/v1/webhooks", tag = "audit",
    responses((status = 200, description = "All of them", body = Page<WebhookState>)))]
async fn list_webhooks(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<Json<Page<WebhookState>>> {
    caller.need(Scope::Operator)?;
    query.finish()?;
    Ok(Json(Page { items: api.service.audit.webhooks(), next_cursor: None }))
}
