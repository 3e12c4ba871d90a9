//! Files' contents, in and out. They are streamed, never held.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use blastwall_protocol::guest::{FileOp, MAX_ATTRIBUTE_BYTES};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::Call;
use super::entries::{METADATA_PREFIX, metadata};
use crate::api::e2b::gzip::unzipped;
use crate::api::e2b::unsupported;
use crate::api::extract::Query;
use crate::api::files::serve;
use crate::api::problem::{Problem, Result};
use crate::limits;
use crate::sandbox::{Error, check};

/// How much the reader of a form may hold while it looks for the end of a part's headers.
const UNPARSED_BYTES: usize = 8 << 20;

/// Takes the user from the query, and gives the path.
fn place(call: &mut Call, mut query: Query) -> Result<Option<String>> {
    call.user = query.optional::<String>("username")?.filter(|name| !name.is_empty());
    Ok(query.optional::<String>("path")?.filter(|path| !path.is_empty()))
}

fn required(path: Option<String>) -> Result<String> {
    path.ok_or_else(|| Problem::invalid("`path` is required"))
}

pub(super) async fn download(mut call: Call, query: Query) -> Result<Response> {
    let path = required(place(&mut call, query)?)?;
    let download = call.api.service.download(call.target(&path), FileOp::Read).await?;
    Ok(serve(download, "application/octet-stream"))
}

pub(super) async fn upload(
    mut call: Call,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let path = place(&mut call, query)?;
    let op = FileOp::Write { mode: None, attributes: attributes(&headers)? };
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let body = body.into_data_stream().map_err(io::Error::other).boxed();
    let mut body = match text(header::CONTENT_ENCODING).to_ascii_lowercase().as_str() {
        "" | "identity" => body,
        "gzip" => unzipped(body),
        _ => return Err(unsupported("any Content-Encoding but gzip")),
    };
    if let Ok(boundary) = multer::parse_boundary(text(header::CONTENT_TYPE)) {
        return Ok(Json(write_form(&call, path, op, body, boundary).await?));
    }
    let written = write(&call, &required(path)?, op, &mut body).await;
    Ok(Json(vec![written.inspect_err(|_| crate::api::extract::discard(Body::from_stream(body)))?]))
}

/// With a `path`, the form holds one file. Otherwise each part's file name is its path.
async fn write_form(
    call: &Call,
    path: Option<String>,
    op: FileOp,
    body: BoxStream<'static, io::Result<Bytes>>,
    boundary: String,
) -> Result<Vec<Value>> {
    let unparsed = Arc::new(AtomicUsize::new(0));
    let counting = unparsed.clone();
    let body = body.map(move |chunk| {
        let chunk = chunk?;
        let fits = counting.fetch_add(chunk.len(), Ordering::Relaxed) < UNPARSED_BYTES;
        fits.then_some(chunk).ok_or_else(|| io::Error::other("a part's headers never end"))
    });
    // The reader takes all that is ready, and so must not find too much at once. It also takes a
    // form for incomplete if it finds the end together with the first bytes.
    let body = body.map(Some).chain(stream::iter([None])).filter_map(async |chunk| {
        tokio::task::yield_now().await;
        chunk
    });
    let (mut form, mut written) = (multer::Multipart::new(body, boundary), Vec::new());
    let malformed = |error| Problem::invalid(format!("the form cannot be read: {error}"));
    while let Some(part) = form.next_field().await.map_err(malformed)? {
        let most = if path.is_some() { 1 } else { limits::UPLOADED_FILES };
        if written.len() == most {
            return Err(Error::TooLarge(format!("this form may hold only {most} files")).into());
        }
        let named = part.file_name().map(|name| name.replace("%22", "\""));
        let path = required(path.clone().or(named))?;
        let part = part.inspect(|_| unparsed.store(0, Ordering::Relaxed));
        written.push(write(call, &path, op.clone(), part).await?);
        unparsed.store(0, Ordering::Relaxed);
    }
    Ok(written)
}

async fn write<E>(
    call: &Call,
    path: &str,
    op: FileOp,
    body: impl Stream<Item = Result<Bytes, E>>,
) -> Result<Value> {
    call.api.service.upload(call.target(path), op, body).await?;
    let info = call.stat(path).await?;
    let mut written = json!({"name": info.name, "type": "file", "path": info.path});
    if !metadata(&info).is_empty() {
        written["metadata"] = json!(metadata(&info));
    }
    Ok(written)
}

fn attributes(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let attribute = |(name, value): (&header::HeaderName, &header::HeaderValue)| {
        let name = name.as_str().strip_prefix("x-metadata-")?;
        Some((format!("{METADATA_PREFIX}{name}"), String::from_utf8_lossy(value.as_bytes()).into()))
    };
    let all: BTreeMap<String, String> = headers.iter().filter_map(attribute).collect();
    let bytes: usize = all.iter().map(|(name, value)| name.len() + value.len()).sum();
    check::require(bytes <= MAX_ATTRIBUTE_BYTES, || {
        format!("a file's metadata may have {MAX_ATTRIBUTE_BYTES} bytes")
    })?;
    Ok(all)
}
