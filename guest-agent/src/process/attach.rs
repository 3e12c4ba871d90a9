//! Streams a process's output and exit over one channel, and takes the host's acknowledgements.

use std::io;
use std::time::Duration;

use blastwall_protocol::guest::{Channel, Control, Frame, Receiver, Reply, Sender, Stream};

use super::{Process, Processes, Progress};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
const FRAME_BYTES: usize = 32 * 1024;

/// Returns when the host releases the process, closes the channel or attaches anew.
pub async fn attach(
    processes: &Processes,
    mut channel: Channel,
    id: &str,
    mut offsets: [u64; 2],
    linger: Duration,
) {
    let process = match processes.find(id) {
        Ok(process) => process,
        Err(failure) => {
            let _ = channel.send(&Reply::Failed(failure)).await;
            return;
        }
    };
    let mut attachment = 0;
    process.progress.send_modify(|progress| {
        progress.attachment += 1;
        attachment = progress.attachment;
        offsets = acknowledge(progress, offsets);
    });
    let (mut sender, receiver) = channel.split();
    let mut progress = process.progress.subscribe();
    tokio::select! {
        biased;
        // However sending ends, a release may still be on its way.
        () = async {
            if !linger.is_zero() {
                let _ = tokio::time::timeout(linger, first_news(&process)).await;
            }
            let _ = send(&process, &mut sender, offsets).await;
            std::future::pending().await
        } => {}
        released = take_controls(&process, receiver) => {
            if released {
                processes.release(id);
            }
        }
        _ = progress.wait_for(|progress| progress.attachment != attachment) => {}
    }
}

async fn first_news(process: &Process) {
    let has_news = |it: &Progress| it.exit.is_some() || it.output.iter().any(|it| it.end() > 0);
    let _ = process.progress.subscribe().wait_for(has_news).await;
}

async fn send(process: &Process, sender: &mut Sender, mut offsets: [u64; 2]) -> io::Result<()> {
    if let Some(pid) = process.pid() {
        sender.send(&Reply::Started { pid }).await?;
    }
    let mut progress = process.progress.subscribe();
    loop {
        let (pieces, exit) = {
            let progress = progress.borrow_and_update();
            let read = |index: usize| progress.output[index].read(offsets[index], FRAME_BYTES);
            ([read(0), read(1)], progress.exit.clone())
        };
        if pieces.iter().all(|(_, bytes)| bytes.is_empty()) {
            match exit {
                Some(exit) => return sender.send(&Reply::Exited(exit)).await,
                None => progress.changed().await.map_err(io::Error::other)?,
            }
        }
        for (index, (offset, bytes)) in pieces.into_iter().enumerate() {
            if !bytes.is_empty() {
                sender.send_output(STREAMS[index], offset, &bytes).await?;
                offsets[index] = offset + bytes.len() as u64;
            }
        }
    }
}

/// Returns whether the host released the process. One that still runs cannot be released.
async fn take_controls(process: &Process, mut receiver: Receiver) -> bool {
    loop {
        match receiver.recv().await {
            Ok(Frame::Message(Control::Ack { stdout_offset, stderr_offset })) => {
                process.progress.send_modify(|progress| {
                    acknowledge(progress, [stdout_offset, stderr_offset]);
                });
            }
            Ok(Frame::Message(Control::Release)) => {
                return process.progress.borrow().exit.is_some();
            }
            Ok(_) => {}
            Err(_) => return false,
        }
    }
}

fn acknowledge(progress: &mut Progress, offsets: [u64; 2]) -> [u64; 2] {
    std::array::from_fn(|index| progress.output[index].acknowledge(offsets[index]))
}
