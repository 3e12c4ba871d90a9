//! Reads the parts of a request. Unlike the framework's own extractors, these refuse what they do
//! not know, and their errors are problems that name the field.

use std::str::FromStr;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use futures::StreamExt;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::problem::{Problem, Result};
use crate::limits;
use crate::sandbox::{Error, Idempotency, excerpt};
use crate::store::Paging;

/// A JSON body, where no body at all means `{}`, and the request's `Idempotency-Key`.
pub struct Input<T>(pub T, pub Option<Idempotency>);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Input<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let (head, body) = request.into_parts();
        let bytes = read_json_body(&head.headers, body).await?;
        Ok(Self(parse_json(&bytes)?, idempotency(&head, &bytes)?))
    }
}

/// Holds it to the limits of size and time.
pub async fn read_json_body(headers: &HeaderMap, body: axum::body::Body) -> Result<Vec<u8>> {
    let most = limits::JSON_BODY_BYTES;
    let declared =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let too_large = || {
        Problem::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            format!("a JSON body may have at most {most} bytes"),
        )
    };
    if declared.is_some_and(|length: usize| length > most) {
        discard(body);
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let seconds = limits::JSON_BODY_SECONDS;
    let deadline = tokio::time::Instant::now() + Duration::from_secs(seconds);
    let too_slow = |_| {
        let detail = format!("a JSON body must arrive within {seconds} seconds");
        Problem::new(StatusCode::REQUEST_TIMEOUT, "body_too_slow", detail)
    };
    while let Some(chunk) =
        tokio::time::timeout_at(deadline, chunks.next()).await.map_err(too_slow)?
    {
        bytes.extend(chunk.map_err(|_| Error::BodyCut)?);
        if bytes.len() > most {
            discard(axum::body::Body::from_stream(chunks));
            return Err(too_large());
        }
    }
    Ok(bytes)
}

/// Reads on for a while after a refusal. Many clients look for an answer only once they have sent
/// everything, and would otherwise see a broken pipe in its place.
pub fn discard(body: axum::body::Body) {
    let read = body
        .into_data_stream()
        .take_while(|chunk| std::future::ready(chunk.is_ok()))
        .for_each(async |_| ());
    tokio::spawn(tokio::time::timeout(Duration::from_secs(10), read));
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let bytes = if bytes.trim_ascii().is_empty() { b"{}" } else { bytes };
    let malformed = |error: serde_json::Error| {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "malformed_json",
            format!("the body is not JSON: {error}"),
        )
    };
    serde_json::from_slice::<serde::de::IgnoredAny>(bytes).map_err(malformed)?;
    let most = limits::JSON_DEPTH;
    if depth(bytes) > most {
        return Err(Problem::invalid(format!("a JSON body may nest at most {most} deep")));
    }
    // Serde would also fill a struct from a list, by position.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::invalid("the body must be a JSON object"));
    }
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes)).map_err(
        |error| {
            let (field, cause) = (excerpt(&error.path().to_string()), error.into_inner());
            if cause.is_syntax() {
                return malformed(cause);
            }
            let cause: String = cause.to_string().chars().take(500).collect();
            Problem::invalid(if field == "." { cause } else { format!("`{field}`: {cause}") })
        },
    )
}

/// Of well-formed JSON.
fn depth(json: &[u8]) -> usize {
    let (mut bytes, mut in_string, mut depth, mut deepest) = (json.iter(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

fn idempotency(head: &Parts, body: &[u8]) -> Result<Option<Idempotency>> {
    let Some(key) = head.headers.get("idempotency-key") else { return Ok(None) };
    let most = limits::IDEMPOTENCY_KEY_BYTES;
    let key = key.to_str().ok().filter(|key| (1..=most).contains(&key.len()));
    let key = key.ok_or_else(|| {
        Problem::invalid(format!("`Idempotency-Key` must be 1 to {most} ASCII characters"))
    })?;
    // Parsed and written again, so that the order of fields and the spacing do not count.
    let body = parse_json::<serde_json::Value>(body)?;
    let fingerprint = crate::id::sha256(format!("{} {body}", head.uri.path()).as_bytes());
    Ok(Some(Idempotency { key: key.into(), fingerprint }))
}

/// The parameters in the route's path.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self> {
        match axum::extract::Path::from_request_parts(head, state).await {
            Ok(axum::extract::Path(value)) => Ok(Self(value)),
            Err(error) => Err(Problem::invalid(error.body_text())),
        }
    }
}

/// The query's parameters as bytes, since a file's name need not be text. A handler takes those
/// that it knows and then calls `finish`.
pub struct Query(Vec<(String, Vec<u8>)>);

impl<S: Send + Sync> FromRequestParts<S> for Query {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self::parse(head.uri.query().unwrap_or_default()))
    }
}

