//! Both sides together, through a stand-in for the VMM that loses bytes as the real ones do.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy, duplex, split};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::record::{self, Answer, CHUNK_HEADER, Hello, MAX_PAYLOAD, Record};
use super::*;

const PATIENCE: Duration = Duration::from_secs(60);
const MEDIA: [Medium; 2] = [Medium::Vsock, Medium::Serial];

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await.unwrap() });
}

/// Gives a way to dial, and the VMM's ends of the connections.
fn socket() -> (mpsc::UnboundedSender<UnixStream>, mpsc::UnboundedReceiver<UnixStream>) {
    mpsc::unbounded_channel()
}

async fn connect(
    medium: Medium,
    vmm: &mpsc::UnboundedSender<UnixStream>,
) -> std::io::Result<Client> {
    let vmm = vmm.clone();
    let dial = move || {
        let (ours, theirs) = UnixStream::pair().unwrap();
        vmm.send(theirs).unwrap();
        async { Ok(ours) }.boxed()
    };
    Client::connect(medium, dial, PATIENCE).await
}

async fn accept_vsock(host: &mut UnixStream) -> std::io::Result<()> {
    let mut line = [0; 11];
    host.read_exact(&mut line).await?;
    assert_eq!(&line, b"CONNECT 52\n");
    host.write_all(b"OK 1073741824\n").await
}

/// Passes on at most this many bytes towards the guest and towards the host.
async fn relay(host: &mut UnixStream, guest: &mut DuplexStream, (down, up): (u64, u64)) {
    let ((from_host, mut to_host), (from_guest, mut to_guest)) = (split(host), split(guest));
    let (mut from_host, mut from_guest) = (from_host.take(down), from_guest.take(up));
    tokio::select! {
        _ = copy(&mut from_host, &mut to_guest) => {}
        _ = copy(&mut from_guest, &mut to_host) => {}
    }
}

/// A VMM that cuts its first connections short.
fn machine(
    medium: Medium,
    cuts: Vec<(u64, u64)>,
) -> (mpsc::UnboundedSender<UnixStream>, mpsc::Receiver<Channel>) {
    let (vmm, mut dials) = socket();
    let (transports, accepted) = futures::channel::mpsc::unbounded();
    let cuts = Arc::new(Mutex::new(VecDeque::from(cuts)));
    let next_cut = move || cuts.lock().pop_front().unwrap_or((u64::MAX, u64::MAX));
    let plug = move || {
        let (ours, theirs) = duplex(20_000);
        transports.unbounded_send(theirs).unwrap();
        ours
    };
    tokio::spawn(async move {
        let mut port = (medium == Medium::Serial).then(&plug);
        while let Some(mut host) = dials.recv().await {
            let cut = next_cut();
            if let Some(port) = &mut port {
                relay(&mut host, port, cut).await;
            } else if accept_vsock(&mut host).await.is_ok() {
                let mut guest = plug();
                tokio::spawn(async move { relay(&mut host, &mut guest, cut).await });
            }
        }
    });
    (vmm, serve(medium, accepted))
}

/// Answers `Sync`, echoes on `Dial`, and holds any other channel open unread.
fn agent(mut channels: mpsc::Receiver<Channel>) {
    tokio::spawn(async move {
        while let Some(mut channel) = channels.recv().await {
            tokio::spawn(async move {
                match channel.recv().await? {
                    Frame::Message(Request::Sync | Request::Trust { .. }) => {}
                    Frame::Message(Request::Dial { .. }) => {
                        while let Frame::Data(data) = channel.recv::<Control>().await? {
                            channel.send_data(&data).await?;
                        }
                    }
                    _ => std::future::pending().await,
                }
                channel.send(&Reply::Done).await
            });
        }
    });
}

async fn connected(medium: Medium, cuts: Vec<(u64, u64)>) -> Client {
    let (vmm, channels) = machine(medium, cuts);
    agent(channels);
    connect(medium, &vmm).await.unwrap()
}

