//! Routes that tell what has happened in a sandbox, also after its end.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use blastwall_protocol::rest::{Event, Page, Policy, Receipt};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Path, Query};
use super::problem::{Problem, Result};
use super::{Shared, ndjson};
use crate::sandbox::{Caller, excerpt};
use crate::store::{EventFilter, EventRecord};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(list_events))
        .routes(routes!(read_receipt))
        .routes(routes!(suggest_policy))
}

/// List or follow a sandbox's events, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{id}/events", tag = "events",
    params(("id" = String, Path),
        ("type" = Option<Vec<String>>, Query, description = "Any of these"),
        ("limit" = Option<u32>, Query, description = "Of a page"),
        ("cursor" = Option<String>, Query, description = "Only events after the one with this id"),
        ("follow" = Option<bool>, Query, description = "Stream them, until the sandbox has ended")),
    responses((status = 200, description = "One page, or with `follow` a stream",
        content((Page<Event> = "application/json"), (Event = "application/x-ndjson")))))]
async fn list_events(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Response> {
    let (filter, follow) = (filter(&mut query)?, query.flag("follow")?);
    query.finish()?;
    if follow {
        return Ok(ndjson::respond_as_is(api.service.follow_events(&caller, &id, filter).await?));
    }
    Ok(Json(api.service.events(&caller, &id, filter).await?).into_response())
}

fn filter(query: &mut Query) -> Result<EventFilter> {
    let mut types = Vec::new();
    for name in query.repeated("type")?.iter().flat_map(|names| names.split(',')) {
        let known =
            EventRecord::TYPES.into_iter().find(|known| known.eq_ignore_ascii_case(name.trim()));
        let known = known.ok_or_else(|| {
            Problem::invalid(format!("`type`: \"{}\" is not a type of event", excerpt(name)))
                .hint(format!("the types are {}", EventRecord::TYPES.join(", ")))
        })?;
        if !types.contains(&known) {
            types.push(known);
        }
    }
    Ok(EventFilter { types, after: query.optional("cursor")?, limit: query.limit(100)? })
}

/// Sum up what a sandbox has done
#[utoipa::path(get, path = "/v1/sandboxes/{id}/receipt", tag = "events", params(("id" = String, Path)),
    responses((status = 200, description = "The receipt", body = Receipt)))]
async fn read_receipt(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
) -> Result<Json<Receipt>> {
    query.finish()?;
    Ok(Json(api.service.receipt(&caller, &id).await?))
}

/// Suggest the narrowest policy that allows the traffic which a sandbox has had
#[utoipa::path(get, path = "/v1/sandboxes/{id}/suggested-policy", tag = "events",
    params(("id" = String, Path)),
    responses((status = 200, description = "Its policy, with another `egress`", body = Policy)))]
async fn suggest_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
) -> Result<Json<Policy>> {
    query.finish()?;
    Ok(Json(api.service.suggested_policy(&caller, &id).await?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_are_taken_as_people_type_them_and_a_wrong_one_is_named() {
        let parsed = filter(&mut Query::parse("type=Lookup,+ended&type=lookup&limit=5")).unwrap();
        assert_eq!((parsed.types, parsed.limit), (vec!["lookup", "ended"], 5));
        for (query, words) in [("type=lookups", "\"lookups\""), ("cursor=7", "`cursor`")] {
            let problem = filter(&mut Query::parse(query)).unwrap_err().0;
            assert!(problem.status == 422 && problem.detail.contains(words), "{problem:?}");
        }
    }
}
