//! yamux over a [`Link`].
//!
//! One task drives the transport, the link and yamux. The link therefore wakes nobody: that task
//! polls yamux again whenever it has given the link something.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::{Mutex, MutexGuard};
use yamux::{Connection, ConnectionError, Mode};

use super::channel::MAX_DATA_FRAME;
use super::link::{Link, violation};

/// The most channels that a host holds open.
pub(super) const MAX_CHANNELS: usize = 1024;
/// yamux ends the session at its own limit, and counts streams that only one side has closed.
const MAX_STREAMS: usize = 4 * MAX_CHANNELS;
/// How far the windows of busy streams may grow, together, beyond yamux's 256 KiB each.
const WINDOW_GROWTH: usize = 1024 * 1024;

pub(super) struct Session {
    link: Arc<Mutex<Link>>,
    mux: Connection<LinkIo>,
}

impl Session {
    pub fn new(mode: Mode, max_payload: usize) -> Self {
        let windows = MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + WINDOW_GROWTH;
        let mut config = yamux::Config::default();
        config
            .set_max_connection_receive_window(Some(windows))
            .set_max_num_streams(MAX_STREAMS)
            .set_split_send_size(MAX_DATA_FRAME);
        let link = Arc::new(Mutex::new(Link::new(max_payload)));
        Self { mux: Connection::new(LinkIo(link.clone()), config, mode), link }
    }

    pub fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock()
    }

    /// Moves bytes between the link and the streams, until the peer opens a stream.
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<yamux::Stream>> {
        let next = ready!(self.mux.poll_next_inbound(cx));
        Poll::Ready(next.unwrap_or(Err(ConnectionError::Closed)).map_err(violation))
    }

    pub fn poll_open(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<yamux::Stream>> {
        self.mux.poll_new_outbound(cx).map_err(violation)
    }
}

struct LinkIo(Arc<Mutex<Link>>);

impl futures::AsyncRead for LinkIo {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match self.0.lock().read(buffer) {
            Ok(0) => Poll::Pending,
            outcome => Poll::Ready(outcome),
        }
    }
}

impl futures::AsyncWrite for LinkIo {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut link = self.0.lock();
        if link.can_write() { Poll::Ready(Ok(link.write(bytes))) } else { Poll::Pending }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
