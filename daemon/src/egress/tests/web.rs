//! A real TLS server behind the rig, and real clients in front of it. The test answers each request.

use std::convert::Infallible;
use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::task::AbortOnDropHandle;

use super::rig::{NAME, Rig, soon};
use crate::egress::Settings;

pub const H1: &str = "http/1.1";
pub const H2: &str = "h2";

pub type Body = BoxBody<Bytes, Infallible>;
pub type Authority = CertifiedIssuer<'static, KeyPair>;
pub type Pending = JoinHandle<hyper::Result<Response<Incoming>>>;

pub struct Web {
    pub rig: Rig,
    /// The installation's authority, and the one that the host trusts.
    pub ours: Authority,
    pub public: Authority,
    pub accepted: Arc<AtomicUsize>,
    calls: mpsc::UnboundedReceiver<Call>,
    _server: AbortOnDropHandle<()>,
}

/// A request that has reached the server.
pub struct Call {
    pub request: Request<Incoming>,
    pub respond: oneshot::Sender<Response<Body>>,
}

impl Deref for Web {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no test needs")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn authority(name: &str) -> Authority {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

impl Web {
    /// The server speaks HTTP/1.1 and HTTP/2.
    pub async fn new(egress: serde_json::Value) -> Web {
        Web::speaking(&[H2, H1], egress).await
    }

    pub async fn speaking(protocols: &[&str], egress: serde_json::Value) -> Web {
        let leaf = CertificateParams::new([NAME.to_owned(), "127.0.0.1".to_owned()]).unwrap();
        let web = Web::start(Settings::default(), protocols, leaf, None).await;
        web.set_egress(egress).await;
        web
    }

    pub async fn start(
        settings: Settings,
        protocols: &[&str],
        leaf: CertificateParams,
        stranger: Option<Authority>,
    ) -> Web {
        let (ours, public, key) =
            (authority("ours"), authority("public"), KeyPair::generate().unwrap());
        let leaf = leaf.signed_by(&key, stranger.as_ref().unwrap_or(&public)).unwrap();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key)
            .unwrap();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut rig = Rig::with(settings).await;
        rig.port = listener.local_addr().unwrap().port();
        rig.egress
            .set_trust(&ours.pem(), &ours.key().serialize_pem(), &[public.der().clone()])
            .unwrap();
        let (called, calls) = mpsc::unbounded_channel();
        let accepted = Arc::<AtomicUsize>::default();
        let server = serve(listener, Arc::new(config).into(), called, accepted.clone());
        Web {
            rig,
            ours,
            public,
            accepted,
            calls,
            _server: AbortOnDropHandle::new(tokio::spawn(server)),
        }
    }

    pub async fn call(&mut self) -> Call {
        soon(self.calls.recv()).await.unwrap()
    }

    #[track_caller]
    pub fn assert_never_dialled(&self) {
        assert_eq!(self.accepted.load(Ordering::Relaxed), 0);
    }

    #[track_caller]
    pub fn assert_no_call(&self) {
        assert!(self.calls.is_empty());
    }

    /// A TLS connection that trusts the installation's authority alone.
    pub async fn tls(&self, protocol: &str) -> TlsStream<TcpStream> {
        handshake(self.dial(NAME).await, NAME, protocol, &self.ours).await.unwrap()
    }

    pub async fn client(&self, protocol: &str) -> Client {
        Client::over(self.tls(protocol).await, protocol).await
    }

    /// Sends `request`, and expects it at the server.
    pub async fn pass(&mut self, client: &mut Client, request: Request<Body>) -> Request<Bytes> {
        let pending = client.send(request).await;
        let Call { request, respond } = self.call().await;
        let (head, body) = request.into_parts();
        let body = soon(body.collect()).await.unwrap().to_bytes();
        respond.send(Response::new(full("ok"))).unwrap();
        assert_eq!(text(pending).await, (200, "ok".to_owned()));
        Request::from_parts(head, body)
    }

    /// Sends `request` on a new connection, and expects a 403. Returns its text.
    pub async fn refusal(&self, protocol: &str, request: Request<Body>) -> String {
        let described = format!("{protocol} {request:?}");
        let mut client = self.client(protocol).await;
        let (status, why) = text(client.send(request).await).await;
        assert_eq!(status, 403, "{described}: {why}");
        self.assert_no_call();
        why
    }

