//! The proxy's own answers, in plain text, which git and most other tools show to their user.

use blastwall_protocol::rest::{BlockedReason, HttpRequest};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use super::Wire;
use super::body::Download;
use crate::egress::permit::Denial;

/// A guest can leave many answers unread.
const MAX_CHARS: usize = 1500;
const MAX_ACTS_SHOWN: usize = 10;

pub type Reply = Response<Either<Download, Full<Bytes>>>;

pub fn denied(request: &HttpRequest, denial: &Denial, wire: Wire) -> Reply {
    let Denial { refusal, why } = denial;
    let cause = match (refusal.reason, &refusal.rule) {
        (BlockedReason::Denied, Some(rule)) => Some(format!("the rule `{rule}` denies it")),
        (BlockedReason::NotAllowed, Some(rule)) => {
            Some(format!("the rule `{rule}` allows no credential but a secret's placeholder"))
        }
        (BlockedReason::NotAllowed, None) => Some("no rule allows it".to_owned()),
        (BlockedReason::AboveCeiling, Some(rule)) => {
            Some(format!("the rule `{rule}` of the operator, the tenant or the key forbids it"))
        }
        (BlockedReason::AboveCeiling, None) => {
            Some("no rule of the operator, the tenant or the key allows it".to_owned())
        }
        (BlockedReason::NotApproved, Some(rule)) => {
            Some(format!("the rule `{rule}` asks for an approval, and it was not approved"))
        }
        (BlockedReason::NotApproved, None) => {
            Some("no rule allows it, and it was not approved".to_owned())
        }
        _ if why.is_some() => None,
        (_, Some(rule)) => Some(format!("the rule `{rule}` cannot judge it")),
        _ => Some("it cannot be judged".to_owned()),
    };
    let HttpRequest { host, method, path, acts, .. } = request;
    let mut text = format!("{method:.32} {host}{path:.512}");
    if !acts.is_empty() {
        let shown: Vec<_> = acts.iter().take(MAX_ACTS_SHOWN).map(ToString::to_string).collect();
        let more = if acts.len() > shown.len() { ", …" } else { "" };
        text += &format!(" ({}{more})", shown.join(", "));
    }
    text += " was blocked";
    for part in cause.iter().chain(why).filter(|part| !part.is_empty()) {
        text += &format!(": {part}");
    }
    let status = match refusal.reason {
        BlockedReason::LimitReached => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::FORBIDDEN,
    };
    own(status, &text, wire)
}

pub fn own(status: StatusCode, text: &str, wire: Wire) -> Reply {
    let text = text.replace(char::is_control, " ");
    let mut reply =
        Response::new(Either::Right(Full::from(format!("blastwall: {text:.MAX_CHARS$}\n"))));
    *reply.status_mut() = status;
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    // The request's body may be unread, and in HTTP/1 the next request lies behind it.
    if wire != Wire::H2 {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}
