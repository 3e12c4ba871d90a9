use blastwall_protocol::rest::BlockedProtocol::Http;
use blastwall_protocol::rest::BlockedReason::{LimitReached, Malformed, NotAllowed};
use hyper::Response;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{NAME, Rig, assert_reset, expect, pass, read_to_end, soon};
use super::tls::any_request;
use super::web::*;
use crate::egress::http::{MAX_REQUESTS, MAX_STREAMS};

pub const WEBSOCKET: [(&str, &str); 2] = [("connection", "Upgrade"), ("upgrade", "websocket")];

fn guarded() -> Value {
    json!({
        "allow": [{"host": "HERE", "methods": ["GET", "POST", "TRACE"], "paths": ["/v1/**"]}],
        "deny": [{"host": "HERE", "paths": ["/v1/admin/**"]}],
    })
}

/// The guest's and the server's ends.
pub async fn websocket(web: &mut Web, line: &str) -> [TokioIo<Upgraded>; 2] {
    let pending = web.client(H1).await.send(request(line, &WEBSOCKET, full(""))).await;
    let Call { request, respond } = web.call().await;
    let switch = Response::builder().status(101).header("connection", "Upgrade");
    respond.send(switch.header("upgrade", "websocket").body(full("")).unwrap()).unwrap();
    let guest = soon(hyper::upgrade::on(response(pending).await)).await.unwrap();
    [guest, soon(hyper::upgrade::on(request)).await.unwrap()].map(TokioIo::new)
}

#[tokio::test]
async fn a_denial_names_its_rule_or_says_that_none_allows_it() {
    let web = Web::new(guarded()).await;
    for protocol in [H1, H2] {
        let why = web.refusal(protocol, bare("GET /v1/admin/users?token=1")).await;
        let rule = format!("{NAME}:{} /v1/admin/**", web.port);
        assert_eq!(
            why,
            format!(
                "blastwall: GET {NAME}/v1/admin/users was blocked: the rule `{rule}` denies it\n"
            )
        );
        let blocked = web.watch.take().remove(0);
        assert_eq!(
            (blocked.rule, blocked.request.as_deref()),
            (Some(rule), Some("GET /v1/admin/users"))
        );
        assert!(web.refusal(protocol, bare("DELETE /v1/a")).await.ends_with("no rule allows it\n"));
        web.assert_blocked(NAME, Http, NotAllowed);
    }
    web.assert_never_dialled();
}

#[tokio::test]
async fn each_stream_is_judged_and_a_denial_spares_the_others() {
    let mut web = Web::new(guarded()).await;
    let mut client = web.client(H2).await;
    let (feed, mut body) = web.stream(&mut client, bare("GET /v1/events")).await;
    let upload = request("PUT /v1/a", &[], full(vec![0; 1_000_000]));
    assert_eq!(text(client.send(upload).await).await.0, 403);
    feed.pass(&mut body, "still here").await;
    assert_eq!(web.pass(&mut client, bare("GET /v1/b")).await.uri().path(), "/v1/b");
}

#[tokio::test]
async fn plain_http_gets_the_same_rules_even_when_pipelined() {
    let rig = Rig::closed().await;
    rig.set_egress(guarded()).await;
    let head = |line| format!("{line} HTTP/1.1\r\nHost: {NAME}\r\n\r\n");
    let mut guest = rig.dial(NAME).await;
    guest.write_all((head("GET /v1/a") + &head("DELETE /v1/a")).as_bytes()).await.unwrap();
    let mut server = rig.accept().await;
    expect(&mut server, head("GET /v1/a")).await;
    pass(&mut server, &mut guest, "HTTP/1.1 204 No Content\r\n\r\n").await;
    assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 403 "));
    assert_eq!(read_to_end(&mut server).await, "");
}

#[tokio::test]
async fn a_body_cannot_smuggle_a_request() {
    let rig = Rig::closed().await;
    rig.set_egress(guarded()).await;
    let start = format!("POST /v1/a HTTP/1.1\r\nHost: {NAME}\r\n");
    let (length, chunked) = ("Content-Length: 99\r\n", "Transfer-Encoding: chunked\r\n");
    let smuggler = |framing: &str| {
        format!("{start}{framing}\r\n0\r\n\r\nDELETE /v1/a HTTP/1.1\r\nHost: {NAME}\r\n\r\n")
    };
    let (both, done) = ([length, chunked].concat(), "HTTP/1.1 204 No Content\r\n\r\n");
    for framing in [&*both, &[chunked, length].concat(), "Transfer-Encoding: gzip, chunked\r\n"] {
        let mut guest = rig.dial(NAME).await;
        guest.write_all(format!("{start}\r\n").as_bytes()).await.unwrap();
        let mut server = rig.accept().await;
        expect(&mut server, format!("{start}\r\n")).await;
        pass(&mut server, &mut guest, done).await;
        guest.write_all(smuggler(framing).as_bytes()).await.unwrap();
        assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 403 "), "{framing}");
        assert_eq!(read_to_end(&mut server).await, "");
    }
    let mut guest = rig.dial(NAME).await;
    guest.write_all(smuggler(&both).as_bytes()).await.unwrap();
    assert!(read_to_end(&mut guest).await.starts_with("HTTP/1.1 403 "));
    rig.assert_server_untouched().await;

    // Pipelined, it is sent with one length, and nothing behind it is read.
    let mut guest = rig.dial(NAME).await;
    guest.write_all(format!("{start}\r\n{}", smuggler(&both)).as_bytes()).await.unwrap();
    let mut server = rig.accept().await;
    for sent in [format!("{start}\r\n"), format!("{start}{chunked}\r\n0\r\n\r\n")] {
        expect(&mut server, sent).await;
        server.write_all(done.as_bytes()).await.unwrap();
    }
    assert_eq!(read_to_end(&mut server).await, "");
}

