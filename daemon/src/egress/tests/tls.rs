use std::sync::atomic::Ordering;

use blastwall_protocol::rest::BlockedProtocol::{Tcp, Tls};
use blastwall_protocol::rest::BlockedReason::{LimitReached, Malformed, NameMismatch};
use http_body_util::BodyExt;
use hyper::body::Frame;
use hyper::{HeaderMap, Response, Version};
use rcgen::CertificateParams;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::rig::{NAME, assert_reset, soon};
use super::web::*;
use crate::egress::Settings;
use crate::egress::leaves::{KEPT, Leaves, MAX_LEAVES, Mint};
use crate::egress::name::Host;

pub fn any_request() -> Value {
    json!({"allow": [{"host": "HERE", "paths": ["/**"]}]})
}

#[tokio::test]
async fn tls_is_terminated_only_where_requests_must_be_seen() {
    let web = Web::new(json!({"allow": ["HERE"]})).await;
    handshake(web.dial(NAME).await, NAME, H1, &web.public).await.unwrap();
    web.set_egress(any_request()).await;
    handshake(web.dial(NAME).await, NAME, H1, &web.ours).await.unwrap();
    assert_eq!(web.accepted.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn either_version_reaches_a_server_of_either_version() {
    for (guest, server, version) in [
        (H1, &[H2, H1][..], Version::HTTP_11),
        (H1, &[H2], Version::HTTP_2),
        (H2, &[H2, H1], Version::HTTP_2),
        (H2, &[H1], Version::HTTP_11),
        (H2, &[], Version::HTTP_11),
    ] {
        let mut web = Web::speaking(server, any_request()).await;
        let mut client = web.client(guest).await;
        for line in ["PUT /a?b=%2f", "GET /a?b=%2f"] {
            let (feed, body) = streamed();
            feed.send("body");
            drop(feed);
            let framing: &[_] = if guest == H1 { &[("transfer-encoding", "chunked")] } else { &[] };
            let seen = web.pass(&mut client, request(line, framing, body)).await;
            let host =
                seen.uri().host().or(seen.headers().get("host").map(|h| h.to_str().unwrap()));
            assert_eq!(
                (seen.version(), host, &seen.body()[..]),
                (version, Some(NAME), &b"body"[..])
            );
            assert_eq!(format!("{} {}", seen.method(), seen.uri().path_and_query().unwrap()), line);
        }
    }
}

#[tokio::test]
async fn streams_do_not_wait_for_one_another() {
    for (server, connections) in [(H2, 1), (H1, 3)] {
        let mut web = Web::speaking(&[server], any_request()).await;
        let mut client = web.client(H2).await;
        let (first, mut first_body) = web.stream(&mut client, bare("GET /1")).await;
        let (second, mut second_body) = web.stream(&mut client, bare("GET /2")).await;
        let crumbs = [("cookie", "a=1"), ("cookie", "b=2")];
        let seen = web.pass(&mut client, request("GET /3", &crumbs, full(""))).await;
        assert_eq!(seen.headers()["cookie"], "a=1; b=2");
        second.pass(&mut second_body, "data: 2\n\n").await;
        first.pass(&mut first_body, "data: 1\n\n").await;
        assert_eq!(web.accepted.load(Ordering::Relaxed), connections);
    }
}

#[tokio::test]
async fn a_grpc_call_streams_both_ways_and_keeps_its_trailers() {
    let mut web = Web::new(any_request()).await;
    let mut client = web.client(H2).await;
    let ((up, upload), (down, download)) = (streamed(), streamed());
    let pending = client.send(request("POST /a.B/C", &[("te", "trailers")], upload)).await;
    let Call { request, respond } = web.call().await;
    assert_eq!(request.headers()["te"], "trailers");
    respond.send(Response::new(download)).unwrap();
    let (mut at_server, mut at_guest) = (request.into_body(), response(pending).await.into_body());
    for _ in 0..2 {
        up.pass(&mut at_server, "ping").await;
        down.pass(&mut at_guest, "pong").await;
    }
    let status = HeaderMap::from_iter([("grpc-status".try_into().unwrap(), 0.into())]);
    down.0.unbounded_send(Frame::trailers(status.clone())).unwrap();
    assert_eq!(soon(at_guest.collect()).await.unwrap().trailers(), Some(&status));
}

#[tokio::test]
async fn a_server_that_cannot_prove_its_name_gets_no_request() {
    let named = |name: &str| CertificateParams::new([name.to_owned()]).unwrap();
    let mut expired = named(NAME);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    for (leaf, stranger, cause) in [
        (named(NAME), Some(authority("stranger")), "its issuer is unknown"),
        (named("other.example.com"), None, "not valid for name"),
        (expired, None, "expired"),
    ] {
        let web = Web::start(Settings::default(), &[H2, H1], leaf, stranger).await;
        web.set_egress(any_request()).await;
        for protocol in [H1, H2] {
            let (status, why) = text(web.client(protocol).await.send(bare("GET /")).await).await;
            assert_eq!(status, 502);
            assert!(why.contains("certificate of app.example.com") && why.contains(cause), "{why}");
        }
        web.assert_no_call();
    }
}

#[tokio::test]
async fn the_name_the_server_name_and_the_host_must_agree() {
    let web = Web::new(json!({"allow": [{"host": "HERE", "methods": ["GET"]}, "*"]})).await;
    handshake(web.dial(NAME).await, "other.example.com", H1, &web.ours).await.unwrap_err();
    web.assert_blocked("other.example.com", Tls, NameMismatch);
    for protocol in [H1, H2] {
        for host in ["other.example.com", "app.example.com:1"] {
            web.refusal(protocol, request("GET /", &[("host", host)], full(""))).await;
            assert_eq!(web.blocked()[0].2, NameMismatch);
        }
    }
    let Client::H2(mut sender) = web.client(H2).await else { unreachable!() };
    let split = request("GET https://app.example.com/", &[("host", "other.example.com")], full(""));
    assert_eq!(soon(sender.send_request(split)).await.unwrap().status(), 403);
    web.assert_never_dialled();
}

#[tokio::test]
async fn a_seen_host_carries_nothing_but_http() {
    let web = Web::new(any_request()).await;
    let mut guest = web.dial(NAME).await;
    guest.write_all(b"SSH-2.0-client\r\n").await.unwrap();
    assert_reset(&mut guest).await;
    web.assert_blocked(NAME, Tcp, Malformed);
    handshake(web.dial(NAME).await, NAME, "postgresql", &web.ours).await.unwrap_err();
    web.assert_blocked(NAME, Tls, Malformed);
    web.assert_never_dialled();
}

#[tokio::test]
async fn a_leaf_has_what_strict_verifiers_need_and_is_backdated() {
    let web = Web::new(any_request()).await;
    let leaf = async || web.tls(H1).await.get_ref().1.peer_certificates().unwrap()[0].clone();
    let der = leaf().await;
    assert_eq!(leaf().await, der);
    // Each is an extension's identifier under 2.5.29, in DER.
    for (extension, id) in
        [("subject key", 14), ("key usage", 15), ("authority key", 35), ("EKU", 37)]
    {
        assert!(der.windows(5).any(|oid| oid == [6, 3, 0x55, 0x1d, id]), "no {extension}");
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add(web.ours.der().clone()).unwrap();
    let verifier =
        rustls::client::WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
    let verifier: &dyn rustls::client::danger::ServerCertVerifier = &*verifier.build().unwrap();
    let weeks_ago = rustls::pki_types::UnixTime::now().as_secs() - 21 * 86_400;
    let then =
        rustls::pki_types::UnixTime::since_unix_epoch(std::time::Duration::from_secs(weeks_ago));
    verifier.verify_server_cert(&der, &[], &NAME.try_into().unwrap(), &[], then).unwrap();
}

#[tokio::test]
async fn an_address_gets_a_leaf_of_its_own() {
    let mut web = Web::new(json!({})).await;
    let here = format!("127.0.0.1:{}", web.port);
    web.set_egress(json!({"allow": [{"host": here, "methods": ["GET"]}]})).await;
    let socket = web.try_dial([127, 0, 0, 1].into(), web.port).await.unwrap();
    let mut client =
        Client::over(handshake(socket, "127.0.0.1", H1, &web.ours).await.unwrap(), H1).await;
    web.pass(&mut client, request("GET /", &[("host", &here)], full(""))).await;
}

#[tokio::test]
async fn a_sandbox_that_has_had_its_share_of_leaves_is_refused() {
    let web = Web::new(any_request()).await;
    fill(&web.session.leaves, &web.egress.tls.get().unwrap().mint);
    handshake(web.dial(NAME).await, NAME, H1, &web.ours).await.unwrap_err();
    web.assert_blocked(NAME, Tls, LimitReached);
}

#[tokio::test(start_paused = true)]
async fn leaves_stop_counting_after_an_hour() {
    let (ours, leaves) = (authority("ours"), Leaves::default());
    let mint = Mint::new(&ours.pem(), &ours.key().serialize_pem(), &provider()).unwrap();
    fill(&leaves, &mint);
    let has = |name| leaves.get(&Host::parse(name).unwrap(), &mint).unwrap().is_some();
    assert!(has("n0.example.com") && !has(NAME));
    tokio::time::advance(KEPT).await;
    assert!(has(NAME));
}

fn fill(leaves: &Leaves, mint: &Mint) {
    for n in 0..MAX_LEAVES {
        leaves.get(&Host::parse(&format!("n{n}.example.com")).unwrap(), mint).unwrap().unwrap();
    }
}
