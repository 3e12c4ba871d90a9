"""A cluster whose nodes, network, database and bucket fail."""

import contextlib
import http.client
import os
import signal
import socketserver
import subprocess
import threading

import pytest

from harness import runs, tier
from harness.api import Sandbox
from harness.background import Background
from harness.cluster import CLIENT, Cluster
from harness.lifecycle import Witness, pause, resume, send, snapshot, state
from harness.tenants import Tenant
from harness.wait import eventually, threads, until

pytestmark = pytest.mark.timeout(4 * tier.PATIENCE)


@pytest.fixture(scope="module")
def _cluster(workspace, postgres, s3, watch_log):
    egress = {"private": [{"networks": [f"{CLIENT}/32"]}]}
    with Cluster(workspace / "failing", postgres, s3, watch_log, egress=egress) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def calls():
    """The connections that a server on the clients' network has taken, and its port."""
    taken = []
    with socketserver.TCPServer((CLIENT, 0), lambda *call: taken.append(call)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield taken, server.server_address[1]
        server.shutdown()


def is_frozen(node):
    states = {vmm.status()["State"][0] for vmm in node.state.vmms().values()}
    return states == {"T"}


def test_a_dead_nodes_running_sandboxes_end_and_all_else_goes_on_elsewhere(cluster):
    a, b, c = cluster.nodes
    running, paused = Witness(b.view(a.create())), Witness(b.view(a.create()))
    taken = snapshot(running.sandbox)
    pause(paused.sandbox)
    step = {"run": "cat in; sleep 9999"}
    body = {"source": runs.upload(a.api, {"in": "source"}), "description": {"step": [step]}}
    run = runs.Run(c.api, a.request("POST", "/v1/runs", body).json(201)).wait_for(b"source")

    a.die()
    answer = send(running.sandbox, "exec", command="true")
    assert answer.problem(503, "node_unavailable")["hint"]
    until(lambda: cluster.states(b)["a"] == "lost", "the lease to run out")
    assert eventually(running.sandbox.wait_for_end) == ("node_lost", "platform")
    assert running.sandbox.events()[-1]["type"] == "ended"
    assert eventually(lambda: resume(paused.sandbox))["started_from"] == "restore"
    paused.assert_whole()
    running.inherited_by(c.create(snapshot_id=taken["id"])).assert_whole()

    eventually(lambda: run.wait_for(b"source"))
    assert (cluster.owner(run) is a, "starts over" in run.notes()) == (False, True)
    assert run.cancel()["state"] == "cancelled"
    assert cluster.sql("SELECT COUNT(*) FROM shares") == [["2"]]

    cluster.heal()
    paused.copy(a.view(paused.sandbox)).assert_whole()
    assert (a.state.vmms(), a.create().run("echo back")) == ({}, "back\n")


def test_a_lease_outlasts_a_restart_of_the_daemon(cluster):
    a, b, _ = cluster.nodes
    running, paused = Witness(b.view(a.create())), Witness(b.view(a.create()))
    pause(paused.sandbox)
    a.kill()
    a.start()
    for witness in (running, paused):
        eventually(witness.sandbox.inspect)
        witness.assert_whole()
        assert cluster.owner(witness.sandbox) is a
    assert cluster.sql("SELECT COUNT(*) FROM shares") == [["2"]]


def test_a_node_that_is_cut_off_fences_itself_and_runs_on_if_that_heals_in_time(cluster):
    a, b, _ = cluster.nodes
    witness = Witness(b.view(a.create()))
    sockets = a.host.call(subprocess.check_output, ["ss", "-Htno", "dport", "5432"], text=True)
    # The lease's own connection has a deadline instead.
    assert len([line for line in sockets.splitlines() if "timer:" not in line]) <= 1, sockets
    with a.cut_off():
        until(lambda: a.api.get("/readyz").status == 503, "the node to notice")
        a.api.get(witness.sandbox.path).problem(503, "database_unavailable")
        until(lambda: is_frozen(a), "the fence")
        assert a.api.metric("blastwall_fenced") == 1
    eventually(witness.sandbox.inspect)
    witness.assert_whole()
    assert (cluster.owner(witness.sandbox), a.api.metric("blastwall_fenced")) == (a, 0)


def test_a_stale_copy_never_acts_again_after_a_partition_has_healed(cluster, calls):
    a, b, _ = cluster.nodes
    taken, port = calls
    with Tenant(b.api, quota={"sandboxes": 1}) as tenant:

        def create(node):
            headers = {"Blastwall-Tenant": tenant.name, "Blastwall-Node": node.name}
            body = {"policy": {"egress": {"allow": [f"{CLIENT}:{port}"]}}}
            return node.api.request("POST", "/v1/sandboxes", body, headers=headers)

        paused = Witness(Sandbox(tenant.api, create(a).json(201)))
        pause(paused.sandbox)
        running = Sandbox(tenant.api, create(a).json(201))
        Background(
            running, f"for _ in $(seq 9999); do cat </dev/tcp/{CLIENT}/{port}; sleep .2; done"
        )
        until(lambda: taken, "the guest's calls")

        with a.cut_off():
            # Its share is not free for as long as it may run.
            create(b).problem(429, "quota_exceeded")
            until(lambda: cluster.states(b)["a"] == "lost", "the lease to run out")
            assert is_frozen(a)
            before = len(taken)
            eventually(lambda: resume(paused.sandbox))
            paused.change()
            assert eventually(running.wait_for_end) == ("node_lost", "platform")
        assert a.wait_for_exit() == 1
        assert "lease has passed on" in a.log.read_text()

        cluster.heal()
        assert (a.state.vmms(), len(taken)) == ({}, before)
        paused.copy(a.view(paused.sandbox)).assert_whole()
        assert (state(a.view(running)), tenant.used()["sandboxes"]) == ("ended", 1)


def test_a_crash_of_postgresql_under_load_kills_nothing_and_exceeds_no_quota(cluster, postgres):
    a = cluster.nodes[0]
    bystander, done, refusals, peaks = Witness(a.create()), threading.Event(), set(), []

    steps = [{"run": f"echo {n} | tee out-{n}", "artifacts": ["out-*"]} for n in range(12)]
    run = runs.start(cluster.nodes[1].api, *steps).wait_for(b"0")

    def insist(api, method, path, body=None, key=None):
        """Repeats a request through refusals, as a client would."""

        def attempt():
            with contextlib.suppress(ConnectionError, http.client.IncompleteRead):
                headers = {"Idempotency-Key": key} if key else {}
                answer = api.request(method, path, body, headers=headers)
                if answer.status not in (429, 503):
                    return answer
                refusals.add(answer.problem(answer.status)["code"])
            return None

        return until(attempt, f"an answer to {method} {path}")

    def work(node):
        api, rounds = node.api.with_key(tenant.api.key), 0
        while not done.is_set():
            key = f"{node.name}-{rounds}"
            path = Sandbox(api, insist(api, "POST", "/v1/sandboxes", {}, key).json(201)).path
            insist(api, "POST", f"{path}/exec", {"command": f"echo {key} >>/dev/shm/f"}, f"{key}!")
            insist(api, "POST", f"{path}/pause").expect(200)
            insist(api, "POST", f"{path}/resume").expect(200)
            assert insist(api, "GET", f"{path}/files?path=/dev/shm/f").body == f"{key}\n".encode()
            insist(api, "DELETE", path).expect(204)
            finished.append(key)
            rounds += 1

    def wait_for_rounds(count):
        def has_them():
            for worker in workers:
                if worker.done():
                    worker.result()
            peaks.append(int(cluster.sql(in_use)[0][0]))
            return len(finished) >= count

        until(has_them, "the load to go on")

    with Tenant(a.api, quota={"sandboxes": 2}) as tenant, threads(3) as pool:
        in_use = f"SELECT COUNT(*) FROM sandboxes WHERE tenant = '{tenant.name}'"
        in_use += " AND state NOT IN ('paused', 'ended')"
        finished = []
        workers = [pool.submit(work, node) for node in cluster.nodes]
        try:
            for _ in range(2):
                wait_for_rounds(len(finished) + 1)
                postgres.stop()
                try:
                    for node in cluster.nodes:
                        until(lambda n=node: n.api.get("/readyz").status == 503, "a node to notice")
                    answer = a.api.get("/v1/sandboxes")
                finally:
                    postgres.start()
                assert answer.problem(503, "database_unavailable")
                assert int(answer.headers["Retry-After"]) > 0
            wait_for_rounds(len(finished) + 2)
        finally:
            done.set()
        for worker in workers:
            worker.result()
        endings = [it["ended"]["reason"] for it in tenant.api.sandboxes(state="ended")]
        assert (endings, len(tenant.api.ids())) == (["destroyed"] * len(finished), len(finished))
        until(lambda: tenant.used()["sandboxes"] == 0, "every share to be given back")
        assert tenant.api.get("/v1/events/verify").json()["intact"]
    assert max(peaks) == 2
    assert refusals <= {"database_unavailable", "quota_exceeded"}
    bystander.assert_whole()
    assert len(run.passes().artifacts()) == len(steps)
    assert run.output() == "".join(f"{n}\n" for n in range(len(steps))).encode()


def test_without_its_bucket_nothing_is_acknowledged_and_nothing_is_lost(cluster, s3):
    a, b, _ = cluster.nodes
    witness = Witness(a.create())
    sandbox, taken = witness.sandbox, snapshot(witness.sandbox)
    earlier = witness.copy()
    witness.change()
    with s3.refusing():
        run = runs.start(b.api, {"run": "echo kept | tee out", "artifacts": ["out"]})
        for action in ("pause", "snapshots"):
            send(sandbox, action).problem(503, "storage_unavailable")
        clone = b.request("POST", "/v1/sandboxes", {"snapshot_id": taken["id"]})
        clone.problem(503, "storage_unavailable")
        assert (state(sandbox), a.api.get("/v1/tenant").status) == ("running", 200)
        witness.assert_whole()
        assert run.wait_for(b"kept").inspect()["state"] == "running"
    assert run.passes().artifacts()["out"].body == b"kept\n"
    assert [it["id"] for it in a.api.items("/v1/snapshots", sandbox_id=sandbox.id)] == [taken["id"]]
    earlier.inherited_by(b.create(snapshot_id=taken["id"])).assert_whole()
    pause(sandbox)
    witness.assert_whole()


def test_a_node_that_cannot_read_the_changes_serves_nothing(cluster):
    api = cluster.nodes[0].api
    sandbox = cluster.nodes[0].create()
    cluster.sql("ALTER TABLE changes RENAME TO hidden")
    try:
        until(lambda: api.get(sandbox.path).status == 503, "the node to refuse")
    finally:
        cluster.sql("ALTER TABLE hidden RENAME TO changes")
    eventually(sandbox.inspect)


def test_a_node_starts_without_its_bucket_and_saves_a_dead_guests_disk_later(cluster, s3):
    a = cluster.nodes[0]
    crashed = Witness(a.create())
    crashed.sandbox.run("sync")
    (vmm,) = a.state.vmms().values()
    healthy = Witness(a.create())
    a.kill()
    os.kill(vmm.pid, signal.SIGKILL)
    until(lambda: not vmm.alive(), "the VMM to die")
    with s3.refusing():
        a.start()
        healthy.assert_whole()
    until(lambda: crashed.sandbox.inspect()["started_from"] == "boot", "its boot")
    crashed.assert_booted("its VMM went")
