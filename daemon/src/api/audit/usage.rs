//! The route that tells what tenants have used.

use axum::extract::State;
use axum::{Extension, Json};
use blastwall_protocol::rest::{Page, TenantUsage};
use chrono::{Datelike, NaiveTime, Utc};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Whose, time, word};
use crate::api::Shared;
use crate::api::extract::Query;
use crate::api::problem::{Problem, Result};
use crate::audit::{Period, UsageQuery};
use crate::sandbox::{Caller, Error};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(read_usage))
}

/// Show what each tenant has used, in whole hours
#[utoipa::path(get, path = "/v1/usage", tag = "audit",
    params(("tenant" = Option<String>, Query, description = "For an operator. Default: all"),
        ("since" = Option<String>, Query, format = DateTime, description = "Default: the start of `until`'s month, in UTC"),
        ("until" = Option<String>, Query, format = DateTime, description = "Default: now"),
        ("period" = Option<String>, Query, description = "`hour`, `day`, or by default `total`"),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "By tenant, then by time", body = Page<TenantUsage>)))]
async fn read_usage(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<TenantUsage>>> {
    let (tenant, chain) = Whose::read(&api, &caller, &mut query)?.tenant_and_chain();
    let until = time(&mut query, "until")?.unwrap_or_else(Utc::now);
    // An `until` at a month's very start closes the month before.
    let last_day = until.checked_sub_signed(chrono::TimeDelta::nanoseconds(1)).unwrap_or(until);
    let month = last_day.date_naive().with_day(1).map(|day| day.and_time(NaiveTime::MIN).and_utc());
    let since = time(&mut query, "since")?.or(month).unwrap_or(until);
    if since > until {
        return Err(Problem::invalid("`since` is after `until`"));
    }
    let period = match word(&mut query, "period")?.as_deref() {
        None | Some("total") => Period::Total,
        Some("day") => Period::Day,
        Some("hour") => Period::Hour,
        Some(_) => return Err(Problem::invalid("`period` must be hour, day or total")),
    };
    let place = |cursor: String| {
        let parts = cursor.split_once('.');
        let place = parts.and_then(|(slot, tenant)| Some((tenant.to_owned(), slot.parse().ok()?)));
        place.ok_or_else(|| Problem::invalid("`cursor` is not from this list"))
    };
    let after = word(&mut query, "cursor")?.map(place).transpose()?;
    let asked = UsageQuery { tenant, chain, since, until, period, after, limit: query.limit(100)? };
    query.finish()?;
    Ok(Json(api.service.audit.usage(asked).await.map_err(Error::from)?))
}
