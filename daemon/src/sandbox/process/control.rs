//! Input, signals and terminal sizes for a running process.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::{
    Client, Control, FailureKind, Frame, MAX_STDIN_WRITE, Reply, Request, TerminalSize,
};
use blastwall_protocol::rest::{self, Signal};
use bytes::Bytes;
use futures::{Stream, StreamExt};

use super::Process;
use crate::id::Id;
use crate::sandbox::files::reply;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::{Caller, Error, Result, Scope, Service, check, violation};

/// In order of number, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                       CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

impl Service {
    async fn running(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
    ) -> Result<(Arc<Sandbox>, Arc<Process>)> {
        caller.need(Scope::Use)?;
        self.control(caller, id).await?;
        let (found, process) = self.find_process(caller, id, process).await?;
        let sandbox = found.live()?;
        if process.record().pid.is_none() {
            sandbox.reach().await?;
            process.started().await;
        }
        Ok((sandbox, process))
    }

    pub async fn write_stdin<E>(
        &self,
        caller: &Caller,
        (id, process): (&str, &str),
        body: impl Stream<Item = Result<Bytes, E>>,
        close: bool,
    ) -> Result<()> {
        let (sandbox, process) = self.running(caller, id, process).await?;
        // What came with the start goes first.
        let has_input = |state: &super::State| state.record.pending_input.is_some();
        if has_input(&process.state.borrow()) {
            sandbox.reach().await?;
            process.state.subscribe().wait_for(|state| !has_input(state)).await.ok();
        }
        let send = async |data: &[u8], close| {
            let _hold = sandbox.activity.hold();
            process.still_runs(Error::StdinClosed)?;
            let (agent, _) = sandbox.reach().await?;
            write(&sandbox, &process, Some(agent), Id::generate().into(), data, close).await
        };
        let mut body = pin!(body.map(|chunk| chunk.map_err(|_| Error::BodyCut)).ready_chunks(16));
        while let Some(chunks) = body.next().await {
            for data in
                chunks.into_iter().collect::<Result<Vec<_>>>()?.concat().chunks(MAX_STDIN_WRITE)
            {
                send(data, false).await?;
            }
        }
        if close { send(&[], true).await } else { Ok(()) }
    }

    pub async fn signal(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
        signal: &Signal,
    ) -> Result<()> {
        let signal = signal_number(signal)?;
        self.tell(caller, id, process, |process| Request::Signal { process, signal }).await
    }

    pub async fn resize(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
        size: rest::TerminalSize,
    ) -> Result<()> {
        check_size(size)?;
        let size = TerminalSize { cols: size.cols, rows: size.rows };
        self.tell(caller, id, process, |process| Request::Resize { process, size }).await
    }

    async fn tell(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
        request: impl FnOnce(String) -> Request,
    ) -> Result<()> {
        let (sandbox, process) = self.running(caller, id, process).await?;
        process.still_runs(Error::ProcessExited)?;
        let (agent, _hold) = sandbox.reach().await?;
        process.still_runs(Error::ProcessExited)?;
        let answer = agent.call(&request(process.record().agent_id)).await.map(Frame::Message);
        let answer = reply(answer).inspect_err(violation::check(&sandbox.journal, "a signal"));
        answer.map(drop).map_err(|error| closed_as(Error::ProcessExited, error))
    }
}

impl Process {
    /// Ask after getting an agent: past a rollback, the agent's id means another process.
    fn still_runs(&self, otherwise: Error) -> Result<()> {
        if self.state.borrow().record.exit.is_none() { Ok(()) } else { Err(otherwise) }
    }
}

/// Writes the input that came with the start, if any.
pub(super) async fn feed_pending(sandbox: &Sandbox, process: &Process) {
    let record = process.record();
    let Some(input) = record.pending_input else { return };
    process.started().await;
    let chunks = input.text.as_bytes().chunks(MAX_STDIN_WRITE);
    let last = chunks.len().saturating_sub(1);
    for (index, data) in chunks.enumerate() {
        // The same tokens after a restart, so that the agent drops what it already has.
        let token = format!("{}.{index}", record.agent_id);
        if write(sandbox, process, None, token, data, input.close && index == last).await.is_err() {
            break;
        }
    }
    process.change(|record| record.pending_input = None);
}

/// Delivers one write exactly once. It waits out a pause, and does not end one.
async fn write(
    sandbox: &Sandbox,
    process: &Process,
    mut first_try: Option<Client>,
    token: String,
    data: &[u8],
    close: bool,
) -> Result<()> {
    let request =
        Request::Stdin { process: process.state.borrow().record.agent_id.clone(), token, close };
    let (mut agents, mut state) = (sandbox.agent.subscribe(), process.state.subscribe());
    let deliver = async {
        loop {
            let agent = first_try.take().or_else(|| agents.borrow_and_update().clone());
            process.still_runs(Error::StdinClosed)?;
            if let Some(agent) = agent {
                match reply(attempt(&agent, &request, data).await) {
                    Err(Error::Interrupted) => {}
                    answer => {
                        return answer
                            .inspect_err(violation::check(&sandbox.journal, "a process's input"))
                            .map(drop)
                            .map_err(|error| closed_as(Error::StdinClosed, error));
                    }
                }
            }
            tokio::time::timeout(Duration::from_secs(1), agents.changed()).await.ok();
        }
    };
    // A write that makes the process exit is still answered by the agent, so that gets a moment.

    let exited = async {
        state.wait_for(|state| state.record.exit.is_some()).await.ok();
        tokio::time::sleep(Duration::from_secs(5)).await;
    };
    tokio::select! {
            outcome = deliver => outcome,
    () = exited => Err(Error::StdinClosed),
        }
}

async fn attempt(agent: &Client, request: &Request, data: &[u8]) -> io::Result<Frame<Reply>> {
    let mut channel = agent.open(request).await?;
    if channel.send_data(data).await.is_ok() {
        channel.send(&Control::End).await.ok();
    }
    channel.recv().await
}

fn closed_as(closed: Error, error: Error) -> Error {
    match &error {
        Error::Guest(failure)
            if matches!(failure.kind, FailureKind::Closed | FailureKind::NotFound) =>
        {
            closed
        }
        _ => error,
    }
}

pub(super) fn check_size(size: rest::TerminalSize) -> Result<()> {
    check::require(size.cols > 0 && size.rows > 0, || "`cols` and `rows` must be at least 1".into())
}

fn signal_number(signal: &Signal) -> Result<i32> {
    let number = match signal {
        Signal::Number(number) => Some(*number),
        Signal::Name(name) => {
            let name = name.trim().to_ascii_uppercase();
            let bare = name.strip_prefix("SIG").unwrap_or(&name);
            let named = SIGNALS.split_whitespace().zip(1..).find(|(known, _)| *known == bare);
            named.map(|(_, number)| number).or_else(|| name.parse().ok())
        }
    };
    let problem = || {
        Error::Invalid("`signal` must be a number from 1 to 64, or a name such as SIGTERM".into())
    };
    number.filter(|number| (1..=64).contains(number)).ok_or_else(problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_go_by_name_or_number() {
        for (name, number) in
            [("SIGTERM", libc::SIGTERM), (" int", libc::SIGINT), ("sigsys", libc::SIGSYS), ("9", 9)]
        {
            assert_eq!(signal_number(&Signal::Name(name.into())).unwrap(), number);
        }
        assert!(signal_number(&Signal::Name("SIGNONE".into())).is_err());
        assert!(signal_number(&Signal::Number(0)).is_err());
    }
}
