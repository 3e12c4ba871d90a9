//! The agent's side: one session at a time, on the newest transport that has said hello.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc};

use super::record::{self, Answer, Hello, MAX_PAYLOAD, Record, Token};
use super::session::{MAX_CHANNELS, Session};
use super::wire::Wire;
use super::{Channel, Medium, VERSION};

const MAX_TRANSPORTS: usize = 16;
/// yamux acknowledges a stream with its first reply, and the host opens no more while 256 are
/// unacknowledged. Beyond this many channels, each is acknowledged at once, at the cost of a write.
const LAZY_ACKS: usize = 128;

/// Yields each channel that the host opens. Its first frame is the request.
///
/// Runs as a task until `transports` and all that it gave have ended. For [`Medium::Serial`] it
/// gives one transport, whose reads wait while the host is away.
pub fn serve<T: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
    medium: Medium,
    transports: impl futures::Stream<Item = T> + Send + 'static,
) -> mpsc::Receiver<Channel> {
    let (channels, accepted) = mpsc::channel(2 * MAX_CHANNELS);
    let mut server =
        Server { medium, channels, wires: VecDeque::new(), attached: false, held: None };
    tokio::spawn(async move {
        let mut transports = pin!(transports.fuse());
        poll_fn(|cx| {
            while let Poll::Ready(Some(transport)) = transports.poll_next_unpin(cx) {
                server.add(transport);
            }
            while server.step(cx) {}
            let over = transports.is_done() && server.wires.is_empty();
            if over { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    });
    accepted
}

struct Server<T> {
    medium: Medium,
    channels: mpsc::Sender<Channel>,
    /// Oldest first. An accepted hello removes all older ones, so a stale hello is never read.
    wires: VecDeque<Wire<T>>,
    /// Whether the first of `wires` carries the session.
    attached: bool,
    held: Option<Held>,
}

struct Held {
    id: Token,
    session: Session,
    lazy_acks: Arc<Semaphore>,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Server<T> {
    fn add(&mut self, transport: T) {
        if self.wires.len() == MAX_TRANSPORTS {
            self.wires.remove(self.attached.into());
        }
        self.wires.push_back(Wire::new(transport, self.medium.max_guest_write()));
    }

    /// Sends what there is, then reads once. Returns whether to go on.
    fn step(&mut self, cx: &mut Context<'_>) -> bool {
        if self.run_streams(cx).is_err() {
            (self.held, self.attached) = (None, false);
            // The host learns of it when it redials. A serial port cannot hang up.
            if self.medium == Medium::Vsock {
                self.wires.clear();
            }
        }
        for index in (0..self.wires.len()).rev() {
            let held = self.held.as_ref().filter(|_| self.attached && index == 0);
            let mut link = held.map(|held| held.session.link());
            let wire = &mut self.wires[index];
            let read = match wire.poll_drain(cx, link.as_deref_mut()) {
                Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
                _ => wire.poll_fill(cx),
            };
            drop(link);
            match read {
                Poll::Pending => continue,
                Poll::Ready(Ok(())) => self.parse(index),
                Poll::Ready(Err(_)) => self.remove(index),
            }
            return true;
        }
        false
    }

    fn run_streams(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        // yamux pings as soon as it is polled, which can wait until there is a request to answer.
        let Some(held) = self.held.as_mut().filter(|held| held.session.link().received() > 0)
        else {
            return Ok(());
        };
        while let Poll::Ready(mut stream) = held.session.poll_accept(cx)? {
            let slot = held.lazy_acks.clone().try_acquire_owned().ok();
            if slot.is_none() {
                let _ = futures::AsyncWrite::poll_write(Pin::new(&mut stream), cx, &[]);
            }
            // A channel that finds no room is closed, which the host sees.
            let _ = self.channels.try_send(Channel::new(stream, slot, Bytes::new()));
        }
        if held.session.link().can_receive() {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    fn parse(&mut self, mut index: usize) {
        let limit = self.medium.max_host_payload();
        while let Some((record, length)) = record::parse(&self.wires[index].input, limit) {
            let held = self.held.as_ref().filter(|_| self.attached && index == 0);
            let sound = match record {
                Record::NoOp => true,
                Record::Chunk { ack, payload } => {
                    held.is_some_and(|held| held.session.link().receive(ack, payload).is_ok())
                }
                Record::Hello(hello) => {
                    index = self.greet(index, hello);
                    true
                }
                Record::Damaged => false,
            };
            self.wires[index].consume(length);
            match (sound, self.medium) {
                (true, _) => {}
                (false, Medium::Serial) => self.attached = false,
                (false, Medium::Vsock) => return self.remove(index),
            }
        }
    }

    /// Returns the wire's new index.
    fn greet(&mut self, index: usize, hello: Hello) -> usize {
        if !hello.resume && self.held.as_ref().is_none_or(|held| held.id != hello.session) {
            self.held = Some(Held {
                id: hello.session,
                session: Session::new(yamux::Mode::Server, MAX_PAYLOAD),
                lazy_acks: Arc::new(Semaphore::new(LAZY_ACKS)),
            });
        }
        let mut received = None;
        if let Some(held) = self.held.take_if(|held| held.id == hello.session) {
            self.attached = false;
            if held.session.link().resume(hello.received).is_ok() {
                received = Some(held.session.link().received());
                self.held = Some(held);
            }
        }
        self.wires[index].preface = Answer { version: VERSION, received }.encode(&hello.nonce);
        if received.is_none() {
            self.attached &= index != 0;
            return index;
        }
        self.wires.drain(..index);
        self.attached = true;
        0
    }

    fn remove(&mut self, index: usize) {
        self.wires.remove(index);
        self.attached &= index != 0;
    }
}
