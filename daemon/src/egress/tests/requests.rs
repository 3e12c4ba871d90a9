use blastwall_protocol::rest::BlockedProtocol::Http;
use blastwall_protocol::rest::BlockedReason::{Malformed, NameMismatch};
use tokio::io::AsyncWriteExt;

use super::rig::{NAME, Rig, assert_reset, expect, pass, read_to_end};

const GET: &str = "GET /a?b HTTP/1.1\r\nHost: App.example.com:8080\r\nX-CaSe: 1\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

#[tokio::test]
async fn each_request_on_a_connection_is_judged() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    let other = "GET / HTTP/1.1\r\nHost: other.example.com\r\n\r\n";
    guest.write_all([GET, GET, other].concat().as_bytes()).await.unwrap();
    for _ in 0..2 {
        expect(&mut server, GET).await;
        pass(&mut server, &mut guest, OK).await;
    }
    let refusal = read_to_end(&mut guest).await;
    assert!(refusal.starts_with("HTTP/1.1 403 "), "{refusal}");
    assert!(refusal.contains("names other.example.com, but was sent to app.example.com"));
    rig.assert_blocked("other.example.com", Http, NameMismatch);
    assert_eq!(read_to_end(&mut server).await, "");
}

#[tokio::test]
async fn ambiguous_requests_never_reach_the_server_even_after_a_banner() {
    let rig = Rig::serving().await;
    for (head, status, reason) in [
        ("GET / HTTP/1.1\r\nHost: b.example", 403, NameMismatch),
        ("GET http://b.example/ HTTP/1.1\r\nHost: app.example.com", 403, NameMismatch),
        ("GET / HTTP/1.1", 403, Malformed),
        ("GET / HTTP/1.1\r\nHost: app.example.com\r\nHost: b.example", 403, Malformed),
        ("GET / HTTP/1.1\r\nHost: b.example@app.example.com", 403, Malformed),
        ("GET / HTTP/1.1\r\nHost: app.example.com:b.example", 403, Malformed),
        ("CONNECT app.example.com:22 HTTP/1.1\r\nHost: app.example.com", 403, Malformed),
        ("GET / HTTP/1.1\r\nHost : b.example", 400, Malformed),
        ("PUT / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2", 400, Malformed),
    ] {
        let (mut guest, mut server) = rig.connect(NAME).await;
        pass(&mut server, &mut guest, "banner\n").await;
        guest.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
        let reply = read_to_end(&mut guest).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")), "{head}: {reply}");
        assert_eq!(rig.blocked()[0].2, reason, "{head}");
        assert_eq!(read_to_end(&mut server).await, "", "{head}");
    }
}

#[tokio::test]
async fn bodies_stream_in_both_directions() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    let head = "POST / HTTP/1.1\r\nHost: app.example.com\r\nTransfer-Encoding: chunked\r\n\r\n";
    let chunks = ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"];
    for part in [head].iter().chain(&chunks) {
        pass(&mut guest, &mut server, part).await;
    }
    for part in ["HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"].iter().chain(&chunks) {
        pass(&mut server, &mut guest, part).await;
    }
    pass(&mut guest, &mut server, GET).await;
    guest.shutdown().await.unwrap();
    let large =
        format!("HTTP/1.1 200 OK\r\nContent-Length: 3000000\r\n\r\n{}", "x".repeat(3_000_000));
    pass(&mut server, &mut guest, large).await;
    assert_eq!(read_to_end(&mut guest).await, "");
}

#[tokio::test]
async fn a_body_that_ends_with_the_connection_arrives_whole() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut guest, &mut server, GET).await;
    server.write_all(b"HTTP/1.0 200 OK\r\n\r\nall of it").await.unwrap();
    drop(server);
    assert_eq!(read_to_end(&mut guest).await, "HTTP/1.0 200 OK\r\n\r\nall of it");
}

#[tokio::test]
async fn an_upgrade_becomes_a_tunnel_and_loses_no_bytes() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let request = format!("GET / HTTP/1.1\r\nHost: {NAME}\r\n{upgrade}");
    guest.write_all(format!("{request}early").as_bytes()).await.unwrap();
    expect(&mut server, request).await;
    pass(&mut server, &mut guest, format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}hi")).await;
    expect(&mut server, "early").await;
    pass(&mut guest, &mut server, "late").await;
    rig.set_policy(&[], &[]).await;
    assert_reset(&mut guest).await;
    assert_reset(&mut server).await;
}

#[tokio::test]
async fn a_switch_to_http2_is_neither_offered_nor_accepted() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    let start = format!("GET / HTTP/1.1\r\nHost: {NAME}\r\n");
    let offer = "Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n";
    guest.write_all(format!("{start}{offer}").as_bytes()).await.unwrap();
    expect(&mut server, format!("{start}\r\n")).await;
    server.write_all(format!("HTTP/1.1 101 Go\r\n{offer}").as_bytes()).await.unwrap();
    assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 502 "));
}
