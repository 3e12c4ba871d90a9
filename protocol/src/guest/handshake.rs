//! The host's way from a VMM's socket to a transport that the agent has answered on.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::VSOCK_PORT;
use super::record::{Answer, Hello, Medium, NO_OP, Token};
use super::wire::Wire;

const PROBE_EVERY: Duration = Duration::from_millis(20);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// An attempt that stays silent is abandoned. The next gets longer, in case the guest is only slow.
const FIRST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const MAX_OK_LINE: usize = 32;

type Dial = dyn Fn() -> BoxFuture<'static, io::Result<UnixStream>> + Send + Sync;
pub(super) type Answered = (Wire<UnixStream>, Answer);

pub(super) struct Dialer {
    pub medium: Medium,
    pub dial: Box<Dial>,
    pub session: Token,
}

pub(super) fn random_token() -> io::Result<Token> {
    let mut token = Token::default();
    // Requests of up to 256 bytes are never cut short.
    getrandom(&mut token[..], GetRandomFlags::empty())?;
    Ok(token)
}

impl Dialer {
    /// Tries until the agent answers. `received` is `None` for a new session.
    pub async fn reach(
        &self,
        received: Option<u64>,
        longest_pause: Duration,
        mut on_failure: impl FnMut(io::Error),
    ) -> Answered {
        let (mut pause, mut silence) = (FIRST_PAUSE, FIRST_SILENCE);
        loop {
            match timeout(silence, self.attempt(received)).await {
                Ok(Ok(answered)) => return answered,
                Ok(Err(error)) => on_failure(error),
                Err(_) => silence = (silence * 2).min(LONGEST_SILENCE),
            }
            sleep(pause).await;
            pause = (pause * 2).min(longest_pause);
        }
    }

    async fn attempt(&self, received: Option<u64>) -> io::Result<Answered> {
        let mut socket = (self.dial)().await?;
        if self.medium == Medium::Vsock {
            socket.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        }
        let mut wire = Wire::new(socket, usize::MAX);
        if self.medium == Medium::Vsock {
            // No hello before the guest has accepted: the agent ranks hellos by that order.
            read_ok(&mut wire).await?;
        }
        let nonce = random_token()?;
        let (resume, received) = (received.is_some(), received.unwrap_or(0));
        wire.preface = vec![NO_OP; self.medium.padding()];
        Hello { session: self.session, nonce, resume, received }.encode(&mut wire.preface);
        loop {
            // Reads while it writes, since a serial port can be clogged with stale output.
            let exchange = poll_fn(|cx| {
                let _written = wire.poll_drain(cx, None)?;
                wire.poll_fill(cx)
            });
            match self.medium {
                Medium::Serial => exchange.await?,
                // Firecracker reports a connection that it has lost only when written to.
                Medium::Vsock => match timeout(PROBE_EVERY, exchange).await {
                    Ok(outcome) => outcome?,
                    Err(_) => wire.preface.push(NO_OP),
                },
            }
            if let Some((answer, end)) = Answer::find(&wire.input, &nonce) {
                wire.consume(end);
                return Ok((wire, answer));
            }
            wire.consume(wire.input.len().saturating_sub(Answer::LEN));
        }
    }
}

async fn read_ok(wire: &mut Wire<UnixStream>) -> io::Result<()> {
    loop {
        poll_fn(|cx| wire.poll_fill(cx)).await?;
        match wire.input.iter().position(|&byte| byte == b'\n') {
            Some(end) if wire.input.starts_with(b"OK ") => {
                wire.consume(end + 1);
                return Ok(());
            }
            None if wire.input.len() < MAX_OK_LINE => {}
            _ => return Err(io::Error::other("the VMM did not answer CONNECT with OK")),
        }
    }
}
