//! The link between nodes: HTTP/1.1 over TLS 1.3, with a certificate on both ends.
//!
//! The authority is sealed in the database under the master key, and each node makes itself a
//! certificate for its own id at its start. Guests trust another authority, which is worth nothing here.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use blastwall_protocol::rest::RunResult;
use futures::future::BoxFuture;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::{Request, Response, Uri, Version};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::Node;
use crate::id::Id;
use crate::limits;
use crate::store::Store;
use crate::trust::Authority;
use crate::vault::Vault;

/// Holds a `Passage`, as JSON. Its name holds the link's version.
pub const LINK_HEADER: &str = "blastwall-link-1";
const DOMAIN: &str = ".node.invalid";
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_BYTES: usize = 64 * 1024;

/// What comes with each request on the link.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Passage {
    /// The one that the request was first made to.
    pub listener: Listener,
    pub client: Option<SocketAddr>,
    /// How many nodes have passed it on.
    pub hops: u8,
    /// An operator has chosen the node.
    pub pinned: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listener {
    #[default]
    Api,
    Previews,
    /// The body is a `Call`, and the answer a text or null.
    Link,
}

/// What one node asks of another in its own name.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Take up all changes so far.
    CatchUp,
    Destroy {
        sandboxes: Vec<Id>,
    },
    /// Take up a sandbox that was just given to you, and with `wake`, resume it.
    Receive {
        sandbox: Id,
        wake: bool,
    },
    StopRun {
        run: Id,
        ending: Box<RunResult>,
    },
    /// Answered with the sandbox that a URL of E2B's was signed for, if you have it.
    FindSigned {
        query: String,
        writes: bool,
    },
}

#[derive(Debug, thiserror::Error)]
#[error("the node that has this does not answer: {0}")]
pub struct Unreachable(pub String);

/// Comes with an `Unreachable` if none of the request was sent.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to node {0}")]
pub struct Unconnected(String);

pub struct Link {
    pub server: Arc<ServerConfig>,
    client: Client<Connector, Body>,
    addresses: Addresses,
}

/// By the node's id.
type Addresses = Arc<Mutex<HashMap<String, String>>>;

impl Link {
    pub async fn open(store: &Store, vault: &Vault) -> anyhow::Result<Self> {
        let authority = Authority::sealed_as("link_authority.1", store, vault, "for nodes").await?;
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.certificate_pem.as_bytes())?)?;
        let issuer_key = KeyPair::from_pem(&authority.key_pem)?;
        let issuer = Issuer::from_ca_cert_pem(&authority.certificate_pem, issuer_key)?;
        let (own, key) = (format!("{}{DOMAIN}", store.own_node()), KeyPair::generate()?);
        let chain = vec![CertificateParams::new([own])?.signed_by(&key, &issuer)?.der().clone()];
        let key = || PrivatePkcs8KeyDer::from(key.serialize_der()).into();

        #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no peer requires")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let (roots, versions) = (Arc::new(roots), [&rustls::version::TLS13]);
        let nodes = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(nodes.build()?)
            .with_single_cert(chain.clone(), key())?;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key())?;

        let addresses = Addresses::default();
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            // Well before the other end would close it.
            .pool_idle_timeout(Duration::from_secs(limits::HEAD_SECONDS / 4))
            .set_host(false)
            .build(Connector { tls: Arc::new(tls).into(), addresses: addresses.clone() });
        Ok(Self { server: Arc::new(server), client, addresses })
    }

    /// The request's headers must be fit for another connection.
    pub async fn send(
        &self,
        to: &Node,
        passage: Passage,
        mut request: Request<Body>,
    ) -> anyhow::Result<Response<hyper::body::Incoming>> {
        self.addresses.lock().insert(to.id.clone(), to.record.address.clone());
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("http://{}{DOMAIN}{path}", to.id).parse()?;
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(LINK_HEADER, serde_json::to_string(&passage)?.try_into()?);
        self.client.request(request).await.map_err(|error| {
            let is_unconnected = error.is_connect();
            let error = anyhow::Error::from(Unreachable(
                anyhow::Error::from(error).root_cause().to_string(),
            ));
            if !is_unconnected {
                return error;
            }
            to.unconnected.store(true, Ordering::Relaxed);
            error.context(Unconnected(to.record.name.clone()))
        })
    }

    pub(super) async fn call(&self, to: &Node, call: &Call) -> anyhow::Result<Option<String>> {
        let request = Request::post("/").body(serde_json::to_vec(call)?.into())?;
        let passage = Passage { listener: Listener::Link, ..Passage::default() };
        let (head, body) = self.send(to, passage, request).await?.into_parts();
        let body = axum::body::to_bytes(Body::new(body), ANSWER_BYTES).await;
        let body = body.map_err(|error| Unreachable(error.to_string()))?;
        if !head.status.is_success() {
            let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            let why = answer["detail"].as_str().unwrap_or(head.status.as_str());
            return Err(Unreachable(why.into()).into());
        }
        Ok(serde_json::from_slice(&body)?)
    }
}

#[derive(Clone)]
struct Connector {
    tls: TlsConnector,
    addresses: Addresses,
}

struct Secured(TokioIo<tokio_rustls::client::TlsStream<TcpStream>>);

impl tower::Service<Uri> for Connector {
    type Response = Secured;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Secured>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (tls, name) = (self.tls.clone(), uri.host().unwrap_or_default().to_owned());
        let address = self.addresses.lock().get(name.trim_end_matches(DOMAIN)).cloned();
        let connect = async move {
            let stream = TcpStream::connect(address.unwrap_or_default()).await?;
            stream.set_nodelay(true)?;
            // A stream from a node that has vanished must end.
            let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(10));
            let probes = probes.with_interval(Duration::from_secs(5)).with_retries(4);
            socket2::SockRef::from(&stream).set_tcp_keepalive(&probes)?;
            let name = ServerName::try_from(name).map_err(io::Error::other)?;
            Ok(Secured(TokioIo::new(tls.connect(name, stream).await?)))
        };
        Box::pin(async { tokio::time::timeout(CONNECT_PATIENCE, connect).await? })
    }
}

impl Connection for Secured {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Secured {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, to)
    }
}

impl Write for Secured {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        from: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, from)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
