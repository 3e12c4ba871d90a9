//! The upstream HTTP proxy, for networks that have no other way out.
//!
//! It is asked only for what has passed the policy. Its credentials go to it alone: no error quotes
//! its URL, and of its refusals only the status is passed on.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{HeaderMap, Request, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::name::{Host, Name};
use super::policy::Path;
use super::policy::Scope;
use super::policy::index::{Index, Purpose, Sets};
use super::secret::{Granted, Keyring, Redactor};
use super::settings::Settings;
use super::upstream::{Resolver, dial};

const TUNNEL_TIMEOUT: Duration = Duration::from_secs(30);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

pub struct Parent {
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) credentials: Option<HeaderValue>,
    /// Finds the credentials in an answer.
    pub redactor: Option<Redactor>,
    bypassed: Index,
    resolves: bool,
    resolver: Arc<Resolver>,
}

impl Parent {
    pub fn of(
        settings: &Settings,
        sets: &Sets,
        resolver: Arc<Resolver>,
    ) -> anyhow::Result<Option<Parent>> {
        let bypassed = Index::compile("egress.no_proxy", &settings.no_proxy, Purpose::Select, sets)
            .map_err(|error| anyhow!(error.with_hint()))?;
        let Some(url) = &settings.proxy else {
            ensure!(!settings.proxy_resolves, "egress.proxy_resolves: it needs `egress.proxy`");
            return Ok(None);
        };
        let (host, port, credentials) = url.parse().map_err(|cause| {
            anyhow!(
                "egress.proxy: {cause}; write it as \"http://user:password@proxy.example.com:3128\""
            )
        })?;
        let redactor =
            credentials.as_ref().map(|header| redactor_of(header, sets)).transpose()?.flatten();
        let resolves = settings.proxy_resolves;
        Ok(Some(Parent { host, port, credentials, redactor, bypassed, resolves, resolver }))
    }

    pub fn carries(&self, host: &Host, port: u16) -> bool {
        self.bypassed.find(host, Some(port)).is_none()
    }

    /// Whether the operator leaves `name` for the proxy to resolve.
    pub fn resolves(&self, name: &Name, port: Option<u16>) -> bool {
        self.resolves && self.bypassed.find(&Host::Name(name.clone()), port).is_none()
    }

    /// A connection to the proxy itself.
    pub async fn dial(&self) -> io::Result<TcpStream> {
        let dialling = async {
            let found = match &self.host {
                Host::Name(name) => self.resolver.resolve(name).await?,
                Host::Literal(address) => vec![*address],
            };
            let at = |address| SocketAddr::new(address, self.port);
            dial(&found.into_iter().map(at).collect::<Vec<_>>()).await
        };
        dialling.await.map_err(|error| failure(format!("cannot be reached: {error}")))
    }

    /// Puts the operator's credentials in the place of any that the guest sent.
    pub fn authorise(&self, headers: &mut HeaderMap) {
        headers.remove(PROXY_AUTHORIZATION);
        headers.extend(self.credentials.clone().map(|value| (PROXY_AUTHORIZATION, value)));
    }

    /// A tunnel to the first of `targets` that the proxy can reach.
    pub async fn tunnel(&self, targets: &[String]) -> io::Result<TcpStream> {
        let trying = async {
            let mut status = StatusCode::BAD_GATEWAY;
            for target in targets {
                let mut socket = self.dial().await?;
                status = self
                    .connect(&mut socket, target)
                    .await
                    .map_err(|error| failure(format!("gave no usable answer: {error}")))?;
                match status {
                    _ if status.is_success() => return Ok(socket),
                    _ if status.is_server_error() => {}
                    _ => break,
                }
            }
            Err(refusal(status))
        };
        timeout(TUNNEL_TIMEOUT, trying).await.map_err(|_| failure("did not answer".into()))?
    }

    async fn connect(&self, socket: &mut TcpStream, target: &str) -> anyhow::Result<StatusCode> {
        let mut request =
            Request::connect(target).header(HOST, target).body(Empty::<Bytes>::new())?;
        self.authorise(request.headers_mut());
        let (from_proxy, to_proxy) = socket.split();
        let stream = TokioIo::new(tokio::io::join(Trickle(from_proxy), to_proxy));
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .max_buf_size(16 * 1024)
            .handshake(stream)
            .await?;
        let mut answer = pin!(sender.send_request(request));
        let response = tokio::select! {
            biased;
            response = &mut answer => response,
            _ = connection.without_shutdown() => answer.await,
        };
        Ok(response?.status())
    }
}

/// Reads a byte at a time, so that a server's first words stay in the socket behind the proxy's answer.
struct Trickle<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Trickle<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        pin!((&mut self.0).take(1)).poll_read(cx, buffer)
    }
}

pub fn refusal(status: StatusCode) -> io::Error {
    failure(format!("answered {status}"))
}

/// The operator is told too, since a guest's reset connection says nothing of the cause.
fn failure(what: String) -> io::Error {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() > BETWEEN_WARNINGS) {
        *last = Some(Instant::now());
        tracing::warn!("the upstream proxy {what}");
    }
    io::Error::other(format!("the upstream proxy {what}"))
}

/// A redactor comes from a keyring, so the credentials are bound to a name that nothing dials.
fn redactor_of(header: &HeaderValue, sets: &Sets) -> anyhow::Result<Option<Redactor>> {
    const NOWHERE: &str = "proxy.invalid";
    let keyring = Keyring::new(vec![Granted {
        name: String::new(),
        placeholder: String::new(),
        value: header.to_str()?.trim_start_matches("Basic ").to_owned(),
        scope: Scope::compile(&[NOWHERE.to_owned()], None, None, sets)?,
    }]);
    let (host, root) = (Host::parse(NOWHERE)?, Path::normalise("/").map_err(anyhow::Error::msg)?);
    Ok(keyring.apply(&host, 443, "GET", &root, true, &mut HeaderMap::new())?.redactor)
}
