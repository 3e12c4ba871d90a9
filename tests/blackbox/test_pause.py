"""Pausing to disk, by request, on expiry and when idle, and waking again."""

import time
from datetime import datetime

import pytest

from harness import tier
from harness.api import Output, gate
from harness.lifecycle import Witness, pause, read_output, resume, send, state, wait_for_pause
from harness.outside import BANNER_PORT
from harness.storage import assert_nothing_leaked
from harness.wait import until


@pytest.fixture
def api(own_daemon):
    return own_daemon.start(spare_slots=0)


def expiry(record):
    return datetime.fromisoformat(record["expires_at"]).timestamp()


def test_a_process_answers_after_every_pause_and_no_host_process_stays(api, own_daemon):
    witness = Witness(api.create())
    sandbox = witness.sandbox
    with sandbox.stream(f"echo before; {gate('go')}; echo after") as attached:
        attached.wait_for(b"before")
        for _ in range(tier.scaled(12, lab=3)):
            pause(sandbox)
            assert own_daemon.state.machine_processes() == []
            assert not any(own_daemon.state.machine_resources().values())
            assert resume(sandbox)["started_from"] == "restore"
            witness.change()
        sandbox.upload("go")
        assert attached.finish()["exit_code"] == 0
    assert attached.stdout == b"before\nafter\n"
    witness.assert_whole()
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_lines_survive_five_pauses_and_a_command_wakes_the_sandbox(api):
    sandbox = api.create(idle_pause_seconds=3)
    for number in range(5):
        sandbox.run(f"echo {number} >> lines")
        (wait_for_pause if number == 2 else pause)(sandbox)
    assert sandbox.run("cat lines") == "0\n1\n2\n3\n4\n"


@pytest.mark.heavy
def test_looking_does_not_wake_and_the_deadline_stands_still(api, own_daemon):
    witness = Witness(api.create(ttl_seconds=5000))
    sandbox = witness.sandbox
    finished = sandbox.exec("echo finished")["process_id"]

    asked = time.time()
    paused = pause(sandbox)
    stopped = time.time()
    assert paused["expires_at"] is None
    assert pause(sandbox) == paused
    witness.assert_output()
    assert witness.process()["exit"] is None
    with read_output(sandbox, finished) as response:
        output = Output(response)
        assert (output.finish()["exit_code"], output.stdout) == (0, b"finished\n")
    api.get(f"{sandbox.path}/processes").expect(200)
    api.get(f"{sandbox.path}/metrics").problem(409, "sandbox_paused")
    assert sandbox.update(labels={"seen": "yes"})["state"] == "paused"
    assert own_daemon.state.machine_processes() == []

    until(lambda: time.time() > stopped + 1, "a second to pass")
    least = time.time() - stopped
    witness.assert_whole()
    awake = sandbox.inspect()
    assert awake["state"] == "running"
    assert least - 0.01 <= expiry(awake) - expiry(sandbox.created) <= time.time() - asked
    assert resume(sandbox) == awake

    pause(sandbox)
    sandbox.destroy()
    send(sandbox, "resume").problem(409, "sandbox_ended")
    assert witness.process()["exit"]["reason"] == "sandbox_ended"
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_expiry_can_pause_instead_of_destroying(api):
    witness = Witness(api.create(on_expiry="pause"))
    witness.sandbox.update(ttl_seconds=1)
    wait_for_pause(witness.sandbox)
    witness.sandbox.update(ttl_seconds=None)
    witness.assert_whole()
    assert witness.sandbox.inspect()["expires_at"] is None


@pytest.mark.heavy
def test_a_busy_cpu_and_live_traffic_are_not_idle(api, own_daemon):
    host = "chat.corp.example.com"
    # Nothing comes on descriptor 4, so reading it waits without the cost of a new process.
    chat = f"exec 3<>/dev/tcp/{host}/{BANNER_PORT} 4<> <(:)", "echo >&3; read -t 0.5 -u4"
    active = []
    for setup, step in [(":", ":"), chat]:
        sandbox = api.create(idle_pause_seconds=4, allow=[f"{host}:{BANNER_PORT}"])
        with sandbox.stream(f"{setup}; echo begun; until [ -e stop ]; do {step}; done") as output:
            output.wait_for(b"begun")
        active.append(sandbox)
    machines = set(own_daemon.state.vmms())

    # When this one pauses, the others have been left alone for twice their limit.
    wait_for_pause(api.create(idle_pause_seconds=8))
    assert [state(sandbox) for sandbox in active] == ["running", "running"]
    assert machines <= set(own_daemon.state.vmms())

    for sandbox in active:
        sandbox.upload("stop")
    for sandbox in active:
        wait_for_pause(sandbox)
