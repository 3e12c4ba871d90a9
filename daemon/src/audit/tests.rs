use blastwall_protocol::rest::{AuditFlawKind, AuditHead, AuditLink};

use super::*;
use crate::limits;
use crate::store::{self, AuditFilter};

async fn open() -> (Arc<Audit>, tempfile::TempDir) {
    let (store, dir) = store::tests::open().await;
    (Audit::open(&Config::default(), store, &Vault::new("key"), &[]).await.unwrap(), dir)
}

async fn note(audit: &Audit, objects: std::ops::RangeInclusive<usize>) {
    objects.for_each(|n| audit.note("a", "run.queued", &n.to_string(), json!({"ratio": 0.1})));
    audit.flush().await;
}

async fn flaw(audit: &Audit, noted: Option<&AuditLink>) -> Option<(AuditFlawKind, u64)> {
    let verdict = audit.verify(audit.account("a"), noted.cloned()).await.unwrap();
    assert_eq!(verdict.intact, verdict.flaw.is_none());
    verdict.flaw.map(|flaw| (flaw.kind, flaw.sequence))
}

async fn head(audit: &Audit) -> AuditLink {
    audit.heads(Some("a")).await.unwrap().pop().unwrap().head.parse().unwrap()
}

async fn newest(audit: &Audit) -> Vec<Value> {
    let filter = AuditFilter { newest_first: true, ..audit.account("a").entries() };
    audit.page(&filter, 100).await.unwrap().items
}

#[tokio::test]
async fn each_kind_of_change_is_named_and_later_writes_do_not_hide_it() {
    use AuditFlawKind::*;
    let copy = "INSERT INTO audit_entries SELECT id || '0', tenant, type, key_id, sandbox_id,
                object_id, record FROM audit_entries WHERE object_id =";
    let update = "UPDATE audit_entries SET";
    for (sql, expected) in [
        (
            format!("{update} record = replace(record, '0.1', '0.2') WHERE object_id = '3'"),
            (Altered, 3),
        ),
        (
            format!("{update} record = '{{\"a\":1,' || substr(record, 2) WHERE object_id = '5'"),
            (Altered, 5),
        ),
        (format!("{update} type = 'run.hidden' WHERE object_id = '2'"), (Altered, 2)),
        (format!("{update} record = 'x' WHERE object_id = '1'"), (Altered, 1)),
        (format!("{update} tenant = 'b' WHERE object_id = '4'"), (Removed, 4)),
        ("DELETE FROM audit_entries WHERE object_id = '1'".into(), (Removed, 1)),
        ("DELETE FROM audit_entries WHERE object_id > '3'".into(), (Removed, 4)),
        (format!("{copy} '2'"), (Inserted, 3)),
        (format!("{copy} '5'"), (Inserted, 6)),
    ] {
        let (audit, _dir) = open().await;
        note(&audit, 1..=5).await;
        assert_eq!(flaw(&audit, None).await, None);
        audit.store.tamper(&sql).await;
        assert_eq!(flaw(&audit, None).await, Some(expected), "{sql}");
        note(&audit, 6..=6).await;
        assert_eq!(flaw(&audit, None).await, Some(expected), "{sql}");
        assert!(newest(&audit).await.len() >= 4);
    }
}

#[tokio::test]
async fn a_cut_end_shows_in_the_checkpoint_or_against_a_noted_head() {
    for replays in [false, true] {
        let (audit, _dir) = open().await;
        note(&audit, 1..=2).await;
        let mut old = audit.store.audit_chains(Some("a")).await.unwrap().remove(0).record;
        note(&audit, 3..=3).await;
        let noted = head(&audit).await;
        if !replays {
            old = old.replace("\"mac\":\"", "\"mac\":\"00");
        }
        let cut = "DELETE FROM audit_entries WHERE object_id = '3'";
        let rewind = format!("UPDATE audit_chains SET record = '{old}' WHERE tenant = 'a'");
        audit.store.tamper(&format!("{cut}; {rewind}")).await;
        note(&audit, 4..=5).await;
        let unaided = flaw(&audit, None).await.map(|flaw| flaw.0);
        assert_eq!(unaided, (!replays).then_some(AuditFlawKind::CheckpointAltered));
        assert_eq!(flaw(&audit, Some(&noted)).await, Some((AuditFlawKind::HeadMissing, 3)));
    }
}

#[tokio::test]
async fn retention_leaves_a_chain_that_verifies() {
    let (audit, _dir) = open().await;
    note(&audit, 1..=1).await;
    let early = head(&audit).await;
    note(&audit, 2..=600).await;
    audit.settings.lock().max_entries_per_tenant = 10;
    let mut round = vec![audit.account("a")];
    while !round.is_empty() {
        audit.prune_some(&mut round).await.unwrap();
    }
    let verdict = audit.verify(audit.account("a"), Some(head(&audit).await)).await.unwrap();
    assert_eq!((verdict.intact, verdict.earlier, verdict.entries), (true, 590, 10));
    assert_eq!(flaw(&audit, Some(&early)).await, Some((AuditFlawKind::HeadTooOld, 1)));

    // A date forged into the past does not get an entry pruned.
    audit
        .store
        .tamper("UPDATE audit_entries SET id = '0000000000010' WHERE object_id = '591'")
        .await;
    audit.prune_some(&mut vec![audit.account("a")]).await.unwrap();
    assert_eq!(flaw(&audit, None).await, Some((AuditFlawKind::Altered, 591)));
}

#[tokio::test]
async fn a_store_that_refuses_writes_costs_only_the_overflow_and_leaves_a_gap() {
    let (audit, _dir) = open().await;
    audit.store.refuse_inserts("audit_entries").await;
    note(&audit, 1..=limits::AUDIT_QUEUE_PER_TENANT + 7).await;
    audit.note("b", "run.queued", "other", json!({}));
    assert!(newest(&audit).await.is_empty());

    audit.store.allow_inserts("audit_entries").await;
    audit.flush().await;
    let gap = &newest(&audit).await[0];
    assert_eq!((&gap["type"], &gap["detail"]["count"]), (&json!("audit.gap"), &json!(7)));
    assert_eq!(gap["sequence"], limits::AUDIT_QUEUE_PER_TENANT + 1);
    assert_eq!(audit.verify(audit.account("b"), None).await.unwrap().entries, 1);
}

#[tokio::test]
async fn a_name_that_is_used_again_starts_from_nothing_even_if_its_creation_was_lost() {
    let (audit, _dir) = open().await;
    note(&audit, 1..=3).await;
    let created_at = Utc::now();
    audit.meet("a", created_at);
    audit.meet("a", created_at);
    let entries = newest(&audit).await;
    assert_eq!((entries.len(), &entries[0]["sequence"]), (1, &json!(1)));
    for AuditHead { tenant, chain, .. } in audit.heads(Some("a")).await.unwrap() {
        assert!(audit.verify(Account { tenant, chain }, None).await.unwrap().intact);
    }
}
