//! The byte streams that the host reaches the agent through.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Context as _;
use blastwall_protocol::guest::{self, Channel, Medium, SERIAL_PORT_NAME, VSOCK_PORT};
use futures::{StreamExt, stream};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::sync::mpsc;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener, VsockStream};

use crate::boot::wait_for;
use crate::sys;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub fn listen(medium: Medium) -> anyhow::Result<mpsc::Receiver<Channel>> {
    Ok(match medium {
        Medium::Vsock => {
            let address = VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT);
            let listener = VsockListener::bind(address).context("listen on vsock")?;
            let connections = stream::unfold(listener, |listener| async {
                Some((accept_host(&listener).await, listener))
            });
            guest::serve(medium, connections)
        }
        Medium::Serial => {
            let port = wait_for("the agent's serial port", open_serial_port)?;
            let port = SerialPort::new(port).context("watch the serial port")?;
            guest::serve(medium, stream::iter([port]).chain(stream::pending()))
        }
    })
}

/// Any user in the guest can connect over vsock's loopback, and the agent acts as root.
async fn accept_host(listener: &VsockListener) -> VsockStream {
    loop {
        match listener.accept().await {
            Ok((connection, peer)) if peer.cid() == VMADDR_CID_HOST => return connection,
            Ok(_) => tokio::task::yield_now().await,
            Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
        }
    }
}

fn open_serial_port() -> Option<File> {
    let port = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten().find(|port| {
        fs::read_to_string(port.path().join("name"))
            .is_ok_and(|name| name.trim_end() == SERIAL_PORT_NAME)
    })?;
    let device = Path::new("/dev").join(port.file_name());
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(device).ok()
}

/// A virtio port as a stream that never ends.
///
/// While the host is away the port reads as empty and polls as hung up, which tokio takes to be
/// final. So tokio watches an epoll instance that holds the port: that is only ever readable, and
/// signals anew each time the driver wakes the port.
struct SerialPort {
    port: File,
    readable: AsyncFd<OwnedFd>,
    /// Exists only while a write is blocked, or every finished write would wake the agent.
    writable: Option<AsyncFd<OwnedFd>>,
}

impl SerialPort {
    fn new(port: File) -> io::Result<Self> {
        Ok(Self { readable: watch(&port, EventFlags::IN)?, writable: None, port })
    }
}

fn watch(port: &File, events: EventFlags) -> io::Result<AsyncFd<OwnedFd>> {
    let watcher = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&watcher, port, EventData::new_u64(0), events)?;
    sys::register(watcher, Interest::READABLE)
}

impl AsyncRead for SerialPort {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while buffer.remaining() > 0 {
            let mut woken = ready!(self.readable.poll_read_ready(context))?;
            match (&self.port).read(buffer.initialize_unfilled()) {
                Ok(0) => woken.clear_ready(),
                Ok(count) => {
                    buffer.advance(count);
                    break;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => woken.clear_ready(),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SerialPort {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.port.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // The driver's answer when its queue is full after all.
                Ok(0) if !bytes.is_empty() => {}
                written => {
                    self.writable = None;
                    return Poll::Ready(written);
                }
            }
            match &self.writable {
                Some(writable) => ready!(writable.poll_read_ready(context))?.clear_ready(),
                None => self.writable = Some(watch(&self.port, EventFlags::OUT)?),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
