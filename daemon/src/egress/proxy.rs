//! One connection from a guest: judge it, resolve its name, check its opening, then carry it.
//!
//! All of a connection's work happens in one future and spawns nothing, so dropping that future
//! closes both sockets at once.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use blastwall_protocol::rest::BlockedProtocol;

use super::http;
use super::opening::{self, Kind, Opening};
use super::policy::index::WEB_PORTS;
use super::relay::{Peer, download, relay};
use super::session::{Cleared, Session, Ticket};
use super::upstream::dial;

/// Serves a connection that the guest made to `dialled`.
pub async fn serve(guest: Peer, dialled: SocketAddr, session: Arc<Session>) {
    let host = session.host_at(dialled.ip());
    let ticket = match session.admit(&host, dialled.port()) {
        Ok(ticket) => ticket,
        Err(why) => return session.refuse(&host, Some(dialled.port()), BlockedProtocol::Tcp, why),
    };
    tokio::select! {
        biased;
        () = ticket.cut() => {}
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

async fn carry(guest: &Peer, ticket: &Ticket) -> io::Result<()> {
    let cleared = ticket.clear().await?;
    if WEB_PORTS.contains(&ticket.port) {
        carry_web(guest, ticket, &cleared).await
    } else {
        carry_any(guest, ticket, &cleared).await
    }
}

/// The client speaks first, so the server is not dialled for an opening that fails its check.
pub async fn carry_web(guest: &Peer, ticket: &Ticket, cleared: &Cleared) -> io::Result<()> {
    let Opening { kind, bytes } = opening::read_web(guest, ticket).await?;
    if kind == Kind::Http {
        return Box::pin(http::serve(guest, bytes, None, ticket, cleared)).await;
    }
    let server = Peer::new(dial(cleared).await?)?;
    relay(guest, &server, bytes, download(&server, guest, &ticket.session), &ticket.session).await
}

/// The server may speak first. Its bytes flow at once, while the client's opening is still checked.
async fn carry_any(guest: &Peer, ticket: &Ticket, cleared: &Cleared) -> io::Result<()> {
    let server = Peer::new(dial(cleared).await?)?;
    let request = {
        let mut downloading = pin!(download(&server, guest, &ticket.session));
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
            return relay(guest, &server, opening.bytes, rest, &ticket.session).await;
        }
        opening.bytes
    };
    Box::pin(http::serve(guest, request, Some(server), ticket, cleared)).await
}
