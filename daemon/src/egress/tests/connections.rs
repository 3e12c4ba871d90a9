use std::net::Ipv4Addr;
use std::sync::Arc;

use blastwall_protocol::guest::addresses::GATEWAY;
use blastwall_protocol::rest::BlockedProtocol::{Tcp, Tls};
use blastwall_protocol::rest::BlockedReason::{
    Denied, LimitReached, Malformed, NameMismatch, NotAllowed, PrivateAddress,
};
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::rig::{NAME, Rig, assert_reset, expect, pass, read_to_end, soon};
use crate::egress::gate::MAX_CONNECTIONS;
use crate::egress::name::Host;
use crate::egress::opening::{Kind, recognise};
use crate::egress::proxy::carry_web;
use crate::egress::relay::Peer;

/// A real ClientHello for `name`, with one more extension of the given type and body.
fn hello_with(name: &str, kind: u16, body: &[u8]) -> Vec<u8> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, and no keys are exchanged")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let name = name.to_owned().try_into().unwrap();
    let mut record = Vec::new();
    rustls::ClientConnection::new(Arc::new(config), name).unwrap().write_tls(&mut record).unwrap();

    let mut message = record.split_off(5);
    let suites = 39 + usize::from(message[38]);
    let extensions = suites + 2 + usize::from(message[suites + 1]) + 2;
    message.extend([&kind.to_be_bytes()[..], &(body.len() as u16).to_be_bytes(), body].concat());
    for at in [2, extensions] {
        let length = (message.len() - at - 2) as u16;
        message[at..at + 2].copy_from_slice(&length.to_be_bytes());
    }
    let frame = |part: &[u8]| [&record[..3], &(part.len() as u16).to_be_bytes(), part].concat();
    message.chunks(4000).flat_map(frame).collect()
}

/// With a decoy `encrypted_client_hello`, as browsers send.
fn hello(name: &str) -> Vec<u8> {
    let decoy = [&[0, 0, 1, 0, 1, 7, 0, 32][..], &[9; 32], &[0, 144], &[9; 144]].concat();
    hello_with(name, 0xfe0d, &decoy)
}

#[tokio::test]
async fn a_gate_is_closed_until_it_is_opened_and_after_it_is_dropped() {
    let mut rig = Rig::closed().await;
    rig.set_policy(&["*", "127.0.0.1:PORT"], &[]).await;
    assert_eq!(rig.ask(NAME, RecordType::A).await.metadata.response_code, ResponseCode::NXDomain);
    rig.assert_refused(Ipv4Addr::LOCALHOST, rig.port).await;
    rig.assert_server_untouched().await;
    assert!(rig.upstream.lock().is_empty());

    rig.gate.as_ref().unwrap().open(rig.session.clone());
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut server, &mut guest, "hello").await;
    rig.gate = None;
    assert_reset(&mut guest).await;
    assert_reset(&mut server).await;
}

#[tokio::test]
async fn what_a_guest_sends_to_a_held_gate_is_served_once_that_is_opened() {
    let rig = Rig::closed().await;
    rig.set_policy(&["*", "127.0.0.1:PORT"], &[]).await;
    let gate = rig.gate.as_ref().unwrap();
    gate.hold();
    let mut guest = rig.try_dial(Ipv4Addr::LOCALHOST, rig.port).await.unwrap();
    let mut lookup = std::pin::pin!(rig.address_of(NAME));
    let refused = tokio::time::timeout(std::time::Duration::from_millis(200), &mut lookup).await;
    assert!(refused.is_err());
    rig.assert_server_untouched().await;

    gate.open(rig.session.clone());
    lookup.await;
    pass(&mut rig.accept().await, &mut guest, "hello").await;
}

#[tokio::test]
async fn the_server_may_speak_first_and_half_close_is_passed_on() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut server, &mut guest, "SSH-2.0-server\r\n").await;
    pass(&mut guest, &mut server, "SSH-2.0-client\r\n").await;
    let bulk: Vec<u8> = (0..4_000_000).map(|n| (n % 251) as u8).collect();
    pass(&mut guest, &mut server, &bulk).await;
    guest.shutdown().await.unwrap();
    assert_eq!(read_to_end(&mut server).await, "");
    pass(&mut server, &mut guest, &bulk).await;
    drop(server);
    assert_eq!(read_to_end(&mut guest).await, "");
    assert!(rig.session.bytes_moved() > 8_000_000);
}

