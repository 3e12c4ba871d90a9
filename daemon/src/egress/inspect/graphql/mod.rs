//! The top-level fields that a GraphQL request can run.
//!
//! Every document counts, in the URL and in the body, and every operation in each, whatever
//! `operationName`, `@skip` or a type condition says.

mod document;
mod envelope;
mod form;

use std::borrow::Cow;

use blastwall_protocol::rest::Act;
use hyper::HeaderMap;
use hyper::header::{CONTENT_TYPE, SEC_WEBSOCKET_VERSION, UPGRADE};

use super::inflate::Inflater;
use super::{Unjudgeable, request_inflater};
use document::Reader;

/// The most that a body may have, both as sent and when decompressed.
pub const MAX_BODY: usize = 1024 * 1024;

/// Sorted, distinct and never empty. `query` is the URL's, as sent.
pub fn acts(
    method: &str,
    query: Option<&str>,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Vec<Act>, Unjudgeable> {
    if method == "CONNECT"
        || [UPGRADE, SEC_WEBSOCKET_VERSION].iter().any(|h| headers.contains_key(h))
    {
        return Err(Unjudgeable::new("GraphQL over a WebSocket cannot be judged; use POST"));
    }
    let mut documents = Vec::from_iter(form::document(query.unwrap_or_default())?);
    if !body.is_empty() {
        documents.extend(documents_in_body(headers, body)?);
    }
    let mut reader = Reader::default();
    documents.iter().try_for_each(|document| reader.read(document))?;
    reader.finish()
}

pub fn acts_of_document(document: &str) -> Result<Vec<Act>, Unjudgeable> {
    if document.len() > MAX_BODY {
        return Err(too_large());
    }
    let mut reader = Reader::default();
    reader.read(document)?;
    reader.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum Media {
    Json,
    Graphql,
    /// A form, plain text or no type: what clients send when they were not told a type.
    Unstated,
}

fn documents_in_body(headers: &HeaderMap, body: &[u8]) -> Result<Vec<String>, Unjudgeable> {
    let media = media(headers)?;
    let body = match request_inflater(headers)? {
        _ if body.len() > MAX_BODY => return Err(too_large()),
        None => Cow::Borrowed(body),
        // A server that does not decompress could find a form's fields among the raw bytes.
        Some(_) if media == Media::Unstated => return Err(needs_type()),
        Some(inflater) => Cow::Owned(inflate(inflater, body)?),
    };
    let text = str::from_utf8(&body).map_err(|_| Unjudgeable::new("the body is not UTF-8"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    match media {
        Media::Json => envelope::documents(text),
        Media::Graphql => Ok(vec![text.to_owned()]),
        // Without `=` it holds nothing for a server that reads it as a form.
        Media::Unstated if !text.contains('=') => envelope::documents(text),
        // What starts with `name=` is neither JSON nor a document.
        Media::Unstated if form::is_plain(text) => Ok(Vec::from_iter(form::document(text)?)),
        Media::Unstated => Err(needs_type()),
    }
}

fn media(headers: &HeaderMap) -> Result<Media, Unjudgeable> {
    let mut values = headers.get_all(CONTENT_TYPE).iter();
    let value = match (values.next(), values.next()) {
        (None, _) => return Ok(Media::Unstated),
        (Some(value), None) => String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase(),
        (Some(_), Some(_)) => return Err(Unjudgeable::new("Content-Type is given twice")),
    };
    let mut parts = value.split(';').map(str::trim_ascii);
    let media = match parts.next().unwrap_or_default() {
        "application/json" | "application/graphql+json" => Media::Json,
        "application/graphql" => Media::Graphql,
        "application/x-www-form-urlencoded" | "text/plain" => Media::Unstated,
        other => {
            return Err(Unjudgeable::new(format_args!(
                "GraphQL is judged as application/json or application/graphql, not as {other:?}"
            )));
        }
    };
    let is_utf8 =
        |part: &&str| ["", "charset=utf-8", "charset=utf8", "charset=\"utf-8\""].contains(part);
    match parts.find(|part| !is_utf8(part)) {
        None => Ok(media),
        Some(odd) => Err(Unjudgeable::new(format_args!(
            "Content-Type may have no parameter but charset=utf-8, and has {odd:?}"
        ))),
    }
}

fn inflate(mut inflater: Inflater, mut input: &[u8]) -> Result<Vec<u8>, Unjudgeable> {
    let invalid = |error| Unjudgeable::new(format_args!("the body is not valid gzip: {error}"));
    let mut body = Vec::new();
    while !input.is_empty() {
        body.extend_from_slice(&inflater.piece(&mut input).map_err(invalid)?);
        if body.len() > MAX_BODY {
            return Err(too_large());
        }
    }
    inflater.finish().map_err(invalid)?;
    Ok(body)
}

fn too_large() -> Unjudgeable {
    Unjudgeable::new("the GraphQL request is larger than 1 MiB")
}

fn needs_type() -> Unjudgeable {
    Unjudgeable::new("the body can be read in two ways; send Content-Type: application/json")
}
