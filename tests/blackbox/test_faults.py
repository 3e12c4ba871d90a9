"""A daemon that dies, or a disk that fills, in the middle of a change.

The steps come from the daemon's own trace of an undisturbed request, so a new step is tested
without being named here. `BLASTWALL_TEST_SEED` sets their order, and the lab's choice of them.
"""

import contextlib
import random
import re
import uuid

import pytest

from harness import storage, tier
from harness.api import Sandbox
from harness.lifecycle import (
    SEED,
    Witness,
    delete_snapshot,
    fork,
    pause,
    resume,
    send,
    snapshot,
    snapshot_ids,
    state,
)
from harness.storage import assert_nothing_leaked
from harness.wait import until


class Faults:
    """Runs a daemon with its fault points switched on."""

    def __init__(self, daemon, directory):
        self.daemon = daemon
        self._directory = directory
        directory.chmod(0o777)
        self.api = self._start()

    def trace(self, request):
        """The steps that a request goes through."""
        trace = self._directory / "trace"
        trace.unlink(missing_ok=True)
        assert request().status < 300
        return list(dict.fromkeys(trace.read_text().split()))

    def kill_at(self, step, request):
        trigger, process = self._directory / f"kill.{step}", self.daemon.process
        helpers = process.children()
        trigger.touch()
        with pytest.raises(ConnectionError):
            request()
        assert not trigger.exists()
        self.daemon.kill()
        until(lambda: not any(helper.alive() for helper in helpers), "the helper to exit")
        self._start()

    def fail_at(self, step):
        (self._directory / f"fail.{step}").touch()

    def _start(self):
        env = {"BLASTWALL_FAULT_DIR": self._directory}
        return self.daemon.start(env=env, spare_slots=0)


@pytest.fixture
def faults(own_daemon, scratch):
    return Faults(own_daemon, scratch)


# Each of these prepares one request and yields it. It is next run after the request was cut, and
# checks what is left. It then gets the answer to a repeat of the request, and checks that.


def creating(witness, key):
    api = witness.sandbox.api
    fields, headers = {"labels": {"key": key}}, {"Idempotency-Key": key}
    yield lambda: api.request("POST", "/v1/sandboxes", fields, headers=headers)
    made = api.ids(label=f"key={key}")
    answer = yield
    with Sandbox(api, answer.json(201)) as sandbox:
        assert made <= api.ids(label=f"key={key}") == {sandbox.id}
        assert sandbox.run("echo whole") == "whole\n"


def pausing(witness, _):
    yield lambda: send(witness.sandbox, "pause")
    assert state(witness.sandbox) in ("running", "paused")
    if state(witness.sandbox) == "running":
        witness.change()
    answer = yield
    assert answer.json()["state"] == "paused"


def resuming(witness, _):
    pause(witness.sandbox)
    yield lambda: send(witness.sandbox, "resume")
    assert state(witness.sandbox) in ("running", "paused")
    answer = yield
    assert answer.json()["state"] == "running"


def snapshotting(witness, key):
    api = witness.sandbox.api
    yield lambda: send(witness.sandbox, "snapshots", key)
    made = snapshot_ids(witness.sandbox)
    answer = yield
    id = answer.json(201)["id"]
    assert snapshot_ids(witness.sandbox) == (made or [id]) == [id]
    with api.create(snapshot_id=id) as clone:
        witness.inherited_by(clone).assert_whole()
    delete_snapshot(api, id).expect(204)


def forking(witness, key):
    api = witness.sandbox.api
    yield lambda: send(witness.sandbox, "fork", key, children=[{"labels": {"key": key}}])
    made = api.ids(label=f"key={key}")
    answer = yield
    (item,) = answer.json(201)["items"]
    with Sandbox(api, item["sandbox"]) as child:
        assert made <= api.ids(label=f"key={key}") == {child.id}
        witness.inherited_by(child).assert_whole()


