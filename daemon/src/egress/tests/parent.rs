use blastwall_protocol::rest::BlockedProtocol::Tcp;
use blastwall_protocol::rest::BlockedReason::{NotAllowed, PrivateAddress};
use rcgen::CertificateParams;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::rig::{NAME, Rig, assert_reset, expect, pass, read_to_end, soon};
use super::tls::any_request;
use super::web::{H1, H2, Web, bare, text};
use crate::egress::{Egress, Settings};

/// `me:p@ss/word`
const CREDENTIALS: &str = "bWU6cEBzcy93b3Jk";

/// The test plays the upstream proxy.
async fn proxy(more: &str) -> (TcpListener, Settings) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://me:p%40ss%2Fword@{}", listener.local_addr().unwrap());
    (listener, toml::from_str(&format!("proxy = '{url}'\n{more}")).unwrap())
}

async fn behind(more: &str) -> (TcpListener, Rig) {
    let (listener, settings) = proxy(more).await;
    let rig = Rig::with(settings).await;
    rig.set_egress(json!({"allow": ["*"]})).await;
    (listener, rig)
}

/// The next connection, which must open with `line` and the operator's credentials alone.
async fn asked(proxy: &TcpListener, line: &str) -> TcpStream {
    let (mut socket, _) = soon(proxy.accept()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(soon(socket.read_u8()).await.unwrap().into());
    }
    assert!(head.starts_with(&format!("{line} HTTP/1.1\r\n")), "{head}");
    let sent = head.lines().filter_map(|line| line.strip_prefix("Proxy-Authorization: "));
    assert!(sent.eq([format!("Basic {CREDENTIALS}")]), "{head}");
    socket
}

#[tokio::test]
async fn a_tunnel_goes_to_the_address_that_was_checked_and_loses_no_banner() {
    let (proxy, rig) = behind("").await;
    let mut guest = rig.dial(NAME).await;
    let mut tunnel = asked(&proxy, &format!("CONNECT 127.0.0.1:{}", rig.port)).await;
    tunnel.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n220 ready\r\n").await.unwrap();
    expect(&mut guest, "220 ready\r\n").await;
    pass(&mut guest, &mut tunnel, "EHLO me\r\n").await;
    rig.assert_server_untouched().await;
}

#[tokio::test]
async fn the_policy_and_the_address_checks_stand_in_front_of_the_proxy() {
    let (proxy, rig) = behind("").await;
    rig.set_policy(&["unlisted.example.net:PORT", "missing.example.com:PORT", NAME], &[]).await;
    for name in ["unlisted.example.net", "missing.example.com", NAME] {
        rig.assert_refused(rig.address_of(name).await, rig.port).await;
    }
    assert!(rig.blocked().iter().map(|blocked| blocked.2).eq([PrivateAddress, NotAllowed]));
    let marker = TcpStream::connect(proxy.local_addr().unwrap()).await.unwrap();
    assert_eq!(proxy.accept().await.unwrap().1, marker.local_addr().unwrap());
}

#[tokio::test]
async fn only_by_the_operator_s_choice_does_the_proxy_resolve_names() {
    let (proxy, rig) = behind("proxy_resolves = true").await;
    let mut guest = rig.dial("missing.example.com").await;
    let mut tunnel = asked(&proxy, &format!("CONNECT missing.example.com:{}", rig.port)).await;
    tunnel.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\nno").await.unwrap();
    assert_reset(&mut guest).await;
    for name in ["localhost", "wiki", "db.internal"] {
        rig.assert_refused(rig.address_of(name).await, rig.port).await;
        rig.assert_blocked(name, Tcp, PrivateAddress);
    }
    assert!(rig.upstream.lock().is_empty());
}

#[tokio::test]
async fn a_host_in_no_proxy_is_dialled_directly() {
    let (_proxy, rig) = behind("no_proxy = ['*.example.com']\nproxy_resolves = true").await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut server, &mut guest, "direct").await;
}

#[tokio::test]
async fn plain_http_is_forwarded_and_the_credentials_never_come_back() {
    let (proxy, mut rig) = behind("").await;
    rig.port = 80;
    let send = async |method: &str| {
        let mut guest = rig.dial(NAME).await;
        let headers = format!("Host: {NAME}\r\nProxy-Authorization: mine\r\nConnection: close");
        guest
            .write_all(format!("{method} /a?b HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        guest
    };
    for (status, expected) in [(503, 503), (407, 502)] {
        let mut guest = send("GET").await;
        let mut socket = asked(&proxy, "GET http://app.example.com/a?b").await;
        let page = format!("HTTP/1.1 {status} No\r\nContent-Length: 16\r\n\r\n{CREDENTIALS}");
        socket.write_all(page.as_bytes()).await.unwrap();
        let reply = read_to_end(&mut guest).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {expected} ")), "{reply}");
        assert!(!reply.contains(CREDENTIALS), "{reply}");
    }
    assert!(read_to_end(&mut send("TRACE").await).await.starts_with("HTTP/1.1 403 "));
}

#[tokio::test]
async fn terminated_tls_goes_through_a_tunnel_and_a_refused_one_is_explained() {
    let (proxy, settings) = proxy("").await;
    let leaf = CertificateParams::new([NAME.to_owned()]).unwrap();
    let mut web = Web::start(settings, &[H2, H1], leaf, None).await;
    web.set_egress(any_request()).await;
    let (mut client, line) = (web.client(H2).await, format!("CONNECT 127.0.0.1:{}", web.port));
    let pending = client.send(bare("GET /")).await;
    asked(&proxy, &line).await.write_all(b"HTTP/1.1 407 Who\r\n\r\n").await.unwrap();
    let (status, why) = text(pending).await;
    assert!(status == 502 && why.contains("the upstream proxy answered 407"), "{why}");

    let mut server = TcpStream::connect(("127.0.0.1", web.port)).await.unwrap();
    tokio::spawn(async move {
        let mut tunnel = asked(&proxy, &line).await;
        tunnel.write_all(b"HTTP/1.0 200 OK\r\n\r\n").await.unwrap();
        tokio::io::copy_bidirectional(&mut tunnel, &mut server).await
    });
    assert!(
        !web.pass(&mut client, bare("GET /")).await.headers().contains_key("proxy-authorization")
    );
}

#[test]
fn a_proxy_s_url_is_checked_and_never_shown() {
    let check = |url: &str| {
        let settings: Settings = toml::from_str(&format!("proxy = '{url}'")).unwrap();
        assert!(!format!("{settings:?}").contains("hunter"));
        Egress::new(&settings, Vec::new(), |_, _| {})
            .map(drop)
            .map_err(|error| format!("{error:#}"))
    };
    for url in
        [" HTTP://me:hunter@Proxy.example.com:3128/ ", "proxy.example.com:3128", "http://[::1]"]
    {
        assert_eq!(check(url), Ok(()));
    }
    for url in [
        "https://me:hunter@a.example",
        "http://me:hunter/2@a.example",
        "http://me:1/hunter@a.example",
        "",
    ] {
        let error = check(url).unwrap_err();
        assert!(error.starts_with("egress.proxy: ") && !error.contains("hunter"), "{error}");
    }
}
