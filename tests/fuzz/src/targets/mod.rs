//! Every target. None opens a socket to anything but itself.

mod archive;
mod bodies;
mod head;
mod link;
mod secrets;
mod words;

use std::io::Write;

use anyhow::Context;
use flate2::write::GzEncoder;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

pub struct Target {
    pub run: fn(&[u8]),
    pub seeds: &'static [&'static [u8]],
}

macro_rules! targets {
    ($($name:ident => $target:expr,)*) => {
        const ALL: &[(&str, Target)] = &[$((stringify!($name), $target)),*];
        $(
            #[test]
            fn $name() {
                crate::mutate::exercise(&$target);
            }
        )*
    };
}

targets! {
    command => words::COMMAND,
    console => words::CONSOLE,
    dns => words::DNS,
    git_push => bodies::GIT_PUSH,
    graphql_document => bodies::GRAPHQL_DOCUMENT,
    graphql_request => bodies::GRAPHQL_REQUEST,
    guest_frames => link::FRAMES,
    guest_handshake => link::HANDSHAKE,
    guest_records => link::RECORDS,
    guest_streams => link::STREAMS,
    name => words::NAME,
    opening => words::OPENING,
    path => words::PATH,
    request_head => head::HEAD,
    secret_answer => secrets::ANSWER,
    secret_request => secrets::REQUEST,
    unpack => archive::UNPACK,
}

pub fn named(name: &str) -> anyhow::Result<&'static Target> {
    ALL.iter().find(|(own, _)| *own == name).map(|(_, target)| target).with_context(|| {
        let names: Vec<_> = ALL.iter().map(|(name, _)| *name).collect();
        format!("there is no target {name:?}; there are {}", names.join(", "))
    })
}

/// The part before the first `separator`, and the part after it.
fn split<'a>(input: &'a [u8], separator: &[u8]) -> (&'a [u8], &'a [u8]) {
    match input.windows(separator.len()).position(|window| window == separator) {
        Some(at) => (&input[..at], &input[at + separator.len()..]),
        None => (input, &[]),
    }
}

/// From `name:value` lines, without those that no HTTP parser would pass on.
fn headers(lines: &[u8]) -> HeaderMap {
    let header = |line| {
        let (name, value) = split(line, b":");
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value).ok()?))
    };
    lines.split(|byte| *byte == b'\n').filter_map(header).take(100).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn contains(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    bytes.windows(part.as_ref().len()).any(|window| window == part.as_ref())
}
