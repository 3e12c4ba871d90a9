//! Routes for templates and their builds.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use blastwall_protocol::rest::{BuildEvent, CreateTemplate, Page, Template};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Input, Path, Query};
use super::problem::Result;
use super::{Shared, ndjson};
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(build_template, list_templates))
        .routes(routes!(inspect_template, delete_template))
        .routes(routes!(follow_template_log))
        .routes(routes!(cancel_template_build))
}

/// Build a template from an image, an archive, a Dockerfile or another template
///
/// The build goes on in the background. Requests for the same thing share one.
#[utoipa::path(post, path = "/v1/templates", tag = "templates", request_body = CreateTemplate,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses((status = 202, description = "The template, which is being built", body = Template),
        (status = 200, description = "The template, whose build has ended before", body = Template)))]
async fn build_template(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Input(request, once): Input<CreateTemplate>,
) -> Result<(StatusCode, Json<Template>)> {
    let template = api.builds.create(&caller, request, once).await?;
    let status = if template.state.is_pending() { StatusCode::ACCEPTED } else { StatusCode::OK };
    Ok((status, Json(template)))
}

/// List templates, newest first
///
/// The last page also holds the built-in ones.
#[utoipa::path(get, path = "/v1/templates", tag = "templates",
    params(("all" = Option<bool>, Query, description = "Also those that have failed or been replaced"),
        ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<Template>)))]
async fn list_templates(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Template>>> {
    let (all, paging) = (query.flag("all")?, query.paging()?);
    query.finish()?;
    Ok(Json(api.builds.list(&caller, all, paging).await?))
}

/// Inspect a template
#[utoipa::path(get, path = "/v1/templates/{template}", tag = "templates",
    params(("template" = String, Path, description = "Its id, or a name: the ready one, or else the latest")),
    responses((status = 200, description = "The template", body = Template)))]
async fn inspect_template(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(template): Path<String>,
) -> Result<Json<Template>> {
    Ok(Json(api.builds.inspect(&caller, &template).await?))
}

/// Follow a build's log to its end
#[utoipa::path(get, path = "/v1/templates/{template}/logs", tag = "templates",
    params(("template" = String, Path, description = "Its id, or a name for its latest build"),
        ("skip" = Option<u64>, Query, description = "The lines that have been read, keepalives aside")),
    responses((status = 200, description = "The log", body = BuildEvent, content_type = "application/x-ndjson")))]
async fn follow_template_log(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(template): Path<String>,
    mut query: Query,
) -> Result<Response> {
    let skip = query.optional("skip")?.unwrap_or(0);
    query.finish()?;
    Ok(ndjson::respond(api.builds.follow(&caller, &template, skip).await?))
}

/// Cancel a build
///
/// A template that it would have replaced stays. Safe to repeat.
#[utoipa::path(post, path = "/v1/templates/{template}/cancel", tag = "templates",
    params(("template" = String, Path, description = "Its id, or a name for all its pending builds")),
    responses((status = 200, description = "The template, whose build has ended", body = Template)))]
async fn cancel_template_build(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(template): Path<String>,
) -> Result<Json<Template>> {
    Ok(Json(api.builds.cancel(&caller, &template).await?))
}

/// Delete a template
///
/// Sandboxes and snapshots that were made from it are not disturbed.
#[utoipa::path(delete, path = "/v1/templates/{template}", tag = "templates",
    params(("template" = String, Path, description = "Its id, or a name for all its builds")),
    responses((status = 204, description = "Deleted")))]
async fn delete_template(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(template): Path<String>,
) -> Result<StatusCode> {
    api.builds.delete(&caller, &template).await?;
    Ok(StatusCode::NO_CONTENT)
}
