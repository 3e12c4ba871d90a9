//! The two ends of a proxied connection, and the copying between them.
//!
//! A socket is reset when dropped, unless it was closed gently. So a connection that is refused, cut
//! or broken never looks complete, and nothing that was queued on it is sent afterwards.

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

use super::session::Session;

const BUFFER_BYTES: usize = 64 * 1024;
/// A quiet connection may live for ever, but only while both ends still exist.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// A socket that can be read and written at once.
pub struct Peer(Arc<TcpStream>);

impl Peer {
    pub fn new(socket: TcpStream) -> io::Result<Peer> {
        let options = SockRef::from(&socket);
        options.set_linger(Some(Duration::ZERO))?;
        options.set_tcp_keepalive(&KEEPALIVE)?;
        socket.set_nodelay(true)?;
        Ok(Peer(Arc::new(socket)))
    }

    /// Lets what is queued be delivered after the socket is dropped.
    pub fn close_gently(&self) {
        // This fails only on a socket that is already dead.
        let _ = SockRef::from(&*self.0).set_linger(None);
    }

    pub fn end_output(&self) -> io::Result<()> {
        SockRef::from(&*self.0).shutdown(Shutdown::Write)
    }

    /// Completes when the other end resets the connection, whether or not anything is reading.
    pub async fn broken(&self) {
        let _ = self.0.ready(Interest::ERROR).await;
    }

    /// The next bytes, or none at the end. The buffer exists only once there is something to read.
    pub async fn read(&self) -> io::Result<Vec<u8>> {
        coop::consume_budget().await;
        loop {
            self.0.readable().await?;
            let mut buffer = Vec::with_capacity(BUFFER_BYTES);
            match self.0.try_read_buf(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map(|_| buffer),
            }
        }
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            self.0.writable().await?;
            match self.0.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => bytes = &bytes[result?..],
            }
        }
        Ok(())
    }

    /// The socket as a stream that starts with `unread`, and counts its traffic for `session`.
    pub fn stream(&self, unread: Vec<u8>, session: Option<Arc<Session>>) -> Stream {
        Stream { socket: self.0.clone(), unread: unread.into(), session }
    }
}

/// Sends `first` and the rest of the guest's bytes to the server, while `downloading` runs.
pub async fn relay(
    guest: &Peer,
    server: &Peer,
    first: Vec<u8>,
    downloading: impl Future<Output = io::Result<()>>,
    session: &Session,
) -> io::Result<()> {
    let uploading = async {
        server.write(&first).await?;
        drop(first);
        upload(guest, server, session).await
    };
    tokio::try_join!(uploading, downloading)?;
    server.close_gently();
    Ok(())
}

/// Copies from the guest until it ends its output, and passes that end on.
async fn upload(guest: &Peer, server: &Peer, session: &Session) -> io::Result<()> {
    loop {
        let bytes = guest.read().await?;
        session.count_bytes(bytes.len());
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
pub async fn download(server: &Peer, guest: &Peer, session: &Session) -> io::Result<()> {
    loop {
        let bytes = server.read().await?;
        session.count_bytes(bytes.len());
        if bytes.is_empty() {
            return guest.end_output();
        }
        guest.write(&bytes).await?;
    }
}

/// Shutting a stream down does nothing: the owner of the `Peer` decides how the connection ends.
pub struct Stream {
    socket: Arc<TcpStream>,
    pub unread: Bytes,
    session: Option<Arc<Session>>,
}

impl Stream {
    fn count(&self, bytes: usize) -> usize {
        self.session.iter().for_each(|session| session.count_bytes(bytes));
        bytes
    }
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
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            match self.socket.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|length| _ = self.count(length))),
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
        loop {
            ready!(self.socket.poll_write_ready(cx))?;
            match self.socket.try_write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|length| self.count(length))),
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
        Poll::Ready(Ok(()))
    }
}