    /// A response whose body stays open.
    pub async fn stream(
        &mut self,
        client: &mut Client,
        request: Request<Body>,
    ) -> (Feed, Incoming) {
        let pending = client.send(request).await;
        let (feed, body) = streamed();
        self.call().await.respond.send(Response::new(body)).unwrap();
        (feed, response(pending).await.into_body())
    }
}

async fn serve(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    called: mpsc::UnboundedSender<Call>,
    accepted: Arc<AtomicUsize>,
) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        accepted.fetch_add(1, Ordering::Relaxed);
        socket.set_nodelay(true).unwrap();
        let (accepting, called) = (acceptor.accept(socket), called.clone());
        let service = hyper::service::service_fn(move |request| {
            let (respond, response) = oneshot::channel();
            let _ = called.send(Call { request, respond });
            response
        });
        connections.spawn(async move {
            let Ok(stream) = accepting.await else { return };
            let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            let _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
        });
    }
}

pub async fn handshake(
    socket: TcpStream,
    name: &str,
    protocol: &str,
    trusted: &Authority,
) -> io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.der().clone()).unwrap();
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    soon(TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into().unwrap(), socket))
        .await
}

pub enum Client {
    H1(http1::SendRequest<Body>),
    H2(http2::SendRequest<Body>),
}

impl Client {
    pub async fn over(stream: TlsStream<TcpStream>, protocol: &str) -> Client {
        let stream = TokioIo::new(stream);
        if protocol == H2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), stream).await.unwrap();
            tokio::spawn(connection);
            Client::H2(sender)
        } else {
            let (sender, connection) = http1::handshake(stream).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Client::H1(sender)
        }
    }

    /// Takes a request in HTTP/1's form, with or without a `Host`.
    pub async fn send(&mut self, mut request: Request<Body>) -> Pending {
        request.headers_mut().entry("host").or_insert(NAME.try_into().unwrap());
        match self {
            Client::H1(sender) => {
                soon(sender.ready()).await.unwrap();
                tokio::spawn(sender.send_request(request))
            }
            Client::H2(sender) => {
                let host = request.headers_mut().remove("host").unwrap();
                let url = format!("https://{}{}", host.to_str().unwrap(), request.uri());
                *request.uri_mut() = url.parse().unwrap();
                tokio::spawn(sender.send_request(request))
            }
        }
    }
}

/// `line` is a method and a target.
pub fn request(line: &str, headers: &[(&str, &str)], body: Body) -> Request<Body> {
    let (method, target) = line.split_once(' ').unwrap();
    let builder = Request::builder().method(method).uri(target);
    headers
        .iter()
        .fold(builder, |builder, (name, value)| builder.header(*name, *value))
        .body(body)
        .unwrap()
}

pub fn bare(line: &str) -> Request<Body> {
    request(line, &[], full(""))
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed()
}

/// The body ends when this is dropped.
pub struct Feed(pub UnboundedSender<Frame<Bytes>>);

pub fn streamed() -> (Feed, Body) {
    let (feed, frames) = unbounded();
    (Feed(feed), BodyExt::boxed(StreamBody::new(frames.map(Ok))))
}

impl Feed {
    pub fn send(&self, bytes: impl Into<Bytes>) {
        self.0.unbounded_send(Frame::data(bytes.into())).unwrap();
    }

    /// Sends `bytes`, and expects them in `body` with nothing more being sent.
    pub async fn pass(&self, body: &mut Incoming, bytes: &str) {
        self.send(bytes.to_owned());
        expect_data(body, bytes).await;
    }
}

pub async fn expect_data(body: &mut Incoming, bytes: &str) {
    let mut received = Vec::new();
    while received.len() < bytes.len() {
        received.extend(soon(body.frame()).await.unwrap().unwrap().into_data().unwrap());
    }
    assert_eq!(String::from_utf8_lossy(&received), bytes);
}

pub async fn assert_cut(body: Incoming) {
    soon(body.collect()).await.unwrap_err();
}

pub async fn response(pending: Pending) -> Response<Incoming> {
    soon(pending).await.unwrap().unwrap()
}

pub async fn text(pending: Pending) -> (u16, String) {
    let (head, body) = response(pending).await.into_parts();
    let body = soon(body.collect()).await.unwrap().to_bytes();
    (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
}
