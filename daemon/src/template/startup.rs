//! Runs a template's own commands in a machine that has no owner yet, and so no way out.
//!
//! Nothing here assumes that the image holds a shell, or any program at all.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use anyhow::anyhow;
use blastwall_protocol::guest::{
    Channel, Control, Ending, FileOp, Frame, GuestPath, Program, Reply, Request, Spawn,
};
use blastwall_protocol::rest::{CommandLine, EndReason, ReadyCheck};
use tokio::time::{sleep, timeout};

use super::Fault;
use crate::id::Id;
use crate::machine::{LINGER_MS, Machine};
use crate::snapshot::TemplateInfo;

const READY_SECONDS: u64 = 120;
const AFTER_CLONE_LIMIT: Duration = Duration::from_secs(120);
const WARM_LIMIT: Duration = Duration::from_secs(30);
/// On top of a command's own limit, for the agent to answer in.
const AGENT_PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_CHECKS: Duration = Duration::from_millis(200);
/// Without a check, a `start` that fails at once is still noticed.
const UNCHECKED_WAIT: Duration = Duration::from_secs(1);
/// How much of a failed command's output is quoted.
const TAIL_BYTES: usize = 2000;

/// Takes what the commands print.
pub type Sink<'a> = &'a (dyn Fn(&[u8]) + Send + Sync);

/// Makes the working directory as Docker does, and checks that the user exists.
pub(super) async fn make_usable(machine: &Machine, info: &TemplateInfo) -> Result<(), Fault> {
    for (what, user, path, op) in [
        ("WORKDIR", "0", info.cwd.as_deref().unwrap_or("/"), FileOp::MakeDir { mode: None }),
        ("USER", info.user.as_str(), "/", FileOp::Stat),
    ] {
        let (user, path) = (user.into(), GuestPath::new(path));
        let request =
            Request::File { user, cwd: None, path, op, rules: Vec::new(), unhindered: false };
        let answer = guard(machine, Duration::ZERO, machine.agent.call(&request)).await?;
        if let Reply::Failed(failure) = answer {
            return Err(Fault::Template(format!("its {what}: {}", clip(&failure.message))));
        }
    }
    Ok(())
}

/// A guest faults its pages in, or has its code translated, on first use. It does not matter
/// whether these programs exist.
pub async fn warm(machine: &Machine, info: &TemplateInfo) -> Result<(), Fault> {
    for line in [CommandLine::Shell("true".into()), CommandLine::Argv(vec!["true".into()])] {
        guard(machine, WARM_LIMIT, run(machine, info, &line, WARM_LIMIT, None)).await?;
    }
    Ok(())
}

pub async fn after_clone(
    machine: &Machine,
    info: &TemplateInfo,
    log: Option<Sink<'_>>,
) -> Result<(), Fault> {
    let Some(line) = &info.commands.after_clone else { return Ok(()) };
    let running = run(machine, info, line, AFTER_CLONE_LIMIT, log);
    match guard(machine, AFTER_CLONE_LIMIT, running).await? {
        None => Ok(()),
        Some(why) => Err(Fault::Template(format!("`after_clone` of `{}` {why}", info.name))),
    }
}

/// Runs `start`, waits for `ready`, and then leaves the process to itself.
pub async fn start(
    machine: &Machine,
    info: &TemplateInfo,
    log: Option<Sink<'_>>,
) -> Result<(), Fault> {
    let Some(line) = &info.commands.start else { return Ok(()) };
    let check = info.commands.ready.as_ref();
    let seconds = check.and_then(|check| check.timeout_seconds).unwrap_or(READY_SECONDS);
    let limit = Duration::from_secs(seconds);
    let starting = async {
        let mut server = Process::spawn(machine, info, line, None).await?;
        let (mut last, mut exited) = (String::from("had not ended"), false);
        let watching = async {
            match server.wait(log).await? {
                // It may have put the server in the background.
                Ending::Exited { code: 0 } => {
                    exited = true;
                    std::future::pending().await
                }
                ending => io::Result::Ok(ending),
            }
        };
        let checked = tokio::select! {
            ending = watching => Ok(Some(ending?)),
            checked = timeout(limit, until_ready(machine, info, check, limit, &mut last)) => {
                match checked {
                    Ok(checked) => checked.map(|()| Ok(None))?,
                    Err(elapsed) => Err(elapsed),
                }
            }
        };
        if !exited {
            machine.agent.call(&Request::Disown { process: server.id.clone() }).await?;
        }
        Ok(match checked {
            Ok(None) => None,
            Ok(Some(ending)) => Some(format!("`start` {}{}", describe(&ending), server.quote())),
            Err(_) => Some(format!(
                "`start` was not ready within {seconds} s (the check {last}){}",
                server.quote()
            )),
        })
    };
    guard(machine, limit, starting).await?.map_or(Ok(()), |why| Err(Fault::Template(why)))
}

