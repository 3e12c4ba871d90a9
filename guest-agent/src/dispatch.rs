//! Answers one channel: reads its request and hands it to the module that serves it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::{Channel, Failure, FailureKind, Frame, Identity, Reply, Request};

use crate::confine::Confiner;
use crate::disk::Disk;
use crate::failure::{self, from_io};
use crate::files::Changes;
use crate::identity::{self, Renewable};
use crate::process::{self, Processes};
use crate::{dial, files, severed, trust, usage};

pub struct Guest {
    pub disk: Disk,
    pub changes: Arc<Changes>,
    pub renewable: Renewable,
    pub confiner: Arc<Confiner>,
    pub processes: Processes,
}

pub async fn serve(guest: Arc<Guest>, mut channel: Channel) {
    let reply = match channel.recv::<Request>().await {
        Ok(Frame::Message(request)) => return answer(guest, channel, request).await,
        Ok(_) => failure::new(FailureKind::InvalidInput, "a channel must start with a request"),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            let message = format!("this sandbox's agent does not know the request: {error}");
            failure::new(FailureKind::Unsupported, message)
        }
        Err(_) => return,
    };
    finish(channel, Err(reply)).await;
}

async fn answer(guest: Arc<Guest>, mut channel: Channel, request: Request) {
    let processes = &guest.processes;
    let done = |()| Reply::Done;
    let reply = match request {
        Request::Trust { certificates_pem } => {
            let guest = guest.clone();
            let install = move || {
                trust::install(Path::new("/"), &certificates_pem)?;
                guest.changes.mark_own()
            };
            on_thread("add certificates to the trust store", install).await
        }
        Request::Prepare { unix_nanos, entropy, identity } => {
            prepare(&guest.renewable, unix_nanos, &entropy, identity).map(done)
        }
        Request::SetClock { unix_nanos } => set_clock(unix_nanos).map(done),
        Request::GrowDisk { bytes } => {
            let guest = guest.clone();
            on_thread("grow the disk", move || guest.disk.grow(bytes)).await
        }
        Request::Sync => {
            let sync = || {
                rustix::fs::sync();
                Ok(())
            };
            on_thread("sync the disk", sync).await
        }
        Request::Usage => usage::measure(&guest.disk)
            .map(Reply::Usage)
            .map_err(|error| from_io("measure usage", &error)),
        Request::Spawn(spawn) => {
            match processes.spawn(&spawn, guest.confiner.rules(&spawn.rules)) {
                Ok(()) => {
                    let linger = Duration::from_millis(spawn.linger_ms);
                    return process::attach(processes, channel, &spawn.id, [0, 0], linger).await;
                }
                Err(failure) => Err(failure),
            }
        }
        Request::Attach { process, stdout_offset, stderr_offset } => {
            let offsets = [stdout_offset, stderr_offset];
            return process::attach(processes, channel, &process, offsets, Duration::ZERO).await;
        }
        Request::ListProcesses => Ok(Reply::Processes(processes.list())),
        Request::Stdin { process, token, close } => {
            process::feed(processes, &mut channel, &process, token, close).await.map(done)
        }
        Request::Signal { process, signal } => {
            processes.find(&process).and_then(|process| process.signal(signal)).map(done)
        }
        Request::Resize { process, size } => {
            processes.find(&process).and_then(|process| process.resize(size)).map(done)
        }
        Request::Disown { process: id } => match processes.find(&id) {
            Ok(process) => {
                finish(channel, Ok(Reply::Done)).await;
                return processes.disown(&id, &process).await;
            }
            // It has exited and been released, perhaps by this same request's first try.
            Err(_) => Ok(Reply::Done),
        },
        Request::Export => return files::export(channel, guest.changes.clone()).await,
        Request::File { user, cwd, path, op, rules, unhindered } => {
            let rights = files::Rights { user, unhindered, rules: guest.confiner.rules(&rules) };
            return files::serve(channel, rights, cwd, path, op).await;
        }
        Request::Dial { port } => return dial::serve(channel, port).await,
    };
    finish(channel, reply).await;
}

async fn finish(mut channel: Channel, reply: Result<Reply, Failure>) {
    // A host that has gone repeats its request.
    let _ = channel.send(&reply.unwrap_or_else(Reply::Failed)).await;
}

fn prepare(
    renewable: &Renewable,
    unix_nanos: u64,
    entropy: &[u8; 32],
    identity: Option<Identity>,
) -> Result<(), Failure> {
    set_clock(unix_nanos)?;
    renewable.reseed(entropy).map_err(|error| from_io("reseed the kernel", &error))?;
    identity
        .map_or(Ok(()), |identity| renewable.assume(&identity))
        .map_err(|error| from_io("take the new identity", &error))?;
    // Last, so that a process that reconnects has the new clock and entropy. A guest that has
    // broken its own /proc is still worth resuming.
    if let Err(error) = severed::abort_connections() {
        crate::log(format_args!("cannot abort severed connections: {error}"));
    }
    Ok(())
}

fn set_clock(unix_nanos: u64) -> Result<(), Failure> {
    identity::set_clock(unix_nanos).map_err(|error| from_io("set the clock", &error))
}

/// For work that waits for the disk, during which the agent must go on answering.
async fn on_thread(
    doing: &str,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<Reply, Failure> {
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    result.map(|()| Reply::Done).map_err(|error| from_io(doing, &error))
}
