//! The task behind a [`Client`](super::Client): it carries one session over one transport after
//! another. It holds no timer while a transport is up.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::Channel;
use super::handshake::{Answered, Dialer};
use super::link::violation;
use super::record::{self, MAX_PAYLOAD, Record};
use super::session::Session;
use super::wire::Wire;

const LONGEST_REDIAL_PAUSE: Duration = Duration::from_millis(250);
/// Keeps a guest that hangs up after every handshake from occupying a core.
const SHORTEST_TRANSPORT_LIFE: Duration = Duration::from_millis(5);
/// A dropped stream holds its data until its reset is written, which a guest can hold up.
const MAX_GUEST_STREAMS: usize = 16;

pub(super) struct Open {
    /// Already framed.
    pub request: Bytes,
    pub slot: OwnedSemaphorePermit,
    pub reply: oneshot::Sender<Channel>,
}

pub(super) struct Driver {
    dialer: Dialer,
    session: Session,
    opens: mpsc::Receiver<Open>,
    /// Taken from `opens`, and waiting for yamux or the link to have room.
    next_open: Option<Open>,
    /// yamux pings as soon as it is polled. Held back, the ping shares the first request's write.
    started: bool,
    guest_streams: usize,
}

impl Driver {
    pub fn new(dialer: Dialer, opens: mpsc::Receiver<Open>) -> Self {
        let session = Session::new(yamux::Mode::Client, dialer.medium.max_host_payload());
        Self { dialer, session, opens, next_open: None, started: false, guest_streams: 0 }
    }

    /// Returns why the session cannot go on.
    pub async fn run(
        &mut self,
        mut answered: Answered,
        mut redials: watch::Receiver<()>,
    ) -> io::Error {
        loop {
            if let Err(error) = self.carry(answered, &mut redials).await {
                return error;
            }
            let received = Some(self.session.link().received());
            answered = loop {
                tokio::select! {
                    biased;
                    Ok(()) = redials.changed() => {}
                    answered = self.dialer.reach(received, LONGEST_REDIAL_PAUSE, drop) => {
                        break answered;
                    }
                }
            };
        }
    }

    /// Uses one transport until it is lost or no longer wanted.
    async fn carry(
        &mut self,
        (mut wire, answer): Answered,
        redials: &mut watch::Receiver<()>,
    ) -> io::Result<()> {
        let received = answer.received.ok_or_else(|| {
            let text = "the guest agent no longer knows this connection";
            io::Error::new(io::ErrorKind::ConnectionReset, text)
        })?;
        self.session.link().resume(received)?;
        let earliest_redial = Instant::now() + SHORTEST_TRANSPORT_LIFE;
        tokio::select! {
            biased;
            Ok(()) = redials.changed() => return Ok(()),
            lost = poll_fn(|cx| self.poll_transport(cx, &mut wire)) => lost?,
        }
        if Instant::now() < earliest_redial {
            sleep_until(earliest_redial).await;
        }
        Ok(())
    }

    /// Ready with `Ok` when only the transport is lost.
    fn poll_transport(
        &mut self,
        cx: &mut Context<'_>,
        wire: &mut Wire<UnixStream>,
    ) -> Poll<io::Result<()>> {
        loop {
            while let Some((record, length)) = record::parse(&wire.input, MAX_PAYLOAD) {
                match record {
                    Record::Chunk { ack, payload } => self.session.link().receive(ack, payload)?,
                    _ => return Poll::Ready(Err(violation("bytes that are not a chunk"))),
                }
                self.started = true;
                wire.consume(length);
            }
            // Before the streams, since a busy one takes all the room that the link has gained.
            self.open_next(cx)?;
            self.run_streams(cx)?;
            while self.open_next(cx)? {
                self.run_streams(cx)?;
            }
            if let Poll::Ready(Err(_)) = wire.poll_drain(cx, Some(&mut self.session.link())) {
                return Poll::Ready(Ok(()));
            }
            if !self.session.link().can_receive() {
                return Poll::Ready(Err(violation("the guest sends but never reads")));
            }
            if std::task::ready!(wire.poll_fill(cx)).is_err() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn run_streams(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while self.started && self.session.poll_accept(cx)?.is_ready() {
            self.guest_streams += 1;
            if self.guest_streams > MAX_GUEST_STREAMS {
                return Err(violation("the guest keeps opening streams"));
            }
        }
        Ok(())
    }

    /// Whether it dealt with a request to open a channel.
    fn open_next(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let open = match self.next_open.take() {
            Some(open) => open,
            None => match self.opens.poll_recv(cx) {
                Poll::Ready(Some(open)) => open,
                Poll::Ready(None) | Poll::Pending => return Ok(false),
            },
        };
        if open.reply.is_closed() {
            return Ok(true);
        }
        // While the link is full yamux cannot forget closed streams, and would reach its limit.
        let room = self.session.link().can_write();
        let stream = if room { self.session.poll_open(cx)? } else { Poll::Pending };
        let Poll::Ready(stream) = stream else {
            self.next_open = Some(open);
            return Ok(false);
        };
        self.started = true;
        let mut channel = Channel::new(stream, Some(open.slot), open.request);
        // The opener finishes a request too long for one window, and sees any error.
        let _ = channel.poll_flush(cx);
        let _ = open.reply.send(channel);
        Ok(true)
    }
}
