//! What a transport carries: chunks both ways, and the handshake's hello and answer.
//!
//! A record ends in a trailer that is not zero, and a zero between records means nothing. So
//! [`Medium::padding`] zeros finish any record that was cut short, and it is then dropped.
//! The layouts of the hello and the answer can never change: they carry the version.

use bytes::{Buf, BufMut};

pub(super) const NO_OP: u8 = 0;
const CHUNK: u8 = 1;
const HELLO: u8 = 2;
const TRAILER: u8 = 0xa5;

pub(super) const CHUNK_HEADER: usize = 1 + 2 + 8;
pub(super) const MAX_PAYLOAD: usize = u16::MAX as usize;
const HELLO_LEN: usize = 1 + 16 + 16 + 1 + 8 + 1;

/// A random session id or nonce.
pub(super) type Token = [u8; 16];

/// What carries the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Firecracker's vsock: a connection per dial.
    Vsock,
    /// QEMU's virtio serial port: one byte stream, whoever is connected.
    Serial,
}

impl Medium {
    /// Small on a serial port, because every handshake there pays for it in padding.
    pub(super) fn max_host_payload(self) -> usize {
        match self {
            Self::Vsock => MAX_PAYLOAD,
            Self::Serial => 8000,
        }
    }

    /// Linux splits a vsock packet of about 32 KiB or more over several buffers, and Firecracker
    /// before 1.14 repeats the first of them when the host's socket fills at a later one.
    pub(super) fn max_guest_write(self) -> usize {
        match self {
            Self::Vsock => 30 * 1024,
            Self::Serial => usize::MAX,
        }
    }

    pub(super) fn padding(self) -> usize {
        match self {
            Self::Vsock => 0,
            Self::Serial => CHUNK_HEADER + self.max_host_payload(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Hello {
    pub session: Token,
    pub nonce: Token,
    /// The host has had an answer for this session before, so the agent must not start it anew.
    pub resume: bool,
    pub received: u64,
}

impl Hello {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(HELLO);
        out.put_slice(&self.session);
        out.put_slice(&self.nonce);
        out.put_u8(self.resume.into());
        out.put_u64(self.received);
        out.put_u8(TRAILER);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Answer {
    pub version: u32,
    /// `None` when the agent cannot carry on with the session.
    pub received: Option<u64>,
}

impl Answer {
    pub const LEN: usize = 16 + 4 + 1 + 8;

    pub fn encode(&self, nonce: &Token) -> Vec<u8> {
        let mut out = nonce.to_vec();
        out.put_u32(self.version);
        out.put_u8(self.received.is_some().into());
        out.put_u64(self.received.unwrap_or(0));
        out
    }

    /// The answer that carries `nonce`, and the offset of its end.
    pub fn find(bytes: &[u8], nonce: &Token) -> Option<(Self, usize)> {
        let start = bytes.windows(Self::LEN).position(|window| window.starts_with(nonce))?;
        let mut fields = &bytes[start + nonce.len()..];
        let (version, accepted, received) = (fields.get_u32(), fields.get_u8(), fields.get_u64());
        Some((Self { version, received: (accepted != 0).then_some(received) }, start + Self::LEN))
    }
}

/// Finishes a chunk that holds [`CHUNK_HEADER`] spare bytes and at most [`MAX_PAYLOAD`] more.
pub(super) fn seal(chunk: &mut Vec<u8>, ack: u64) {
    let length = (chunk.len() - CHUNK_HEADER) as u16;
    let mut header = &mut chunk[..CHUNK_HEADER];
    header.put_u8(CHUNK);
    header.put_u16(length);
    header.put_u64(ack);
    chunk.push(TRAILER);
}

#[derive(Debug, PartialEq)]
pub(super) enum Record<'a> {
    NoOp,
    Chunk { ack: u64, payload: &'a [u8] },
    Hello(Hello),
    Damaged,
}

/// The first record and its length, or `None` while it is incomplete.
pub(super) fn parse(bytes: &[u8], max_payload: usize) -> Option<(Record<'_>, usize)> {
    let (&tag, mut fields) = bytes.split_first()?;
    let (record, length) = match tag {
        NO_OP => {
            let run = bytes.iter().position(|&byte| byte != NO_OP).unwrap_or(bytes.len());
            return Some((Record::NoOp, run));
        }
        CHUNK => {
            let length = usize::from(fields.try_get_u16().ok()?);
            if length > max_payload {
                return Some((Record::Damaged, 1));
            }
            let ack = fields.try_get_u64().ok()?;
            (Record::Chunk { ack, payload: fields.get(..length)? }, CHUNK_HEADER + length + 1)
        }
        HELLO => {
            let hello = Hello {
                session: fields.try_get_u128().ok()?.to_be_bytes(),
                nonce: fields.try_get_u128().ok()?.to_be_bytes(),
                resume: fields.try_get_u8().ok()? != 0,
                received: fields.try_get_u64().ok()?,
            };
            (Record::Hello(hello), HELLO_LEN)
        }
        _ => return Some((Record::Damaged, 1)),
    };
    let whole = *bytes.get(length - 1)? == TRAILER;
    Some((if whole { record } else { Record::Damaged }, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_drops_a_record_cut_anywhere_and_leads_to_the_hello() {
        let limit = Medium::Serial.max_host_payload();
        let hello = Hello { session: [1; 16], nonce: [2; 16], resume: true, received: 9 };
        let mut chunk = vec![TRAILER; CHUNK_HEADER + limit];
        seal(&mut chunk, u64::MAX);
        let mut old_hello = Vec::new();
        Hello { nonce: [TRAILER; 16], ..hello }.encode(&mut old_hello);
        for record in [chunk, old_hello] {
            for cut in (1..HELLO_LEN).chain([record.len() - 1]) {
                let mut bytes = record[..cut].to_vec();
                bytes.resize(cut + Medium::Serial.padding(), NO_OP);
                hello.encode(&mut bytes);
                let (mut rest, mut seen) = (&bytes[..], Vec::new());
                while let Some((record, length)) = parse(rest, limit) {
                    seen.push(record);
                    rest = &rest[length..];
                }
                seen.retain(|record| *record != Record::NoOp);
                assert_eq!(seen, [Record::Damaged, Record::Hello(hello)], "cut at {cut}");
            }
        }
    }
}
