//! The list of ref updates that opens the body of a `git-receive-pack` request.
//!
//! The grammar is that of gitprotocol-pack(5). Git's own server accepts more, such as several lines
//! in one packet of a certificate, but other servers read those forms differently, so they are
//! refused. The answer does not depend on where the chunks were cut.

use std::collections::BTreeSet;
use std::mem;

use blastwall_protocol::rest::Act;
use hyper::HeaderMap;

use super::inflate::Inflater;
use super::{Unjudgeable, request_inflater};

/// The list must end within this many bytes, both as sent and when decompressed.
pub const MAX_LIST_BYTES: usize = 1024 * 1024;
pub const MAX_UPDATES: usize = 4096;
const MAX_REF_BYTES: usize = 1024;
const MAX_PACKET_BYTES: usize = 65520;

pub struct Push {
    inflater: Option<Inflater>,
    received: usize,
    list: List,
}

impl Push {
    pub fn new(headers: &HeaderMap) -> Result<Push, Unjudgeable> {
        Ok(Push { inflater: request_inflater(headers)?, received: 0, list: List::default() })
    }

    /// How much it has read, after decompression.
    pub fn unpacked_bytes(&self) -> usize {
        self.list.length
    }

    /// `Some` once the list has ended, after which the rest of the body is not for this function.
    /// A body that ends before that cannot be judged.
    ///
    /// The list is empty in the request with which git tries its credentials before a large push.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<Option<Vec<Act>>, Unjudgeable> {
        let mut input = &chunk[..chunk.len().min(MAX_LIST_BYTES - self.received)];
        self.received += input.len();
        while !input.is_empty() {
            let ended = match &mut self.inflater {
                None => self.list.read(mem::take(&mut input))?,
                Some(inflater) => {
                    self.list.read(&inflater.piece(&mut input).map_err(|error| {
                        Unjudgeable::new(format_args!("the push is not valid gzip: {error}"))
                    })?)?
                }
            };
            if ended {
                return Ok(Some(mem::take(&mut self.list.updates).into_iter().collect()));
            }
        }
        if self.received == MAX_LIST_BYTES { Err(too_long()) } else { Ok(None) }
    }
}

fn too_long() -> Unjudgeable {
    Unjudgeable::new("the push's list of refs is longer than 1 MiB")
}

#[derive(Default)]
struct List {
    /// Less than one packet.
    unread: Vec<u8>,
    length: usize,
    place: Place,
    updates: BTreeSet<Act>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Start,
    Commands,
    CertificateStart,
    CertificateHeader,
    CertificateCommands,
    Signature,
    AfterCertificate,
}

impl List {
    /// Returns whether the list has ended.
    fn read(&mut self, bytes: &[u8]) -> Result<bool, Unjudgeable> {
        let bytes = &bytes[..bytes.len().min(MAX_LIST_BYTES - self.length)];
        self.length += bytes.len();
        let mut unread = mem::take(&mut self.unread);
        unread.extend_from_slice(bytes);
        let mut rest = &unread[..];
        while let Some(digits) = rest.first_chunk::<4>() {
            let mut length = [0; 2];
            let length = hex::decode_to_slice(digits, &mut length)
                .map(|()| usize::from(u16::from_be_bytes(length)));
            match length {
                Ok(0) => return self.end().map(|()| true),
                Ok(length @ 5..=MAX_PACKET_BYTES) => {
                    let Some((packet, after)) = rest.split_at_checked(length) else { break };
                    self.place = self.packet(&packet[4..])?;
                    rest = after;
                }
                _ => return Err(Unjudgeable::new("the push has a packet with an invalid length")),
            }
        }
        unread.drain(..unread.len() - rest.len());
        self.unread = unread;
        if self.length == MAX_LIST_BYTES { Err(too_long()) } else { Ok(false) }
    }

