//! Routes for secrets. None of them returns a value.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{CreateSecret, Page, Secret, UpdateSecret};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::Result;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(create_secret, list_secrets)).routes(routes!(
        inspect_secret,
        update_secret,
        delete_secret
    ))
}

/// Store a secret
#[utoipa::path(post, path = "/v1/secrets", tag = "secrets", request_body = CreateSecret,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The secret, without its value", body = Secret)))]
async fn create_secret(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    Ok((StatusCode::CREATED, Json(api.service.create_secret(&caller, request, once).await?)))
}

/// List secrets, newest first
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets",
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Secret>)))]
async fn list_secrets(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Secret>>> {
    let paging = query.paging()?;
    query.finish()?;
    Ok(Json(api.service.list_secrets(&caller, paging)?))
}

/// Inspect a secret
#[utoipa::path(get, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = 200, description = "The secret, without its value", body = Secret)))]
async fn inspect_secret(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Secret>> {
    Ok(Json(api.service.inspect_secret(&caller, &name)?))
}

/// Rotate a secret, or change where it may go
///
/// The change holds for the next request of every sandbox that has the secret.
#[utoipa::path(patch, path = "/v1/secrets/{name}", tag = "secrets", request_body = UpdateSecret,
    params(("name" = String, Path)),
    responses((status = 200, description = "The secret, without its value", body = Secret)))]
async fn update_secret(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(change, _): Input<UpdateSecret>,
) -> Result<Json<Secret>> {
    Ok(Json(api.service.update_secret(&caller, &name, change).await?))
}

/// Revoke a secret
///
/// From the next request on, no sandbox's traffic gets its value.
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = 204, description = "Revoked")))]
async fn delete_secret(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    api.service.delete_secret(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
