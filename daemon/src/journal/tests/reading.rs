use std::pin::pin;
use std::time::Duration;

use blastwall_protocol::rest::{HostSummary, Peaks, SecretSummary, ViolationKind};
use futures::{StreamExt, TryStreamExt};

use super::*;
use crate::egress::policy::Seen;
use crate::id::Id;
use crate::store::EventRecord;

impl Rig {
    async fn wait_until_stored(&self, count: usize) {
        let stored = async {
            while self.stored().await != count {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), stored).await.unwrap();
    }
}

#[tokio::test]
async fn events_are_written_unasked_and_at_once_for_a_reader() {
    let rig = Rig::new().await;
    rig.wait_until_stored(1).await;
    rig.journal.record(EventKind::Paused { reason: None });
    assert_eq!(types(&rig.events().await), "created paused");
    assert_eq!(rig.stored().await, 2);
}

#[tokio::test]
async fn pages_join_what_is_stored_to_what_is_not() {
    let rig = Rig::without_writer().await;
    for n in 0..6 {
        rig.journal.record(lookup(&format!("{n}.example.com")));
        rig.journal.record(EventKind::Paused { reason: None });
        if n == 2 {
            rig.journals.write_due().await.unwrap();
        }
    }
    let mut filter = EventFilter { types: vec!["lookup", "ended"], after: None, limit: 2 };
    let (reading, mut pages) = (rig.journals.read(&rig.record).await, Vec::new());
    loop {
        let page = reading.page(&filter).await.unwrap();
        pages.push(page.items.into_iter().map(|event| event.kind).collect::<Vec<_>>());
        let Some(cursor) = page.next_cursor else { break };
        filter.after = cursor.parse().ok();
    }
    let pair = |n: u32| [n, n + 1].map(|n| lookup(&format!("{n}.example.com")));
    assert_eq!((rig.stored().await, pages), (7, [0, 2, 4].map(|n| pair(n).to_vec()).to_vec()));
}

#[tokio::test]
async fn a_receipt_sums_up_and_reads_the_same_from_the_store_alone() {
    let mut rig = Rig::new().await;
    let used = Peaks { cpu_ms: 1, memory_bytes: 2, disk_bytes: 3 };
    rig.journal.measured(Id::generate(), used);
    let host = "api.example.com";
    let secret = || EventKind::SecretUsed { secret: "token".into(), request: http("GET", "/") };
    for kind in [
        command("p", "curl"),
        held(ApprovalState::Pending),
        connection(host, Outcome::Allowed),
        request("GET", "/", Outcome::Observed),
        request("GET", "/", Outcome::Approved),
        request("DELETE", "/", Outcome::Blocked),
        secret(),
        secret(),
        closed(host),
        held(ApprovalState::Denied),
        EventKind::PolicyChanged { digest: "sha256:0".into() },
        exited("p"),
    ] {
        assert!(EventRecord::TYPES.contains(&type_of(&kind).as_str()));
        rig.journal.record(kind);
        rig.journals.flush().await;
    }
    rig.store_ending().await;
    rig.journal.end(ended());
    let receipt = rig.receipt().await;
    assert_eq!(receipt.image_digest.as_deref(), Some("sha256:abc"));
    assert_eq!((receipt.peaks, receipt.policy_changes), (used, 1));
    assert_eq!((receipt.commands.len(), receipt.commands[0].exit_code), (1, Some(7)));
    let (host, port) = (host.to_owned(), Some(443));
    let secret = SecretSummary { secret: "token".into(), host: host.clone(), uses: 2 };
    let host = HostSummary {
        host,
        port,
        allowed: 2,
        observed: 1,
        blocked: 1,
        sent_bytes: 3,
        received_bytes: 5,
    };
    assert_eq!((&receipt.hosts[..], &receipt.secrets[..]), (&[host][..], &[secret][..]));
    assert_eq!((receipt.approvals.len(), receipt.approvals[0].state), (1, ApprovalState::Denied));

    rig.restart().await;
    assert_eq!(rig.receipt().await, receipt);
    let passed = rig.journals.read(&rig.record).await.passed().await.unwrap();
    assert!(
        matches!(&passed[..], [Seen::Connection { .. }, Seen::Request(r)] if r.method == "GET")
    );
}