def rolling_back(witness, _):
    sandbox = witness.sandbox
    id, then = snapshot(sandbox)["id"], witness.copy()
    witness.change()
    yield lambda: send(sandbox, "rollback", snapshot_id=id)
    if sandbox.inspect()["snapshot_id"] == id:
        assert witness.process()["exit"]["reason"] == "sandbox_ended"
        then.inherited_by(sandbox).assert_whole()
    else:
        witness.assert_whole()
    answer = yield
    assert answer.json()["snapshot_id"] == id
    vars(witness).update(vars(then.inherited_by(sandbox)))
    delete_snapshot(sandbox.api, id).expect(204)


def destroying(witness, _):
    doomed = Witness(witness.sandbox.api.create())
    yield lambda: doomed.sandbox.api.request("DELETE", doomed.sandbox.path)
    if state(doomed.sandbox) != "ended":
        doomed.assert_whole()
    answer = yield
    answer.expect(204)
    assert doomed.sandbox.wait_for_end() == ("destroyed", "user")
    assert doomed.process()["exit"]["reason"] == "sandbox_ended"
    doomed.assert_output()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "change", [creating, pausing, resuming, snapshotting, forking, rolling_back, destroying]
)
def test_a_daemon_killed_at_any_step_loses_and_leaks_nothing(faults, change, pytestconfig):
    witness = Witness(faults.api.create())

    @contextlib.contextmanager
    def attempt():
        script = change(witness, uuid.uuid4().hex)
        request = next(script)
        yield request
        assert_nothing_leaked(faults.daemon)
        next(script)
        with pytest.raises(StopIteration):
            script.send(request())
        witness.assert_whole()

    with attempt() as request:
        steps = faults.trace(request)
    assert len(steps) >= 2
    random.Random(f"{SEED} {change.__name__}").shuffle(steps)
    thorough = pytestconfig.getoption("thorough")
    for step in steps[: None if thorough else tier.scaled(len(steps), lab=1)]:
        print(f"seed {SEED}, killed at {step}")
        with attempt() as request:
            faults.kill_at(step, request)
    assert_nothing_leaked(faults.daemon)


@pytest.mark.heavy
def test_pages_saved_for_a_snapshot_that_was_never_made_are_in_the_next(faults):
    """A VMM may save each changed page only once."""
    witness = Witness(faults.api.create())
    faults.fail_at("capture.saved")
    send(witness.sandbox, "snapshots").problem(500, naming="capture.saved")
    witness.change()
    with fork(witness.sandbox)[0] as child:
        witness.inherited_by(child).assert_whole()
    witness.change()
    faults.kill_at("capture.saved", lambda: send(witness.sandbox, "snapshots"))
    witness.change()
    pause(witness.sandbox)
    witness.assert_whole()
    assert snapshot_ids(witness.sandbox) == []


@pytest.fixture
def disk(own_daemon):
    with storage.small_disk(own_daemon) as disk:
        yield disk


def test_a_full_host_disk_fails_a_pause_or_snapshot_and_the_sandbox_runs_on(own_daemon, disk):
    api = own_daemon.start(spare_slots=0)
    witness = Witness(api.create())
    sandbox = witness.sandbox
    # The daemon cannot know beforehand how much memory has changed.
    sandbox.run("dd if=/dev/zero of=/dev/shm/ballast bs=1M count=40")
    machines = set(own_daemon.state.vmms())

    def refused(action):
        detail = send(sandbox, action).problem(503, "host_disk_full")["detail"]
        assert (state(sandbox), set(own_daemon.state.vmms())) == ("running", machines)
        witness.change()
        return re.search(r"needs at least (\d+) MiB", detail)

    for action in ("pause", "snapshots"):
        disk.leave_free(4)
        needed_mib = int(refused(action)[1])
        disk.leave_free(needed_mib + 8)
        assert not refused(action), "this one was to begin, and fail half way"
    assert snapshot_ids(sandbox) == []
    assert_nothing_leaked(own_daemon)

    disk.empty()
    with api.create(snapshot_id=snapshot(sandbox)["id"]) as clone:
        witness.inherited_by(clone).assert_whole()
    pause(sandbox)
    # Nothing is left for the collector to make room with.
    assert_nothing_leaked(own_daemon)
    disk.leave_free(0)
    send(sandbox, "resume").problem(503, "host_disk_full")
    assert state(sandbox) == "paused"
    disk.empty()
    resume(sandbox)
    witness.assert_whole()
