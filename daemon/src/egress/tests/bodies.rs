use blastwall_protocol::rest::BlockedProtocol::Http;
use blastwall_protocol::rest::BlockedReason::{LimitReached, Malformed};
use futures::future::select_all;
use hyper::Response;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::rig::{NAME, Rig, expect, pass, read_to_end, soon};
use super::seen::WEBSOCKET;
use super::tls::any_request;
use super::web::*;
use crate::egress::http::MAX_LOOKED_BYTES;
use crate::egress::inspect::graphql::MAX_BODY;

const JSON: [(&str, &str); 1] = [("content-type", "application/json")];

pub fn queries_only() -> Value {
    json!({"allow": [{"host": "HERE", "paths": ["/graphql"], "graphql": {"operations": ["query"]}}]})
}

#[tokio::test]
async fn a_large_upload_streams_through() {
    for protocol in [H1, H2] {
        let mut web = Web::new(any_request()).await;
        let (feed, body) = streamed();
        let pending = web.client(protocol).await.send(request("PUT /", &[], body)).await;
        let mut call = web.call().await;
        for _ in 0..MAX_LOOKED_BYTES / 1_000_000 + 1 {
            feed.pass(call.request.body_mut(), &"x".repeat(1_000_000)).await;
        }
        drop(feed);
        call.respond.send(Response::new(full("stored"))).unwrap();
        assert_eq!(text(pending).await.1, "stored");
    }
}

#[tokio::test]
async fn a_client_that_waits_to_continue_is_told_to_only_if_its_request_passes() {
    let rig = Rig::closed().await;
    rig.set_egress(json!({"allow": [{"host": "HERE", "methods": ["PUT"]}]})).await;
    let rest =
        format!("/ HTTP/1.1\r\nHost: {NAME}\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n");
    let mut guest = rig.dial(NAME).await;
    guest.write_all(format!("POST {rest}").as_bytes()).await.unwrap();
    assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 403 "));

    let mut guest = rig.dial(NAME).await;
    guest.write_all(format!("PUT {rest}").as_bytes()).await.unwrap();
    let mut server = rig.accept().await;
    expect(&mut server, format!("PUT {rest}")).await;
    pass(&mut server, &mut guest, "HTTP/1.1 100 Continue\r\n\r\n").await;
    pass(&mut guest, &mut server, "body").await;
    pass(&mut server, &mut guest, "HTTP/1.1 204 No Content\r\n\r\n").await;
}

#[tokio::test]
async fn a_graphql_body_is_judged_and_then_sent_byte_for_byte() {
    let mut web = Web::new(queries_only()).await;
    for protocol in [H1, H2] {
        let post = |body: &'static str| request("POST /graphql", &JSON, full(body));
        let why = web.refusal(protocol, post(r#"{"query": "mutation { volumeDelete }"}"#)).await;
        assert!(why.contains("(mutation volumeDelete) was blocked"), "{why}");
        web.blocked();
        web.refusal(protocol, post(r#"{"query": "{"#)).await;
        web.assert_blocked(NAME, Http, Malformed);
        let query = "{ \"query\" :\n \"{ me }\" }";
        let mut client = web.client(protocol).await;
        assert_eq!(web.pass(&mut client, post(query)).await.body(), query);
    }
}

#[tokio::test]
async fn graphql_that_cannot_be_looked_at_is_refused() {
    let web = Web::new(queries_only()).await;
    let why = web.refusal(H1, request("GET /graphql", &WEBSOCKET, full(""))).await;
    assert!(why.contains("WebSocket"), "{why}");
    let (feed, endless) = streamed();
    feed.send(vec![b' '; MAX_BODY + 1]);
    for body in [endless, full(vec![b' '; MAX_BODY + 1])] {
        let why = web.refusal(H2, request("POST /graphql", &JSON, body)).await;
        assert!(why.contains(&MAX_BODY.to_string()), "{why}");
    }
    web.assert_never_dialled();
}

#[tokio::test]
async fn the_bodies_that_wait_to_be_judged_are_capped_per_sandbox() {
    let web = Web::new(queries_only()).await;
    let mut client = web.client(H2).await;
    let (mut feeds, mut pending) = (Vec::new(), Vec::new());
    for _ in 0..=MAX_LOOKED_BYTES / MAX_BODY {
        let (feed, body) = streamed();
        feed.send(vec![b' '; MAX_BODY]);
        feeds.push(feed);
        pending.push(client.send(request("POST /graphql", &JSON, body)).await);
    }
    assert_eq!(soon(select_all(pending)).await.0.unwrap().unwrap().status(), 429);
    assert_eq!(web.blocked()[0].2, LimitReached);
}

#[tokio::test]
async fn a_push_is_judged_by_its_refs_and_its_pack_streams() {
    let mut web =
        Web::new(json!({"allow": [{"host": "HERE", "git_push": {"branches": ["agent/*"]}}]})).await;
    let commands = |branch| {
        let line =
            format!("{} {} refs/heads/{branch}\0report-status", "0".repeat(40), "1".repeat(40));
        format!("{:04x}{line}0000", line.len() + 4)
    };
    let kind = [("content-type", "application/x-git-receive-pack-request")];
    let push = |body| request("POST /a.git/git-receive-pack", &kind, body);
    assert!(web.refusal(H1, push(full(commands("main")))).await.contains("push refs/heads/main"));
    web.refusal(H1, push(full(commands("agent/a")[..50].to_owned()))).await;
    web.assert_never_dialled();

    let (feed, body) = streamed();
    let _pending = web.client(H1).await.send(push(body)).await;
    feed.send(commands("agent/a"));
    let mut call = web.call().await;
    expect_data(call.request.body_mut(), &commands("agent/a")).await;
    feed.pass(call.request.body_mut(), "PACK").await;
}
