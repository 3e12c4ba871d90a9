//! What E2B's agent, envd, serves inside a sandbox: the Connect protocol in JSON, and `/files`.

mod entries;
mod input;
mod processes;
mod transfer;
mod watchers;
pub mod wire;

pub use watchers::Watchers;

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::routing::{any, get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_protocol::guest::GuestPath;

use super::unsupported;
use crate::api::Shared;
use crate::api::problem::{Problem, Result};
use crate::sandbox::{Caller, Error, FileTarget};

pub const RPC_PREFIXES: [&str; 2] = ["/process.Process/", "/filesystem.Filesystem/"];

pub fn routes() -> Router<Shared> {
    let process = [
        ("Start", post(processes::start)),
        ("Connect", post(processes::connect)),
        ("List", post(processes::list)),
        ("SendSignal", post(processes::signal)),
        ("Update", post(processes::resize)),
        ("SendInput", post(input::send)),
        ("StreamInput", post(input::stream)),
        ("CloseStdin", post(input::close)),
    ];
    let filesystem = [
        ("Stat", post(entries::stat)),
        ("ListDir", post(entries::list)),
        ("MakeDir", post(entries::make_directory)),
        ("Move", post(entries::rename)),
        ("Remove", post(entries::remove)),
        ("WatchDir", post(watchers::stream)),
        ("CreateWatcher", post(watchers::create)),
        ("GetWatcherEvents", post(watchers::poll)),
        ("RemoveWatcher", post(watchers::remove)),
    ];
    let mut router = Router::new()
        // A request gets this far only if the sandbox is there for it.
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/files", get(transfer::download).post(transfer::upload))
        // The SDKs would take a 404 for a missing file.
        .route("/{*unknown}", any(async || unsupported("this call of envd's")));
    for (prefix, methods) in RPC_PREFIXES.iter().zip([Vec::from(process), filesystem.into()]) {
        for (name, handler) in methods {
            router = router.route(&format!("{prefix}{name}"), handler);
        }
    }
    router
}

/// Of a caller that `access::by_token` has let in.
pub fn sandbox_of(caller: &Caller) -> String {
    caller.sandbox.map(String::from).unwrap_or_default()
}

/// Who calls, in which sandbox, and as which of the guest's users.
#[derive(Clone)]
struct Call {
    api: Shared,
    caller: Caller,
    sandbox: String,
    user: Option<String>,
}

impl FromRequestParts<Shared> for Call {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, api: &Shared) -> Result<Self> {
        let caller = head.extensions.get::<Caller>().cloned().ok_or(Error::KeyLimited)?;
        let name = |value: &header::HeaderValue| {
            let pair = BASE64_STANDARD.decode(value.to_str().ok()?.strip_prefix("Basic ")?).ok()?;
            Some(String::from_utf8(pair).ok()?.strip_suffix(':')?.to_owned())
        };
        let malformed = || Problem::invalid("`Authorization` must be Basic, with a user's name");
        let user = head.headers.get(header::AUTHORIZATION);
        let user = user.map(|value| name(value).ok_or_else(malformed)).transpose()?;
        Ok(Self { api: api.clone(), sandbox: sandbox_of(&caller), caller, user })
    }
}

impl Call {
    /// As in envd, the user decides only the home and who owns what is made.
    fn target(&self, path: &str) -> FileTarget<'_> {
        let target = FileTarget::new(&self.caller, &self.sandbox, place(path), self.user.clone());
        FileTarget { unhindered: true, ..target }
    }
}

/// A relative path starts in the user's home, whatever the template's directory.
fn place(path: &str) -> GuestPath {
    let is_anchored = path.starts_with('/') || path == "~" || path.starts_with("~/");
    if is_anchored { GuestPath::new(path) } else { GuestPath::new(format!("~/{path}")) }
}
