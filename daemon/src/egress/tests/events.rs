use blastwall_protocol::rest::EventKind;
use hickory_proto::rr::RecordType;
use serde_json::{Value, json};

use super::rig::{NAME, Rig, pass};
use super::web::*;

/// The given fields of each event so far.
fn events(rig: &Rig, fields: &[&str]) -> Value {
    let pick = |event| {
        let event = serde_json::to_value(event).unwrap();
        fields.iter().map(|field| event[field].clone()).collect::<Value>()
    };
    std::mem::take(&mut *rig.overseer.events.lock()).into_iter().map(pick).collect()
}

#[tokio::test]
async fn a_connection_s_bytes_are_reported_even_when_its_machine_goes() {
    let mut rig = Rig::serving().await;
    let (mut guest, mut server) = rig.connect(NAME).await;
    pass(&mut guest, &mut server, [0; 300]).await;
    pass(&mut server, &mut guest, [0; 70_000]).await;
    let rule = format!("{NAME}:{}", rig.port);
    assert_eq!(
        events(&rig, &["type", "outcome", "rule"]),
        json!([["connection", "allowed", rule]])
    );
    rig.gate = None;
    let bytes = rig.overseer.event(|event| match event {
        EventKind::ConnectionClosed { sent_bytes, received_bytes, .. } => {
            Some((*sent_bytes, *received_bytes))
        }
        _ => None,
    });
    assert_eq!(bytes.await, (300, 70_000));
}

#[tokio::test]
async fn what_is_refused_is_reported_once_and_never_as_closed() {
    let rig = Rig::new(&[NAME, "unlisted.example.net:PORT"], &[]).await;
    rig.ask("other.example.com", RecordType::A).await;
    for name in [NAME, "unlisted.example.net"] {
        rig.assert_refused(rig.address_of(name).await, rig.port).await;
    }
    let expected = json!([
        ["lookup", "other.example.com", "not_allowed"],
        ["connection", NAME, "not_allowed"],
        ["connection", "unlisted.example.net", "private_address"],
    ]);
    assert_eq!(events(&rig, &["type", "host", "reason"]), expected);
}

#[tokio::test]
async fn what_only_observe_lets_through_is_reported_as_observed() {
    let rules = json!({"mode": "observe", "deny": [{"host": "HERE", "methods": ["DELETE"]}]});
    let mut web = Web::new(rules).await;
    let mut client = web.client(H2).await;
    web.pass(&mut client, bare("GET /a?password=1")).await;
    text(client.send(bare("DELETE /a")).await).await;
    let expected = json!([
        ["lookup", "observed", null],
        ["connection", "observed", null],
        ["request", "observed", "/a"],
        ["request", "blocked", "/a"],
    ]);
    assert_eq!(events(&web, &["type", "outcome", "path"]), expected);
}
