//! Accepts connections, and gives up on those that never finish a handshake or a request's head.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::http::{StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::connections::{Connections, Seat};
use super::problem::Problem;
use super::sheddable::Sheddable;
use crate::limits;

/// The first byte of a TLS handshake.
const HANDSHAKE_RECORD: u8 = 0x16;

/// `tls` has the certificate for each new connection.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    tls: Option<watch::Receiver<Arc<ServerConfig>>>,
) {
    // Sandboxes and the other listeners need descriptors too.
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let affordable = descriptors.map_or(usize::MAX, |most| most as usize / 4);
    let connections = Connections::new(limits::CONNECTIONS.min(affordable));
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        stream.set_nodelay(true).ok();
        // A reader that vanishes without a word must not hold back a process's output for ever.
        let keepalive = socket2::TcpKeepalive::new()
            .with_time(Duration::from_secs(60))
            .with_interval(Duration::from_secs(10));
        socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive).ok();
        let (seat, router) = (connections.admit(peer), router.clone());
        let tls = tls.as_ref().map(|tls| tls.borrow().clone());
        tokio::spawn(seat.shed().run_until_cancelled_owned(async move {
            match tls {
                Some(tls) => drop(secure(stream, seat, router, tls).await),
                None => converse(stream, seat, router).await,
            }
        }));
    }
}

async fn secure(
    stream: TcpStream,
    seat: Seat,
    router: Router,
    tls: Arc<ServerConfig>,
) -> std::io::Result<()> {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(limits::HANDSHAKE_SECONDS);
    let mut first = [0];
    tokio::time::timeout_at(deadline, stream.peek(&mut first)).await??;
    if first[0] == HANDSHAKE_RECORD {
        let handshake = TlsAcceptor::from(tls).accept(stream);
        converse(tokio::time::timeout_at(deadline, handshake).await??, seat, router).await;
    } else {
        let refuse = async || {
            let detail = "this port takes only HTTPS";
            let problem = Problem::new(StatusCode::BAD_REQUEST, "tls_required", detail);
            ([(header::CONNECTION, "close")], problem.hint("start the URL with https://"))
        };
        converse(stream, seat, Router::new().fallback(refuse)).await;
    }
    Ok(())
}

async fn converse<S>(stream: S, seat: Seat, router: Router)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let stream = TokioIo::new(Sheddable::new(stream, seat.clone()));
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(seat.peer()));
        request.extensions_mut().insert(seat.clone());
        router.call(request)
    });
    // hyper refuses a head without saying why, so its limits lie above those that `head` names.
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_secs(limits::HEAD_SECONDS))
        .max_headers(4 * limits::HEADERS)
        .max_header_size(limits::URL_BYTES + 2 * limits::HEADER_BYTES)
        .serve_connection(stream, service);
    connection.with_upgrades().await.ok();
}
