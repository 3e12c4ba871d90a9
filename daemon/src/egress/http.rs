//! Plain HTTP/1, judged request by request.
//!
//! Each request is parsed and written anew, so the server sees the framing that was judged. Bodies
//! stream through, and redirects go back to the guest.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, UPGRADE};
use hyper::http::HeaderValue;
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::relay::{Peer, Stream, download, relay};
use super::session::{Cleared, Ticket};
use super::upstream::dial;

/// The wait for a request's head, which includes the idle time before it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BUFFER_BYTES: usize = 128 * 1024;

type Reply = Response<Either<Incoming, Full<Bytes>>>;
type Exchange = (Request<Incoming>, oneshot::Sender<Reply>);

/// Serves requests until either side closes. `first` was already read from the guest, and `dialled`
/// is a connection to the server that is still unused.
pub async fn serve(
    guest: &Peer,
    first: Vec<u8>,
    dialled: Option<Peer>,
    ticket: &Ticket,
    cleared: &Cleared,
) -> io::Result<()> {
    let (submit, exchanges) = mpsc::channel::<Exchange>(1);
    let service = hyper::service::service_fn(move |request| {
        let submit = submit.clone();
        async move {
            let (reply, replied) = oneshot::channel();
            submit.send((request, reply)).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            replied.await.map_err(io::Error::other)
        }
    });
    let serving = server::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(guest.stream(first, Some(ticket.session.clone()))), service)
        .with_upgrades();
    let mut forwarder = Forwarder { ticket, cleared, dialled, origin: None, switched: None };
    let served = tokio::select! {
        served = serving => served,
        never = forwarder.run(exchanges) => match never {},
    };
    match served {
        Err(error) if error.is_parse() => {
            ticket.refuse(BlockedProtocol::Http, BlockedReason::Malformed);
        }
        Err(error) if !error.is_timeout() => return Err(io::Error::other(error)),
        _ => {}
    }
    if let Some(switched) = forwarder.switched.take()
        && let Some(Origin { socket: server, .. }) = forwarder.origin.take()
    {
        let from_guest = unread(switched.guest.await.map_err(io::Error::other)?)?;
        let downloading = async {
            guest.write(&switched.from_server).await?;
            download(&server, guest, &ticket.session).await
        };
        return relay(guest, &server, from_guest, downloading, &ticket.session).await;
    }
    forwarder.hang_up();
    // Closing with bytes unread would reset the connection, and could cost the guest its answer.
    guest.end_output()?;
    let drain = async { while guest.read().await.is_ok_and(|bytes| !bytes.is_empty()) {} };
    timeout(DRAIN_TIMEOUT, drain).await.or(Ok(()))
}

struct Forwarder<'a> {
    ticket: &'a Ticket,
    cleared: &'a Cleared,
    dialled: Option<Peer>,
    origin: Option<Origin>,
    switched: Option<Switched>,
}

/// A connection to the server, which makes progress only while `driver` is polled.
struct Origin {
    socket: Peer,
    sender: SendRequest<Incoming>,
    driver: Fuse<BoxFuture<'static, ()>>,
}

/// The server has agreed to leave HTTP.
struct Switched {
    guest: OnUpgrade,
    from_server: Vec<u8>,
}

impl Forwarder<'_> {
    async fn run(&mut self, mut exchanges: mpsc::Receiver<Exchange>) -> Infallible {
        loop {
            let next = match &mut self.origin {
                Some(origin) => drive(&mut origin.driver, exchanges.recv()).await,
                None => exchanges.recv().await,
            };
            let Some((mut request, reply)) = next else { return std::future::pending().await };
            let answer = match judge(&mut request, self.ticket) {
                Ok(()) => self.forward(request).await,
                Err(why) => Some(own_reply(StatusCode::FORBIDDEN, &why)),
            };
            if let Some(answer) = answer {
                // The guest may have gone, which `serve` notices.
                let _ = reply.send(answer);
            }
        }
    }

    /// `None` drops the guest's connection. A server may close a kept-alive connection just as a
    /// request is sent; a client that sees the same knows to try again, but a 502 would be final.
    async fn forward(&mut self, request: Request<Incoming>) -> Option<Reply> {
        let reused = match &mut self.origin {
            Some(origin) => drive(&mut origin.driver, origin.sender.ready()).await.is_ok(),
            None => false,
        };
        match self.exchange(request, reused).await {
            Ok(response) => Some(response.map(Either::Left)),
            Err(_) if reused => None,
            Err(error) => {
                let why = format!("{} gave no usable answer: {error}", self.ticket.host);
                Some(own_reply(StatusCode::BAD_GATEWAY, &why))
            }
        }
    }

    async fn exchange(
        &mut self,
        mut request: Request<Incoming>,
        reuse: bool,
    ) -> anyhow::Result<Response<Incoming>> {
        let origin = match &mut self.origin {
            Some(origin) if reuse => origin,
            slot => {
                slot.take().inspect(|spent| spent.socket.close_gently());
                let socket = match self.dialled.take() {
                    Some(socket) => socket,
                    None => Peer::new(dial(self.cleared).await?)?,
                };
                slot.insert(Origin::new(socket).await?)
            }
        };
        let offered = request.headers().contains_key(UPGRADE);
        let guest = hyper::upgrade::on(&mut request);
        let mut response = drive(&mut origin.driver, origin.sender.send_request(request)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            anyhow::ensure!(offered, "it switched protocols without being asked");
            let upgraded = drive(&mut origin.driver, hyper::upgrade::on(&mut response)).await?;
            self.switched = Some(Switched { guest, from_server: unread(upgraded)? });
        }
        Ok(response)
    }

    fn hang_up(self) {
        let sockets = self.origin.iter().map(|origin| &origin.socket).chain(&self.dialled);
        sockets.for_each(Peer::close_gently);
    }
}

