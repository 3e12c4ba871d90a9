//! The last lines that a VMM and its guest's serial console printed.
//!
//! They pass through a FIFO that the VMM holds open for reading too. So a guest cannot fill the
//! host's disk, and a daemon's restart neither blocks the VMM nor breaks its pipe.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::EndReason;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode};
use tokio::io::unix::AsyncFd;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Halt;

const KEPT_BYTES: usize = 8 * 1024;
/// Firecracker stays alive after the guest's kernel has printed one of these and stopped.
const STOPPED: [&str; 3] = ["reboot: Power down", "reboot: System halted", "reboot: Power off"];

pub struct Console {
    shared: Arc<Shared>,
    _reader: AbortOnDropHandle<()>,
}

struct Shared {
    fifo: AsyncFd<OwnedFd>,
    tail: Mutex<Vec<u8>>,
    stopped: CancellationToken,
}

impl Console {
    /// Also gives the descriptor for the VMM to write to.
    pub fn open(path: &Path) -> io::Result<(Self, OwnedFd)> {
        if !path.exists() {
            rustix::fs::mkfifoat(CWD, path, Mode::from_raw_mode(0o600))?;
        }
        let open =
            || File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
        let fifo = crate::sys::watch(open()?, tokio::io::Interest::READABLE)?;
        let shared =
            Arc::new(Shared { fifo, tail: Mutex::default(), stopped: CancellationToken::new() });
        let reading = shared.clone();
        let reader = tokio::spawn(async move {
            while let Ok(mut ready) = reading.fifo.readable().await {
                if reading.drain() {
                    ready.clear_ready();
                }
                // A serial port writes a byte at a time. This bounds the wake-ups that it causes.
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
        Ok((Self { shared, _reader: AbortOnDropHandle::new(reader) }, open()?.into()))
    }

    pub async fn guest_stopped(&self) {
        self.shared.stopped.cancelled().await;
    }

    pub fn explain_halt(&self) -> Halt {
        self.shared.drain();
        explain(&String::from_utf8_lossy(&self.shared.tail.lock()))
    }
}

impl Shared {
    /// Reads at most what the FIFO can hold, and says whether that emptied it.
    fn drain(&self) -> bool {
        let (mut tail, mut buffer) = (self.tail.lock(), [0; KEPT_BYTES]);
        for _ in 0..9 {
            let Ok(count @ 1..) = rustix::io::read(self.fifo.get_ref(), &mut buffer) else {
                return true;
            };
            tail.extend(&buffer[..count]);
            if STOPPED.iter().any(|line| String::from_utf8_lossy(&tail).contains(line)) {
                self.stopped.cancel();
            }
            let excess = tail.len().saturating_sub(KEPT_BYTES);
            tail.drain(..excess);
        }
        false
    }
}

/// A guest can print anything, but by that only chooses among the reasons that blame itself.
pub fn explain(console: &str) -> Halt {
    let printable =
        |line: &str| line.chars().filter(|c| !c.is_control()).take(200).collect::<String>();
    let find =
        |text: &str| console.rfind(text).and_then(|at| console[at..].lines().next()).map(printable);
    // After an oops, the panic's own line does not say where the kernel was.
    let panic = find("Kernel panic").map(|line| match find("RIP: 0010:") {
        Some(place) => printable(&format!("{line} ({place})")),
        None => line,
    });
    let (reason, detail) = if let Some(line) = find("blastwall-agent: fatal:").or(panic) {
        (EndReason::GuestPanic, line)
    } else if let Some(line) = find("reboot: ") {
        (EndReason::GuestShutdown, line)
    } else {
        let last = console.lines().rfind(|line| !line.trim().is_empty()).map(printable);
        let detail = last.map(|line| format!("the VMM exited; its last line was: {line}"));
        (EndReason::VmmCrashed, detail.unwrap_or_else(|| "the VMM exited without a word".into()))
    };
    Halt { reason, detail, violation: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_words_give_the_reason() {
        for (console, reason, detail) in [
            (
                "[1.0] Kernel panic - not syncing: x\r\n[1.1] trace",
                EndReason::GuestPanic,
                "Kernel panic - not syncing: x",
            ),
            (
                "RIP: 0010:f+0x1\r\nRIP: 0033:0x7f\r\nKernel panic - not syncing: x",
                EndReason::GuestPanic,
                "Kernel panic - not syncing: x (RIP: 0010:f+0x1)",
            ),
            ("[9.0] reboot: Power\x1b down\r\n", EndReason::GuestShutdown, "reboot: Power down"),
            ("", EndReason::VmmCrashed, "the VMM exited without a word"),
        ] {
            let halt = explain(console);
            assert_eq!((halt.reason, halt.detail.as_str()), (reason, detail));
        }
    }
}
