//! Routes for the bytes that templates and runs are made from.

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use blastwall_protocol::rest::Upload;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::extract::{Path, discard};
use super::problem::Result;
use super::spec::Binary;
use crate::sandbox::Caller;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(create_upload)).routes(routes!(delete_upload))
}

/// Send an image archive, a build context or a source tree
///
/// The key that sent it can name it in any number of requests, for an hour.
#[utoipa::path(post, path = "/v1/uploads", tag = "uploads",
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 201, description = "Received", body = Upload)))]
async fn create_upload(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<(StatusCode, Json<Upload>)> {
    let declared = body.size_hint().exact();
    let mut body = body.into_data_stream();
    let upload = api.service.receive_upload(&caller, declared, &mut body).await;
    Ok((StatusCode::CREATED, Json(upload.inspect_err(|_| discard(Body::from_stream(body)))?)))
}

/// Delete an upload
///
/// What was made from it keeps what it needs.
#[utoipa::path(delete, path = "/v1/uploads/{id}", tag = "uploads", params(("id" = String, Path)),
    responses((status = 204, description = "Deleted")))]
async fn delete_upload(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.service.delete_upload(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
