//! Routes for stored policies, for a sandbox's own, and for checking either.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{
    CheckPolicy, CreatePolicy, Page, Policy, PolicyCheck, Sandbox, StoredPolicy,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::Result;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_policy, list_policies))
        .routes(routes!(inspect_policy, put_policy, delete_policy))
        .routes(routes!(check_policy))
        .routes(routes!(replace_sandbox_policy))
}

/// Store a policy under a new name
#[utoipa::path(post, path = "/v1/policies", tag = "policies", request_body = CreatePolicy,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The stored policy", body = StoredPolicy)))]
async fn create_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreatePolicy>,
) -> Result<(StatusCode, Json<StoredPolicy>)> {
    Ok((StatusCode::CREATED, Json(api.service.create_policy(&caller, request, once).await?)))
}

/// List the stored and the built-in policies, by name
#[utoipa::path(get, path = "/v1/policies", tag = "policies",
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<StoredPolicy>)))]
async fn list_policies(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<StoredPolicy>>> {
    let (limit, cursor) = (query.limit(100)?, query.optional("cursor")?);
    query.finish()?;
    Ok(Json(api.service.list_policies(&caller, limit, cursor).await?))
}

/// Inspect a stored policy
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, description = "The stored policy", body = StoredPolicy)))]
async fn inspect_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<StoredPolicy>> {
    Ok(Json(api.service.inspect_policy(&caller, &name).await?))
}

/// Store a policy, in place of any of that name
///
/// Sandboxes keep the copy that they were created with.
#[utoipa::path(put, path = "/v1/policies/{name}", tag = "policies", request_body = Policy,
    params(("name" = String, Path)),
    responses((status = 200, description = "The stored policy", body = StoredPolicy)))]
async fn put_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(policy, _): Input<Policy>,
) -> Result<Json<StoredPolicy>> {
    Ok(Json(api.service.put_policy(&caller, &name, policy).await?))
}

/// Delete a stored policy
#[utoipa::path(delete, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 204, description = "Deleted")))]
async fn delete_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    api.service.delete_policy(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Explain what a policy decides for a host, a request or a command
///
/// Nothing is stored, looked up or sent.
#[utoipa::path(post, path = "/v1/policy-checks", tag = "policies", request_body = CheckPolicy,
    responses((status = 200, description = "The decision, and warnings", body = PolicyCheck)))]
async fn check_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, _): Input<CheckPolicy>,
) -> Result<Json<PolicyCheck>> {
    Ok(Json(api.service.check_policy(&caller, request).await?))
}

/// Replace a sandbox's policy
///
/// Connections that the new one forbids are cut before the answer.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/policy", tag = "policies", request_body = Policy,
    params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = Sandbox)))]
async fn replace_sandbox_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(policy, _): Input<Policy>,
) -> Result<Json<Sandbox>> {
    Ok(Json(api.service.replace_policy(&caller, &id, policy).await?))
}
