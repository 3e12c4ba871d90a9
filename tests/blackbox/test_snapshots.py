"""Snapshots, and what is made from them: new sandboxes, rollbacks and forks."""

import http.client
import json
import os
import time
import uuid
from urllib.parse import urlsplit

import pytest

from harness import storage, tier
from harness.api import Output, Sandbox
from harness.lifecycle import (
    Witness,
    delete_snapshot,
    fork,
    pause,
    reaches,
    read_output,
    send,
    snapshot,
    snapshot_ids,
    state,
)
from harness.outside import BANNER_PORT
from harness.storage import assert_nothing_leaked
from harness.wait import threads, until

ALLOW = [f"*.corp.example.com:{BANNER_PORT}"]
# The time comes first. The rest must differ between any two clones.
TRAITS = (
    "echo $EPOCHREALTIME $HOSTNAME $(</etc/machine-id) $(</proc/sys/kernel/random/boot_id); "
    "od -An -N16 -tx1 /dev/urandom"
)


@pytest.fixture
def api(own_daemon):
    return own_daemon.start(spare_slots=0)


def traits(sandbox):
    """Its hostname, machine id, boot id and 16 random bytes, once its clock is found right."""
    before = time.time()
    clock, *rest = sandbox.run(TRAITS).split(maxsplit=4)
    assert before - 1 <= float(clock) <= time.time() + 1
    return rest


def age(sandbox):
    """Makes its next snapshot look decades old."""
    sandbox.run(["date", "--set=2001-01-01"], user="root")


@pytest.mark.heavy
def test_a_named_snapshot_outlives_its_sandbox_and_its_blobs_stay_while_used(api, own_daemon):
    source = Witness(api.create(env={"KEPT": "variable"}, allow=ALLOW))
    age(source.sandbox)
    taken = snapshot(source.sandbox, name="golden", protected=True, labels={"for": "test"})
    assert (taken["sandbox_id"], taken["boot_reason"]) == (source.sandbox.id, None)
    send(source.sandbox, "snapshots", name="golden").problem(409, "snapshot_name_taken")
    then = source.copy()
    source.change()
    source.sandbox.destroy()
    assert api.get("/v1/snapshots/golden").json() == taken
    assert snapshot_ids(source.sandbox) == [taken["id"]]

    clone = api.create(snapshot_id="golden")
    traits(clone)
    assert (clone.created["snapshot_id"], clone.created["started_from"]) == (taken["id"], "restore")
    assert clone.run("echo $KEPT") == "variable\n"
    assert not reaches(clone, "db.corp.example.com"), "a snapshot carries no policy"
    for path in source.files.keys() - then.files.keys():
        clone.get(path).problem(404)

    manifest = storage.record(own_daemon.state, "snapshots", taken["id"])["manifest"]
    its_blobs = {manifest[part]["id"] for part in ("disk", "state")}
    its_memory = {layer["id"] for layer in manifest["changes"]}
    delete_snapshot(api, "golden").problem(409, "snapshot_protected")
    api.request("PATCH", "/v1/snapshots/golden", {"protected": False}).expect(200)
    delete_snapshot(api, "golden").expect(204)
    api.post("/v1/sandboxes", {"snapshot_id": "golden"}).problem(404, "snapshot_not_found")

    # That this one's blobs go shows that the collector has run since the deletion.
    before = storage.blobs(own_daemon.state)
    delete_snapshot(api, snapshot(clone)["id"]).expect(204)
    until(lambda: storage.blobs(own_daemon.state) <= before, "unused blobs to go")
    assert its_blobs | its_memory <= storage.blobs(own_daemon.state)
    pause(clone)
    until(lambda: not its_blobs & storage.blobs(own_daemon.state), "the snapshot's blobs to go")
    then.inherited_by(clone).assert_whole()
    clone.destroy()
    until(lambda: not its_memory & storage.blobs(own_daemon.state), "its memory to go")
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_snapshots_during_heavy_output_restore_and_cost_the_source_nothing(api):
    source = api.create()
    script = "i=0; until [ -e stop ]; do seq $((i + 1)) $((i += 20000)); done; echo $i >&2"
    with source.stream(script) as output:
        output.wait_for(b"\n1000\n")
        taken = [snapshot(source)["id"] for _ in range(tier.scaled(4, lab=2))]
        source.upload("stop")
        assert output.finish()["exit_code"] == 0
    whole = output.stdout == "".join(f"{n + 1}\n" for n in range(int(output.stderr))).encode()
    assert whole
    for id in taken:
        with api.create(snapshot_id=id) as clone:
            assert clone.run("touch stop; echo restored") == "restored\n"
        delete_snapshot(api, id).expect(204)


