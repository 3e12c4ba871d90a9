//! Routes for approvals and proposals.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::{Approval, ApprovalState, Decide, Page, ProposePolicy};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Input, Path, Query};
use super::problem::{Problem, Result};
use crate::sandbox::Caller;
use crate::store::ApprovalFilter;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(list_approvals))
        .routes(routes!(inspect_approval))
        .routes(routes!(approve))
        .routes(routes!(deny))
        .routes(routes!(propose_policy))
}

/// List approvals, newest first
#[utoipa::path(get, path = "/v1/approvals", tag = "approvals",
    params(("state" = Option<ApprovalState>, Query), ("sandbox_id" = Option<String>, Query),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Approval>)))]
async fn list_approvals(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Approval>>> {
    let state = query.optional("state")?.map(parse_state).transpose()?;
    let filter = ApprovalFilter { state, sandbox: query.optional("sandbox_id")? };
    let paging = query.paging()?;
    query.finish()?;
    Ok(Json(api.service.list_approvals(&caller, filter, paging).await?))
}

fn parse_state(name: String) -> Result<ApprovalState> {
    let known = serde_json::from_value(name.into()).ok();
    known.filter(|state| *state != ApprovalState::Unknown).ok_or_else(|| {
        Problem::invalid("`state` must be pending, approved, denied, expired or withdrawn")
    })
}

/// Inspect an approval
#[utoipa::path(get, path = "/v1/approvals/{id}", tag = "approvals", params(("id" = String, Path)),
    responses((status = 200, description = "The approval", body = Approval)))]
async fn inspect_approval(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Approval>> {
    Ok(Json(api.service.inspect_approval(&caller, &id).await?))
}

/// Let through what is held, or install the policy that is proposed
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", tag = "approvals", request_body = Decide,
    params(("id" = String, Path)),
    responses((status = 200, description = "The approval", body = Approval)))]
async fn approve(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(terms, _): Input<Decide>,
) -> Result<Json<Approval>> {
    Ok(Json(api.service.answer_approval(&caller, &id, true, terms).await?))
}

/// Refuse what is held or proposed
#[utoipa::path(post, path = "/v1/approvals/{id}/deny", tag = "approvals", request_body = Decide,
    params(("id" = String, Path)),
    responses((status = 200, description = "The approval", body = Approval)))]
async fn deny(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(terms, _): Input<Decide>,
) -> Result<Json<Approval>> {
    Ok(Json(api.service.answer_approval(&caller, &id, false, terms).await?))
}

/// Propose a new policy for a sandbox, to be approved once
#[utoipa::path(post, path = "/v1/sandboxes/{id}/proposals", tag = "approvals", request_body = ProposePolicy,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 201, description = "The pending approval", body = Approval)))]
async fn propose_policy(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, once): Input<ProposePolicy>,
) -> Result<(StatusCode, Json<Approval>)> {
    Ok((StatusCode::CREATED, Json(api.service.propose_policy(&caller, &id, request, once).await?)))
}
