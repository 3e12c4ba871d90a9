//! The connections to the server that one guest connection uses. No other ever shares them.
//!
//! A guest that speaks HTTP/2 gets one HTTP/2 connection if the server has it, and else one HTTP/1
//! connection for each stream. A guest that speaks HTTP/1 gets HTTP/2 only if the server insists.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::UPGRADE;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::body::Upload;
use super::link::{Link, Sender};
use super::tasks::Spawner;
use super::{MAX_HEAD_BYTES, MAX_STREAMS, STREAM_BUFFER_BYTES, Wire};
use crate::egress::parent::{self, Parent};
use crate::egress::relay::Peer;
use crate::egress::ticket::Ticket;
use crate::egress::tls::{self, H2, HTTP_11};

const LINK_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE: usize = 6;
const STREAM_WINDOW_BYTES: u32 = 1024 * 1024;
/// Room for every stream, so that an unread download stalls no other.
const CONNECTION_WINDOW_BYTES: u32 = MAX_STREAMS * STREAM_WINDOW_BYTES;

pub struct Origins {
    pool: Mutex<Pool>,
    /// Lets one stream dial at a time, until it is known whether they can share a connection.
    turn: Semaphore,
    wire: Wire,
    spawner: Spawner,
    ticket: Arc<Ticket>,
}

#[derive(Default)]
struct Pool {
    unused: Option<Peer>,
    idle: Vec<Link>,
    shared: Option<(http2::SendRequest<Upload>, Peer)>,
    lacks_h2: bool,
    hung_up: bool,
}

pub struct Failure {
    pub error: anyhow::Error,
    /// The server may just have closed an idle HTTP/1 connection.
    pub stale: bool,
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Failure {
        Failure { error: error.into(), stale: false }
    }
}

impl Origins {
    pub fn new(
        ticket: Arc<Ticket>,
        wire: Wire,
        unused: Option<Peer>,
        spawner: Spawner,
    ) -> Arc<Origins> {
        let pool = Mutex::new(Pool { unused, ..Pool::default() });
        Arc::new(Origins { pool, turn: Semaphore::new(1), wire, spawner, ticket })
    }

    /// The upstream proxy, if it is given these requests to read. Many refuse a tunnel to port 80.
    pub fn forwarder(&self) -> Option<&Arc<Parent>> {
        self.ticket.parent().filter(|_| self.wire == Wire::Plain && self.ticket.port == 80)
    }

    pub async fn link(&self, upgrade: bool) -> io::Result<Link> {
        timeout(LINK_TIMEOUT, async {
            let may_share = !self.pool.lock().lacks_h2;
            let turn = if may_share { self.turn.acquire().await.ok() } else { None };
            let _turn = turn.filter(|_| !self.pool.lock().lacks_h2);
            while let Some(mut link) = self.pooled(upgrade) {
                match &mut link.sender {
                    Sender::Forward(..) if upgrade => {}
                    Sender::H1(sender) | Sender::Forward(sender, _) => {
                        if sender.ready().await.is_ok() {
                            return Ok(link);
                        }
                    }
                    Sender::H2(_) => return Ok(link),
                }
            }
            self.open(upgrade).await
        })
        .await?
    }

    fn pooled(&self, upgrade: bool) -> Option<Link> {
        let mut pool = self.pool.lock();
        pool.shared.take_if(|(sender, _)| sender.is_closed());
        match pool.shared.clone().filter(|_| !upgrade) {
            Some((sender, socket)) => {
                Some(Link { sender: Sender::H2(sender), socket, reused: true })
            }
            None => pool.idle.pop(),
        }
    }

