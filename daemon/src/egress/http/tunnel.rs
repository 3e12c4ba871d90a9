//! A connection after both sides have agreed to leave HTTP, as for a WebSocket.

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::flight::Flight;
use crate::egress::relay::Peer;
use crate::egress::secret::Masker;

const BUFFER_BYTES: usize = 32 * 1024;

pub struct Tunnel {
    pub guest: OnUpgrade,
    pub server: Upgraded,
    pub socket: Peer,
    /// For what the server sends.
    pub masker: Option<Masker>,
    /// The request that opened it stays under way, so a new policy finds it.
    pub flight: Arc<Flight>,
}

impl Tunnel {
    pub async fn carry(self, guest: &Peer) -> io::Result<()> {
        let Tunnel { guest: upgrading, server, socket, masker, flight: _flight } = self;
        let mut sockets = Unfinished(vec![guest.clone(), socket]);
        let (from_guest, to_guest) =
            split(TokioIo::new(upgrading.await.map_err(io::Error::other)?));
        let (from_server, to_server) = split(TokioIo::new(server));
        // A server that stops reading may have said why, and that has yet to be delivered.
        let uploading = async { copy(from_guest, to_server, None).await.or(Ok(())) };
        tokio::try_join!(uploading, copy(from_server, to_guest, masker))?;
        sockets.0.clear();
        Ok(())
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut masker: Option<Masker>,
) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(BUFFER_BYTES);
        let ended = from.read_buf(&mut buffer).await? == 0;
        let read = buffer.split().freeze();
        let clean = match &mut masker {
            Some(masker) if ended => masker.finish(),
            Some(masker) => masker.push(read),
            None => read,
        };
        to.write_all(&clean).await?;
        if ended {
            return to.shutdown().await;
        }
        to.flush().await?;
    }
}

/// Resets its sockets, even one whose direction had already been shut down in good order.
struct Unfinished(Vec<Peer>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(Peer::close_abruptly);
    }
}