#[tokio::test]
async fn only_a_request_that_changes_nothing_is_repeated_after_a_stale_connection() {
    let rig = Rig::closed().await;
    rig.set_egress(guarded()).await;
    let head = |method| format!("{method} /v1/a HTTP/1.1\r\nHost: {NAME}\r\n\r\n");
    let done = "HTTP/1.1 204 No Content\r\n\r\n";
    let mut guest = rig.dial(NAME).await;
    guest.write_all(head("GET").as_bytes()).await.unwrap();
    for next in ["GET", "POST"] {
        let mut server = rig.accept().await;
        expect(&mut server, head("GET")).await;
        pass(&mut server, &mut guest, done).await;
        pass(&mut guest, &mut server, head(next)).await;
    }
    assert_reset(&mut guest).await;
    rig.assert_server_untouched().await;
}

#[tokio::test]
async fn an_http2_client_is_told_the_cap_on_its_streams() {
    let web = Web::new(any_request()).await;
    let mut guest = web.tls(H2).await;
    guest.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let mut frame = [0; 9];
    soon(guest.read_exact(&mut frame)).await.unwrap();
    let mut settings = vec![0; frame[2].into()];
    soon(guest.read_exact(&mut settings)).await.unwrap();
    let cap = [&[0, 3][..], &MAX_STREAMS.to_be_bytes()].concat();
    assert!(settings.chunks(6).any(|setting| setting == cap), "{settings:?}");
}

#[tokio::test]
async fn the_path_that_was_judged_is_the_one_that_is_sent() {
    let mut web = Web::new(guarded()).await;
    for protocol in [H1, H2] {
        for path in ["/v1/../admin", "/v1/%61dmin/a", "/v1/a/%2e%2e/admin/a", "/v1//admin/a"] {
            web.refusal(protocol, bare(&format!("GET {path}"))).await;
        }
        let mut client = web.client(protocol).await;
        let seen = web.pass(&mut client, bare("GET /v1/%61?q=/../%61")).await;
        assert_eq!(seen.uri().path_and_query().unwrap(), "/v1/a?q=/../%61");
    }
}

#[tokio::test]
async fn a_request_that_a_server_could_read_another_way_is_refused() {
    let web = Web::new(any_request()).await;
    for (line, header) in [
        ("POST /", ("x-http-method-override", "DELETE")),
        ("POST /", ("x_http_method_override", "delete")),
        ("POST /", ("x-http-method", "DELETE")),
        ("POST /", ("x-method-override", "DELETE")),
        ("POST /?a=1&%5Fmethod=DELETE", ("accept", "*/*")),
        ("GET /", ("x-original-url", "/admin")),
        ("GET /", ("connection", "content-type")),
        ("GET /", ("upgrade", "h2c")),
        ("GET /", ("upgrade", "websocket, h2c")),
        ("POST /", ("upgrade", "websocket")),
        ("delete /", ("accept", "*/*")),
        ("TRACE /", ("accept", "*/*")),
        ("CONNECT app.example.com:22", ("accept", "*/*")),
    ] {
        web.refusal(H1, request(line, &[header], full(""))).await;
        web.assert_blocked(NAME, Http, Malformed);
    }
    web.assert_never_dialled();
}

#[tokio::test]
async fn a_redirect_goes_back_to_the_guest_and_its_next_hop_is_judged() {
    let mut web = Web::new(guarded()).await;
    let mut client = web.client(H1).await;
    let pending = client.send(bare("GET /v1/a")).await;
    let moved = Response::builder().status(307).header("location", "/v1/admin/a");
    web.call().await.respond.send(moved.body(full("")).unwrap()).unwrap();
    assert_eq!(response(pending).await.headers()["location"], "/v1/admin/a");
    assert_eq!(text(client.send(bare("GET /v1/admin/a")).await).await.0, 403);
    web.assert_no_call();
}

#[tokio::test]
async fn a_websocket_is_judged_as_its_request_and_then_carried() {
    let mut web = Web::new(guarded()).await;
    web.refusal(H1, request("GET /v1/admin/ws", &WEBSOCKET, full(""))).await;
    let [mut guest, mut server] = websocket(&mut web, "GET /v1/ws").await;
    guest.write_u8(1).await.unwrap();
    assert_eq!(soon(server.read_u8()).await.unwrap(), 1);
    server.write_u8(2).await.unwrap();
    server.shutdown().await.unwrap();
    let mut rest = Vec::new();
    soon(guest.read_to_end(&mut rest)).await.unwrap();
    assert_eq!(rest, [2]);
}

#[tokio::test]
async fn requests_under_way_are_capped_per_sandbox() {
    let mut web = Web::new(any_request()).await;
    let mut held = Vec::new();
    while held.len() < MAX_REQUESTS {
        let mut client = web.client(H2).await;
        for _ in 0..(MAX_STREAMS as usize).min(MAX_REQUESTS - held.len()) {
            held.push((client.send(bare("GET /")).await, web.call().await));
        }
    }
    assert_eq!(text(web.client(H2).await.send(bare("GET /")).await).await.0, 429);
    web.assert_blocked(NAME, Http, LimitReached);
    web.assert_no_call();
}
