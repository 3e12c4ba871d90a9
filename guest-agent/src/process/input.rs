//! A process's standard input: a short queue of writes, each taken whole and at most once.

use std::collections::VecDeque;
use std::io;

use blastwall_protocol::guest::{Channel, Control, Failure, FailureKind, Frame, MAX_STDIN_WRITE};
use rustix::termios::{SpecialCodeIndex, tcgetattr};
use tokio::io::Interest;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::Processes;
use super::stdio::Endpoint;
use crate::failure::{self, from_io};

const QUEUED_WRITES: usize = 4;
const REMEMBERED_TOKENS: usize = 256;

/// The default is input that is closed.
#[derive(Default)]
pub struct Input {
    queue: Option<mpsc::Sender<Write>>,
    writer: Option<AbortHandle>,
    is_terminal: bool,
    tokens: VecDeque<String>,
}

struct Write {
    bytes: Vec<u8>,
    close: bool,
}

impl Input {
    pub fn open(sink: Endpoint, is_terminal: bool) -> Self {
        let (queue, writes) = mpsc::channel(QUEUED_WRITES);
        let writer = tokio::spawn(deliver(sink, is_terminal, writes)).abort_handle();
        Self { queue: Some(queue), writer: Some(writer), is_terminal, tokens: VecDeque::new() }
    }

    /// Drops what is still queued, because the process has exited.
    pub fn abandon(&mut self) {
        self.queue = None;
        if let Some(writer) = self.writer.take() {
            writer.abort();
        }
    }

    fn accept(
        &mut self,
        token: String,
        write: Write,
        room: Option<mpsc::OwnedPermit<Write>>,
    ) -> Result<(), Failure> {
        if self.tokens.contains(&token) {
            return Ok(());
        }
        let Some(room) = room.filter(|_| self.queue.is_some()) else {
            if write.close && write.bytes.is_empty() {
                return Ok(());
            }
            return Err(failure::new(FailureKind::Closed, "the process's input is closed"));
        };
        if write.close && !self.is_terminal {
            self.queue = None;
        }
        room.send(write);
        if self.tokens.len() == REMEMBERED_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens.push_back(token);
        Ok(())
    }
}

/// Queues the channel's data, waiting for room for as long as the host keeps the channel open.
pub async fn feed(
    processes: &Processes,
    channel: &mut Channel,
    id: &str,
    token: String,
    close: bool,
) -> Result<(), Failure> {
    let bytes = receive(channel).await?;
    let process = processes.find(id)?;
    let queue = {
        let input = process.input.lock();
        input.queue.clone().filter(|_| !input.tokens.contains(&token))
    };
    let room = tokio::select! {
        biased;
        room = async { queue?.reserve_owned().await.ok() } => room,
        _ = channel.recv::<Control>() => {
            return Err(failure::new(FailureKind::Other, "the write was called off"));
        }
    };
    process.input.lock().accept(token, Write { bytes, close }, room)
}

async fn receive(channel: &mut Channel) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    loop {
        match channel.recv().await.map_err(|error| from_io("receive input", &error))? {
            Frame::Data(data) if bytes.len() + data.len() <= MAX_STDIN_WRITE => {
                bytes.extend_from_slice(&data);
            }
            Frame::Message(Control::End) => return Ok(bytes),
            _ => {
                let message = format!("a write to stdin is at most {MAX_STDIN_WRITE} bytes");
                return Err(failure::new(FailureKind::InvalidInput, message));
            }
        }
    }
}

/// Returning closes a pipe, and makes further writes fail as closed.
async fn deliver(
    sink: Endpoint,
    is_terminal: bool,
    mut writes: mpsc::Receiver<Write>,
) -> io::Result<()> {
    while let Some(Write { mut bytes, close }) = writes.recv().await {
        if close && is_terminal {
            bytes.push(tcgetattr(&sink)?.special_codes[SpecialCodeIndex::VEOF]);
        }
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let write = |fd: &_| Ok(rustix::io::write(fd, rest)?);
            rest = &rest[sink.async_io(Interest::WRITABLE, write).await?..];
        }
        if close && !is_terminal {
            break;
        }
    }
    Ok(())
}