#[tokio::test]
async fn a_name_is_resolved_once_and_what_it_led_to_is_not_authorised() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut guest, &mut server, hello(NAME)).await;
    let is_a = |sent: &&hickory_proto::op::Message| sent.queries[0].query_type == RecordType::A;
    assert_eq!(rig.upstream.lock().iter().filter(is_a).count(), 1);

    let alias = rig.ask("shared.example.net", RecordType::A).await;
    assert_eq!(alias.metadata.response_code, ResponseCode::NXDomain);
    rig.blocked();
    rig.assert_refused(Ipv4Addr::LOCALHOST, rig.port).await;
    rig.assert_blocked("127.0.0.1", Tcp, NotAllowed);
    rig.assert_server_untouched().await;
}

#[tokio::test]
async fn a_port_that_is_not_allowed_is_reset_with_no_lookup() {
    let rig = Rig::new(&[NAME], &[]).await;
    rig.assert_refused(rig.address_of(NAME).await, rig.port).await;
    rig.assert_blocked(NAME, Tcp, NotAllowed);
    assert!(rig.upstream.lock().is_empty());
    rig.assert_server_untouched().await;
}

#[tokio::test]
async fn resolved_addresses_are_checked_before_they_are_dialled() {
    let rig = Rig::new(&["*"], &[]).await;
    rig.assert_refused(rig.address_of("unlisted.example.net").await, rig.port).await;
    rig.assert_blocked("unlisted.example.net", Tcp, PrivateAddress);
    rig.set_policy(&["*"], &["127.0.0.0/8"]).await;
    rig.assert_refused(rig.address_of(NAME).await, rig.port).await;
    rig.assert_blocked(NAME, Tcp, Denied);
    rig.assert_server_untouched().await;
}

#[tokio::test]
async fn a_literal_needs_an_address_rule_and_cannot_borrow_a_name() {
    let rig = Rig::new(&["*"], &[]).await;
    rig.assert_refused(Ipv4Addr::LOCALHOST, rig.port).await;
    rig.assert_blocked("127.0.0.1", Tcp, NotAllowed);
    rig.assert_server_untouched().await;

    rig.set_policy(&["*", "127.0.0.0/8:PORT"], &[]).await;
    let mut guest = rig.try_dial(Ipv4Addr::LOCALHOST, rig.port).await.unwrap();
    pass(&mut guest, &mut rig.accept().await, hello("127.0.0.1")).await;
    let mut guest = rig.try_dial(Ipv4Addr::LOCALHOST, rig.port).await.unwrap();
    guest.write_all(&hello(NAME)).await.unwrap();
    assert_reset(&mut rig.accept().await).await;
    rig.assert_blocked(NAME, Tls, NameMismatch);
}

#[tokio::test]
async fn no_rule_admits_the_gateway_or_an_unassigned_synthetic_address() {
    let rig = Rig::new(&["0.0.0.0/0"], &[]).await;
    for address in [GATEWAY, Ipv4Addr::new(198, 19, 0, 0), Ipv4Addr::new(198, 19, 0, 1)] {
        let host = rig.session.host_at(address.into());
        assert_eq!(rig.session.admit(&host, 80).err().unwrap().reason, PrivateAddress);
    }
}

#[tokio::test]
async fn a_wrong_or_missing_server_name_is_refused_even_after_a_banner() {
    let rig = Rig::serving().await;
    for (opening, host, reason) in [
        (hello("other.example.com"), "other.example.com", NameMismatch),
        (hello("127.0.0.1"), NAME, NameMismatch),
        (b"\x16\x03\x01\x00\x05\x01\x00\x00\x01\x00".to_vec(), NAME, Malformed),
    ] {
        let (mut guest, mut server) = rig.connect(NAME).await;
        pass(&mut server, &mut guest, "220 ready\r\n").await;
        guest.write_all(&opening).await.unwrap();
        assert_reset(&mut guest).await;
        rig.assert_blocked(host, Tls, reason);
        assert_reset(&mut server).await;
    }
}

#[tokio::test]
async fn a_large_hello_in_many_pieces_arrives_intact() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    let hello = hello_with("App.Example.com", 21, &[0; 30_000]);
    for piece in hello.chunks(700) {
        guest.write_all(piece).await.unwrap();
        tokio::task::yield_now().await;
    }
    expect(&mut server, &hello).await;
}

#[tokio::test]
async fn a_short_opening_gets_through_but_stalling_does_not_skip_the_check() {
    let rig = Rig::serving().await;
    let request = b"GET / HTTP/1.1\r\nHost: other.example.com\r\n\r\n";
    for (opening, stall) in [(&hello("other.example.com")[..], 1), (request, 5)] {
        let (mut guest, mut server) = rig.connect(NAME).await;
        pass(&mut guest, &mut server, &opening[..stall]).await;
        guest.write_all(&opening[stall..]).await.unwrap();
        assert_reset(&mut server).await;
        rig.assert_blocked(NAME, Tcp, Malformed);
    }
    let (mut guest, mut server) = rig.connect(NAME).await;
    for word in ["ping", "ping", "\n", "anything"] {
        pass(&mut guest, &mut server, word).await;
    }
}

