//! What a request's body asks for, where a rule needs to know.
//!
//! The server gets the guest's own bytes. So whatever two servers could read differently is
//! refused, and where a server would pick one of several things, all of them are reported.

pub mod git;
pub mod graphql;
pub(super) mod inflate;
#[cfg(test)]
pub(super) mod tests;

use std::fmt;

use hyper::HeaderMap;

use inflate::{Coding, Inflater};

const MAX_CAUSE_CHARS: usize = 300;

/// Why a body cannot be judged, in one short line of printable ASCII.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unjudgeable(pub String);

impl Unjudgeable {
    /// `cause` may quote the guest.
    pub fn new(cause: impl fmt::Display) -> Unjudgeable {
        let printable = |c: char| if matches!(c, ' '..='~') { c } else { '?' };
        Unjudgeable(cause.to_string().chars().take(MAX_CAUSE_CHARS).map(printable).collect())
    }
}

/// Only gzip: a server that ignores `Content-Encoding` can take its first byte for nothing else.
fn request_inflater(headers: &HeaderMap) -> Result<Option<Inflater>, Unjudgeable> {
    match Coding::of(headers) {
        Coding::Identity => Ok(None),
        Coding::Gzip => Ok(Some(Inflater::gzip())),
        Coding::Deflate | Coding::Other => {
            Err(Unjudgeable::new("the body has a Content-Encoding other than gzip"))
        }
    }
}
