//! The host's end of the guest protocol, against an agent that is honest up to one layer and then
//! sends the input. The layers below are written out here from docs/guest-protocol.md.

use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Duration;

use blastwall_protocol::guest::{Client, Frame, MAX_DATA, Medium, Reply, Request, VERSION};
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::Target;

const PATIENCE: Duration = Duration::from_secs(60);
/// So that the input fits in one chunk.
const MAX_INPUT: usize = 60_000;

/// Stale bytes, then `|` in place of the nonce, then the rest of the answer.
pub const HANDSHAKE: Target = Target {
    run: |input| run(Layer::Handshake, input),
    seeds: &[b"stale\0\x01|\0\0\0\x01\x01\0\0\0\0\0\0\0\0", b"|\0\0\0\x09\0\0\0\0\0\0\0\0\x07"],
};

pub const RECORDS: Target = Target {
    run: |input| run(Layer::Records, input),
    seeds: &[
        b"\x01\0\0\0\0\0\0\0\0\0\0\xa5\x01\0\x0c\0\0\0\0\0\0\0\0\0\x02\0\x01\0\0\0\0\0\0\0\x07\xa5",
        b"\x01\0\0\0\0\0\0\0\0\0\x30\xa5\0\0\x02",
    ],
};

pub const STREAMS: Target = Target {
    run: |input| run(Layer::Streams, input),
    seeds: &[
        b"\0\0\0\x02\0\0\0\x01\0\0\0\x06\x02\0\0\0\x01a\0\x01\0\x04\0\0\0\x01\0\0\x10\0",
        b"\0\x01\0\x01\0\0\0\x02\0\0\0\0\0\x02\0\x01\0\0\0\0\0\0\0\x07\0\x03\0\0\0\0\0\0\0\0\0\0",
    ],
};

pub const FRAMES: Target = Target {
    run: |input| run(Layer::Frames, input),
    seeds: &[
        b"\x02\0\0\0\x03abc\x03\0\0\0\x09\0\0\0\0\0\0\0\x05x\x04\0\0\0\x08\xff\xff\xff\xff\xff\xff\xff\xff",
        b"\x01\0\0\0\x06\"done\"\x01\0\0\0\x15{\"started\":{\"pid\":7}}\x01\0\0\0\x10{\"processes\":[]}",
    ],
};

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Handshake,
    Records,
    Streams,
    Frames,
}

fn run(layer: Layer, input: &[u8]) {
    let input = &input[..input.len().min(MAX_INPUT)];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let exchange = async {
            tokio::select! {
                () = host(ours, layer, input) => {}
                _ = agent(theirs, layer, input).then(|_| std::future::pending::<()>()) => {}
            }
        };
        tokio::time::timeout(PATIENCE, exchange).await.expect("the host still waits");
    });
}

/// The session must end for a named cause. `ConnectionAborted` would mean that its task panicked.
async fn host(socket: UnixStream, layer: Layer, input: &[u8]) {
    let socket = Mutex::new(Some(socket));
    let dial = move || {
        let socket = socket.lock().unwrap().take().expect("the host dialled again");
        async { Ok(socket) }.boxed()
    };
    let client = match Client::connect(Medium::Serial, dial, PATIENCE).await {
        Ok(client) => client,
        Err(error) => {
            return assert!(layer == Layer::Handshake && error.kind() == ErrorKind::Unsupported);
        }
    };
    if let Ok(mut channel) = client.open(&Request::Sync).await {
        let mut framed = 0;
        let error = loop {
            let data = match channel.recv::<Reply>().await {
                Ok(Frame::Message(_)) => 0,
                Ok(Frame::Data(data)) => data.len(),
                Ok(Frame::Output { offset, data, .. }) => {
                    assert!(offset.checked_add(data.len() as u64).is_some());
                    data.len()
                }
                Err(error) => break error,
            };
            framed += 5 + data;
            assert!(data <= MAX_DATA && framed <= input.len());
        };
        assert!(matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof));
        assert!(error.to_string().len() < 200, "the error quotes the guest");
    }
    let ending = client.closed().await;
    let forgot = layer == Layer::Handshake && ending.kind() == ErrorKind::ConnectionReset;
    assert!(forgot || ending.kind() == ErrorKind::InvalidData, "{ending}");
}

async fn agent(mut socket: UnixStream, layer: Layer, input: &[u8]) -> io::Result<()> {
    let mut buffered = tokio::io::BufReader::new(&mut socket);
    while buffered.read_u8().await? == 0 {}
    let mut hello = [0; 16 + 16 + 1 + 8 + 1];
    buffered.read_exact(&mut hello).await?;
    let nonce = &hello[16..32];
    let bytes = if layer == Layer::Handshake {
        let (stale, rest) = super::split(input, b"|");
        [stale, nonce, rest].concat()
    } else {
        socket.write_all(&[nonce, &VERSION.to_be_bytes(), &[1], &[0; 8]].concat()).await?;
        // The host has opened its first stream once it writes.
        socket.read_u8().await?;
        let chunk = |payload: &[u8]| {
            [&[1][..], &(payload.len() as u16).to_be_bytes(), &[0; 8], payload, &[0xa5]].concat()
        };
        let data_header = [[0, 0, 0, 2], 1_u32.to_be_bytes(), (input.len() as u32).to_be_bytes()];
        match layer {
            Layer::Frames => chunk(&[data_header.as_flattened(), input].concat()),
            Layer::Streams => chunk(input),
            _ => input.to_vec(),
        }
    };
    socket.write_all(&bytes).await?;
    // Lets the host's tasks act on all that before the session ends.
    for _ in 0..16 {
        tokio::task::yield_now().await;
    }
    // Finishes any record as a damaged one.
    socket.write_all(&[0xff; 66_000]).await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