#[test]
fn openings_are_recognised() {
    let long = format!("GET /{}", "a".repeat(9000));
    for (bytes, kind) in [
        ("\x16", None),
        ("GET /a", None),
        ("\r\n", None),
        ("\x16\x03", Some(Kind::Tls)),
        ("\r\nPROPFIND / HTTP/1.1\r\n", Some(Kind::Http)),
        ("get\t/a b\thttp/1.1\n", Some(Kind::Http)),
        ("PRI * HTTP/2.0\r\n", Some(Kind::Http)),
        (&long, Some(Kind::Http)),
        ("GET key\r\n", Some(Kind::Other)),
        ("*1\r\n", Some(Kind::Other)),
        ("\0\0\0\x08", Some(Kind::Other)),
    ] {
        assert_eq!(recognise(bytes.as_bytes()), kind, "{bytes:?}");
    }
}

/// Only root can listen on the web's ports, so their handler is given the server's port instead.
#[tokio::test]
async fn on_web_ports_only_a_checked_opening_causes_a_connection() {
    let rig = Rig::serving().await;
    let ticket = rig.session.admit(&Host::parse(NAME).unwrap(), rig.port).ok().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pair = async || {
        let guest = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (guest, Peer::new(listener.accept().await.unwrap().0).unwrap())
    };
    for (opening, reason) in [
        (&b"SSH-2.0-client\r\n"[..], Malformed),
        (&hello(NAME)[..100], Malformed),
        (&hello("other.example.com"), NameMismatch),
        (b"GET / HTTP/1.1\r\nHost: other.example.com\r\n\r\n", NameMismatch),
    ] {
        let (mut guest, accepted) = pair().await;
        guest.write_all(opening).await.unwrap();
        guest.shutdown().await.unwrap();
        let _ = soon(carry_web(&accepted, &ticket)).await;
        assert_eq!(rig.blocked()[0].2, reason);
        rig.assert_server_untouched().await;
    }
    for opening in [&hello(NAME)[..], b"GET / HTTP/1.1\r\nHost: app.example.com\r\n\r\n"] {
        let (mut guest, accepted) = pair().await;
        guest.write_all(opening).await.unwrap();
        tokio::select! {
            ended = carry_web(&accepted, &ticket) => panic!("{ended:?}"),
            () = async { expect(&mut rig.accept().await, opening).await } => {}
        }
    }
}

#[tokio::test]
async fn a_tighter_policy_has_cut_what_it_forbids_when_it_returns() {
    let rig = Rig::new(&["*.example.com:PORT"], &[]).await;
    let (mut kept, mut kept_server) = rig.connect(NAME).await;
    let (mut cut, mut cut_server) = rig.connect("b.example.com").await;
    pass(&mut cut_server, &mut cut, "hello").await;
    let cut = cut.into_std().unwrap();
    rig.set_policy(&["app.example.com:PORT"], &[]).await;
    // A blocking read holds the test's only thread, so the reset cannot come from later work.
    cut.set_nonblocking(false).unwrap();
    cut.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    assert_eq!(cut.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    assert_reset(&mut cut_server).await;
    pass(&mut kept, &mut kept_server, "still here\n").await;

    rig.set_policy(&["*"], &["127.0.0.1"]).await;
    assert_reset(&mut kept).await;
}

#[tokio::test]
async fn the_listener_is_the_identity() {
    let (open, shut) = (Rig::serving().await, Rig::new(&[], &[]).await);
    let address = open.address_of(NAME).await;
    shut.session.replace_names(&open.session.names()).unwrap();
    shut.assert_refused(address, open.port).await;
    shut.assert_blocked(NAME, Tcp, NotAllowed);
    assert_eq!(open.blocked(), []);
    open.assert_server_untouched().await;
}

#[tokio::test]
async fn connections_are_capped_per_sandbox() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let (rig, neighbour) = (Rig::new(&["127.0.0.1:PORT"], &[]).await, Rig::serving().await);
    let mut held = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        held.push((rig.try_dial(Ipv4Addr::LOCALHOST, rig.port).await.unwrap(), rig.accept().await));
    }
    rig.assert_refused(Ipv4Addr::LOCALHOST, rig.port).await;
    rig.assert_blocked("127.0.0.1", Tcp, LimitReached);
    let (mut guest, mut server) = neighbour.connect(NAME).await;
    pass(&mut server, &mut guest, "unaffected").await;
}
