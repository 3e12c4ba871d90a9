//! Frames on one yamux stream.
//!
//! A stream is never half closed. It is reset when both halves are dropped, and the peer still
//! reads all that was sent before. So after a failed send, `recv` can give the peer's reason.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{AsyncWrite, StreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::Stream;
use super::link::violation;

const MAX_MESSAGE: usize = 4 * 1024 * 1024;
/// The most data in one frame.
pub const MAX_DATA: usize = 64 * 1024;
const HEADER: usize = 1 + 4;
const OFFSET: usize = 8;
pub(super) const MAX_DATA_FRAME: usize = HEADER + OFFSET + MAX_DATA;

const MESSAGE: u8 = 1;
const DATA: u8 = 2;
const STDOUT: u8 = 3;
const STDERR: u8 = 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    Data(Bytes),
    Output { stream: Stream, offset: u64, data: Bytes },
}

/// One request and all that follows it. Dropping it closes it, after what was sent.
#[derive(Debug)]
pub struct Channel {
    sender: Sender,
    receiver: Receiver,
}

#[derive(Debug)]
struct Shared {
    stream: Mutex<yamux::Stream>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Channel {
    /// `unsent` is the start of the output, already framed.
    pub(super) fn new(
        stream: yamux::Stream,
        slot: Option<OwnedSemaphorePermit>,
        unsent: Bytes,
    ) -> Self {
        let shared = Arc::new(Shared { stream: Mutex::new(stream), _slot: slot });
        Self {
            sender: Sender { shared: shared.clone(), unsent },
            receiver: Receiver { shared, input: BytesMut::new() },
        }
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.sender.poll_flush(cx)
    }

    /// See [`Sender::send`].
    pub async fn send<M: Serialize>(&mut self, message: &M) -> io::Result<()> {
        self.sender.send(message).await
    }

    /// See [`Sender::send_data`].
    pub async fn send_data(&mut self, data: &[u8]) -> io::Result<()> {
        self.sender.send_data(data).await
    }

    /// See [`Sender::send_output`].
    pub async fn send_output(
        &mut self,
        stream: Stream,
        offset: u64,
        data: &[u8],
    ) -> io::Result<()> {
        self.sender.send_output(stream, offset, data).await
    }

    /// See [`Receiver::recv`].
    pub async fn recv<M: DeserializeOwned>(&mut self) -> io::Result<Frame<M>> {
        self.receiver.recv().await
    }

    /// The channel closes when both halves have been dropped.
    pub fn split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }
}

/// Sending on a closed channel is `BrokenPipe`. A cancelled send never breaks the framing: the
/// next one finishes the frame that it had begun.
#[derive(Debug)]
pub struct Sender {
    shared: Arc<Shared>,
    unsent: Bytes,
}

impl Sender {
    /// A message of more than 4 MiB is `InvalidInput`, and nothing is sent.
    pub async fn send<M: Serialize>(&mut self, message: &M) -> io::Result<()> {
        self.send_frame(encode_message(message)?).await
    }

    /// Sends any amount, in frames of at most [`MAX_DATA`] bytes.
    pub async fn send_data(&mut self, data: &[u8]) -> io::Result<()> {
        for piece in data.chunks(MAX_DATA) {
            self.send_frame(encode(DATA, &[], piece)).await?;
        }
        Ok(())
    }

    /// Like [`Self::send_data`]. `offset` is the place of the first byte in the process's output.
    pub async fn send_output(
        &mut self,
        stream: Stream,
        mut offset: u64,
        data: &[u8],
    ) -> io::Result<()> {
        let kind = match stream {
            Stream::Stdout => STDOUT,
            Stream::Stderr => STDERR,
        };
        for piece in data.chunks(MAX_DATA) {
            self.send_frame(encode(kind, &offset.to_be_bytes(), piece)).await?;
            offset = offset.saturating_add(piece.len() as u64);
        }
        Ok(())
    }

