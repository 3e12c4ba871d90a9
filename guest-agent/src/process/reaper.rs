//! The only caller of `wait`: it collects every child and orphan, and passes on the exits that
//! someone asked for.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::sys;

#[derive(Default)]
pub struct Reaper {
    awaited: Mutex<BTreeMap<i32, oneshot::Sender<WaitStatus>>>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let signals = sys::register(sys::child_signals()?, Interest::READABLE)?;
        let reaper = Arc::<Self>::default();
        tokio::spawn(reaper.clone().run(signals));
        Ok(reaper)
    }

    /// Call it with no `await` since the child's start. The runtime has one thread, so the child
    /// cannot have been collected yet.
    pub fn exit_of(&self, pid: Pid) -> oneshot::Receiver<WaitStatus> {
        let (sender, receiver) = oneshot::channel();
        self.awaited.lock().insert(pid.as_raw_pid(), sender);
        receiver
    }

    async fn run(self: Arc<Self>, signals: AsyncFd<OwnedFd>) {
        while let Ok(mut woken) = signals.readable().await {
            woken.clear_ready();
            // Pending `SIGCHLD`s merge into one. Taking it first lets a later exit raise another.
            let _ = rustix::io::read(&signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if let Some(waiter) = self.awaited.lock().remove(&pid.as_raw_pid()) {
                    let _ = waiter.send(status);
                }
                tokio::task::coop::consume_budget().await;
            }
        }
    }
}
