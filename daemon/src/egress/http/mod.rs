//! HTTP/1 and HTTP/2 from a guest, plain or inside terminated TLS, judged request by request.
//!
//! Each request is parsed and written anew, so the server sees the framing that was judged. Bodies
//! stream through, and redirects go back to the guest.

mod body;
mod exchange;
mod flight;
pub(super) mod head;
mod judge;
mod link;
mod look;
mod origin;
mod reply;
mod tap;
mod tasks;
mod tunnel;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

pub use flight::Allowance;
#[cfg(test)]
pub use flight::{MAX_LOOKED_BYTES, MAX_REQUESTS};

use super::relay::Peer;
use super::ticket::Ticket;
use origin::Origins;
use tap::{Tap, Tapped};
use tasks::{Spawner, Tasks};
use tunnel::Tunnel;

/// The wait for a request's head, which includes the idle time before it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a client may go on sending a request that has been answered.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: u32 = 128 * 1024;
pub const MAX_STREAMS: u32 = 100;
/// What one HTTP/2 stream from the guest may have in memory, in each direction.
const STREAM_BUFFER_BYTES: u32 = 128 * 1024;

/// What the guest speaks.
#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Plain,
    Tls,
    H2,
}

/// What the requests of one connection share.
struct Connection {
    guest: Peer,
    wire: Wire,
    origins: Arc<Origins>,
    spawner: Spawner,
    tap: Tap,
    /// Set when the server has agreed to leave HTTP.
    tunnel: Mutex<Option<Tunnel>>,
    ticket: Arc<Ticket>,
}

/// `first` was already read from the guest, and `dialled` is an unused connection to the server.
pub async fn serve_plain(
    guest: &Peer,
    first: Vec<u8>,
    dialled: Option<Peer>,
    ticket: &Arc<Ticket>,
) -> io::Result<()> {
    serve(guest, guest.stream(first), Wire::Plain, dialled, ticket).await
}

/// The server is not dialled until a request has passed.
pub async fn serve_tls(guest: &Peer, hello: Vec<u8>, ticket: &Arc<Ticket>) -> io::Result<()> {
    let tls = ticket.session.egress.tls.get().ok_or(io::ErrorKind::Unsupported)?;
    let stream = tls.accept(guest.stream(hello), ticket).await?;
    ticket.report(BlockedProtocol::Tls);
    let wire = if stream.is_h2() { Wire::H2 } else { Wire::Tls };
    serve(guest, stream, wire, None, ticket).await
}

async fn serve(
    guest: &Peer,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    wire: Wire,
    dialled: Option<Peer>,
    ticket: &Arc<Ticket>,
) -> io::Result<()> {
    let (mut tasks, spawner) = Tasks::new();
    let origins = Origins::new(ticket.clone(), wire, dialled, spawner.clone());
    let connection = Arc::new(Connection {
        guest: guest.clone(),
        wire,
        origins,
        spawner,
        tap: Tap::default(),
        tunnel: Mutex::new(None),
        ticket: ticket.clone(),
    });
    match tasks.beside(answer_requests(stream, connection.clone())).await {
        Err(error) if error.is_parse() => {
            ticket.refuse(BlockedProtocol::Http, BlockedReason::Malformed);
        }
        Err(error) if !error.is_timeout() => return Err(io::Error::other(error)),
        _ => {}
    }
    connection.origins.hang_up();
    let tunnel = connection.tunnel.lock().take();
    if let Some(tunnel) = tunnel {
        return tasks.beside(tunnel.carry(guest)).await;
    }
    // Closing with bytes unread would reset the connection, and could cost the guest its answer.
    let _ = guest.end_output();
    let drain = async { while guest.read().await.is_ok_and(|bytes| !bytes.is_empty()) {} };
    let _ = tokio::join!(timeout(DRAIN_TIMEOUT, drain), timeout(HANG_UP_TIMEOUT, tasks.finish()));
    Ok(())
}

async fn answer_requests(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    connection: Arc<Connection>,
) -> hyper::Result<()> {
    let (wire, spawner, tap) =
        (connection.wire, connection.spawner.clone(), connection.tap.clone());
    let service =
        hyper::service::service_fn(move |request| exchange::answer(connection.clone(), request));
    if wire == Wire::H2 {
        http2::Builder::new(spawner)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES)
            .initial_stream_window_size(STREAM_BUFFER_BYTES)
            // Room for every stream, so that a held upload stalls no other.
            .initial_connection_window_size(MAX_STREAMS * STREAM_BUFFER_BYTES)
            .max_send_buf_size(STREAM_BUFFER_BYTES as usize)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .await
    } else {
        tap.await_head();
        let (reading, writing) = tokio::io::split(stream);
        let stream = tokio::io::join(Tapped(reading, tap), writing);
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES as usize)
            .half_close(wire == Wire::Plain)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await
    }
}
