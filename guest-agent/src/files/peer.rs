//! A channel as blocking I/O, for a request's own thread.

use std::io::{self, BufRead, Read, Write};

use blastwall_protocol::guest::{Channel, Control, Frame, Reply};
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

/// Reading gives the host's data, and ends only at `End`: a channel that closes first is an error.
pub struct Peer {
    channel: Channel,
    runtime: Handle,
    unread: Bytes,
    ended: bool,
}

impl Peer {
    pub fn new(channel: Channel, runtime: Handle) -> Self {
        Self { channel, runtime, unread: Bytes::new(), ended: false }
    }

    pub fn send(&mut self, reply: &Reply) -> io::Result<()> {
        self.runtime.block_on(self.channel.send(reply))
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Waits for `event`, unless the host speaks first. Anything but a message counts as `End`.
    pub fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T, Control> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                frame = self.channel.recv() => match frame {
                    Ok(Frame::Message(control)) => Err(control),
                    _ => Err(Control::End),
                },
                value = event => Ok(value),
            }
        })
    }
}

impl BufRead for Peer {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.ended {
            match self.runtime.block_on(self.channel.recv())? {
                Frame::Data(data) => self.unread = data,
                Frame::Message(Control::End) => self.ended = true,
                _ => return Err(super::invalid("the host sent something other than data")),
            }
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl Write for Peer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.channel.send_data(data)).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
