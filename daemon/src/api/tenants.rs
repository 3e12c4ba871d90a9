//! Routes for tenants.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{CreateTenant, Page, Tenant, UpdateTenant};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::Result;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_tenant, list_tenants))
        .routes(routes!(inspect_tenant, update_tenant, delete_tenant))
        .routes(routes!(suspend_tenant))
        .routes(routes!(resume_tenant))
        .routes(routes!(own_tenant))
}

/// Create a tenant
#[utoipa::path(post, path = "/v1/tenants", tag = "tenants", request_body = CreateTenant,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The tenant", body = Tenant)))]
async fn create_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateTenant>,
) -> Result<(StatusCode, Json<Tenant>)> {
    Ok((StatusCode::CREATED, Json(api.service.create_tenant(&caller, request, once).await?)))
}

/// List tenants, by name
#[utoipa::path(get, path = "/v1/tenants", tag = "tenants",
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Tenant>)))]
async fn list_tenants(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Tenant>>> {
    let (limit, cursor) = (query.limit(100)?, query.optional("cursor")?);
    query.finish()?;
    Ok(Json(api.service.list_tenants(&caller, limit, cursor).await?))
}

/// Inspect a tenant
#[utoipa::path(get, path = "/v1/tenants/{name}", tag = "tenants", params(("name" = String, Path)),
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn inspect_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Tenant>> {
    Ok(Json(api.service.inspect_tenant(&caller, &name).await?))
}

/// The caller's own tenant, with its quota and what it uses
#[utoipa::path(get, path = "/v1/tenant", tag = "tenants",
    responses((status = 200, description = "The tenant", body = Tenant)))]
async fn own_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Tenant>> {
    Ok(Json(api.service.own_tenant(&caller).await?))
}

/// Change a tenant's quota or policies
///
/// Connections that a new ceiling forbids are cut before the answer.
#[utoipa::path(patch, path = "/v1/tenants/{name}", tag = "tenants", params(("name" = String, Path)),
    request_body = UpdateTenant, responses((status = 200, description = "The tenant", body = Tenant)))]
async fn update_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(change, _): Input<UpdateTenant>,
) -> Result<Json<Tenant>> {
    Ok(Json(api.service.update_tenant(&caller, &name, change).await?))
}

/// Refuse a tenant's keys, and pause its sandboxes
///
/// Nothing is lost. Safe to repeat.
#[utoipa::path(post, path = "/v1/tenants/{name}/suspend", tag = "tenants", params(("name" = String, Path)),
    responses((status = 200, description = "The suspended tenant", body = Tenant)))]
async fn suspend_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Tenant>> {
    Ok(Json(api.service.set_suspended(&caller, &name, true).await?))
}

/// End a tenant's suspension
///
/// Each of its sandboxes wakes when it is next used. Safe to repeat.
#[utoipa::path(post, path = "/v1/tenants/{name}/resume", tag = "tenants", params(("name" = String, Path)),
    responses((status = 200, description = "The active tenant", body = Tenant)))]
async fn resume_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Tenant>> {
    Ok(Json(api.service.set_suspended(&caller, &name, false).await?))
}

/// Delete a tenant with all that it has
#[utoipa::path(delete, path = "/v1/tenants/{name}", tag = "tenants",
    params(("name" = String, Path),
        ("force" = Option<bool>, Query, description = "Also if it has running or paused sandboxes")),
    responses((status = 204, description = "Deleted")))]
async fn delete_tenant(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    mut query: Query,
) -> Result<StatusCode> {
    let force = query.flag("force")?;
    query.finish()?;
    let (runs, builds, tenant) = (api.runs.clone(), api.builds.clone(), name.clone());
    let forget_work = async move {
        runs.forget_tenant(&tenant).await?;
        builds.forget_tenant(&tenant).await
    };
    api.service.delete_tenant(&caller, &name, force, forget_work).await?;
    Ok(StatusCode::NO_CONTENT)
}