/// `last` tells how the latest check went.
async fn until_ready(
    machine: &Machine,
    info: &TemplateInfo,
    check: Option<&ReadyCheck>,
    limit: Duration,
    last: &mut String,
) -> io::Result<()> {
    loop {
        let failure = match check {
            Some(ReadyCheck { command: Some(line), .. }) => {
                run(machine, info, line, limit, None).await?
            }
            Some(ReadyCheck { port: Some(port), .. }) => {
                let answer = machine.agent.call(&Request::Dial { port: *port }).await?;
                (answer != Reply::Done).then(|| format!("could not connect to port {port}"))
            }
            _ => {
                sleep(UNCHECKED_WAIT).await;
                None
            }
        };
        let Some(failure) = failure else { return Ok(()) };
        *last = failure;
        sleep(BETWEEN_CHECKS).await;
    }
}

/// Gives what went wrong, if anything did.
async fn run(
    machine: &Machine,
    info: &TemplateInfo,
    line: &CommandLine,
    limit: Duration,
    log: Option<Sink<'_>>,
) -> io::Result<Option<String>> {
    let mut process = Process::spawn(machine, info, line, Some(limit)).await?;
    let ending = process.wait(log).await?;
    Ok((ending != Ending::Exited { code: 0 }).then(|| describe(&ending) + &process.quote()))
}

/// The guest may stop, or stop answering, because of what the work runs in it.
async fn guard<T>(
    machine: &Machine,
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> Result<T, Fault> {
    let halt = tokio::select! {
        halt = machine.halted() => halt,
        outcome = timeout(limit + AGENT_PATIENCE, work) => match outcome {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => timeout(Duration::from_secs(2), machine.halted())
                .await
                .map_err(|_| Fault::Template(format!("its guest's agent failed: {error}")))?,
            Err(_) => return Err(Fault::Template("its guest stopped answering".into())),
        },
    };
    Err(match halt.reason {
        EndReason::VmmCrashed => Fault::Host(anyhow!(halt.detail)),
        _ => Fault::Template(format!("its guest stopped: {}", halt.detail)),
    })
}

struct Process {
    id: String,
    channel: Channel,
    tail: VecDeque<u8>,
}

impl Process {
    async fn spawn(
        machine: &Machine,
        info: &TemplateInfo,
        line: &CommandLine,
        limit: Option<Duration>,
    ) -> io::Result<Self> {
        let id = Id::generate().to_string();
        let spawn = Spawn {
            id: id.clone(),
            program: match line.clone() {
                CommandLine::Shell(line) => Program::Shell(line),
                CommandLine::Argv(argv) => Program::Argv(argv),
            },
            env: info.env.clone(),
            cwd: info.cwd.as_ref().map(GuestPath::new),
            user: info.user.clone(),
            open_stdin: false,
            terminal: None,
            timeout_ms: limit.map(|limit| limit.as_millis() as u64),
            rules: Vec::new(),
            kill_leftovers: false,
            linger_ms: LINGER_MS,
        };
        let channel = machine.agent.open(&Request::Spawn(spawn.into())).await?;
        Ok(Self { id, channel, tail: VecDeque::new() })
    }

    async fn wait(&mut self, log: Option<Sink<'_>>) -> io::Result<Ending> {
        let mut offsets = [0; 2];
        loop {
            match self.channel.recv().await? {
                Frame::Message(Reply::Exited(exit)) => {
                    self.channel.send(&Control::Release).await?;
                    return Ok(exit.ending);
                }
                Frame::Message(Reply::Failed(failure)) => {
                    return Ok(Ending::FailedToStart {
                        not_found: false,
                        message: failure.message,
                    });
                }
                Frame::Output { stream, offset, data } => {
                    log.into_iter().for_each(|log| log(&data));
                    self.tail.extend(data.iter());
                    self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
                    offsets[stream as usize] = offset.saturating_add(data.len() as u64);
                    let [stdout_offset, stderr_offset] = offsets;
                    self.channel.send(&Control::Ack { stdout_offset, stderr_offset }).await?;
                }
                _ => {}
            }
        }
    }

    fn quote(&mut self) -> String {
        match String::from_utf8_lossy(self.tail.make_contiguous()).trim() {
            "" => String::new(),
            output => format!("; it printed: {output}"),
        }
    }
}

fn describe(ending: &Ending) -> String {
    match ending {
        Ending::Exited { code } => format!("exited with {code}"),
        Ending::Signaled { signal } => format!("was ended by signal {signal}"),
        Ending::Timeout => "took too long".into(),
        Ending::OutOfMemory => "ran out of memory".into(),
        Ending::FailedToStart { message, .. } => format!("could not be run: {}", clip(message)),
    }
}

fn clip(message: &str) -> String {
    message.chars().take(500).collect()
}
