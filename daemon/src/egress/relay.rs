//! The two ends of a proxied connection, and the copying between them.
//!
//! A socket is reset when dropped, unless it was closed gently. So a connection that is refused, cut
//! or broken never looks complete, and nothing that was queued on it is sent afterwards.

use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop;

use super::pace::Pace;
use super::ticket::Ticket;

const BUFFER_BYTES: usize = 64 * 1024;
/// A quiet connection may live for ever, but only while both ends still exist.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

const READS: usize = 0;
const WRITES: usize = 1;

/// A socket that can be read and written at once.
#[derive(Clone)]
pub struct Peer {
    socket: Arc<TcpStream>,
    /// On the guest's side, where bytes are counted.
    ticket: Option<Arc<Ticket>>,
    /// Likewise, if the sandbox has a rate.
    paces: Option<Arc<[Pace; 2]>>,
}

impl Peer {
    pub fn new(socket: TcpStream) -> io::Result<Peer> {
        let options = SockRef::from(&socket);
        options.set_linger(Some(Duration::ZERO))?;
        options.set_tcp_keepalive(&KEEPALIVE)?;
        socket.set_nodelay(true)?;
        Ok(Peer { socket: Arc::new(socket), ticket: None, paces: None })
    }

    pub fn counted_for(self, ticket: Arc<Ticket>) -> Peer {
        Peer { paces: ticket.session.paces(), ticket: Some(ticket), ..self }
    }

    fn poll_rested(&self, cx: &mut Context<'_>, direction: usize) -> Poll<()> {
        self.paces.as_ref().map_or(Poll::Ready(()), |paces| paces[direction].poll_rested(cx))
    }

    fn count_read(&self, bytes: usize) {
        self.ticket.iter().for_each(|ticket| ticket.count_sent(bytes));
        self.paces.iter().for_each(|paces| paces[READS].pay(bytes));
    }

    fn count_written(&self, bytes: usize) -> usize {
        self.ticket.iter().for_each(|ticket| ticket.count_received(bytes));
        self.paces.iter().for_each(|paces| paces[WRITES].pay(bytes));
        bytes
    }

    /// Lets what is queued be delivered after the socket is dropped.
    pub fn close_gently(&self) {
        // This fails only on a socket that is already dead.
        let _ = SockRef::from(&*self.socket).set_linger(None);
    }

    pub fn close_abruptly(&self) {
        let _ = SockRef::from(&*self.socket).set_linger(Some(Duration::ZERO));
    }

    pub fn end_output(&self) -> io::Result<()> {
        SockRef::from(&*self.socket).shutdown(Shutdown::Write)
    }

    /// Completes when the other end resets the connection, whether or not anything is reading.
    pub async fn broken(&self) {
        let _ = self.socket.ready(Interest::ERROR).await;
    }

    /// Completes when the other end has ended its output, even if some of that is still unread.
    pub async fn left(&self) {
        // The socket is not registered for urgent data, so of this interest only the hang-up remains.
        let _ = self.socket.ready(Interest::PRIORITY).await;
    }

    /// The next bytes, or none at the end. The buffer exists only once there is something to read.
    pub async fn read(&self) -> io::Result<Vec<u8>> {
        coop::consume_budget().await;
        poll_fn(|cx| self.poll_rested(cx, READS)).await;
        loop {
            self.socket.readable().await?;
            let mut buffer = Vec::with_capacity(BUFFER_BYTES);
            match self.socket.try_read_buf(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map(|length| self.count_read(length)).map(|()| buffer),
            }
        }
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            poll_fn(|cx| self.poll_rested(cx, WRITES)).await;
            self.socket.writable().await?;
            match self.socket.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => bytes = &bytes[self.count_written(result?)..],
            }
        }
        Ok(())
    }

    /// The socket as a stream that starts with `unread`.
    pub fn stream(&self, unread: Vec<u8>) -> Stream {
        Stream { peer: self.clone(), unread: unread.into() }
    }
}

/// Sends `first` and the rest of the guest's bytes to the server, while `downloading` runs.
pub async fn relay(
    guest: &Peer,
    server: &Peer,
    first: Vec<u8>,
    downloading: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    let uploading = async {
        server.write(&first).await?;
        drop(first);
        upload(guest, server).await
    };
    tokio::try_join!(uploading, downloading)?;
    server.close_gently();
    Ok(())
}

/// Copies from the guest until it ends its output, and passes that end on.
async fn upload(guest: &Peer, server: &Peer) -> io::Result<()> {
    loop {
        let bytes = guest.read().await?;
        // A server that stops reading may have said why, and `download` has yet to deliver that.
        if bytes.is_empty() {
            return server.end_output().or(Ok(()));
        }
        if server.write(&bytes).await.is_err() {
            return Ok(());
        }
    }
}

/// Copies from the server until it ends its output, and passes that end on.
pub async fn download(server: &Peer, guest: &Peer) -> io::Result<()> {
    loop {
        let bytes = server.read().await?;
        if bytes.is_empty() {
            return guest.end_output();
        }
        guest.write(&bytes).await?;
    }
}

/// Shutting a stream down says that it ended in good order, and so closes it gently.
pub struct Stream {
    peer: Peer,
    unread: Bytes,
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            return Poll::Ready(Ok(()));
        }
        ready!(self.peer.poll_rested(cx, READS));
        loop {
            ready!(self.peer.socket.poll_read_ready(cx))?;
            match self.peer.socket.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|length| self.peer.count_read(length))),
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.peer.poll_rested(cx, WRITES));
        loop {
            ready!(self.peer.socket.poll_write_ready(cx))?;
            match self.peer.socket.try_write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|length| self.peer.count_written(length))),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peer.close_gently();
        // The other end may be gone already, with all that it wanted.
        Poll::Ready(self.peer.end_output().or(Ok(())))
    }
}
