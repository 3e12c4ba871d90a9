//! Runs a command in a sandbox as though it were local: its input, output, signals and exit code.

mod blocked;
mod ending;
pub mod input;
mod session;
mod sink;
mod terminal;

pub use blocked::explain as explain_blocked;
pub use session::join;
pub use sink::Sink;
pub use terminal::DetachKey;

use std::io::IsTerminal;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Exec, Exit, OutputEvent, SendSignal, Signal};
use futures::stream::{FuturesUnordered, StreamExt};
use reqwest::Method;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::client::{ApiError, Client, Output, process_route};
use crate::console;
use crate::held::Watch;
use crate::signals::{self, Signals};

pub const PLATFORM_FAILED: u8 = 125;
const NOT_PERMITTED: u8 = 126;
/// What a command gets to clean up in, after a signal.
const GRACE: Duration = Duration::from_secs(3);
/// So that a command which ignores signals cannot hold the terminal.
const SIGNALS_TO_DETACH: u32 = 3;

/// Whose sandbox it is, which decides what a signal ends and what a hint can suggest.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// `exec`: the sandbox was there before, and stays.
    Other,
    /// `run`: the caller destroys the sandbox next.
    Run { private_daemon: bool },
    /// `ci`: a step of a run, whose policy is in the run's description.
    Step { private_daemon: bool },
}

/// How this client's own input and output are joined to the command's.
#[derive(Clone, Copy)]
pub struct Streams {
    pub interactive: bool,
    pub json: bool,
    pub detach_key: DetachKey,
}

pub enum Outcome {
    /// With the exit code for this client.
    Ended(u8),
    /// The user left a terminal, and wants its process kept.
    Detached,
}

impl Outcome {
    pub fn code(self) -> u8 {
        match self {
            Self::Ended(code) => code,
            Self::Detached => 0,
        }
    }
}

struct Process<'a> {
    client: &'a Client,
    sandbox: &'a str,
    /// Known once it has started.
    id: watch::Sender<Option<String>>,
}

/// Asks for a terminal like this one.
pub fn give_terminal(exec: &mut Exec) {
    exec.pty = Some(terminal::size());
    for name in ["TERM", "COLORTERM"] {
        if let Some(value) = std::env::var(name).ok().filter(|value| !value.is_empty()) {
            exec.env.entry(name.to_owned()).or_insert(value);
        }
    }
}

pub async fn run(
    client: &Client,
    sandbox: &str,
    exec: Exec,
    streams: Streams,
    owner: Owner,
    signals: &mut Signals,
) -> Result<Outcome> {
    let held = Watch::new(client, sandbox, &exec, owner != Owner::Other);
    if exec.pty.is_none() || streams.json || !std::io::stdin().is_terminal() {
        let piped = pipe(client, sandbox, exec, streams, owner, signals, &held);
        return held.during(piped).await.map(Outcome::Ended);
    }
    held.during(async {
        let process = match signals.race(client.spawn(sandbox, &exec)).await {
            Ok(process) => process?,
            Err(signal) => return Ok(Outcome::Ended(signals::exit_code(signal))),
        };
        join(client, (sandbox, &process), Some(&exec), streams.detach_key, owner, signals).await
    })
    .await
}

/// The exit code for a command that did not get to its own ending.
pub fn failure_code(error: &anyhow::Error) -> u8 {
    let refusal = error.downcast_ref::<ApiError>();
    let by_policy = refusal.is_some_and(|r| r.is("command_denied") || r.is("command_not_approved"));
    if by_policy { NOT_PERMITTED } else { PLATFORM_FAILED }
}

/// Says what the user should know of an ending, and returns the exit code for this client.
pub fn conclude(exit: &Exit, exec: &Exec, owner: Owner) -> u8 {
    ending::explain(exit, exec, owner);
    blocked::explain(&exit.blocked, owner).iter().for_each(console::say);
    ending::exit_code(exit)
}