    fn end(&self) -> Result<(), Unjudgeable> {
        match self.place {
            Place::Start | Place::Commands | Place::AfterCertificate => Ok(()),
            _ => Err(Unjudgeable::new("the push's certificate has no end")),
        }
    }

    fn packet(&mut self, packet: &[u8]) -> Result<Place, Unjudgeable> {
        use Place::*;
        let unexpected = || {
            let shown = String::from_utf8_lossy(packet);
            Unjudgeable::new(format_args!("the push has an unexpected line: {shown:?}"))
        };
        let whole = packet.strip_suffix(b"\n").unwrap_or(packet);
        let nul = whole.iter().position(|byte| *byte == 0);
        let line = &whole[..nul.unwrap_or(whole.len())];
        // A server joins a certificate's packets, and then splits them into lines again.
        let unterminated = !matches!(self.place, Start | Commands) && whole.len() == packet.len();
        if whole.contains(&b'\n') || unterminated || (nul.is_some() && self.place != Start) {
            return Err(unexpected());
        }
        if let Some((reference, delete)) = command(line) {
            let next = match self.place {
                Start | Commands => Commands,
                CertificateCommands => CertificateCommands,
                _ => return Err(unexpected()),
            };
            self.update(reference, delete)?;
            return Ok(next);
        }
        let is_shallow = nul.is_none() && line.strip_prefix(b"shallow ").is_some_and(is_object_id);
        match (self.place, line) {
            (Start, _) if is_shallow => Ok(Start),
            (Start, b"push-cert") => Ok(CertificateStart),
            (CertificateStart, b"certificate version 0.1") => Ok(CertificateHeader),
            (CertificateHeader, b"") => Ok(CertificateCommands),
            (CertificateHeader, _) if is_certificate_field(line) => Ok(CertificateHeader),
            (CertificateCommands, _) if line.starts_with(b"-----BEGIN ") => Ok(Signature),
            (Signature, b"push-cert-end") => Ok(AfterCertificate),
            (Signature, _) => Ok(Signature),
            _ => Err(unexpected()),
        }
    }

    fn update(&mut self, reference: &[u8], delete: bool) -> Result<(), Unjudgeable> {
        let Some(reference) = str::from_utf8(reference).ok().filter(|name| is_ref(name)) else {
            let shown = String::from_utf8_lossy(reference);
            return Err(Unjudgeable::new(format_args!("the push names an invalid ref: {shown:?}")));
        };
        self.updates.insert(Act::GitPush { reference: reference.to_owned(), delete });
        if self.updates.len() > MAX_UPDATES {
            return Err(Unjudgeable::new(format_args!(
                "the push changes more than {MAX_UPDATES} refs"
            )));
        }
        Ok(())
    }
}

/// The ref of `OLD NEW REF`, and whether it is deleted.
fn command(line: &[u8]) -> Option<(&[u8], bool)> {
    let mut parts = line.splitn(3, |byte| *byte == b' ');
    let (old, new, reference) = (parts.next()?, parts.next()?, parts.next()?);
    (is_object_id(old) && is_object_id(new) && old.len() == new.len())
        .then(|| (reference, new.iter().all(|digit| *digit == b'0')))
}

/// SHA-1 or SHA-256.
fn is_object_id(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit)
}

fn is_certificate_field(line: &[u8]) -> bool {
    ["pusher ", "pushee ", "nonce ", "push-option "]
        .iter()
        .any(|name| line.starts_with(name.as_bytes()))
}

/// The rules of git-check-ref-format(1), and no white space of any script, which a server may trim.
fn is_ref(name: &str) -> bool {
    let is_odd = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
    let is_part =
        |part: &str| !(part.is_empty() || part.starts_with('.') || part.ends_with(".lock"));
    name.len() <= MAX_REF_BYTES
        && name.starts_with("refs/")
        && name.split('/').all(is_part)
        && !(name.contains(is_odd) || name.contains("..") || name.contains("@{"))
        && !name.ends_with('.')
}
