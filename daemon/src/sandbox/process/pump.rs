//! Copies one process's output from the agent to the log, across any number of connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::{
    self, Channel, Client, Control, Ending, FailureKind, Frame, Reply, Request, Spawn,
};
use blastwall_protocol::rest::Exit;
use bytes::Bytes;
use tokio::time::sleep;

use super::log::{self, KEPT_BYTES, SEGMENT_BYTES};
use super::table::Era;
use super::{Process, State, control, cut_off};
use crate::egress::BlockedWatch;
use crate::limits;
use crate::machine::back_off;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::{Hold, Service, view, violation};

/// Far below the agent's buffer, so that a writer never waits for an acknowledgement to be due.
const ACK_BYTES: u64 = 128 * 1024;
/// What each stream keeps once its sandbox's running processes hold too much together.
const BUFFERED_BYTES: u64 = 1 << 20;
/// A process that runs longer is no longer what a client is waiting on this instant.
const BRIEF: Duration = Duration::from_millis(500);

pub struct Launch {
    pub spawn: Spawn,
    /// A pause waits for the hold, so it never comes between a request and its process's start.
    pub first_try: Option<(Client, Hold)>,
}

pub struct Pump {
    service: Arc<Service>,
    sandbox: Arc<Sandbox>,
    process: Arc<Process>,
    /// Until the agent has confirmed the start. Sending it again starts nothing twice.
    launch: Option<Launch>,
    blocked: BlockedWatch,
}

impl Pump {
    pub fn new(
        service: Arc<Service>,
        sandbox: Arc<Sandbox>,
        process: Arc<Process>,
        launch: Option<Launch>,
    ) -> Self {
        Self { blocked: sandbox.egress.watch_blocked(), service, sandbox, process, launch }
    }

    pub async fn run(mut self, era: Arc<Era>) {
        let (service, sandbox, process) =
            (self.service.clone(), self.sandbox.clone(), self.process.clone());
        let save = async || {
            service.store.save_process(&sandbox.tenant, sandbox.id, &process.record()).await
        };
        let busy = self.launch.is_some().then(|| service.machines.foreground.busy());
        let on_the_side = async {
            tokio::join!(control::feed_pending(&sandbox, &process), async move {
                sleep(BRIEF).await;
                drop(busy);
            });
            process.started().await;
            save().await.ok();
            std::future::pending().await
        };
        let (mut exit, channel) = tokio::select! {
            biased;
            () = sandbox.left.cancelled() => return,
            () = era.over.cancelled() => (cut_off(&process.record(), era.why.get().cloned().unwrap_or_default()), None),
            ending = self.follow() => ending,
            never = on_the_side => never,
        };
        exit.blocked = self.blocked.take();
        // Before any client can see it, so that a receipt asked for next has it.
        sandbox.journal.exited(process.state.borrow().record.id, &exit);
        process.change(|record| (record.exit, record.pending_input) = (Some(exit), None));

        // Until the exit is stored, the agent's copy is the one that outlasts a restart.
        let mut pause = Duration::ZERO;
        while let Err(error) = save().await {
            tracing::warn!(sandbox = %sandbox.id, "cannot record a process's exit yet: {error:#}");
            pause = back_off(pause);
            if era.over.run_until_cancelled(sleep(pause)).await.is_none() {
                break;
            }
        }
        for spent in sandbox.processes.retire(&process) {
            tokio::fs::remove_dir_all(log::directory(&sandbox.dir, spent)).await.ok();
        }
        if let Some(mut channel) = channel {
            era.over.run_until_cancelled(channel.send(&Control::Release)).await;
        }
    }

    /// Gives the exit, and the channel to release the process on.
    async fn follow(&mut self) -> (Exit, Option<Channel>) {
        let mut agents = self.sandbox.agent.subscribe();
        loop {
            let first_try = self.launch.as_mut().and_then(|launch| launch.first_try.take());
            let (agent, starting) = first_try.unzip();
            let agent = agent.or_else(|| agents.borrow_and_update().clone());
            let Some(agent) = agent else {
                agents.changed().await.ok();
                continue;
            };
            match self.attach(&agent, starting).await {
                Ok(ending) => return ending,
                Err(error) => {
                    if error.kind() == io::ErrorKind::InvalidData {
                        violation::misspoke(&self.sandbox.journal, "a command");
                    }
                    drop(tokio::time::timeout(Duration::from_secs(1), agents.changed()).await)
                }
            }
        }
    }

