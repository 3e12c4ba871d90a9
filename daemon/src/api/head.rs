//! Refuses a request whose head is past a limit, and names that limit.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;

use super::extract::discard;
use super::problem::{Problem, Result};
use crate::limits::{HEADER_BYTES, HEADERS, URL_BYTES};

pub async fn check(request: Request, next: Next) -> Result<Response> {
    let url_bytes = request.uri().path_and_query().map_or(0, |url| url.as_str().len());
    let sizes = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    let too_large = |detail: String| {
        Problem::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "headers_too_large", detail)
    };
    let problem = if url_bytes > URL_BYTES {
        let detail = format!("a URL's path and query may have at most {URL_BYTES} bytes");
        Problem::new(StatusCode::URI_TOO_LONG, "url_too_long", detail)
    } else if request.headers().len() > HEADERS {
        too_large(format!("a request may have at most {HEADERS} headers"))
    } else if sizes.sum::<usize>() > HEADER_BYTES {
        too_large(format!("a request's headers may have at most {HEADER_BYTES} bytes in all"))
    } else {
        return Ok(next.run(request).await);
    };
    discard(request.into_body());
    Err(problem)
}