def test_a_rollback_ends_streams_and_gives_processes_new_ids(api, own_daemon):
    witness = Witness(api.create(allow=ALLOW))
    sandbox = witness.sandbox
    identity = traits(sandbox)[:3]
    first, at_first = snapshot(sandbox)["id"], witness.copy()
    witness.change()
    second, at_second = snapshot(sandbox)["id"], witness.copy()
    send(sandbox, "rollback", snapshot_id="absent").problem(404, "snapshot_not_found")

    with read_output(sandbox, witness.process_id) as response:
        stream = Output(response)
        rolled = send(sandbox, "rollback", snapshot_id=first).json()
        assert stream.finish()["reason"] == "sandbox_ended"
    assert stream.stdout == witness.output
    assert (rolled["id"], rolled["snapshot_id"]) == (sandbox.id, first)
    assert rolled["expires_at"] == sandbox.created["expires_at"]
    at_first.inherited_by(sandbox).assert_whole()
    for path in at_second.files.keys() - at_first.files.keys():
        sandbox.get(path).problem(404)
    assert traits(sandbox)[:3] == identity
    assert reaches(sandbox, "db.corp.example.com")

    pause(sandbox)
    assert send(sandbox, "rollback", snapshot_id=second).json()["state"] == "running"
    at_second.inherited_by(sandbox).assert_whole()
    for id in (first, second):
        delete_snapshot(api, id).expect(204)
    assert_nothing_leaked(own_daemon)


def mapped_memory(vmm):
    """The device and inode of the file that holds a guest's memory."""
    rows = (line.split() for line in (vmm.proc / "maps").read_text().splitlines())
    (file,) = {(row[3], row[4]) for row in rows if row[-1].endswith("/memory")}
    return file


def test_forks_share_memory_and_a_past_and_nothing_else(api, own_daemon):
    source = Witness(api.create(allow=ALLOW, env={"A": "a"}, labels={"from": "source"}))
    lookups = "getent ahostsv4 first.corp.example.com second.corp.example.com"
    address = source.sandbox.run(lookups).splitlines()[-1].split()[0]
    (sources_machine,) = own_daemon.state.vmms()
    age(source.sandbox)
    count = tier.scaled(20, lab=3)
    wanted = [{"env": {"N": str(n)}, "labels": {"n": str(n)}} for n in range(count)]
    children = fork(source.sandbox, children=wanted)

    vmms = [vmm for id, vmm in own_daemon.state.vmms().items() if id != sources_machine]
    assert (len(vmms), len(set(map(mapped_memory, vmms)))) == (count, 1)
    for values in zip(*map(traits, [*children, source.sandbox]), strict=True):
        assert len(set(values)) == count + 1, values
    for n, child in enumerate(children):
        assert child.created["labels"] == {"from": "source", "n": str(n)}
        child.upload("own", str(n).encode())
    assert [int(child.download("own")) for child in children] == list(range(count))
    source.sandbox.get("own").problem(404)

    assert children[1].run("echo $A $N") == "a 1\n"
    assert reaches(children[1], address)
    heirs = [source.inherited_by(child) for child in children]
    source.assert_whole()
    source.sandbox.destroy()
    for heir in heirs:
        heir.assert_whole()


def test_on_a_full_host_each_child_has_its_own_result(own_daemon):
    api = own_daemon.start(spare_slots=0, capacity={"sandboxes": 2})
    source, key = Witness(api.create()), str(uuid.uuid4())

    def fork_two():
        return send(source.sandbox, "fork", key, count=2, wait_seconds=0).json(201)["items"]

    items = fork_two()
    assert [item["error"]["code"] for item in items if "error" in item] == ["host_full"]
    (made,) = (item["sandbox"] for item in items if "sandbox" in item)

    # A paused source makes room, and is not woken. The repeat makes only the missing child.
    pause(source.sandbox)
    children = [item["sandbox"] for item in fork_two()]
    assert made in children
    assert api.ids(state="running") == {child["id"] for child in children}
    assert state(source.sandbox) == "paused"
    for child in children:
        source.inherited_by(Sandbox(api, child)).assert_whole()
    send(source.sandbox, "resume", wait_seconds=0).problem(503, "host_full")
    Sandbox(api, made).destroy()
    source.assert_whole()


