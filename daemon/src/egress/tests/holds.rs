use std::time::Duration;

use blastwall_protocol::rest::BlockedProtocol::{Http, Tcp};
use blastwall_protocol::rest::BlockedReason::NotApproved;
use blastwall_protocol::rest::{EventKind, Outcome, Subject};
use hyper::Response;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::rig::{NAME, Rig, assert_reset, expect, pass};
use super::web::*;
use crate::egress::Ruling;

const PERIOD: Duration = Duration::from_secs(3600);

fn deletes_are_asked() -> Value {
    json!({"allow": ["HERE"], "ask": [{"host": "HERE", "methods": ["DELETE"]}]})
}

async fn asking() -> Rig {
    let rig = Rig::closed().await;
    rig.set_egress(json!({"default": "ask"})).await;
    rig
}

async fn let_the_period_pass() {
    tokio::time::pause();
    tokio::time::advance(PERIOD).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_held_connection_causes_no_packet_until_it_is_approved() {
    let rig = asking().await;
    let mut guest = rig.dial(NAME).await;
    let question = rig.overseer.question().await;
    assert_eq!(question.subject, Subject::Connection { host: NAME.into(), port: rig.port });
    question.rule(Ruling::Denied { why: "no".into() });
    assert_reset(&mut guest).await;
    rig.assert_blocked(NAME, Tcp, NotApproved);

    let mut guest = rig.dial(NAME).await;
    guest.write_all(b"\0early").await.unwrap();
    let question = rig.overseer.question().await;
    assert!(rig.upstream.lock().is_empty());
    rig.assert_server_untouched().await;
    question.approve();
    expect(&mut rig.accept().await, "\0early").await;
}

#[tokio::test]
async fn a_held_request_is_sent_only_once_it_is_approved() {
    for protocol in [H1, H2] {
        let mut web = Web::new(deletes_are_asked()).await;
        let pending = web.client(protocol).await.send(bare("DELETE /volumes/1?force")).await;
        let question = web.overseer.question().await;
        assert!(matches!(&question.subject, Subject::Request(held) if held.path == "/volumes/1"));
        assert_eq!(question.rule, Some(format!("DELETE {NAME}:{}", web.port)));
        assert_eq!(question.excerpt.as_deref(), Some("?force"));
        question.rule(Ruling::Denied { why: "not\r\ntoday".into() });
        let (status, why) = text(pending).await;
        assert!(status == 403 && why.ends_with("not approved: not  today\n"), "{why}");
        web.assert_blocked(NAME, Http, NotApproved);

        let pending = web.client(protocol).await.send(bare("DELETE /volumes/1")).await;
        let question = web.overseer.question().await;
        web.assert_never_dialled();
        question.approve();
        web.call().await.respond.send(Response::new(full("gone"))).unwrap();
        assert_eq!(text(pending).await.1, "gone");
        let approved = |event: &EventKind| matches!(event, EventKind::Request { verdict, .. } if verdict.outcome == Outcome::Approved);
        assert_eq!(web.overseer.events.lock().iter().filter(|event| approved(event)).count(), 1);
    }
}

#[tokio::test]
async fn an_approved_connection_s_requests_are_not_held_for_the_same_reason() {
    let rules = json!({"ask": ["HERE"], "deny": [{"host": "HERE", "methods": ["DELETE"]}]});
    let mut web = Web::new(rules).await;
    let approving = async { web.overseer.question().await.approve() };
    let (mut client, ()) = tokio::join!(web.client(H2), approving);
    web.pass(&mut client, bare("GET /")).await;
    assert_eq!(text(client.send(bare("DELETE /")).await).await.0, 403);
}

#[tokio::test]
async fn a_client_that_leaves_withdraws_its_question() {
    let rig = asking().await;
    let mut guest = rig.dial(NAME).await;
    guest.write_all(b"unread").await.unwrap();
    let question = rig.overseer.question().await;
    drop(guest);
    question.withdrawn().await;

    rig.set_egress(deletes_are_asked()).await;
    let mut guest = rig.dial(NAME).await;
    guest.write_all(format!("DELETE / HTTP/1.1\r\nHost: {NAME}\r\n\r\n").as_bytes()).await.unwrap();
    let question = rig.overseer.question().await;
    drop(guest);
    question.withdrawn().await;
    rig.assert_server_untouched().await;

    let mut web = Web::new(deletes_are_asked()).await;
    let mut client = web.client(H2).await;
    let pending = client.send(bare("DELETE /")).await;
    let question = web.overseer.question().await;
    web.pass(&mut client, bare("GET /")).await;
    pending.abort();
    question.withdrawn().await;
}

#[tokio::test]
async fn a_new_policy_decides_what_is_held_and_outranks_an_approval() {
    let mut web = Web::new(deletes_are_asked()).await;
    let mut client = web.client(H2).await;
    let pending = client.send(bare("DELETE /")).await;
    web.overseer.question().await.approve();
    // The test has the only thread, so the policy changes before the approval is read.
    web.set_egress(json!({"allow": ["HERE"], "deny": [{"host": "HERE", "methods": ["DELETE"]}]}))
        .await;
    assert_eq!(text(pending).await.0, 403);
    web.assert_never_dialled();

    web.set_egress(deletes_are_asked()).await;
    let _pending = client.send(bare("DELETE /")).await;
    let question = web.overseer.question().await;
    web.set_egress(json!({"allow": ["HERE"]})).await;
    question.withdrawn().await;
    assert_eq!(web.call().await.request.method(), "DELETE");
}

#[tokio::test]
async fn a_connection_is_cut_when_its_period_runs_out_unless_a_rule_now_allows_it() {
    for (later, survives) in
        [(json!({"default": "ask"}), false), (json!({"allow": ["HERE"]}), true)]
    {
        let rig = asking().await;
        let mut guest = rig.dial(NAME).await;
        rig.overseer.question().await.rule(Ruling::Approved { remaining: Some(PERIOD) });
        let mut server = rig.accept().await;
        rig.set_egress(later).await;
        pass(&mut guest, &mut server, "\0in time").await;
        let_the_period_pass().await;
        if survives {
            pass(&mut guest, &mut server, "later").await;
        } else {
            assert_reset(&mut server).await;
            rig.assert_blocked(NAME, Tcp, NotApproved);
        }
    }
}

#[tokio::test]
async fn a_request_is_cut_when_its_period_runs_out() {
    let mut web = Web::new(deletes_are_asked()).await;
    let mut client = web.client(H2).await;
    let pending = client.send(bare("DELETE /")).await;
    web.overseer.question().await.rule(Ruling::Approved { remaining: Some(PERIOD) });
    let (feed, body) = streamed();
    web.call().await.respond.send(Response::new(body)).unwrap();
    let mut body = response(pending).await.into_body();
    feed.pass(&mut body, "in time").await;
    let_the_period_pass().await;
    assert_cut(body).await;
    web.assert_blocked(NAME, Http, NotApproved);
}

#[tokio::test]
async fn a_name_is_not_resolved_for_requests_that_are_held_or_denied() {
    let mut web = Web::new(json!({"ask": [{"host": "HERE", "methods": ["DELETE"]}]})).await;
    let mut client = web.client(H2).await;
    assert_eq!(text(client.send(bare("GET /")).await).await.0, 403);
    assert_eq!(text(client.send(bare("HEAD /")).await).await, (403, String::new()));
    let (_, why) = text(client.send(bare(&format!("GET /{}", "a".repeat(8000)))).await).await;
    assert!(why.len() < 1000 && why.ends_with("no rule allows it\n"), "{why}");
    let _pending = client.send(bare("DELETE /")).await;
    let question = web.overseer.question().await;
    assert!(web.upstream.lock().is_empty());
    question.approve();
    web.call().await;
    assert!(!web.upstream.lock().is_empty());
}

#[tokio::test]
async fn a_suspended_sandbox_gets_nothing_new_through() {
    let mut web = Web::new(deletes_are_asked()).await;
    let mut client = web.client(H2).await;
    web.session.suspend(true);
    let (status, why) = text(client.send(bare("GET /")).await).await;
    assert!(status == 403 && why.contains("is being stopped"), "{why}");
    web.assert_never_dialled();
    web.session.suspend(false);
    web.pass(&mut client, bare("GET /")).await;
}
