//! The host's handle on a session with one agent.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::channel::encode_message;
use super::driver::{Driver, Open};
use super::handshake::{Dialer, random_token};
use super::link::violation;
use super::session::MAX_CHANNELS;
use super::{Channel, Frame, Medium, Reply, Request, VERSION};

const LONGEST_CONNECT_PAUSE: Duration = Duration::from_millis(20);

/// The session ends when the last clone is dropped, or on [`Client::close`].
#[derive(Clone, Debug)]
pub struct Client(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    version: u32,
    opens: mpsc::Sender<Open>,
    slots: Arc<Semaphore>,
    redials: watch::Sender<()>,
    stop: CancellationToken,
    /// Set before the driver lets go of `opens`, unless it was told to stop.
    failure: Arc<OnceLock<io::Error>>,
    _stop_on_drop: DropGuard,
}

impl Client {
    /// Starts a session, which displaces any that the agent holds.
    ///
    /// `dial` connects to the VMM's socket; Firecracker's `CONNECT` line is sent here. Failures
    /// are retried until `patience` runs out, which is `TimedOut`.
    pub async fn connect(
        medium: Medium,
        dial: impl Fn() -> BoxFuture<'static, io::Result<UnixStream>> + Send + Sync + 'static,
        patience: Duration,
    ) -> io::Result<Client> {
        let dialer = Dialer { medium, dial: Box::new(dial), session: random_token()? };
        let mut last = None;
        let reach = dialer.reach(None, LONGEST_CONNECT_PAUSE, |error| last = Some(error));
        let Ok((wire, answer)) = tokio::time::timeout(patience, reach).await else {
            let cause = last.map(|error| format!(" (last error: {error})")).unwrap_or_default();
            let text = format!("the guest agent did not answer within {patience:?}{cause}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, text));
        };
        let version = answer.version;
        if !(1..=VERSION).contains(&version) {
            let text = format!(
                "the guest agent speaks protocol version {version} and this daemon knows up to \
                 {VERSION}: upgrade Blastwall"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }

        let (opens, open_queue) = mpsc::channel(MAX_CHANNELS);
        let (redials, redial_queue) = watch::channel(());
        let (stop, failure) = (CancellationToken::new(), Arc::new(OnceLock::new()));
        let mut driver = Driver::new(dialer, open_queue);
        let (stopped, failed) = (stop.clone(), failure.clone());
        tokio::spawn(async move {
            let run = driver.run((wire, answer), redial_queue);
            if let Some(error) = stopped.run_until_cancelled(run).await {
                failed.get_or_init(|| error);
            }
        });
        Ok(Self(Arc::new(Inner {
            version,
            opens,
            slots: Arc::new(Semaphore::new(MAX_CHANNELS)),
            redials,
            _stop_on_drop: stop.clone().drop_guard(),
            stop,
            failure,
        })))
    }

    /// The protocol version of the agent.
    pub fn version(&self) -> u32 {
        self.0.version
    }

    /// Sends `request` on a new channel, waiting while a redial is under way. With 1024 channels
    /// open it fails with `QuotaExceeded`, and the session lives on.
    pub async fn open(&self, request: &Request) -> io::Result<Channel> {
        let request = encode_message(request)?;
        let slot = self.0.slots.clone().try_acquire_owned().map_err(|_| {
            let text = format!("{MAX_CHANNELS} requests to this guest are already open");
            io::Error::new(io::ErrorKind::QuotaExceeded, text)
        })?;
        let (reply, opened) = oneshot::channel();
        self.0.opens.send(Open { request, slot, reply }).await.map_err(|_| self.ending())?;
        let mut channel = opened.await.map_err(|_| self.ending())?;
        poll_fn(|cx| channel.poll_flush(cx)).await?;
        Ok(channel)
    }

    /// Sends `request` and returns the first reply.
    pub async fn call(&self, request: &Request) -> io::Result<Reply> {
        match self.open(request).await?.recv().await? {
            Frame::Message(reply) => Ok(reply),
            Frame::Data(_) | Frame::Output { .. } => Err(violation("data in place of a reply")),
        }
    }

    /// Drops the transport and resumes the session on a new one. Call it after a snapshot, which
    /// resets vsock connections without a sign.
    pub fn redial(&self) {
        self.0.redials.send_replace(());
    }

    /// Fails all channels and closes the socket.
    pub fn close(&self) {
        self.0.stop.cancel();
    }

    /// Resolves when the session is over for good: `ConnectionAborted` after [`Self::close`],
    /// `InvalidData` for a violation of the protocol, `ConnectionReset` when the agent no longer
    /// knows the session. A guest that cannot be reached is redialled without end.
    pub async fn closed(&self) -> io::Error {
        self.0.opens.closed().await;
        self.ending()
    }

    fn ending(&self) -> io::Error {
        match self.0.failure.get() {
            Some(error) => io::Error::new(error.kind(), error.to_string()),
            None => io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "the connection to the guest agent was closed",
            ),
        }
    }
}
