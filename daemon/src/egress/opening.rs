//! A client's first bytes: which protocol they are, and for TLS, which server they name.

use std::io;
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use rustls::server::Acceptor;
use tokio::time::timeout;

use super::name::Host;
use super::relay::Peer;
use super::ticket::Ticket;

const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long undecided bytes are held where any protocol may be spoken.
const HOLD: Duration = Duration::from_millis(250);
const MAX_HELLO_BYTES: usize = 96 * 1024;
const MAX_LINE_BYTES: usize = 8 * 1024;
const MAX_METHOD_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Tls,
    Http,
    Other,
}

/// Bytes that were read from the guest and have not been sent on. A ClientHello in them has passed.
pub struct Opening {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

/// `None` while more bytes could change the answer. This only chooses a parser, and errs towards
/// HTTP, since servers accept request lines that no standard does.
pub fn recognise(bytes: &[u8]) -> Option<Kind> {
    match bytes {
        [] | [0x16] => return None,
        [0x16, 0x03, ..] => return Some(Kind::Tls),
        _ => {}
    }
    let full = bytes.len() >= MAX_LINE_BYTES;
    let text = bytes[..bytes.len().min(MAX_LINE_BYTES)].trim_ascii_start();
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let (method, rest) = text.split_at(text.iter().take_while(is_token).count());
    if method.len() > MAX_METHOD_BYTES || rest.first().is_some_and(|next| !b" \t".contains(next)) {
        return Some(Kind::Other);
    }
    let end = rest.iter().position(|byte| *byte == b'\n');
    let line = &rest[..end.unwrap_or(rest.len())];
    let is_version =
        |word: &[u8]| word[0].is_ascii_whitespace() && word[1..].eq_ignore_ascii_case(b"HTTP/");
    let target = line.trim_ascii_start();
    match end {
        _ if line.windows(6).any(is_version) => Some(Kind::Http),
        None if !full => None,
        None if text.is_empty() || target.starts_with(b"/") || target.starts_with(b"http") => {
            Some(Kind::Http)
        }
        _ => Some(Kind::Other),
    }
}

/// Reads an opening that must be TLS or HTTP.
pub async fn read_web(guest: &Peer, ticket: &Ticket) -> io::Result<Opening> {
    let mut bytes = Vec::new();
    let recognised = timeout(OPENING_TIMEOUT, async {
        while recognise(&bytes).is_none() && read_more(guest, &mut bytes).await? {}
        io::Result::Ok(())
    });
    recognised.await.unwrap_or(Ok(()))?;
    match recognise(&bytes) {
        Some(Kind::Tls) => check_hello(guest, bytes, ticket).await,
        Some(Kind::Http) => Ok(Opening { kind: Kind::Http, bytes }),
        // A port check or a browser's spare connection: there was nothing to refuse.
        None if bytes.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
        Some(Kind::Other) | None => {
            Err(ticket.refuse(BlockedProtocol::Tcp, BlockedReason::Malformed))
        }
    }
}

/// Reads an opening in any protocol.
///
/// A client that sends a few undecided bytes and waits for an answer must get one, so after a moment
/// they go to the server. If they then turn out to begin TLS or HTTP, the connection is refused
/// before a name can follow: stalling is no way round the check.
pub async fn read_any(guest: &Peer, server: &Peer, ticket: &Ticket) -> io::Result<Opening> {
    let mut bytes = Vec::new();
    let mut sent = 0;
    let kind = loop {
        if let Some(kind) = recognise(&bytes) {
            break kind;
        }
        let holding = sent < bytes.len();
        let hold = if sent == 0 { HOLD } else { Duration::ZERO };
        tokio::select! {
            biased;
            more = read_more(guest, &mut bytes) => if !more? { break Kind::Other },
            () = tokio::time::sleep(hold), if holding => {
                server.write(&bytes[sent..]).await?;
                sent = bytes.len();
            }
        }
    };
    match kind {
        Kind::Other => Ok(Opening { kind, bytes: bytes.split_off(sent) }),
        Kind::Tls | Kind::Http if sent > 0 => {
            Err(ticket.refuse(BlockedProtocol::Tcp, BlockedReason::Malformed))
        }
        Kind::Tls => check_hello(guest, bytes, ticket).await,
        Kind::Http => Ok(Opening { kind, bytes }),
    }
}

/// Returns whether there was more.
async fn read_more(guest: &Peer, bytes: &mut Vec<u8>) -> io::Result<bool> {
    let more = guest.read().await?;
    bytes.extend_from_slice(&more);
    Ok(!more.is_empty())
}

async fn check_hello(guest: &Peer, mut bytes: Vec<u8>, ticket: &Ticket) -> io::Result<Opening> {
    let Ok(Some(server_name)) = timeout(OPENING_TIMEOUT, read_hello(guest, &mut bytes)).await
    else {
        return Err(ticket.refuse(BlockedProtocol::Tls, BlockedReason::Malformed));
    };
    match (server_name, &ticket.host) {
        (Some(claim), _) => ticket.check_server_name(&claim)?,
        // TLS has no way to name an address.
        (None, Host::Literal(_)) => {}
        (None, Host::Name(_)) => {
            return Err(ticket.refuse(BlockedProtocol::Tls, BlockedReason::NameMismatch));
        }
    }
    Ok(Opening { kind: Kind::Tls, bytes })
}

/// The ClientHello's server name, if it has one. The outer `None` means that there is no ClientHello.
async fn read_hello(guest: &Peer, bytes: &mut Vec<u8>) -> Option<Option<String>> {
    let mut acceptor = Box::new(Acceptor::default());
    let mut fed = 0;
    while fed < MAX_HELLO_BYTES {
        if fed == bytes.len() && !read_more(guest, bytes).await.ok()? {
            return None;
        }
        fed += acceptor.read_tls(&mut &bytes[fed..]).ok().filter(|taken| *taken > 0)?;
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name().map(str::to_owned));
        }
    }
    None
}
