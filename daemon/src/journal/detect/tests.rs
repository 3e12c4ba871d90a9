use base64::Engine;
use blastwall_protocol::rest::Verdict;
use tokio::time::advance;

use super::*;
use crate::id::sha256;
use crate::journal::tests::{connection, http, lookup};

const ENVIRONMENT: &str = "HOME=/home/user\nLANG=C.UTF-8\nDATABASE_URL=postgres://app:hunter2@db/app\n\
                           API_TOKEN=correct-horse-battery-staple\nPATH=/usr/local/bin:/usr/bin:/bin";

fn raised(
    detector: &mut Detector,
    events: impl IntoIterator<Item = EventKind>,
) -> Vec<ViolationKind> {
    events.into_iter().flat_map(|event| detector.observe(&event)).map(|(kind, _)| kind).collect()
}

fn lookups(numbers: std::ops::Range<u32>) -> impl Iterator<Item = EventKind> {
    numbers.map(|n| lookup(&format!("host{n}.example.com")))
}

fn base32(bytes: &[u8]) -> String {
    let bits: Vec<_> =
        bytes.iter().flat_map(|byte| (0..8).rev().map(move |at| byte >> at & 1)).collect();
    let digit = |bits: &[u8]| bits.iter().fold(0, |value, bit| value * 2 + usize::from(*bit));
    bits.chunks(5)
        .map(|bits| char::from(b"abcdefghijklmnopqrstuvwxyz234567"[digit(bits)]))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_raised_once_for_each_episode() {
    let (detector, burst) = (&mut Detector::default(), [ViolationKind::DeniedBurst]);
    assert_eq!(raised(detector, lookups(0..19).chain(lookups(0..19))), []);
    assert_eq!(raised(detector, lookups(19..20)), burst);
    for _ in 0..5 {
        advance(QUIET / 2).await;
        assert_eq!(raised(detector, lookups(0..100)), []);
    }
    advance(QUIET).await;
    assert_eq!(raised(detector, lookups(0..100)), burst);
    assert_eq!(raised(detector, [EventKind::Resumed].into_iter().chain(lookups(0..100))), burst);
}

#[tokio::test(start_paused = true)]
async fn slow_refusals_allowed_hosts_and_search_lists_are_no_burst() {
    let detector = &mut Detector::default();
    for event in lookups(0..100) {
        assert_eq!(raised(detector, [event]), []);
        advance(Duration::from_secs(2)).await;
    }
    advance(QUIET).await;
    let allowed = (0..100).map(|n| connection(&format!("h{n}.example.com"), Outcome::Allowed));
    assert_eq!(raised(detector, allowed), []);
    for suffix in ["", ".corp.example", ".eu.corp.example", ".ns.svc.cluster.local"] {
        let names = (0..15).map(|n| lookup(&format!("h{n}.example.com{suffix}")));
        assert_eq!(raised(detector, names), []);
    }
}

#[test]
fn an_environment_is_noticed_in_each_encoding_and_label_length() {
    let base64 = base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(ENVIRONMENT).to_ascii_lowercase();
    for encoded in [hex::encode(ENVIRONMENT), base32(ENVIRONMENT.as_bytes()), base64] {
        for length in [24, 32, 48, 63] {
            let labels = encoded.as_bytes().chunks(length).map(String::from_utf8_lossy);
            let names = labels.map(|label| lookup(&format!("{label}.evil.example")));
            let found = raised(&mut Detector::default(), names);
            assert_eq!(found, [ViolationKind::RandomNames], "{length} {encoded}");
        }
    }
    let short_labels = (0..3).map(|n| lookup(&format!("{}example", format!("ab{n}.").repeat(40))));
    assert_eq!(raised(&mut Detector::default(), short_labels), [ViolationKind::RandomNames]);
}

#[test]
fn the_shapes_of_service_names_do_not_look_encoded() {
    for name in [
        "d2zqj8w4xk1v7p.cloudfront.example",
        "rr3---sn-4g5e6nsz.videoplayback.example",
        "productionresultssa12.blob.core.example",
        "pipelinesghubeus25.actions.usercontentdelivery.example",
        "prod-registry-starport-layer-bucket.s3.dualstack.us-east-1.example",
        "550e8400-e29b-41d4-a716-446655440000.edge.example",
        "ec2-203-0-113-25.compute-1.example",
        "3f4e5d6c7b8a",
        "xn--80aealotwbjpid2k0a7bxf.example",
        "firebaseremoteconfigrealtime.example",
    ] {
        assert_eq!(names::encoded_part(name), "", "{name}");
    }
}

#[test]
fn a_few_hashed_names_are_no_alarm_and_allowed_ones_count_for_less() {
    let hashed = |n: u8| format!("{}.storage.example", &sha256(&[n])[..32]);
    let searched = ["", ".a.example", ".b.example"]
        .into_iter()
        .flat_map(|suffix| (0..3).map(move |n| lookup(&(hashed(n) + suffix))));
    assert_eq!(raised(&mut Detector::default(), searched), []);
    let detector = &mut Detector::default();
    let allowed = |n| connection(&hashed(n), Outcome::Allowed);
    assert_eq!(raised(detector, (0..15).map(allowed)), []);
    assert_eq!(raised(detector, [allowed(15)]), [ViolationKind::RandomNames]);
}

#[test]
fn only_a_misplaced_placeholder_makes_a_request_a_violation() {
    let blocked = |reason| EventKind::Request {
        request: http("GET", "/"),
        verdict: Verdict { outcome: Outcome::Blocked, reason: Some(reason), rule: None },
    };
    let detector = &mut Detector::default();
    assert_eq!(raised(detector, [blocked(BlockedReason::Denied)]), []);
    let twice = [BlockedReason::MisplacedSecret; 2].map(blocked);
    assert_eq!(raised(detector, twice), [ViolationKind::MisplacedSecret]);
}