async fn pipe(
    client: &Client,
    sandbox: &str,
    mut exec: Exec,
    streams: Streams,
    owner: Owner,
    signals: &mut Signals,
    held: &Watch<'_>,
) -> Result<u8> {
    exec.open_stdin = input::is_wanted(streams.interactive);
    let process = Process { client, sandbox, id: watch::Sender::new(None) };
    let closed = Notify::new();
    let mut output = pin!(process.show(&exec, Sink::new(streams.json), &closed));
    let mut input = pin!(async {
        if exec.open_stdin
            && let Err(error) = input::forward(&process).await
        {
            // If the sandbox has ended, the output is about to say why.
            sleep(GRACE).await;
            return error;
        }
        std::future::pending().await
    });
    let mut deliveries = FuturesUnordered::new();
    let (mut stopped_by, mut received, mut deadline) = (None, 0, None);
    let exit = loop {
        tokio::select! {
            biased;
            signal = signals.next() => {
                // There is no process to signal yet, and hanging up withdraws the request.
                if held.holds_command() && process.id.borrow().is_none() {
                    return Ok(signals::exit_code(signal));
                }
                received += 1;
                if owner != Owner::Other {
                    if stopped_by.is_some() {
                        break None;
                    }
                    (stopped_by, deadline) = (Some(signal), Some(Instant::now() + GRACE));
                } else if received == SIGNALS_TO_DETACH {
                    console::note("warning", "the command may still be running in the sandbox");
                    return Ok(signals::exit_code(signal));
                }
                deliveries.push(process.signal(signal));
            }
            () = closed.notified(), if stopped_by.is_none() => {
                (stopped_by, deadline) = (Some(signals::PIPE), Some(Instant::now() + GRACE / 3));
                deliveries.push(process.signal(signals::PIPE));
            }
            Some(()) = deliveries.next() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                break None;
            }
            error = &mut input => {
                process.abandon(owner).await;
                return Err(error);
            }
            exit = &mut output => break Some(exit?),
        }
    };
    let code = match &exit {
        Some(exit) => conclude(exit, &exec, owner),
        None => {
            process.abandon(owner).await;
            PLATFORM_FAILED
        }
    };
    Ok(stopped_by.map_or(code, signals::exit_code))
}

impl Process<'_> {
    async fn show(&self, exec: &Exec, mut sink: Sink, closed: &Notify) -> Result<Exit> {
        let mut output = Output::start(self.client, self.sandbox, exec)?;
        loop {
            match output.next().await?.context("the output stopped before the exit")? {
                OutputEvent::Start { process_id } => drop(self.id.send_replace(Some(process_id))),
                OutputEvent::Exit(exit) => {
                    sink.finish(self.id.borrow().clone().unwrap_or_default(), &exit)?;
                    return Ok(exit);
                }
                event => match sink.take(event).await {
                    Err(error) if error.is::<console::Closed>() => {
                        closed.notify_one();
                        // Lets the closure be seen before an exit that has already arrived.
                        tokio::task::yield_now().await;
                    }
                    result => result?,
                },
            }
        }
    }

    /// Waits for the process to start.
    async fn route(&self, action: &str) -> String {
        let mut id = self.id.subscribe();
        let id = id.wait_for(Option::is_some).await.ok().and_then(|id| id.clone());
        process_route(self.sandbox, &id.unwrap_or_default(), action)
    }

    async fn signal(&self, number: i32) {
        let request = self.client.request(Method::POST, &self.route("signal").await);
        let request = request.json(&SendSignal { signal: Signal::Number(number) });
        match self.client.send(request.timeout(GRACE)).await {
            // A conflict means that the process or its sandbox has ended already.
            Err(error) if error.status() != Some(409) => {
                console::note("warning", format!("cannot pass on signal {number}: {error}"));
            }
            _ => {}
        }
    }

    /// Ends a process that nobody will read from again, unless its sandbox is about to go.
    async fn abandon(&self, owner: Owner) {
        if owner == Owner::Other {
            let _ = timeout(GRACE, self.signal(signals::KILL)).await;
        }
    }
}