    async fn attach(
        &mut self,
        agent: &Client,
        mut starting: Option<Hold>,
    ) -> io::Result<(Exit, Option<Channel>)> {
        let record = self.process.record();
        let mut acknowledged = record.output_bytes;
        let request = match &self.launch {
            Some(Launch { spawn, .. }) => Request::Spawn(spawn.clone().into()),
            None => Request::Attach {
                process: record.agent_id.clone(),
                stdout_offset: acknowledged[0],
                stderr_offset: acknowledged[1],
            },
        };
        let mut channel = agent.open(&request).await?;
        loop {
            match channel.recv().await? {
                Frame::Message(Reply::Started { pid }) => {
                    self.launch = None;
                    drop(starting.take());
                    self.process.change(|record| record.pid = Some(pid));
                }
                Frame::Output { stream, offset, data } => {
                    let stream = stream as usize;
                    let stored = self.append(stream, offset, data).await?;
                    if stored[stream] - acknowledged[stream] >= ACK_BYTES {
                        acknowledged = stored;
                        channel
                            .send(&Control::Ack {
                                stdout_offset: stored[0],
                                stderr_offset: stored[1],
                            })
                            .await?;
                    }
                }
                Frame::Message(Reply::Exited(exit)) => {
                    return Ok((view::exit(exit), Some(channel)));
                }
                Frame::Message(Reply::Failed(failure)) => {
                    let lost = failure.kind == FailureKind::NotFound && self.launch.is_none();
                    let message = if lost {
                        "the daemon stopped before it had started the process".into()
                    } else {
                        failure.message
                    };
                    let ending = Ending::FailedToStart { not_found: false, message };
                    return Ok((view::exit(guest::Exit { ending, duration_ms: 0 }), None));
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    /// Stores the part of `data` that is new, and gives both streams' ends. While it waits, for a
    /// reader or for room on the disk, the agent's buffer fills and the writer waits too.
    async fn append(&self, stream: usize, offset: u64, data: Bytes) -> io::Result<[u64; 2]> {
        let state = &self.process.state;
        let slowest =
            |state: &State| state.readers.values().map(|at| at[stream]).min().unwrap_or(u64::MAX);
        let stored = state.borrow().logs[stream].end();
        let end = offset.checked_add(data.len() as u64).ok_or(io::ErrorKind::InvalidData)?;
        if end > stored && !data.is_empty() {
            let is_crowded = stored > SEGMENT_BYTES
                && self.sandbox.processes.held_bytes() > limits::SANDBOX_OUTPUT_BYTES;
            let kept = if is_crowded { BUFFERED_BYTES } else { KEPT_BYTES };
            while stored.saturating_sub(slowest(&state.borrow())) > kept {
                self.process.read.notified().await;
            }
            let data = data.slice(stored.saturating_sub(offset) as usize..);
            let mut pause = Duration::ZERO;
            let spot = loop {
                let (spot, data) =
                    (state.borrow().logs[stream].place(stored.max(offset)), data.clone());
                match tokio::task::spawn_blocking(move || spot.write(&data).map(|()| spot)).await? {
                    Ok(spot) => break spot,
                    Err(error) => {
                        tracing::warn!(sandbox = %self.sandbox.id, "cannot store output yet: {error}")
                    }
                }
                pause = back_off(pause).min(Duration::from_secs(5));
                sleep(pause).await;
            };
            let mut spent = Vec::new();
            state.send_modify(|state| {
                let slowest = slowest(state);
                spent = state.logs[stream].extend(&spot, data.len() as u64, kept, slowest);
                state.record.output_bytes[stream] = end;
            });
            for file in spent {
                tokio::fs::remove_file(file).await.ok();
            }
        }
        Ok(state.borrow().record.output_bytes)
    }
}
