//! Where the messages end in a stream whose two sides take turns.

pub struct Framing {
    protocol: Protocol,
    /// The part of a message's header that has come.
    header: Vec<u8>,
    /// How much of its payload has not.
    missing: u64,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    /// A flag, and a length of four bytes.
    Grpc,
    /// Frames as in RFC 6455, section 5.2.
    WebSocket,
}

impl Framing {
    pub fn new(protocol: Protocol) -> Framing {
        Framing { protocol, header: Vec::new(), missing: 0 }
    }

    /// The offsets in `chunk` at which a message ends.
    pub fn ends(&mut self, mut chunk: &[u8]) -> Vec<usize> {
        let (size, mut ends) = (chunk.len(), Vec::new());
        while let [first, rest @ ..] = chunk {
            if self.missing > 0 {
                let taken = usize::try_from(self.missing).unwrap_or(usize::MAX).min(chunk.len());
                self.missing -= taken as u64;
                chunk = &chunk[taken..];
            } else {
                self.header.push(*first);
                chunk = rest;
                if let Some(length) = self.payload_length() {
                    self.missing = length;
                    self.header.clear();
                }
            }
            if self.missing == 0 && self.header.is_empty() {
                ends.push(size - chunk.len());
            }
        }
        ends
    }

    /// `None` until the header is complete.
    fn payload_length(&self) -> Option<u64> {
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        match self.protocol {
            Protocol::Grpc => self.header.get(1..5).map(number),
            // A server's frames have no masking key.
            Protocol::WebSocket => match self.header.get(1)? & 0x7f {
                126 => self.header.get(2..4).map(number),
                127 => self.header.get(2..10).map(number),
                short => Some(short.into()),
            },
        }
    }
}
