//! Joins this terminal to a process's own, over a WebSocket that is opened again when it is lost.
//! Each byte of output is shown once. Keys are never sent twice, so some may be lost with a cut.

mod keyboard;
mod replay;
mod screen;

pub use keyboard::DetachKey;
pub use screen::size;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Exit, OutputEvent, Process, SocketControl, TerminalSize};
use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use rustix::stdio;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;

use crate::client::{
    ApiError, Backoff, Client, Socket, process_route, text_message, unless_silent,
};
use crate::console;
use crate::signals::{self, Signals};
use screen::Screen;

/// Lets a program notice one size before it gets the next.
const SETTLE: Duration = Duration::from_millis(100);
/// Reads of the keyboard that can wait for a connection.
const TYPE_AHEAD: usize = 256;

pub enum Parting {
    Exited(Exit),
    Detached,
    Signal(i32),
}

/// With `rejoin`, the process has been running, and what it last showed is shown again.
pub async fn attach(
    client: &Client,
    (sandbox, process): (&str, &Process),
    rejoin: bool,
    detach_key: DetachKey,
    signals: &mut Signals,
) -> Result<Parting> {
    let (mut quits, resizes) = (signal(SignalKind::quit())?, signal(SignalKind::window_change())?);
    let mut continues = signal(SignalKind::from_raw(signals::CONT))?;
    let mut screen = Screen::take()?;
    let (typed, keys) = mpsc::channel(TYPE_AHEAD);
    let route = process_route(sandbox, &process.id, "attach");
    let mut session = Session { client, route, offset: 0, redraw: rejoin, keys, resizes };
    let show = async {
        if rejoin {
            session.offset = replay::show(client, sandbox, process).await?;
        }
        session.run().await
    };
    // A shell puts its own modes back while this process is stopped.
    let stay_raw = async {
        loop {
            continues.recv().await;
            screen.make_raw()?;
        }
    };
    let parting = tokio::select! {
        exit = show => exit.map(Parting::Exited),
        parting = keyboard::read(detach_key, typed) => Ok(parting),
        signal = signals.next() => Ok(Parting::Signal(signal)),
        _ = quits.recv() => Ok(Parting::Signal(signals::QUIT)),
        failure = stay_raw => failure,
    };
    screen.left_tidy = matches!(&parting, Ok(Parting::Exited(exit)) if exit.exit_code.is_some());
    parting
}

struct Session<'a> {
    client: &'a Client,
    route: String,
    /// Of the next byte of output.
    offset: u64,
    /// The screen is not as the process drew it.
    redraw: bool,
    keys: mpsc::Receiver<Bytes>,
    resizes: Signal,
}

impl Session<'_> {
    async fn run(&mut self) -> Result<Exit> {
        let mut backoff = Backoff::default();
        loop {
            let route = format!("{}?stdout_offset={}", self.route, self.offset);
            let error = match self.client.socket(&route).await {
                Ok(socket) => {
                    let (mut sink, mut messages) = socket.split();
                    let redraw = std::mem::take(&mut self.redraw);
                    let input = async {
                        // Output that has arrived is still read, and ends with the same failure.
                        let _ = send(&mut sink, redraw, &mut self.keys, &mut self.resizes).await;
                        std::future::pending::<Infallible>().await
                    };
                    let ended = tokio::select! {
                        ended = receive(&mut messages, &mut self.offset, &mut backoff) => ended,
                        never = input => match never {},
                    };
                    match ended {
                        Ok(exit) => return Ok(exit),
                        Err(error) => error.downcast::<ApiError>()?,
                    }
                }
                Err(error) if self.client.may_resume(&error) => {
                    if !std::mem::replace(&mut self.redraw, true) {
                        screen::note("lost the connection to the daemon; trying again");
                    }
                    error
                }
                Err(error) => return Err(error.into()),
            };
            backoff.wait(error).await?;
        }
    }
}

async fn send(
    sink: &mut SplitSink<Socket, Message>,
    redraw: bool,
    keys: &mut mpsc::Receiver<Bytes>,
    resizes: &mut Signal,
) -> Result<(), ApiError> {
    let resize = |TerminalSize { cols, rows }| text_message(&SocketControl::Resize { cols, rows });
    if redraw {
        // The kernel tells a program of a size only when it differs.
        let actual = size();
        let rows = if actual.rows > 1 { actual.rows - 1 } else { 2 };
        sink.send(resize(TerminalSize { rows, ..actual })).await?;
        tokio::time::sleep(SETTLE).await;
    }
    sink.send(resize(size())).await?;
    loop {
        let message = tokio::select! {
            biased;
            _ = resizes.recv() => resize(size()),
            Some(bytes) = keys.recv() => Message::Binary(bytes),
        };
        sink.send(message).await?;
    }
}

async fn receive(
    messages: &mut SplitStream<Socket>,
    offset: &mut u64,
    backoff: &mut Backoff,
) -> Result<Exit> {
    loop {
        let message = unless_silent(messages.next()).await?.transpose().map_err(ApiError::from)?;
        match message {
            Some(Message::Binary(bytes)) => {
                *offset += bytes.len() as u64;
                *backoff = Backoff::default();
                console::write_raw(stdio::stdout(), bytes).await?;
            }
            Some(Message::Text(text)) => match serde_json::from_str(&text)? {
                OutputEvent::Exit(exit) => return Ok(exit),
                OutputEvent::Gap { from, to, .. } => {
                    *offset = to;
                    screen::note(&format!("output from offset {from} to {to} was not kept"));
                }
                _ => {}
            },
            Some(Message::Close(Some(frame))) if !frame.reason.is_empty() => {
                return Err(ApiError::Cut(frame.reason.to_string()).into());
            }
            Some(Message::Close(_)) | None => {
                return Err(ApiError::Cut("the output stopped before the exit".into()).into());
            }
            // A ping shows that the connection has lasted.
            Some(_) => *backoff = Backoff::default(),
        }
    }
}
