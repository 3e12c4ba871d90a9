//! One machine's sockets, and the limits on what its guest can make the daemon do.
//!
//! Every task descends from the gate, so dropping it ends them all. An idle gate sets no timer.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::addresses::GATEWAY;
use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::dns::Request;
use super::proxy;
use super::relay::Peer;
use super::session::Session;

pub const MAX_CONNECTIONS: usize = 512;
const MAX_QUERIES_IN_FLIGHT: usize = 256;
const MAX_QUERY_BYTES: usize = 1500;
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A loop rests this long after shedding load, which leaves a flood to the kernel's queue to drop.
const REST: Duration = Duration::from_millis(2);
const REST_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Gate {
    shared: Arc<Shared>,
    _loops: [AbortOnDropHandle<()>; 2],
}

#[derive(Default)]
struct Shared {
    session: Mutex<Option<Arc<Session>>>,
    held: watch::Sender<bool>,
    queries: Rate,
    connections: Rate,
}

impl Gate {
    /// Starts serving, closed: no name exists and every connection is reset. Needs a runtime.
    pub fn new(dns: std::net::UdpSocket, proxy: std::net::TcpListener) -> io::Result<Gate> {
        Gate::with_destinations(dns, proxy, TcpStream::local_addr)
    }

    /// `dialled` tells which address the guest meant an accepted connection for.
    pub fn with_destinations(
        dns: std::net::UdpSocket,
        proxy: std::net::TcpListener,
        dialled: impl Fn(&TcpStream) -> io::Result<SocketAddr> + Send + 'static,
    ) -> io::Result<Gate> {
        dns.set_nonblocking(true)?;
        proxy.set_nonblocking(true)?;
        let (dns, proxy) = (UdpSocket::from_std(dns)?, TcpListener::from_std(proxy)?);
        let shared = Arc::new(Shared::default());
        let loops = [
            tokio::spawn(serve_datagrams(dns, shared.clone())),
            tokio::spawn(serve_connections(proxy, dialled, shared.clone())),
        ];
        Ok(Gate { shared, _loops: loops.map(AbortOnDropHandle::new) })
    }

    /// For a guest whose programs run on before it has its policy back. Until the gate is opened,
    /// what they send waits, where it would be refused.
    pub fn hold(&self) {
        self.shared.held.send_replace(true);
    }

    pub fn open(&self, session: Arc<Session>) {
        *self.shared.session.lock() = Some(session);
        self.shared.held.send_replace(false);
    }
}

impl Shared {
    async fn released(&self) {
        self.held.subscribe().wait_for(|held| !held).await.ok();
    }

    /// The session, if the gate is open, credited with the bytes that just arrived.
    fn session(&self, arrived: usize) -> Option<Arc<Session>> {
        self.session.lock().clone().inspect(|session| session.count_bytes(arrived))
    }
}

async fn serve_datagrams(socket: UdpSocket, shared: Arc<Shared>) {
    let socket = Arc::new(socket);
    let mut in_flight = JoinSet::new();
    let mut buffer = [0; MAX_QUERY_BYTES];
    loop {
        let received = tokio::select! {
            biased;
            Some(_) = in_flight.join_next() => continue,
            received = socket.recv_from(&mut buffer) => received,
        };
        let Ok((length, from)) = received else {
            sleep(REST_AFTER_ERROR).await;
            continue;
        };
        shared.released().await;
        let session = shared.session(length);
        let request = Request::parse(&buffer[..length]);
        // An answer that does not fit the socket's queue is lost, like any datagram.
        if !shared.queries.admit() || in_flight.len() >= MAX_QUERIES_IN_FLIGHT {
            if let Some(reply) = request.and_then(|request| request.shed(session.as_deref())) {
                let _ = socket.try_send_to(&reply, from);
            }
            sleep(REST).await;
        } else if let Some(request) = request {
            let socket = socket.clone();
            in_flight.spawn(async move {
                if let Some(reply) = request.answer(session.as_deref()).await {
                    let _ = timeout(DNS_IDLE_TIMEOUT, socket.send_to(&reply, from)).await;
                }
            });
        }
    }
}

async fn serve_connections(
    listener: TcpListener,
    dialled: impl Fn(&TcpStream) -> io::Result<SocketAddr>,
    shared: Arc<Shared>,
) {
    let mut open = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = open.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            sleep(REST_AFTER_ERROR).await;
            continue;
        };
        shared.released().await;
        let within_limits = shared.connections.admit() && open.len() < MAX_CONNECTIONS;
        let (Ok(to), Ok(guest)) = (dialled(&stream), Peer::new(stream)) else { continue };
        let session = shared.session(1);
        if !within_limits {
            if let Some(session) = session {
                let (host, reason) = (session.host_at(to.ip()), BlockedReason::LimitReached);
                session.refuse(&host, Some(to.port()), BlockedProtocol::Tcp, reason);
            }
            drop(guest);
            sleep(REST).await;
        } else if (to.ip().to_canonical(), to.port()) == (IpAddr::V4(GATEWAY), 53) {
            open.spawn(serve_dns_stream(guest, shared.clone()));
        } else if let Some(session) = session {
            open.spawn(proxy::serve(guest, to, session));
        }
    }
}

async fn serve_dns_stream(guest: Peer, shared: Arc<Shared>) {
    let mut stream = guest.stream(Vec::new());
    loop {
        let exchange = async {
            let length = usize::from(stream.read_u16().await.ok()?);
            let mut query = vec![0; length];
            stream.read_exact(&mut query).await.ok()?;
            let session = shared.session(length);
            let request = Request::parse(&query)?;
            let reply = if shared.queries.admit() {
                request.answer(session.as_deref()).await?
            } else {
                // Each of many streams rests alone, so a short rest would not slow their sum.
                sleep(REST_AFTER_ERROR).await;
                request.shed(session.as_deref())?
            };
            let length = u16::try_from(reply.len()).ok()?.to_be_bytes();
            stream.write_all(&[&length[..], &reply].concat()).await.ok()
        };
        if !matches!(timeout(DNS_IDLE_TIMEOUT, exchange).await, Ok(Some(()))) {
            return guest.close_gently();
        }
    }
}

/// A thousand events a second, with bursts of five thousand.
#[derive(Default)]
pub(super) struct Rate {
    /// When the events admitted so far will have been paid for.
    settled: Mutex<Option<Instant>>,
}

impl Rate {
    const COST: Duration = Duration::from_millis(1);
    const CREDIT: Duration = Duration::from_secs(5);

    pub(super) fn admit(&self) -> bool {
        let now = Instant::now();
        let mut settled = self.settled.lock();
        let next = settled.map_or(now, |settled| settled.max(now)) + Rate::COST;
        let admitted = next <= now + Rate::CREDIT;
        if admitted {
            *settled = Some(next);
        }
        admitted
    }
}
