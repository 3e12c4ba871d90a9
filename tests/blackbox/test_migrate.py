"""One host grows: from SQLite to PostgreSQL, and from there to a cluster."""

import contextlib

import pytest

from harness import runs, tier
from harness.cluster import give_keys, join_settings
from harness.daemon import Daemon
from harness.lifecycle import Witness, pause, resume, snapshot
from harness.policy import Secret
from harness.tenants import Tenant
from harness.wait import until


@pytest.fixture
def hosts(scratch, watch_log):
    with contextlib.ExitStack() as stack:
        daemons = [Daemon(scratch / name, on_shutdown="keep") for name in ("first", "second")]
        for daemon in daemons:
            stack.callback(daemon.wipe)
            watch_log(daemon)
        yield daemons


@pytest.mark.timeout(4 * tier.PATIENCE)
def test_all_that_a_host_has_follows_it_to_postgresql_and_on_to_another_node(
    hosts, postgres, s3, unconfigured_cli
):
    (first, second), cli, database = hosts, unconfigured_cli, postgres.new_database()
    url, api = postgres.url(database), first.start()
    tenant = Tenant(api, quota={"sandboxes": 5})
    secret = Secret(tenant.api).store()
    running, paused = Witness(api.create(labels={"a": "b"})), Witness(api.create())
    taken = snapshot(paused.sandbox)
    pause(paused.sandbox)
    run = runs.start(api, {"run": "echo result | tee out", "artifacts": ["out"]}).passes()
    (head,) = tenant.api.items("/v1/events/heads")

    def everything(api):
        lists = ["sandboxes", "snapshots", "runs", "keys", "tenants"]
        own, events = api.with_key(tenant.api.key), api.items(f"{paused.sandbox.path}/events")
        assert own.get("/v1/events/verify", head=head["head"]).json()["intact"]
        return [api.items(f"/v1/{name}") for name in lists], own.get(secret.path).json(), events

    before = everything(api)
    migrate = ["migrate", "--json", "--config", first.config]
    cli(*migrate).refusal("`database_url`")
    first.configure(database_url=url)
    cli(*migrate).refusal(str(first.state.path))
    first.stop()
    cli("serve", "--config", first.config).refusal("blastwall migrate")
    assert cli(*migrate).json()["sandboxes"] == 3
    cli(*migrate).refusal("no SQLite database")

    first.start(env={"BLASTWALL_DATABASE_URL": url})
    assert everything(api) == before
    running.assert_whole()
    api.get("/v1/sandboxes", label="a=\0").problem(422, naming="NUL")
    cli("backup", first.home, "--config", first.config).refusal("PostgreSQL")
    keys = {name: (first.state.path / name).read_text() for name in ("master.key", "admin.key")}
    give_keys(second, keys)
    second.configure(**join_settings("second", url, s3.settings(database)))
    cli("serve", "--config", second.config).refusal("has the database to itself")

    first.stop()
    first.start(**join_settings("first", url, s3.settings(database)))
    other = second.start(**join_settings("second", url, s3.settings(database)))
    assert everything(other) == before
    until(lambda: len(api.items("/v1/nodes")) == 2, "the first node to see the second")
    cli("drain", "--state-dir", first.state.path).expect(0)
    first.stop()
    first.state.remove()

    assert resume(other.sandbox(paused.sandbox.id))["started_from"] == "restore"
    paused.inherited_by(other.create(snapshot_id=taken["id"])).assert_whole()
    for witness in (running, paused):
        witness.copy(other.sandbox(witness.sandbox.id)).assert_whole()
    run.api = other
    assert (run.output(), run.artifacts()["out"].body) == (b"result\n", b"result\n")
