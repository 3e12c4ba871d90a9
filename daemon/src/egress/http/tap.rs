//! A copy of an HTTP/1 request's head as it was sent, for the one thing that hyper hides.
//!
//! Given both `Transfer-Encoding` and `Content-Length`, hyper drops the second and closes the connection
//! after the request. That is safe to forward, but no honest client sends it, so it is refused where
//! it shows. It does not show in a request that was pipelined.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use super::MAX_HEAD_BYTES;

/// Holds `None` while a request is being answered.
#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<Option<Vec<u8>>>>);

pub struct Tapped<R>(pub R, pub Tap);

impl Tap {
    pub fn await_head(&self) {
        *self.0.lock() = Some(Vec::new());
    }

    /// Whether the head that has just arrived gave two lengths. Copies nothing more.
    pub fn saw_two_lengths(&self) -> bool {
        let sent = self.0.lock().take().unwrap_or_default();
        let has = |name: &[u8]| {
            let lines = sent.trim_ascii_start().split(|byte| *byte == b'\n');
            let mut head = lines.take_while(|line| !line.trim_ascii().is_empty());
            head.any(|line| {
                line.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
            })
        };
        has(b"transfer-encoding:") && has(b"content-length:")
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Tapped<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, buffer))?;
        if let Some(copy) = &mut *self.1.0.lock() {
            let (new, room) = (&buffer.filled()[before..], MAX_HEAD_BYTES as usize - copy.len());
            copy.extend_from_slice(&new[..new.len().min(room)]);
        }
        Poll::Ready(Ok(()))
    }
}
