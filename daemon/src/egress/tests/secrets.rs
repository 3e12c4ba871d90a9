use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_protocol::rest::BlockedProtocol::Http;
use blastwall_protocol::rest::BlockedReason::{MisplacedSecret, NotAllowed};
use blastwall_protocol::rest::EventKind;
use hyper::{Request, Response};
use rcgen::CertificateParams;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{NAME, Rig, read_to_end, soon, strings};
use super::seen::websocket;
use super::web::*;
use crate::egress::Settings;
use crate::egress::policy::Scope;
use crate::egress::secret::{Granted, Keyring};

const PLACEHOLDER: &str = "bwsecret_0123456789abcdef0123456789abcdef";
const VALUE: &str = "the-real-value-1";

/// Binds a secret to `/v1/**` on the server.
fn grant(rig: &Rig, value: &str) {
    let (hosts, paths) = ([format!("{NAME}:{}", rig.port)], strings(&["/v1/**"]));
    let scope = Scope::compile(&hosts, None, Some(&paths), rig.egress.sets()).unwrap();
    let granted = Granted {
        name: "token".into(),
        placeholder: PLACEHOLDER.into(),
        value: value.into(),
        scope,
    };
    rig.session.set_secrets(Arc::new(Keyring::new(vec![granted])));
}

async fn granted() -> Web {
    let web = Web::new(json!({"allow": ["HERE"]})).await;
    grant(&web, VALUE);
    web
}

fn bearing(line: &str) -> Request<Body> {
    request(line, &[("authorization", &format!("Bearer {PLACEHOLDER}"))], full(""))
}

fn uses(rig: &Rig) -> usize {
    let events = rig.overseer.events.lock();
    assert!(!format!("{events:?}").contains(VALUE));
    events.iter().filter(|event| matches!(event, EventKind::SecretUsed { .. })).count()
}

#[tokio::test]
async fn a_value_goes_into_headers_and_nowhere_else() {
    let mut web = granted().await;
    let basic = |password| format!("Basic {}", BASE64_STANDARD.encode(format!("git:{password}")));
    for protocol in [H1, H2] {
        let mut client = web.client(protocol).await;
        let headers = [("authorization", &*basic(PLACEHOLDER)), ("x-key", PLACEHOLDER)];
        let sent = request(&format!("POST /v1/a?key={PLACEHOLDER}"), &headers, full(PLACEHOLDER));
        let seen = web.pass(&mut client, sent).await;
        assert_eq!(seen.headers()["authorization"], basic(VALUE));
        assert_eq!(seen.headers()["x-key"], VALUE);
        assert_eq!(seen.uri().query().unwrap(), format!("key={PLACEHOLDER}"));
        assert_eq!(seen.body(), PLACEHOLDER);
    }
    assert_eq!(uses(&web), 2);
}

#[tokio::test]
async fn a_placeholder_in_the_wrong_place_is_refused() {
    let web = granted().await;
    web.refusal(H2, bearing("GET /v2/a")).await;
    web.assert_blocked(NAME, Http, MisplacedSecret);
    web.assert_never_dialled();

    let rig = Rig::new(&["*"], &[]).await;
    grant(&rig, VALUE);
    for name in [NAME, "other.example.com"] {
        let mut guest = rig.dial(name).await;
        let head = format!("GET /v1/a HTTP/1.1\r\nHost: {name}\r\nX-Key: {PLACEHOLDER}\r\n\r\n");
        guest.write_all(head.as_bytes()).await.unwrap();
        assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 403 "));
        rig.assert_blocked(name, Http, MisplacedSecret);
    }
    assert_eq!(read_to_end(&mut rig.accept().await).await, "");
    assert_eq!(uses(&web) + uses(&rig), 0);
}

#[tokio::test]
async fn a_value_is_not_used_for_a_server_that_cannot_prove_its_name() {
    let leaf = CertificateParams::new([NAME.to_owned()]).unwrap();
    let web = Web::start(Settings::default(), &[H1], leaf, Some(authority("stranger"))).await;
    web.set_egress(json!({"allow": ["HERE"]})).await;
    grant(&web, VALUE);
    assert_eq!(text(web.client(H1).await.send(bearing("GET /v1/a")).await).await.0, 502);
    web.assert_no_call();
    assert_eq!(uses(&web), 0);
}

#[tokio::test]
async fn rotation_and_revocation_hold_for_the_next_request_on_an_open_connection() {
    let mut web = granted().await;
    let mut client = web.client(H1).await;
    for value in [VALUE, "the-real-value-2"] {
        grant(&web, value);
        let seen = web.pass(&mut client, bearing("GET /v1/a")).await;
        assert_eq!(seen.headers()["authorization"], format!("Bearer {value}"));
    }
    web.session.set_secrets(Arc::default());
    assert_eq!(text(client.send(bearing("GET /v1/a")).await).await.0, 403);
    web.assert_blocked(NAME, Http, MisplacedSecret);
}

#[tokio::test]
async fn a_secret_that_is_revoked_during_a_hold_is_not_sent() {
    let web = granted().await;
    web.set_egress(json!({"ask": [{"host": "HERE", "methods": ["GET"]}]})).await;
    let pending = web.client(H1).await.send(bearing("GET /v1/a")).await;
    let question = web.overseer.question().await;
    web.session.set_secrets(Arc::default());
    question.approve();
    assert_eq!(text(pending).await.0, 403);
    web.assert_no_call();
}

#[tokio::test]
async fn attaching_a_secret_cuts_what_passes_unread_to_its_host() {
    let web = Web::new(json!({"allow": ["HERE"]})).await;
    let mut guest = handshake(web.dial(NAME).await, NAME, H1, &web.public).await.unwrap();
    grant(&web, VALUE);
    soon(guest.read_u8()).await.unwrap_err();
}

#[tokio::test]
async fn an_echoed_value_is_masked_in_headers_bodies_and_websockets() {
    let mut web = granted().await;
    for protocol in [H1, H2] {
        let pending = web.client(protocol).await.send(bearing("GET /v1/a")).await;
        let (feed, body) = streamed();
        web.call()
            .await
            .respond
            .send(Response::builder().header("x-echo", VALUE).body(body).unwrap())
            .unwrap();
        let (head, mut body) = response(pending).await.into_parts();
        let mask = head.headers["x-echo"].to_str().unwrap();
        assert_ne!(mask, VALUE);
        feed.send(format!("< {}", &VALUE[..7]));
        expect_data(&mut body, "< ").await;
        feed.send(format!("{} >", &VALUE[7..]));
        drop(feed);
        expect_data(&mut body, &format!("{mask} >")).await;
    }
    let [mut guest, mut server] = websocket(&mut web, "GET /v1/ws").await;
    let frame = [&[0x81, VALUE.len() as u8], VALUE.as_bytes()].concat();
    server.write_all(&frame).await.unwrap();
    let mut received = vec![0; frame.len()];
    soon(guest.read_exact(&mut received)).await.unwrap();
    assert!(received[..2] == frame[..2] && received != frame);
}

#[tokio::test]
async fn only_secrets_refuses_a_credential_that_is_not_ours() {
    let mut web = granted().await;
    web.set_egress(json!({"allow": [{"host": "HERE", "only_secrets": true}]})).await;
    web.refusal(H1, request("PUT /v1/a", &[("authorization", "Bearer theirs")], full("loot")))
        .await;
    web.assert_blocked(NAME, Http, NotAllowed);
    let mut client = web.client(H1).await;
    web.pass(&mut client, bearing("PUT /v1/a")).await;
}