    async fn send_frame(&mut self, frame: Bytes) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await?;
        self.unsent = frame;
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            let written = Pin::new(&mut *self.shared.stream.lock()).poll_write(cx, &self.unsent);
            self.unsent.advance(ready!(written).map_err(|_| closed(io::ErrorKind::BrokenPipe))?);
        }
        self.unsent = Bytes::new();
        Poll::Ready(Ok(()))
    }
}

#[derive(Debug)]
pub struct Receiver {
    shared: Arc<Shared>,
    input: BytesMut,
}

impl Receiver {
    /// Cancel safe. A closed channel is `UnexpectedEof`; bad framing or JSON is `InvalidData`.
    pub async fn recv<M: DeserializeOwned>(&mut self) -> io::Result<Frame<M>> {
        loop {
            // yamux's queues are unknown to tokio, so a fast peer would never make this yield.
            tokio::task::consume_budget().await;
            if let Some(frame) = decode(&mut self.input)? {
                if self.input.is_empty() {
                    self.input = BytesMut::new();
                }
                return Ok(frame);
            }
            match poll_fn(|cx| self.shared.stream.lock().poll_next_unpin(cx)).await {
                Some(Ok(packet)) => self.input.extend_from_slice(packet.as_ref()),
                Some(Err(_)) | None => return Err(closed(io::ErrorKind::UnexpectedEof)),
            }
        }
    }
}

fn closed(kind: io::ErrorKind) -> io::Error {
    io::Error::new(kind, "the channel between the host and the guest was closed")
}

fn encode(kind: u8, prefix: &[u8], body: &[u8]) -> Bytes {
    let length = prefix.len() + body.len();
    let mut frame = Vec::with_capacity(HEADER + length);
    frame.put_u8(kind);
    frame.put_u32(length as u32);
    frame.extend_from_slice(prefix);
    frame.extend_from_slice(body);
    frame.into()
}

pub(super) fn encode_message(message: &impl Serialize) -> io::Result<Bytes> {
    let json = serde_json::to_vec(message)?;
    if json.len() > MAX_MESSAGE {
        let text = format!("a message of {} bytes is over the limit of 4 MiB", json.len());
        return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
    }
    Ok(encode(MESSAGE, &[], &json))
}

fn decode<M: DeserializeOwned>(input: &mut BytesMut) -> io::Result<Option<Frame<M>>> {
    let Some(mut header) = input.get(..HEADER) else { return Ok(None) };
    let (kind, length) = (header.get_u8(), header.get_u32() as usize);
    let allowed = match kind {
        MESSAGE => 0..=MAX_MESSAGE,
        DATA => 0..=MAX_DATA,
        STDOUT | STDERR => OFFSET..=OFFSET + MAX_DATA,
        _ => return Err(violation(format_args!("a frame of unknown kind {kind}"))),
    };
    if !allowed.contains(&length) {
        return Err(violation(format_args!("a frame of kind {kind} with {length} bytes")));
    }
    if input.len() < HEADER + length {
        return Ok(None);
    }
    input.advance(HEADER);
    let mut body = input.split_to(length).freeze();
    Ok(Some(match kind {
        // serde's own text would quote the peer's bytes, at any length.
        MESSAGE => Frame::Message(serde_json::from_slice(&body).map_err(|error| {
            violation(format_args!("an unknown or malformed message (column {})", error.column()))
        })?),
        DATA => Frame::Data(body),
        _ => {
            let stream = if kind == STDOUT { Stream::Stdout } else { Stream::Stderr };
            let offset = body.get_u64();
            if offset.checked_add(body.len() as u64).is_none() {
                return Err(violation("output beyond the largest offset"));
            }
            Frame::Output { stream, offset, data: body }
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_frames_are_invalid_data() {
        let frames: [&[u8]; 6] = [
            &[9, 0, 0, 0, 0],
            &[MESSAGE, 0, 0x40, 0, 1],
            &[DATA, 0, 1, 0, 1],
            &encode(STDOUT, &[], b"short"),
            &encode(STDERR, &[0xff; 8], b"x"),
            &encode(MESSAGE, &[], b"\"unfinished"),
        ];
        for frame in frames {
            let error = decode::<String>(&mut frame.into()).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{frame:?}");
        }
    }
}