impl Query {
    pub fn parse(query: &str) -> Self {
        let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect::<Vec<_>>();
        let pairs = query
            .split('&')
            .filter(|pair| !pair.is_empty())
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self(
            pairs
                .map(|(name, value)| (String::from_utf8_lossy(&decode(name)).into(), decode(value)))
                .collect(),
        )
    }

    fn take(&mut self, name: &str) -> Vec<Vec<u8>> {
        self.0.extract_if(.., |(other, _)| other == name).map(|(_, value)| value).collect()
    }

    pub fn bytes(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let mut values = self.take(name);
        match values.len() {
            0 | 1 => Ok(values.pop()),
            _ => Err(Problem::invalid(format!("`{name}` is given more than once"))),
        }
    }

    pub fn optional<T: FromStr<Err: std::fmt::Display>>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>> {
        self.bytes(name)?.map(|value| parse(name, &value)).transpose()
    }

    pub fn repeated(&mut self, name: &str) -> Result<Vec<String>> {
        self.take(name).iter().map(|value| parse(name, value)).collect()
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        self.flag_or(name, false)
    }

    /// True if given without a value.
    pub fn flag_or(&mut self, name: &str, default: bool) -> Result<bool> {
        match self.bytes(name)?.map(|value| value.to_ascii_lowercase()).as_deref() {
            None => Ok(default),
            Some(b"false" | b"0") => Ok(false),
            Some(b"" | b"true" | b"1") => Ok(true),
            Some(_) => Err(Problem::invalid(format!("`{name}` must be true or false"))),
        }
    }

    pub fn limit(&mut self, default: u32) -> Result<u32> {
        let limit = self.optional("limit")?.unwrap_or(default);
        let fits = (1..=limits::PAGE).contains(&limit);
        fits.then_some(limit)
            .ok_or_else(|| Problem::invalid(format!("`limit` must be from 1 to {}", limits::PAGE)))
    }

    pub fn paging(&mut self) -> Result<Paging> {
        Ok(Paging { limit: self.limit(100)?, before: self.optional("cursor")? })
    }

    /// Each `label=NAME=VALUE` or `label=NAME`.
    pub fn labels(&mut self) -> Result<Vec<(String, Option<String>)>> {
        let split = |label: String| match label.split_once('=') {
            Some((name, value)) => (name.into(), Some(value.into())),
            None => (label, None),
        };
        Ok(self.repeated("label")?.into_iter().map(split).collect())
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some((name, _)) => {
                Err(Problem::invalid(format!("unknown query parameter `{}`", excerpt(name))))
            }
            None => Ok(()),
        }
    }
}

fn parse<T: FromStr<Err: std::fmt::Display>>(name: &str, value: &[u8]) -> Result<T> {
    let text = std::str::from_utf8(value)
        .map_err(|_| Problem::invalid(format!("`{name}` is not UTF-8")))?;
    text.parse().map_err(|error| Problem::invalid(format!("`{name}`: {error}")))
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::CreateSandbox;

    use super::*;

    #[test]
    fn bad_bodies_are_told_apart_and_named() {
        for (body, status, words) in [
            ("{", 400, "not JSON"),
            ("{} x", 400, "trailing"),
            ("[]", 422, "object"),
            (r#"{"vcpu": 1}"#, 422, "unknown field `vcpu`"),
            (r#"{"policy": {"egress": {"alow": []}}}"#, 422, "policy.egress.alow"),
            (r#"{"vcpus": -1}"#, 422, "`vcpus`"),
        ] {
            let Problem(problem) = parse_json::<CreateSandbox>(body.as_bytes()).unwrap_err();
            assert!(
                problem.status == status && problem.detail.contains(words),
                "{body}: {problem:?}"
            );
        }
        for body in ["", " \r\n", "\u{feff}{}\r\n"] {
            assert!(parse_json::<CreateSandbox>(body.as_bytes()).is_ok(), "{body:?}");
        }
    }

    #[test]
    fn brackets_in_strings_do_not_count_as_depth() {
        assert_eq!(depth(br#"{"a": [[], {"]]\"[[": "\\"}], "b": [1]}"#), 3);
    }

    #[test]
    fn a_query_carries_any_bytes_and_nothing_unknown() {
        let mut query = Query::parse("path=a+b%2B%FF&close&label=k=v=w&lable=x");
        assert_eq!(query.bytes("path").unwrap().unwrap(), b"a b+\xff");
        assert!(query.flag("close").unwrap());
        assert_eq!(query.labels().unwrap(), [("k".into(), Some("v=w".into()))]);
        assert!(query.finish().unwrap_err().0.detail.contains("`lable`"));
    }
}
