use blastwall_protocol::rest::BlockedProtocol::{Http, Tcp};
use blastwall_protocol::rest::BlockedReason::{Denied, Malformed, NotApproved};
use blastwall_protocol::rest::EventKind;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::bodies::queries_only;
use super::rig::{NAME, Rig, assert_reset, pass, soon};
use super::seen::websocket;
use super::tls::any_request;
use super::web::*;

/// A connection reports its end only after its sockets are closed.
fn closed(rig: &Rig) -> usize {
    let events = rig.overseer.events.lock();
    events.iter().filter(|event| matches!(event, EventKind::ConnectionClosed { .. })).count()
}

#[tokio::test]
async fn what_passes_unread_is_cut_once_its_requests_must_be_seen_or_asked_about() {
    for (rules, blocked) in [
        (any_request(), vec![]),
        (json!({"ask": ["HERE"]}), vec![(NAME.to_owned(), Tcp, NotApproved, 1)]),
    ] {
        let web = Web::new(json!({"allow": ["HERE"]})).await;
        let mut guest = handshake(web.dial(NAME).await, NAME, H1, &web.public).await.unwrap();
        web.set_egress(rules).await;
        assert_eq!((closed(&web), web.blocked()), (1, blocked));
        soon(guest.read_u8()).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_stream_that_is_now_forbidden_is_cut_before_the_change_returns() {
    for (protocol, list, reason) in
        [(H1, "deny", Denied), (H2, "deny", Denied), (H2, "ask", NotApproved)]
    {
        let mut web = Web::new(any_request()).await;
        let (mut one, mut other) = (web.client(protocol).await, web.client(protocol).await);
        web.pass(&mut other, bare("GET /cut")).await;
        let (_feed, cut) = web.stream(&mut one, bare("GET /cut")).await;
        let (feed, mut kept) = web.stream(&mut other, bare("GET /kept")).await;
        web.set_egress(json!({"allow": ["HERE"], list: [{"host": "HERE", "paths": ["/cut"]}]}))
            .await;
        assert_eq!(closed(&web), 1);
        web.assert_blocked(NAME, Http, reason);
        assert_cut(cut).await;
        feed.pass(&mut kept, "still here").await;
    }
}

#[tokio::test]
async fn an_upload_that_a_rule_would_now_have_to_read_is_cut() {
    let mut web = Web::new(any_request()).await;
    let (feed, body) = streamed();
    let _pending = web.client(H2).await.send(request("POST /graphql", &[], body)).await;
    let mut call = web.call().await;
    feed.pass(call.request.body_mut(), "{").await;
    web.set_egress(queries_only()).await;
    web.assert_blocked(NAME, Http, Malformed);
    assert_cut(call.request.into_body()).await;
}

#[tokio::test]
async fn a_websocket_that_is_now_forbidden_is_cut() {
    for rules in [json!({"allow": [{"host": "HERE", "paths": ["/other"]}]}), queries_only()] {
        let mut web = Web::new(any_request()).await;
        let ends = websocket(&mut web, "GET /graphql").await;
        web.set_egress(rules).await;
        assert_eq!(closed(&web), 1);
        for mut end in ends {
            let error = soon(end.read_u8()).await.unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
    }
}

#[tokio::test]
async fn a_plain_request_that_nobody_judged_is_cut_once_rules_apply() {
    let rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut guest, &mut server, format!("GET / HTTP/1.1\r\nHost: {NAME}\r\n\r\n")).await;
    rig.set_egress(any_request()).await;
    assert_reset(&mut guest).await;
    assert_reset(&mut server).await;
}