#[tokio::test]
async fn the_ending_comes_after_all_that_it_cuts_off() {
    let mut rig = Rig::new().await;
    rig.journal.record(command("p", "sleep 9"));
    rig.journal.record(connection("example.com", Outcome::Allowed));
    rig.store_ending().await;
    rig.journal.end(ended());
    let late = async {
        tokio::task::yield_now().await;
        rig.journal.record(closed("example.com"));
    };
    let (events, ()) = tokio::join!(rig.events(), late);
    assert_eq!(types(&events), "created command connection connection_closed command_exited ended");
    rig.journal.record(lookup("example.com"));
    assert_eq!(rig.events().await, events);
}

#[tokio::test]
async fn an_ending_does_not_wait_for_ever() {
    let mut rig = Rig::new().await;
    rig.journal.record(held(ApprovalState::Pending));
    rig.store_ending().await;
    rig.journal.end(ended());
    rig.journals.shut_down().await;
    assert_eq!(rig.stored().await, 4);
    assert_eq!(rig.receipt().await.approvals[0].state, ApprovalState::Withdrawn);
}

#[tokio::test]
async fn a_follower_gets_each_event_once_and_stops_after_the_last() {
    let rig = Rig::new().await;
    let follow = async |types: &[&'static str]| {
        let filter = EventFilter { types: types.into(), after: None, limit: 3 };
        rig.journals.read(&rig.record).await.follow(filter).try_collect::<Vec<_>>().await.unwrap()
    };
    let write = async {
        for n in 0..40 {
            rig.journal.record(command(n, "true"));
            rig.journal.record(exited(n));
            if n % 3 == 0 {
                rig.journals.flush().await;
            }
        }
        rig.journal.end(ended());
    };
    let (all, some, ()) = tokio::join!(follow(&[]), follow(&["command"]), write);
    assert_eq!((all.len(), some.len()), (82, 40));
    assert_eq!(all, rig.events().await);
    assert!(all.is_sorted_by(|a, b| a.id < b.id));
}

#[tokio::test]
async fn a_silent_stream_has_keepalives_whose_id_is_a_cursor() {
    let rig = Rig::new().await;
    let mut events = pin!(rig.journals.read(&rig.record).await.follow(ALL));
    let created = events.next().await.unwrap().unwrap();
    tokio::time::pause();
    let keepalive = events.next().await.unwrap().unwrap();
    assert_eq!((keepalive.kind, keepalive.id), (EventKind::Keepalive, created.id));
}

#[tokio::test]
async fn a_full_disk_hides_nothing_and_loses_nothing() {
    let rig = Rig::new().await;
    rig.wait_until_stored(1).await;
    rig.store.refuse_inserts("events").await;
    rig.journal.record(lookup("example.com"));
    assert_eq!(types(&rig.events().await), "created lookup");
    assert_eq!((rig.receipt().await.hosts[0].blocked, rig.stored().await), (1, 1));
    rig.store.allow_inserts("events").await;
    rig.wait_until_stored(2).await;
}

#[tokio::test]
async fn a_forgotten_sandbox_takes_its_journal_along_and_fails_no_write() {
    let rig = Rig::without_writer().await;
    rig.journal.record(lookup("example.com"));
    rig.journals.write_due().await.unwrap();
    rig.store.forget_sandbox(rig.record.id).await.unwrap();
    rig.journal.record(lookup("example.com"));
    rig.journals.write_due().await.unwrap();
    drop(rig.journal);
    assert!(rig.journals.find(rig.record.id).is_none());
    assert!(rig.store.events(rig.record.id, &ALL).await.unwrap().is_empty());
    assert!(rig.store.summary_lines::<()>(rig.record.id).await.unwrap().is_empty());
}

#[tokio::test]
async fn the_alarm_sounds_after_the_event_that_raises_it_and_may_record() {
    let rig = Rig::new().await;
    let journal = Arc::downgrade(&rig.journal);
    rig.journal.on_violation(move |_, _| {
        journal.upgrade().unwrap().record(EventKind::Paused { reason: None })
    });
    (0..50).for_each(|n| rig.journal.record(lookup(&format!("h{n}.example.com"))));
    (0..2).for_each(|_| rig.journal.suspect(ViolationKind::AgentProtocol, String::new()));
    let events = rig.events().await;
    let alarms =
        (0..events.len()).filter(|&at| events[at].kind == EventKind::Paused { reason: None });
    assert_eq!(alarms.collect::<Vec<_>>(), [21, 52]);
}
