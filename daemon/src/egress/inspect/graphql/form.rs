//! A document in a URL's query, or in a body of the same form.

use percent_encoding::percent_decode_str;

use super::{Unjudgeable, envelope};

/// What servers take a document from, or the name of a stored one, with only letters and digits kept.
const SOURCES: [&str; 6] = ["query", "extensions", "document", "docid", "persisted", "operations"];
const SHORT_SOURCES: [&str; 6] = ["id", "operationid", "hash", "sha256hash", "json", "mutation"];

/// Whether it starts with `name=`.
pub fn is_plain(form: &str) -> bool {
    let name = form.split_once('=').map_or("", |(name, _)| name);
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Parameters that have nothing to do with GraphQL are let be.
pub fn document(form: &str) -> Result<Option<String>, Unjudgeable> {
    if form.contains([';', '#']) {
        return Err(Unjudgeable::new("servers differ on `;` and `#` in parameters; escape them"));
    }
    let (mut query, mut extensions) = (None, None);
    for pair in form.split('&') {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let name = decode(name)?;
        let slot = match name.as_str() {
            "query" => &mut query,
            "extensions" => &mut extensions,
            _ if may_be_source(&name) => {
                return Err(Unjudgeable::new(format_args!(
                    "only `query` is judged, and a server could take a document from {name:?}"
                )));
            }
            _ => continue,
        };
        if slot.replace(decode(value)?).is_some() {
            return Err(Unjudgeable::new(format_args!("the parameter `{name}` is given twice")));
        }
    }
    if query.is_none() && extensions.is_none() {
        return Ok(None);
    }
    envelope::document(query, extensions.as_deref()).map(Some)
}

/// Frameworks read `Query`, `query[]`, `[query]` and ` query` as `query`.
fn may_be_source(name: &str) -> bool {
    let bare = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
    !name.is_ascii()
        || SOURCES.iter().any(|source| bare.starts_with(source))
        || SHORT_SOURCES.contains(&bare.as_str())
}

fn decode(text: &str) -> Result<String, Unjudgeable> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err(Unjudgeable::new("a parameter has a `%` without two hex digits after it"));
    }
    match percent_decode_str(&text.replace('+', " ")).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err(Unjudgeable::new("a parameter is not UTF-8")),
    }
}
