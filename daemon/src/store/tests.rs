use blastwall_protocol::rest::State;

use super::*;
use crate::snapshot::manifest::tests::VERSION_1 as MANIFEST_1;

/// The first released forms. They must always parse.
const SANDBOX_1: &str = r#"{"version": 1, "id": "019b0000000070008000000000000001",
    "tenant": "a", "epoch": 2, "generation": "019b0000000070008000000000000002", "state": "paused",
    "machine": null, "origin": MANIFEST, "template": "base", "snapshot_id": null,
    "isolation": "kvm", "started_from": "pool", "boot_reason": null,
    "shape": {"vcpus": 1, "memory_mib": 256}, "disk_mib": 256,
    "created_at": "2026-12-01T00:00:00Z", "deadline": {"stopped": {"since": "2026-12-01T00:00:01Z", "remaining_ms": 5}},
    "settings": {"ttl_seconds": 900, "on_expiry": "pause", "idle_pause_seconds": null,
                 "env": {"A": "b"}, "labels": {"team": "x"},
                 "policy": {"egress": {"allow": ["example.com"], "deny": []}}},
    "ended": null}"#;
const PROCESS_1: &str = r#"{"version": 1, "id": "019b0000000070008000000000000003",
    "generation": "019b0000000070008000000000000002", "agent_id": "x", "pid": 7,
    "command": "true", "argv": null, "user": "user", "pty": false,
    "started_at": "2026-12-01T00:00:00Z", "pending_input": null, "output_bytes": [3, 0],
    "exit": {"reason": "exited", "exit_code": 0, "signal": null, "error": null,
             "duration_ms": 1, "blocked": []}}"#;
const ALL: Paging = Paging { limit: 100, before: None };

pub fn process() -> ProcessRecord {
    ProcessRecord { id: Id::generate(), ..decode(PROCESS_1.into()).unwrap() }
}

pub fn sandbox() -> SandboxRecord {
    let record = decode(SANDBOX_1.replace("MANIFEST", MANIFEST_1)).unwrap();
    SandboxRecord { id: Id::generate(), ..record }
}

/// On a new database of the PostgreSQL server that the variable names, and otherwise on SQLite.
pub async fn open() -> (Store, tempfile::TempDir) {
    let Ok(url) = std::env::var("BLASTWALL_TEST_DATABASE_URL") else { return open_sqlite().await };
    let (mut url, name): (Url, _) = (url.parse().unwrap(), format!("test_{}", Id::generate()));
    let mut server = open::connect(&url).await.unwrap();
    sqlx::query(&format!("CREATE DATABASE {name}")).execute(&mut server).await.unwrap();
    url.set_path(&name);
    let store = Store::postgres(&url, "node", 4, std::time::Duration::from_secs(60)).await;
    (store.unwrap(), tempfile::tempdir().unwrap())
}

pub async fn open_sqlite() -> (Store, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    (Store::open(dir.path(), "node").await.unwrap(), dir)
}

impl Store {
    /// Does what someone with the database could.
    pub async fn tamper(&self, sql: &str) {
        sqlx::raw_sql(sql).execute(&self.writer).await.unwrap();
    }

    /// As a full disk would.
    pub async fn refuse_inserts(&self, table: &str) {
        let sql = match self.is_postgres() {
            true => format!("ALTER TABLE {table} ADD CONSTRAINT no_room CHECK (false) NOT VALID"),
            false => format!(
                "CREATE TRIGGER no_room BEFORE INSERT ON {table}
                 BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END"
            ),
        };
        self.tamper(&sql).await;
    }

    pub async fn allow_inserts(&self, table: &str) {
        let on_postgres = format!("ALTER TABLE {table} DROP CONSTRAINT no_room");
        self.tamper(if self.is_postgres() { &on_postgres } else { "DROP TRIGGER no_room" }).await;
    }
}

