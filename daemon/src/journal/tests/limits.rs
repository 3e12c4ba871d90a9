use std::collections::BTreeMap;
use std::time::Duration;

use blastwall_protocol::rest::{HostSummary, Policy, Reaction, Violation, ViolationKind};

use super::*;
use crate::id::Id;
use crate::journal::book::Book;
use crate::journal::cut::{self, EVENT_BYTES};
use crate::journal::lines::Line;

/// A book, and a disk that it is written to at once.
#[derive(Default)]
struct Desk {
    book: Book,
    events: Vec<EventKind>,
    lines: BTreeMap<u32, Arc<Line>>,
}

impl Desk {
    fn record(&mut self, events: impl IntoIterator<Item = EventKind>) {
        events.into_iter().for_each(|kind| self.book.record(Utc::now(), kind));
        self.write();
    }

    fn write(&mut self) {
        let batch = self.book.begin_write("a", Id::generate());
        self.book.written(&batch);
        self.events.extend(batch.events.iter().map(|event| event.kind.clone()));
        self.lines.extend(batch.lines);
    }

    fn count(&self, name: &str) -> usize {
        self.events.iter().filter(|kind| type_of(kind) == name).count()
    }

    fn hosts(&self) -> BTreeMap<&str, &HostSummary> {
        let lines = self.lines.values().filter_map(|line| match &**line {
            Line::Host(host) => Some((host.host.as_str(), host)),
            _ => None,
        });
        lines.collect()
    }
}

#[tokio::test(start_paused = true)]
async fn events_past_a_rate_are_dropped_and_counted() {
    let mut desk = Desk::default();
    desk.record((0..600).map(|_| lookup("a.example.com")));
    assert_eq!(desk.count("lookup"), 500);
    assert_eq!(desk.events.last(), Some(&EventKind::Dropped { count: 100 }));
    tokio::time::advance(Duration::from_secs(1)).await;
    desk.record((0..600).map(|_| lookup("a.example.com")));
    assert_eq!(desk.count("lookup"), 550);
    assert_eq!(desk.hosts()["a.example.com"].blocked, 1200);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_lookups_crowds_nothing_else_out() {
    let mut desk = Desk::default();
    for round in 0..30 {
        desk.record((0..600).map(|n| lookup(&format!("n{round}x{n}.evil.example"))));
        tokio::time::advance(Duration::from_secs(10)).await;
    }
    let violation =
        Violation { kind: ViolationKind::DeniedBurst, detail: "".into(), reaction: Reaction::End };
    desk.record([
        command("p", "true"),
        connection("blocked.example.com", Outcome::Blocked),
        connection("example.com", Outcome::Allowed),
        closed("example.com"),
        held(ApprovalState::Denied),
        EventKind::Violation(violation),
        exited("p"),
        lookup("a.evil.example"),
    ]);
    desk.book.seal(ended());
    desk.write();

    assert_eq!(desk.count("lookup"), 10_000);
    let others = desk.events.iter().map(type_of).filter(|t| t != "lookup" && t != "dropped");
    assert_eq!(
        others.collect::<Vec<_>>().join(" "),
        "command connection connection connection_closed approval violation command_exited ended"
    );
    let dropped = desk.events.iter().map(|kind| match kind {
        EventKind::Dropped { count } => *count,
        _ => 0,
    });
    let omitted = desk.book.summary.totals.omitted;
    assert_eq!((dropped.sum::<u64>(), omitted.events, omitted.hosts), (8_001, 8_001, 17_501));
    let hosts = desk.hosts();
    assert_eq!((hosts.len(), hosts["*.evil.example"].blocked), (503, 17_501));
    assert_eq!((hosts["example.com"].sent_bytes, hosts["blocked.example.com"].blocked), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn the_hosts_add_up_to_all_traffic_however_many_there_are() {
    let mut desk = Desk::default();
    for host in (0..1500).map(|n| format!("www.site{n}.example")) {
        desk.record([connection(&host, Outcome::Observed), closed(&host)]);
    }
    let hosts = desk.hosts();
    let sum = |of: fn(&HostSummary) -> u64| hosts.values().map(|host| of(host)).sum::<u64>();
    assert_eq!((sum(|host| host.observed), sum(|host| host.received_bytes)), (1500, 7500));
    assert_eq!((hosts.len(), hosts["*"].observed), (1101, 400));
}

#[tokio::test(start_paused = true)]
async fn large_events_meet_the_limit_on_bytes_before_that_on_their_number() {
    let (mut desk, path) = (Desk::default(), "/a".repeat(4000));
    for _ in 0..6 {
        desk.record((0..100).map(|_| request("GET", &path, Outcome::Blocked)));
        tokio::time::advance(Duration::from_secs(10)).await;
    }
    let size = cut::size(&request("GET", &path, Outcome::Blocked));
    assert_eq!(desk.count("request"), (4 << 20) / size);
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_a_full_disk_is_bounded_and_leaves_room_for_commands() {
    let (mut book, path) = (Book::default(), "/a".repeat(4000));
    for _ in 0..400 {
        book.record(Utc::now(), request("GET", &path, Outcome::Allowed));
    }
    let waiting = book.unwritten().count();
    assert_eq!(
        waiting,
        (2usize << 20).div_ceil(cut::size(&request("GET", &path, Outcome::Allowed)))
    );
    book.record(Utc::now(), command("p", "true"));
    assert_eq!(book.unwritten().count(), waiting + 1);
}

#[tokio::test(start_paused = true)]
async fn a_rare_request_is_kept_for_the_suggestion_after_thousands_of_downloads() {
    let mut desk = Desk::default();
    desk.record((0..3000).map(|n| request("GET", &format!("/files/{n}"), Outcome::Observed)));
    desk.record([request("POST", "/audit", Outcome::Observed)]);
    let kept = desk.lines.values().filter_map(|line| match &**line {
        Line::Request(request) => Some(request),
        _ => None,
    });
    let kept: Vec<_> = kept.collect();
    assert_eq!((kept.len(), kept[2000]), (2001, &http("POST", "/audit")));
}

#[test]
fn whatever_makes_an_event_long_is_cut() {
    let mut policy = Policy::default();
    policy.egress.allow = (0..10_000).map(|n| format!("h{n}.example.com").into()).collect();
    let subjects = [
        Subject::Policy { policy: policy.into() },
        Subject::Command {
            command: None,
            argv: Some(vec!["\u{1}".repeat(5000); 50]),
            env: (0..500).map(|n| (format!("{n}").repeat(200), "€".repeat(200))).collect(),
            cwd: None,
            user: None,
            stdin: Some("x".repeat(1 << 20)),
            interactive: false,
            filesystem: None,
        },
    ];
    for subject in subjects {
        let (kind, bytes) = cut::fit(approval(ApprovalState::Pending, subject));
        let json = serde_json::to_string(&kind).unwrap();
        assert!(bytes == json.len() && bytes <= EVENT_BYTES && json.contains('…'), "{json}");
    }
    let cut = cut::fit(command("p", &"€".repeat(40_000))).0;
    assert_eq!(cut, command("p", &("€".repeat(1365) + "…")));
    let short = command("p", &"x".repeat(8000));
    assert_eq!(cut::fit(short.clone()).0, short);
}
