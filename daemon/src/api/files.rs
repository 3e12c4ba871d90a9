//! Routes for a guest's files.

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{FileInfo, MakeDirectory, MoveFile, Page, WatchEvent};
use futures::StreamExt;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::batches::in_batches;
use super::extract::{Input, Path, Query, discard};
use super::problem::{Problem, Result};
use super::spec::Binary;
use super::{Shared, ndjson};
use crate::sandbox::{Caller, Download, FileTarget};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(upload_file, download_file, remove_file))
        .routes(routes!(list_files))
        .routes(routes!(make_directory))
        .routes(routes!(move_file))
        .routes(routes!(watch_files))
        .routes(routes!(stat_file))
        .routes(routes!(upload_archive, download_archive))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// Any bytes, percent-encoded. A relative path starts where commands do.
    #[param(value_type = String)]
    path: GuestPath,
    /// Whose rights apply. Default: the template's user.
    user: Option<String>,
}

impl Place {
    /// Takes what is left of the query.
    fn from(mut query: Query) -> Result<Self> {
        let path = query.bytes("path")?.ok_or_else(|| Problem::invalid("`path` is required"))?;
        let user = query.optional("user")?;
        query.finish().map(|()| Self { path: GuestPath(path), user })
    }

    fn within<'a>(self, caller: &'a Caller, sandbox: &'a str) -> FileTarget<'a> {
        FileTarget::new(caller, sandbox, self.path, self.user)
    }
}

fn mode(text: Option<String>) -> Result<Option<u32>> {
    let parse = |text: String| u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
    let problem = || Problem::invalid("`mode` must be octal, from 0000 to 7777");
    text.map(|text| parse(text).ok_or_else(problem)).transpose()
}

async fn upload(
    api: &Shared,
    target: FileTarget<'_>,
    op: FileOp,
    body: Body,
) -> Result<StatusCode> {
    let mut body = body.into_data_stream();
    api.service
        .upload(target, op, &mut body)
        .await
        .inspect_err(|_| discard(Body::from_stream(body)))?;
    Ok(StatusCode::NO_CONTENT)
}

/// A browser that is sent here must not run what a guest wrote, in the API's origin.
pub(super) fn serve(download: Download, media_type: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, Body::from_stream(in_batches(download.into_stream()))).into_response()
}

/// Write a file
///
/// Makes its parents. The old contents stay until all the new ones have arrived.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", tag = "files",
    params(("id" = String, Path), Place, ("mode" = Option<String>, Query, description = "Octal. Default: the old file's, or 0644")),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 204, description = "Written")))]
async fn upload_file(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
    body: Body,
) -> Result<StatusCode> {
    let op = FileOp::write(mode(query.optional("mode")?)?);
    upload(&api, Place::from(query)?.within(&caller, &id), op, body).await
}

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", tag = "files", params(("id" = String, Path), Place),
    responses((status = 200, description = "Its bytes", body = Binary, content_type = "application/octet-stream")))]
async fn download_file(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
) -> Result<Response> {
    let download =
        api.service.download(Place::from(query)?.within(&caller, &id), FileOp::Read).await?;
    Ok(serve(download, "application/octet-stream"))
}

/// Describe a file, directory or link
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", tag = "files", params(("id" = String, Path), Place),
    responses((status = 200, description = "The entry; a link is not followed", body = FileInfo)))]
async fn stat_file(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
) -> Result<Json<FileInfo>> {
    Ok(Json(api.service.file_entry(Place::from(query)?.within(&caller, &id), FileOp::Stat).await?))
}

/// Unpack a tar stream into a directory, which is made if need be
#[utoipa::path(put, path = "/v1/sandboxes/{id}/archive", tag = "files", params(("id" = String, Path), Place),
    request_body(content = Binary, content_type = "application/x-tar"),
    responses((status = 204, description = "Unpacked")))]
async fn upload_archive(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
    body: Body,
) -> Result<StatusCode> {
    upload(&api, Place::from(query)?.within(&caller, &id), FileOp::Unpack, body).await
}

/// Read a directory's contents as a tar stream
///
/// The guest writes the stream, so unpack it as you would any stranger's.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/archive", tag = "files", params(("id" = String, Path), Place),
    responses((status = 200, description = "The stream", body = Binary, content_type = "application/x-tar")))]
async fn download_archive(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Query,
) -> Result<Response> {
    let download =
        api.service.download(Place::from(query)?.within(&caller, &id), FileOp::Pack).await?;
    Ok(serve(download, "application/x-tar"))
}

/// Remove a file, a link or a directory
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", tag = "files",
    params(("id" = String, Path), Place, ("recursive" = Option<bool>, Query, description = "With all that a directory holds")),
    responses((status = 204, description = "Removed")))]
async fn remove_file(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<StatusCode> {
    let recursive = query.flag("recursive")?;
    api.service.remove_file(Place::from(query)?.within(&caller, &id), recursive).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a directory, by name
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", tag = "files",
    params(("id" = String, Path), Place, ("limit" = Option<u32>, Query, description = "Default: 1000"), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "One page", body = Page<FileInfo>)))]
async fn list_files(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Json<Page<FileInfo>>> {
    let (limit, cursor) = (query.limit(crate::limits::PAGE)?, query.optional("cursor")?);
    Ok(Json(api.service.list_files(Place::from(query)?.within(&caller, &id), limit, cursor).await?))
}

/// Make a directory and its parents
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", tag = "files", params(("id" = String, Path)),
    request_body = MakeDirectory, responses((status = 200, description = "The directory, which may have existed", body = FileInfo)))]
async fn make_directory(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, _): Input<MakeDirectory>,
) -> Result<Json<FileInfo>> {
    let (place, op) = (
        Place { path: GuestPath::new(request.path), user: request.user },
        FileOp::MakeDir { mode: mode(request.mode)? },
    );
    Ok(Json(api.service.file_entry(place.within(&caller, &id), op).await?))
}

/// Move or rename a file or directory
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", tag = "files", params(("id" = String, Path)),
    request_body = MoveFile, responses((status = 200, description = "The entry in its new place", body = FileInfo)))]
async fn move_file(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(request, _): Input<MoveFile>,
) -> Result<Json<FileInfo>> {
    let place = Place { path: GuestPath::new(request.from), user: request.user };
    Ok(Json(api.service.move_file(place.within(&caller, &id), GuestPath::new(request.to)).await?))
}

/// Watch a directory for changes
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch", tag = "files",
    params(("id" = String, Path), Place, ("recursive" = Option<bool>, Query)),
    responses((status = 200, description = "The events", body = WatchEvent, content_type = "application/x-ndjson")))]
async fn watch_files(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    mut query: Query,
) -> Result<Response> {
    let recursive = query.flag("recursive")?;
    let watch =
        api.service.watch_files(Place::from(query)?.within(&caller, &id), recursive).await?;
    Ok(ndjson::respond(watch.into_events().map(Ok)))
}
