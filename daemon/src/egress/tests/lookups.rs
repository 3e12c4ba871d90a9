use blastwall_protocol::guest::addresses::GATEWAY;
use blastwall_protocol::rest::BlockedProtocol::Dns;
use blastwall_protocol::rest::BlockedReason::{Denied, LimitReached, Malformed, NotAllowed};
use hickory_proto::op::Message;
use hickory_proto::op::ResponseCode::{FormErr, NXDomain, NoError};
use hickory_proto::rr::RecordType::{A, AAAA, ANY, HTTPS, MX, PTR, SVCB, TXT};
use hickory_proto::rr::{Name, RData, Record, rdata};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{NAME, Rig, query, soon};
use crate::egress::blocked::MAX_DISTINCT;
use crate::egress::gate::Rate;
use crate::egress::synthetic::MAX_NAMES;

#[tokio::test]
async fn a_denied_name_does_not_exist_and_nothing_goes_upstream() {
    let rig = Rig::new(&["*.example.com"], &["admin.example.com"]).await;
    for kind in [A, AAAA] {
        assert_eq!(rig.ask("Other.example.net", kind).await.metadata.response_code, NXDomain);
    }
    assert_eq!(rig.blocked(), [("other.example.net".to_owned(), Dns, NotAllowed, 2)]);

    let mut stream = rig.try_dial(GATEWAY, 53).await.unwrap();
    for (name, code) in [("admin.example.com", NXDomain), (NAME, NoError)] {
        let query = query(name, A).to_vec().unwrap();
        stream.write_u16(query.len() as u16).await.unwrap();
        stream.write_all(&query).await.unwrap();
        let mut reply = vec![0; soon(stream.read_u16()).await.unwrap().into()];
        stream.read_exact(&mut reply).await.unwrap();
        assert_eq!(Message::from_vec(&reply).unwrap().metadata.response_code, code);
    }
    rig.assert_blocked("admin.example.com", Dns, Denied);
    assert!(rig.upstream.lock().is_empty());
}

#[tokio::test]
async fn lookups_under_a_wildcard_stay_local_and_are_capped() {
    let rig = Rig::new(&["*.example.com"], &[]).await;
    let names: Vec<_> = (1..MAX_NAMES).map(|n| format!("n{n}.example.com")).collect();
    rig.session.replace_names(&names).unwrap();
    let last = rig.address_of("c2VjcmV0.example.com").await;
    assert_eq!(last.octets()[..2], [198, 19]);
    assert_eq!(rig.ask("more.example.com", A).await.metadata.response_code, NXDomain);
    rig.assert_blocked("more.example.com", Dns, LimitReached);
    assert_eq!(rig.address_of("C2VJCMV0.example.com").await, last);
    assert!(rig.upstream.lock().is_empty());
}

#[tokio::test]
async fn only_a_records_have_data() {
    let rig = Rig::serving().await;
    for kind in [AAAA, TXT, MX, ANY, HTTPS, SVCB] {
        let reply = rig.ask(NAME, kind).await;
        assert_eq!((reply.metadata.response_code, reply.all_sections().count()), (NoError, 0));
    }
    assert_eq!(rig.ask("2.0.18.198.in-addr.arpa", PTR).await.metadata.response_code, NXDomain);
    assert_eq!(rig.blocked(), []);
    assert!(rig.upstream.lock().is_empty());
}

#[tokio::test]
async fn under_a_star_only_the_name_goes_upstream() {
    let rig = Rig::new(&["*"], &[]).await;
    let mut stuffed = query("SeCrEt.example.com", A);
    let text = RData::TXT(rdata::TXT::try_new([b"secret".to_vec()].into_iter()).unwrap());
    stuffed.add_additional(Record::from_rdata(Name::root(), 0, text));
    let reply = rig.send_query(&stuffed.to_vec().unwrap()).await;
    assert_eq!((reply.answers.len(), reply.additionals.len()), (1, 0));
    assert!(!rig.upstream.lock().is_empty());
    for sent in rig.upstream.lock().iter() {
        assert_eq!(sent.queries[0].name.to_ascii(), "secret.example.com.");
        assert_eq!(sent.all_sections().count(), 0);
    }
    assert_eq!(rig.ask("missing.example.com", A).await.metadata.response_code, NXDomain);
    assert_eq!(rig.blocked(), []);
}

#[tokio::test]
async fn odd_queries_are_refused() {
    let rig = Rig::new(&["*"], &[]).await;
    for label in [&b"a.b"[..], b"a\0", b"\x1b[2J", b"\xc3\xbc"] {
        let mut odd = query(NAME, A);
        odd.queries[0].name = Name::from_labels([label, b"example", b"com"]).unwrap();
        assert_eq!(rig.send_query(&odd.to_vec().unwrap()).await.metadata.response_code, NXDomain);
        let (host, _, reason, _) = rig.blocked().remove(0);
        assert!(reason == Malformed && host.bytes().all(|b| b.is_ascii_graphic()), "{host:?}");
    }
    let mut double = query(NAME, A);
    double.add_queries(query("b.example.com", A).queries);
    let double = double.to_vec().unwrap();
    for bytes in [&double[..], &query(NAME, A).to_vec().unwrap()[..15]] {
        assert_eq!(rig.send_query(bytes).await.metadata.response_code, FormErr);
    }
    assert!(rig.upstream.lock().is_empty());
}

#[tokio::test]
async fn a_watch_is_bounded_and_starts_empty() {
    let rig = Rig::new(&[], &[]).await;
    for n in (0..MAX_DISTINCT + 5).chain([0]) {
        rig.ask(&format!("n{n}.example.com"), A).await;
    }
    let blocked = rig.blocked();
    assert_eq!((blocked.len(), blocked[0].3), (MAX_DISTINCT, 2));
    assert_eq!(rig.session.watch_blocked().take(), []);
}

#[tokio::test(start_paused = true)]
async fn a_flood_is_held_to_a_burst_and_then_a_rate() {
    let rate = Rate::default();
    let admitted = || (0..10_000).filter(|_| rate.admit()).count();
    assert_eq!(admitted(), 5000);
    tokio::time::advance(std::time::Duration::from_secs(1)).await;
    assert_eq!(admitted(), 1000);
}