def test_waiting_for_room_neither_doubles_a_repeated_fork_nor_holds_up_a_destroy(own_daemon):
    api = own_daemon.start(spare_slots=0, capacity={"sandboxes": 2, "wait_seconds": 3600})
    sleeper = api.create()
    pause(sleeper)
    source, filler, key = api.create(), api.create(), str(uuid.uuid4())

    with threads(1) as background:
        waking = background.submit(send, sleeper, "exec", command="true")
        until(lambda: api.metric("blastwall_queued") == 1, "the command to queue")
        sleeper.destroy()
        waking.result().problem(409, "sandbox_ended")

        headers = {"Authorization": f"Bearer {api.key}", "Idempotency-Key": key}
        abandoned = http.client.HTTPConnection(urlsplit(api.url).netloc)
        abandoned.request("POST", f"{source.path}/fork", "{}", headers)
        until(lambda: api.metric("blastwall_queued") == 1, "the child to queue")
        abandoned.close()
        repeat = background.submit(send, source, "fork", key)
        source.run("true")
        filler.destroy()
        (child,) = repeat.result().json(201)["items"]
    assert api.ids(state="running") == {source.id, child["sandbox"]["id"]}
    assert api.metric("blastwall_frozen_seconds_count") == 1


def test_requests_with_one_idempotency_key_make_one_thing(api):
    def thrice(path, other):
        headers = {"Idempotency-Key": str(uuid.uuid4())}

        def post(body):
            return api.request("POST", path, body, headers=headers)

        with threads(2) as background:
            first, second = (answer.json(201) for answer in background.map(post, [{}, {}]))
        assert first == second == post({}).json(201)
        post(other).problem(422, "idempotency_key_reused")
        return first

    sandbox = Sandbox(api, thrice("/v1/sandboxes", {"ttl_seconds": 7}))
    taken = thrice(f"{sandbox.path}/snapshots", {"name": "other"})
    (child,) = thrice(f"{sandbox.path}/fork", {"count": 2})["items"]
    assert api.ids(state="running") == {sandbox.id, child["sandbox"]["id"]}
    assert snapshot_ids(sandbox) == [taken["id"]]
    delete_snapshot(api, taken["id"]).expect(204)


def test_a_truncated_snapshot_is_refused_by_name_and_boot_gives_its_files(api, own_daemon):
    source = Witness(api.create())
    id = snapshot(source.sandbox)["id"]
    manifest = storage.record(own_daemon.state, "snapshots", id)["manifest"]
    # In the order in which a later one is the one named.
    for entry in (manifest["changes"][-1], manifest["state"]):
        file = storage.blob(own_daemon.state, entry)
        os.truncate(file, file.stat().st_size // 2)
        for answer in (
            api.post("/v1/sandboxes", {"snapshot_id": id}),
            send(source.sandbox, "rollback", snapshot_id=id),
        ):
            problem = answer.problem(409, "snapshot_damaged", naming=f"{file.name}, is truncated")
            assert "boot" in problem["hint"]
    source.assert_whole()
    source.copy(api.create(snapshot_id=id, boot=True)).assert_booted("asked for")
    delete_snapshot(api, id).expect(204)
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_a_snapshot_from_another_host_boots_from_its_disk_and_says_so(api, own_daemon):
    source, elsewhere = Witness(api.create()), "another CPU under another kernel"
    id = snapshot(source.sandbox)["id"]
    record = storage.record(own_daemon.state, "snapshots", id)
    record["manifest"]["platform"]["host"] = elsewhere
    assert own_daemon.stop() == 0
    with storage.database(own_daemon.state, "rw") as db:
        db.execute("UPDATE snapshots SET record = ? WHERE id = ?", [json.dumps(record), id])

    own_daemon.start(spare_slots=0)
    assert elsewhere in api.get(f"/v1/snapshots/{id}").json()["boot_reason"]
    booted = api.create(snapshot_id=id)
    source.copy(booted).assert_booted(elsewhere)
    delete_snapshot(api, id).expect(204)

    # From then on it is a sandbox like any other.
    witness = Witness(booted)
    pause(booted)
    witness.assert_whole()
