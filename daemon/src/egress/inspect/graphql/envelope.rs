//! The JSON around a document.
//!
//! A key that is repeated or unknown is refused: servers differ in which repeat they take, some
//! match keys in any case, and many have a key of their own that names a stored document.

use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Unjudgeable;

const MAX_BATCH: usize = 100;
const PERSISTED: &str = "a persisted query cannot be judged; send the document in `query`";

#[derive(Deserialize)]
#[serde(try_from = "Request")]
struct Document(String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `query`")]
struct Request {
    query: Option<String>,
    extensions: Option<Extensions>,
    #[serde(rename = "operationName")]
    _operation_name: Option<IgnoredAny>,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Extensions {
    #[serde(rename = "persistedQuery")]
    persisted: Option<Persisted>,
    #[serde(rename = "clientLibrary")]
    _client_library: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `sha256Hash`")]
struct Persisted {
    #[serde(rename = "sha256Hash")]
    hash: String,
    #[serde(rename = "version")]
    _version: Option<IgnoredAny>,
}

impl TryFrom<Request> for Document {
    type Error = &'static str;

    fn try_from(request: Request) -> Result<Document, &'static str> {
        match (request.query, request.extensions.and_then(|extensions| extensions.persisted)) {
            (Some(query), None) => Ok(Document(query)),
            // A server that knows the hash may run what it has stored, and not look at `query`.
            (Some(query), Some(Persisted { hash, .. })) => {
                let own = hex::encode(digest(&SHA256, query.as_bytes()));
                let same = own.eq_ignore_ascii_case(&hash);
                same.then_some(Document(query)).ok_or("`sha256Hash` is not that of `query`")
            }
            (None, Some(_)) => Err(PERSISTED),
            (None, None) => Err("there is no `query`"),
        }
    }
}

/// Of one request, or of a batch.
pub fn documents(json: &str) -> Result<Vec<String>, Unjudgeable> {
    let documents: Vec<Document> = if json.trim_ascii_start().starts_with('[') {
        serde_json::from_str(json).map_err(invalid)?
    } else {
        vec![serde_json::from_str(json).map_err(invalid)?]
    };
    if documents.len() > MAX_BATCH {
        return Err(Unjudgeable::new(format_args!("the batch has more than {MAX_BATCH} requests")));
    }
    Ok(documents.into_iter().map(|document| document.0).collect())
}

/// The same checks for a request that came as a form, in which only `extensions` is JSON.
pub fn document(query: Option<String>, extensions: Option<&str>) -> Result<String, Unjudgeable> {
    let extensions = serde_json::from_str(extensions.unwrap_or("null")).map_err(invalid)?;
    let request = Request { query, extensions, _operation_name: None, _variables: None };
    Document::try_from(request).map(|document| document.0).map_err(Unjudgeable::new)
}

fn invalid(error: serde_json::Error) -> Unjudgeable {
    Unjudgeable::new(format_args!("in the GraphQL request's JSON: {error}"))
}
