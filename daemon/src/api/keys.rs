//! Routes for API keys.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{CreateKey, Key, Page};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::Result;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(create_key, list_keys)).routes(routes!(revoke_key))
}

/// Make a key that is no wider than the caller's
#[utoipa::path(post, path = "/v1/keys", tag = "keys", request_body = CreateKey,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The key, which is shown only this once", body = Key)))]
async fn create_key(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateKey>,
) -> Result<(StatusCode, Json<Key>)> {
    Ok((StatusCode::CREATED, Json(api.service.create_key(&caller, request, once).await?)))
}

/// List keys, newest first
///
/// An operator gets every tenant's, unless it names one.
#[utoipa::path(get, path = "/v1/keys", tag = "keys",
    params(("tenant" = Option<String>, Query), ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Key>)))]
async fn list_keys(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Key>>> {
    let (tenant, paging) = (query.optional::<String>("tenant")?, query.paging()?);
    query.finish()?;
    Ok(Json(api.service.list_keys(&caller, tenant.as_deref(), paging).await?))
}

/// Revoke a key that is no wider than the caller's
///
/// The keys that it made, its open streams, its tickets and its previews end with it.
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "keys",
    params(("id" = String, Path),
        ("keep_children" = Option<bool>, Query, description = "Hand the keys that it made to its own maker")),
    responses((status = 204, description = "Revoked")))]
async fn revoke_key(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<StatusCode> {
    let keep_children = query.flag("keep_children")?;
    query.finish()?;
    api.service.revoke_key(&caller, &id, keep_children).await?;
    Ok(StatusCode::NO_CONTENT)
}
