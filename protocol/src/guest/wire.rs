//! One transport, with the bytes that belong to it alone and are lost with it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};

use super::link::{IDLE_CAPACITY, Link};

const BULK_READ: usize = 96 * 1024;

pub(super) struct Wire<T> {
    transport: T,
    /// Read and not yet parsed. Callers parse between reads, so it stays under two chunks or so.
    pub input: BytesMut,
    /// Goes out before any chunk.
    pub preface: Vec<u8>,
    bulk: bool,
    max_write: usize,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Wire<T> {
    pub fn new(transport: T, max_write: usize) -> Self {
        Self { transport, input: BytesMut::new(), preface: Vec::new(), bulk: false, max_write }
    }

    /// Reads once. The transport's end is an error.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let wanted = if self.bulk { BULK_READ } else { IDLE_CAPACITY };
        if self.input.capacity() - self.input.len() < wanted / 2 {
            self.input.reserve(wanted);
        }
        let transport = Pin::new(&mut self.transport);
        let count = ready!(tokio_util::io::poll_read_buf(transport, cx, &mut self.input))?;
        if count == 0 {
            let error = io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed");
            return Poll::Ready(Err(error));
        }
        if self.input.len() >= IDLE_CAPACITY / 2 {
            self.bulk = true;
        } else if self.bulk && self.input.len() < IDLE_CAPACITY / 8 {
            self.bulk = false;
            self.input = BytesMut::from(&self.input[..]);
        }
        Poll::Ready(Ok(()))
    }

    pub fn consume(&mut self, count: usize) {
        self.input.advance(count);
    }

    /// Writes the preface, then all that `link` has to send.
    pub fn poll_drain(
        &mut self,
        cx: &mut Context<'_>,
        link: Option<&mut Link>,
    ) -> Poll<io::Result<()>> {
        while !self.preface.is_empty() {
            let count = ready!(poll_write(&mut self.transport, cx, &self.preface))?;
            self.preface = self.preface.split_off(count);
        }
        if let Some(link) = link {
            while let Some(bytes) = link.outgoing() {
                let bytes = &bytes[..bytes.len().min(self.max_write)];
                let count = ready!(poll_write(&mut self.transport, cx, bytes))?;
                link.sent(count);
            }
        }
        Poll::Ready(Ok(()))
    }
}

fn poll_write(
    transport: &mut (impl AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    bytes: &[u8],
) -> Poll<io::Result<usize>> {
    Poll::Ready(match ready!(Pin::new(transport).poll_write(cx, bytes))? {
        0 => Err(io::ErrorKind::WriteZero.into()),
        count => Ok(count),
    })
}