    async fn open(&self, upgrade: bool) -> io::Result<Link> {
        if let Some(parent) = self.forwarder().filter(|_| !upgrade) {
            self.ticket.clear().await?;
            let socket = Peer::new(parent.dial().await?)?;
            let sender = self.speak_h1(socket.stream(Vec::new())).await?;
            return Ok(Link {
                sender: Sender::Forward(sender, parent.clone()),
                socket,
                reused: false,
            });
        }
        match self.wire {
            Wire::Plain => {
                let unused = self.pool.lock().unused.take();
                let socket = match unused {
                    Some(socket) => socket,
                    None => Peer::new(self.ticket.dial().await?)?,
                };
                let sender = Sender::H1(self.speak_h1(socket.stream(Vec::new())).await?);
                Ok(Link { sender, socket, reused: false })
            }
            Wire::Tls => match self.open_tls(&[HTTP_11]).await {
                Err(error) if tls::wants_another_protocol(&error) && !upgrade => {
                    self.open_tls(&[H2]).await
                }
                outcome => outcome,
            },
            Wire::H2 => self.open_tls(&[H2, HTTP_11]).await,
        }
    }

    async fn open_tls(&self, offer: &[&[u8]]) -> io::Result<Link> {
        let tls = self.ticket.session.egress.tls.get().ok_or(io::ErrorKind::Unsupported)?;
        let socket = Peer::new(self.ticket.dial().await?)?;
        let stream = tls.connect(socket.stream(Vec::new()), &self.ticket.host, offer).await?;
        if !stream.is_h2() {
            return Ok(Link {
                sender: Sender::H1(self.speak_h1(stream).await?),
                socket,
                reused: false,
            });
        }
        let (sender, connection) = http2::Builder::new(self.spawner.clone())
            .max_header_list_size(MAX_HEAD_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_send_buf_size(STREAM_BUFFER_BYTES as usize)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        self.spawner.spawn(connection);
        self.pool.lock().shared = Some((sender.clone(), socket.clone()));
        Ok(Link { sender: Sender::H2(sender), socket, reused: false })
    }

    async fn speak_h1(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<http1::SendRequest<Upload>> {
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_HEAD_BYTES as usize)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        // The connection's errors also reach the request or the body that they affect.
        self.spawner.spawn(connection.with_upgrades());
        self.pool.lock().lacks_h2 = true;
        Ok(sender)
    }

    /// Also returns the socket that the response came on.
    ///
    /// A server may close a kept-alive connection just as a request is sent. The request is then sent
    /// once more, if it had not left yet or if it changes nothing.
    pub async fn send(
        self: &Arc<Self>,
        mut link: Link,
        head: Parts,
        upload: Upload,
    ) -> Result<(Response<Incoming>, Peer), Failure> {
        let spare = link.reused.then(|| head.clone());
        let repeatable = head.method.is_safe() && upload.is_end_stream();
        let response = match (link.send(head, upload, &self.ticket).await, spare) {
            (Ok(response), _) => response,
            (Err((_, unsent)), Some(head)) if unsent.is_some() || repeatable => {
                let upgrade = head.headers.contains_key(UPGRADE);
                link = timeout(LINK_TIMEOUT, self.open(upgrade)).await??;
                let upload = unsent.unwrap_or_default();
                link.send(head, upload, &self.ticket).await.map_err(|(error, _)| error)?
            }
            (Err((error, _)), _) => {
                let stale = link.reused && !matches!(link.sender, Sender::H2(_));
                return Err(Failure { error, stale });
            }
        };
        let status = response.status();
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
            && matches!(link.sender, Sender::Forward(..))
        {
            return Err(parent::refusal(status).into());
        }
        let socket = link.socket.clone();
        self.put_back(link);
        Ok((response, socket))
    }

    fn put_back(self: &Arc<Self>, mut link: Link) {
        link.reused = true;
        if matches!(link.sender, Sender::H2(_)) {
            return;
        }
        // An HTTP/1 guest's next request comes after this response. Another stream must not wait for it.
        if self.wire != Wire::H2 {
            return self.pool.lock().idle.push(link);
        }
        let origins = self.clone();
        self.spawner.spawn(async move {
            if let Sender::H1(sender) = &mut link.sender
                && sender.ready().await.is_ok()
            {
                let mut pool = origins.pool.lock();
                if !pool.hung_up && pool.idle.len() < MAX_IDLE {
                    pool.idle.push(link);
                }
            }
        });
    }

    /// Lets each connection end in good order, for which its task must still run.
    pub fn hang_up(&self) {
        let pool =
            std::mem::replace(&mut *self.pool.lock(), Pool { hung_up: true, ..Pool::default() });
        pool.unused.iter().for_each(Peer::close_gently);
    }
}
