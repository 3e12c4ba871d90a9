//! The web console's files. They hold no data and take no key: the page is a client of the REST API.

use axum::Router;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use super::Shared;
use crate::id::sha256;

/// Nothing inline and nothing from elsewhere. With no Trusted Types policy, no string can become
/// markup or a script's URL, so not even a guest's port on this origin can supply code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    // A browser asks each time, so that an upgrade never leaves it with modules of two releases.
    (header::CACHE_CONTROL, "no-cache"),
];

macro_rules! embed {
    ($($name:literal,)*) => {
        &[$(($name, include_bytes!(concat!("../../../console/", $name))),)*]
    };
}

const FILES: &[(&str, &[u8])] = embed![
    "api/client.js",
    "api/live.js",
    "api/metrics.js",
    "api/pending.js",
    "api/session.js",
    "index.html",
    "keyboard.js",
    "logo.svg",
    "main.js",
    "pages/approvals.js",
    "pages/metrics.js",
    "pages/run.js",
    "pages/runs.js",
    "pages/sandbox.js",
    "pages/sandboxes.js",
    "pages/sign-in.js",
    "router.js",
    "sandbox/attach.js",
    "sandbox/files.js",
    "sandbox/network.js",
    "sandbox/output.js",
    "sandbox/overview.js",
    "sandbox/policy.js",
    "sandbox/receipt.js",
    "sandbox/terminal.js",
    "shell.js",
    "styles/base.css",
    "styles/charts.css",
    "styles/content.css",
    "styles/controls.css",
    "styles/layout.css",
    "ui/actions.js",
    "ui/charts.js",
    "ui/dom.js",
    "ui/format.js",
    "ui/icons.js",
    "ui/listing.js",
    "ui/log.js",
    "ui/parts.js",
    "ui/theme.js",
    "ui/xterm.js",
    "vendor/addon-fit.mjs",
    "vendor/xterm.css",
    "vendor/xterm.mjs",
];

pub fn routes() -> Router<Shared> {
    FILES.iter().fold(Router::new(), |router, &(name, bytes)| {
        let file = get(move |asked: HeaderMap| std::future::ready(serve(name, bytes, &asked)));
        match name {
            "index.html" => router.route("/console", file.clone()).route("/console/", file),
            _ => router.route(&format!("/console/{name}"), file),
        }
    })
}

fn serve(name: &str, bytes: &'static [u8], asked: &HeaderMap) -> Response {
    let tag = format!("\"{}\"", sha256(bytes));
    let is_cached = asked.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag);
    let headers = (HEADERS, [(header::ETAG, tag)]);
    if is_cached {
        return (StatusCode::NOT_MODIFIED, headers, ()).into_response();
    }
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    (headers, [(header::CONTENT_TYPE, media_type)], bytes).into_response()
}