#[test]
fn a_record_from_a_newer_release_is_refused() {
    let newer = PROCESS_1.replace("\"version\": 1", "\"version\": 2");
    assert!(decode::<ProcessRecord>(newer).unwrap_err().to_string().contains("newer release"));
}

#[tokio::test]
async fn lists_keep_to_the_tenant_the_filter_and_the_page() {
    let (store, _dir) = open().await;
    let mut records = [sandbox(), sandbox(), sandbox(), sandbox()];
    records[1].state = State::Running;
    records[2].settings.labels.insert("team".into(), "' OR 1=1 --".into());
    records[3].tenant = "b".into();
    for record in &records {
        store.save_sandbox(record, &[]).await.unwrap();
    }
    let found = async |states: &[State], label: Option<Option<&str>>, paging| {
        let labels = label.map(|value| ("team".into(), value.map(String::from)));
        let filter = SandboxFilter { states: states.into(), labels: labels.into_iter().collect() };
        let found = store.sandboxes("a", &filter, paging).await.unwrap();
        found
            .iter()
            .map(|one| records.iter().position(|r| r.id == one.id).unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(found(&[], Some(None), ALL).await, [2, 1, 0]);
    assert_eq!(found(&[State::Paused], Some(Some("x")), ALL).await, [0]);
    assert_eq!(found(&[], Some(Some("' OR 1=1 --")), ALL).await, [2]);
    assert_eq!(found(&[], None, Paging { limit: 1, before: Some(records[2].id) }).await, [1]);
    assert!(store.sandbox("a", records[3].id).await.unwrap().is_none());
    assert_eq!(store.manifests().await.unwrap().len(), 4);
}

#[tokio::test]
async fn stale_writes_change_nothing() {
    let (store, _dir) = open().await;
    let (record, process) = (sandbox(), decode::<ProcessRecord>(PROCESS_1.into()).unwrap());
    store.save_sandbox(&record, std::slice::from_ref(&process)).await.unwrap();
    store.save_sandbox(&SandboxRecord { epoch: 1, ..record.clone() }, &[]).await.unwrap_err();
    store
        .save_process("a", record.id, &ProcessRecord { exit: None, ..process.clone() })
        .await
        .unwrap();
    assert_eq!(store.sandbox("a", record.id).await.unwrap().unwrap().epoch, 2);
    assert_eq!(store.process(record.id, process.id).await.unwrap().unwrap().exit, process.exit);

    store.forget_sandbox(record.id).await.unwrap();
    assert!(store.processes(record.id, ALL).await.unwrap().is_empty());
}

#[tokio::test]
async fn no_node_writes_or_takes_back_what_is_anothers() {
    let ((store, _dir), record) = (open().await, sandbox());
    let other = Store { node: "other".into(), ..store.clone() };
    store.save_sandbox(&record, &[]).await.unwrap();
    other.save_sandbox(&SandboxRecord { epoch: 9, ..record.clone() }, &[]).await.unwrap_err();
    other.save_process("a", record.id, &process()).await.unwrap();
    other.take_back_sandbox(record.id).await.unwrap();
    assert_eq!(store.sandbox("a", record.id).await.unwrap().unwrap().epoch, record.epoch);
    assert!(store.processes(record.id, ALL).await.unwrap().is_empty());
    store.take_back_sandbox(record.id).await.unwrap();
    assert!(!store.sandbox_exists(record.id).await.unwrap());
}

#[tokio::test]
async fn an_idempotency_key_keeps_its_first_ids() {
    let (store, _dir) = open().await;
    let (first, second) = ([Id::generate()], [Id::generate()]);
    store.reserve_ids("a", "key", "one", &first).await.unwrap();
    assert_eq!(
        store.reserve_ids("a", "key", "two", &second).await.unwrap(),
        ("one".into(), first.into())
    );
    assert_eq!(store.reserve_ids("b", "key", "two", &second).await.unwrap().1, second);
}