impl Origin {
    async fn new(socket: Peer) -> hyper::Result<Origin> {
        let (sender, connection) = client::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_BUFFER_BYTES)
            .handshake(TokioIo::new(socket.stream(Vec::new(), None)))
            .await?;
        // The connection's errors also reach the request or the body that they affect.
        Ok(Origin { socket, sender, driver: connection.with_upgrades().map(drop).boxed().fuse() })
    }
}

async fn drive<T>(driver: &mut Fuse<BoxFuture<'static, ()>>, work: impl Future<Output = T>) -> T {
    let driving = async {
        driver.await;
        std::future::pending().await
    };
    tokio::select! {
        output = work => output,
        output = driving => output,
    }
}

/// What had been read beyond the last HTTP message.
fn unread(upgraded: Upgraded) -> io::Result<Vec<u8>> {
    let parts = upgraded.downcast::<TokioIo<Stream>>().map_err(|_| io::ErrorKind::Unsupported)?;
    Ok([&parts.read_buf[..], &parts.io.inner().unread].concat())
}

/// Leaves the request in the form that is forwarded, or records its refusal and says why.
fn judge(request: &mut Request<Incoming>, ticket: &Ticket) -> Result<(), String> {
    let malformed = |why: &str| {
        ticket.refuse(BlockedProtocol::Http, BlockedReason::Malformed);
        format!("this request was blocked: {why}")
    };
    if request.method() == Method::CONNECT {
        return Err(malformed("CONNECT would open a tunnel to a host that cannot be checked"));
    }
    let may_omit_host = request.version() == Version::HTTP_10;
    let headers = request.headers_mut();
    if headers.contains_key(TRANSFER_ENCODING) && headers.contains_key(CONTENT_LENGTH) {
        return Err(malformed("it has both Transfer-Encoding and Content-Length"));
    }
    if may_omit_host && !headers.contains_key(HOST) {
        headers.extend(HeaderValue::try_from(ticket.host.to_string()).map(|host| (HOST, host)));
    }
    // After a switch to HTTP/2, further requests would pass unseen. Clients carry on without it.
    let is_h2c = |value: &HeaderValue| {
        value.as_bytes().windows(2).any(|pair| pair.eq_ignore_ascii_case(b"h2"))
    };
    if headers.get_all(UPGRADE).iter().any(is_h2c) {
        headers.remove(UPGRADE);
        headers.remove("http2-settings");
        headers.remove(CONNECTION);
    }
    let mut hosts = headers.get_all(HOST).iter();
    let (Some(host), None) = (hosts.next(), hosts.next()) else {
        return Err(malformed("it needs exactly one Host header"));
    };
    let host = Authority::try_from(host.as_bytes())
        .map_err(|_| malformed("its Host header is not a host name"))?;
    for claim in [Some(&host), request.uri().authority()].into_iter().flatten() {
        let after_name = claim.as_str().strip_prefix(claim.host());
        if claim.as_str().contains('@') || (after_name != Some("") && claim.port().is_none()) {
            return Err(malformed("its host is more than a name and a port"));
        }
        ticket.check_claim(BlockedProtocol::Http, claim.host()).map_err(|_| {
            let (claimed, dialled) = (claim.host(), &ticket.host);
            format!("this request was blocked: it names {claimed}, but was sent to {dialled}")
        })?;
    }
    if request.uri().authority().is_some() {
        let path = request.uri().path_and_query().cloned();
        *request.uri_mut() = path.map_or_else(Uri::default, Uri::from);
    }
    Ok(())
}

fn own_reply(status: StatusCode, why: &str) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("blastwall: {why}\n"))));
    *reply.status_mut() = status;
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}