async fn echo(client: &Client, length: u32, redial: bool) {
    let sent: Vec<u8> = (0..length / 4).flat_map(u32::to_le_bytes).collect();
    let (mut sender, mut receiver) = client.open(&Request::Dial { port: 7 }).await.unwrap().split();
    let send = async {
        sender.send_data(&sent).await.unwrap();
        sender.send(&Control::End).await.unwrap();
    };
    let mut echoed = Vec::new();
    let receive = async {
        while let Frame::Data(data) = receiver.recv::<Reply>().await.unwrap() {
            echoed.extend_from_slice(&data);
            if redial {
                client.redial();
            }
        }
    };
    tokio::join!(send, receive);
    assert!(echoed == sent, "the echo differs");
    assert_eq!(receiver.recv::<Reply>().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

/// Shakes hands as `version`, then sends `bytes`.
async fn impostor(version: u32, bytes: Vec<u8>) -> std::io::Result<Client> {
    let (vmm, mut dials) = socket();
    tokio::spawn(async move {
        let mut host = dials.recv().await.unwrap();
        accept_vsock(&mut host).await.unwrap();
        let mut hello = [0; 43];
        host.read_exact(&mut hello).await.unwrap();
        let Some((Record::Hello(hello), _)) = record::parse(&hello, 0) else { panic!("no hello") };
        let answer = Answer { version, received: Some(0) }.encode(&hello.nonce);
        let _ = host.write_all(&[answer, bytes].concat()).await;
        std::future::pending::<()>().await;
    });
    connect(Medium::Vsock, &vmm).await
}

fn chunk(ack: u64, payload: &[u8]) -> Vec<u8> {
    let mut chunk = [&[0; CHUNK_HEADER], payload].concat();
    record::seal(&mut chunk, ack);
    chunk
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn bytes_are_exact_across_cuts(
        serial: bool,
        cuts in vec((prop_oneof![0..100u64, 8000..8100u64, 0..200_000u64], 0..200_000u64), 1..8),
    ) {
        run(async {
            let client = connected(MEDIA[usize::from(serial)], cuts).await;
            tokio::join!(echo(&client, 700_000, false), echo(&client, 90_000, false));
        });
    }

    #[test]
    fn garbage_ends_the_session(garbage in vec(any::<u8>(), 0..200), framed: bool) {
        run(async {
            // The tail is no valid record or yamux header, whatever came before it.
            let tail = vec![0xff; 2 * MAX_PAYLOAD];
            let bytes = if framed {
                [chunk(0, &[0xff]), chunk(0, &garbage), chunk(0, &tail[..12])].concat()
            } else {
                [garbage, tail].concat()
            };
            let client = impostor(VERSION, bytes).await.unwrap();
            assert_eq!(client.closed().await.kind(), ErrorKind::InvalidData);
        });
    }
}

#[test]
fn bytes_are_exact_across_redials() {
    for medium in MEDIA {
        run(async { echo(&connected(medium, vec![]).await, 2_000_000, true).await });
    }
}

#[test]
fn a_guest_that_lies_or_floods_is_cut_off() {
    let opens = (1..40).map(|id| chunk(0, &[0, 0, 0, 1, 0, 0, 0, id * 2, 0, 0, 0, 0]));
    let pings = chunk(0, &[0, 2, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0].repeat(5000)).repeat(60);
    for bytes in [chunk(1 << 40, b""), opens.flatten().collect(), pings] {
        run(async {
            let client = impostor(VERSION, bytes).await.unwrap();
            assert_eq!(client.closed().await.kind(), ErrorKind::InvalidData);
        });
    }
}

#[test]
fn a_newer_agent_is_refused() {
    run(async {
        assert_eq!(impostor(VERSION + 1, vec![]).await.unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn a_new_session_displaces_the_old_despite_its_stale_bytes() {
    for medium in MEDIA {
        run(async {
            let (vmm, mut channels) = machine(medium, vec![]);
            let old = connect(medium, &vmm).await.unwrap();
            let mut ours = old.open(&Request::Usage).await.unwrap();
            let mut theirs = channels.recv().await.unwrap();
            theirs.send_data(&[1; 200_000]).await.unwrap();
            ours.send_data(&[2; 200_000]).await.unwrap();
            theirs.recv::<Request>().await.unwrap();
            theirs.recv::<Request>().await.unwrap();
            old.close();
            assert_eq!(old.closed().await.kind(), ErrorKind::ConnectionAborted);
            assert_eq!(ours.send_data(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);

            agent(channels);
            echo(&connect(medium, &vmm).await.unwrap(), 100_000, false).await;
            while theirs.recv::<Request>().await.is_ok() {}
            assert_eq!(theirs.send_data(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        });
    }
}

#[test]
fn a_displaced_client_learns_it_and_does_not_fight_back() {
    run(async {
        let (vmm, channels) = machine(Medium::Vsock, vec![]);
        agent(channels);
        let old = connect(Medium::Vsock, &vmm).await.unwrap();
        let new = connect(Medium::Vsock, &vmm).await.unwrap();
        assert_eq!(old.closed().await.kind(), ErrorKind::ConnectionReset);
        assert_eq!(new.call(&Request::Sync).await.unwrap(), Reply::Done);
    });
}

#[test]
fn a_stale_hello_does_not_displace_a_newer_one() {
    run(async {
        let ((mut stale, first), (mut fresh, second)) = (duplex(999), duplex(999));
        for (host, id) in [(&mut stale, 1), (&mut fresh, 2)] {
            let mut bytes = Vec::new();
            Hello { session: [id; 16], nonce: [id; 16], resume: false, received: 0 }
                .encode(&mut bytes);
            host.write_all(&bytes).await.unwrap();
        }
        let _channels = serve(Medium::Vsock, futures::stream::iter([first, second]));
        let mut answer = [0; Answer::LEN];
        fresh.read_exact(&mut answer).await.unwrap();
        assert_eq!(Answer::find(&answer, &[2; 16]).unwrap().0.received, Some(0));
        assert_eq!(stale.read(&mut answer).await.unwrap(), 0);
    });
}

#[test]
fn a_connection_lost_in_silence_is_probed_and_redialled() {
    run(async {
        let (real, channels) = machine(Medium::Vsock, vec![]);
        agent(channels);
        let (vmm, mut dials) = socket();
        let lose_the_first = async {
            let mut host = dials.recv().await.unwrap();
            accept_vsock(&mut host).await.unwrap();
            let mut hello_and_probe = [1; 44];
            host.read_exact(&mut hello_and_probe).await.unwrap();
            assert_eq!(hello_and_probe[43], record::NO_OP);
            drop(host);
            real.send(dials.recv().await.unwrap()).unwrap();
        };
        let (client, ()) = tokio::join!(connect(Medium::Vsock, &vmm), lose_the_first);
        assert_eq!(client.unwrap().call(&Request::Sync).await.unwrap(), Reply::Done);
    });
}

#[test]
fn a_stalled_channel_does_not_block_others() {
    run(async {
        let client = connected(Medium::Vsock, vec![]).await;
        let mut stalled = client.open(&Request::Usage).await.unwrap();
        let flood = vec![0; 8 << 20];
        tokio::select! {
            _ = stalled.send_data(&flood) => panic!("nothing held the sender back"),
            () = echo(&client, 10 << 20, false) => {}
        }
    });
}

#[test]
fn limits_on_channels_and_messages_leave_the_session_alive() {
    run(async {
        let client = connected(Medium::Vsock, vec![]).await;
        let mut open = Vec::new();
        for _ in 0..1024 {
            open.push(client.open(&Request::Usage).await.unwrap());
        }
        assert_eq!(client.call(&Request::Sync).await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
        open.pop();
        let trust = |length| Request::Trust { certificates_pem: "x".repeat(length) };
        assert_eq!(client.call(&trust(4 << 20)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(client.call(&trust(1 << 20)).await.unwrap(), Reply::Done);
    });
}

#[tokio::test(start_paused = true)]
async fn running_out_of_patience_names_the_last_error() {
    let dial = || async { Err(std::io::Error::other("no socket yet")) }.boxed();
    let error = Client::connect(Medium::Vsock, dial, Duration::from_secs(1)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("no socket yet"), "{error}");
}

#[test]
fn a_request_is_answered_while_uploads_keep_the_link_full() {
    run(async {
        let client = connected(Medium::Serial, vec![]).await;
        let (echoed, mut progress) = tokio::sync::watch::channel(0);
        for _ in 0..8 {
            let (mut sender, mut receiver) =
                client.open(&Request::Dial { port: 7 }).await.unwrap().split();
            let echoed = echoed.clone();
            tokio::spawn(async move { while sender.send_data(&[0; 1 << 16]).await.is_ok() {} });
            tokio::spawn(async move {
                while let Ok(Frame::Data(data)) = receiver.recv::<Reply>().await {
                    echoed.send_modify(|bytes| *bytes += data.len());
                }
            });
        }
        progress.wait_for(|&bytes| bytes > 4 << 20).await.unwrap();
        tokio::select! {
            reply = client.call(&Request::Sync) => assert_eq!(reply.unwrap(), Reply::Done),
            _ = progress.wait_for(|&bytes| bytes > 16 << 20) => panic!("the request got no turn"),
        }
    });
}
