//! One connection from a guest: judge it, resolve its name, check its opening, then carry it.
//!
//! All of a connection's work happens in one future and spawns nothing, so dropping that future
//! closes all of its sockets at once.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use blastwall_protocol::rest::BlockedProtocol;

use super::http;
use super::opening::{self, Kind, Opening};
use super::policy::index::WEB_PORTS;
use super::relay::{Peer, download, relay};
use super::session::Session;
use super::ticket::Ticket;

/// Serves a connection that the guest made to `dialled`.
pub async fn serve(guest: Peer, dialled: SocketAddr, session: Arc<Session>) {
    let host = session.host_at(dialled.ip());
    let ticket = match session.admit(&host, dialled.port()) {
        Ok(ticket) => ticket,
        Err(why) => return session.refuse(&host, Some(dialled.port()), BlockedProtocol::Tcp, why),
    };
    let guest = guest.counted_for(ticket.clone());
    tokio::select! {
        biased;
        () = ticket.cut() => guest.close_abruptly(),
        outcome = carry(&guest, &ticket) => match outcome {
            Ok(()) => guest.close_gently(),
            Err(error) => tracing::debug!(%host, port = ticket.port, %error, "connection ended"),
        },
        () = guest.broken() => {}
    }
    // The ticket's end tells `set_layers` that the sockets are closed.
    drop(guest);
    drop(ticket);
}

async fn carry(guest: &Peer, ticket: &Arc<Ticket>) -> io::Result<()> {
    let period = ticket.permit(guest.left()).await?;
    let carrying = async {
        // Where requests are judged, the name is not even resolved until one has passed.
        if !ticket.is_seen() {
            ticket.clear().await?;
        }
        if !WEB_PORTS.contains(&ticket.port) && ticket.pass_unread() {
            carry_any(guest, ticket).await
        } else {
            carry_web(guest, ticket).await
        }
    };
    tokio::select! {
        outcome = carrying => outcome,
        never = ticket.lapse_after(period) => never,
    }
}

/// The client speaks first, so the server is not dialled for an opening that fails its check.
pub async fn carry_web(guest: &Peer, ticket: &Arc<Ticket>) -> io::Result<()> {
    let Opening { kind, bytes } = opening::read_web(guest, ticket).await?;
    if kind == Kind::Http {
        ticket.report(BlockedProtocol::Http);
        return Box::pin(http::serve_plain(guest, bytes, None, ticket)).await;
    }
    if !ticket.pass_unread() {
        return Box::pin(http::serve_tls(guest, bytes, ticket)).await;
    }
    ticket.report(BlockedProtocol::Tls);
    let server = Peer::new(ticket.dial().await?)?;
    relay(guest, &server, bytes, download(&server, guest)).await
}

/// The server may speak first. Its bytes flow at once, while the client's opening is still checked.
async fn carry_any(guest: &Peer, ticket: &Arc<Ticket>) -> io::Result<()> {
    ticket.report(BlockedProtocol::Tcp);
    let server = Peer::new(ticket.dial().await?)?;
    let request = {
        let mut downloading = pin!(download(&server, guest));
        let mut reading = pin!(opening::read_any(guest, &server, ticket));
        let (opening, downloaded) = tokio::select! {
            opening = &mut reading => (opening?, false),
            ended = &mut downloading => {
                ended?;
                (reading.await?, true)
            }
        };
        if opening.kind != Kind::Http {
            let rest = async { if downloaded { Ok(()) } else { downloading.await } };
            return relay(guest, &server, opening.bytes, rest).await;
        }
        opening.bytes
    };
    ticket.read_requests();
    Box::pin(http::serve_plain(guest, request, Some(server), ticket)).await
}
