"""Every ending has a reason, and says who caused it."""

import os
import random
import signal

import pytest

from harness import tier
from harness.api import Output
from harness.lifecycle import (
    SEED,
    Witness,
    delete_snapshot,
    pause,
    read_output,
    send,
    snapshot,
    snapshot_ids,
)
from harness.storage import assert_nothing_leaked
from harness.wait import threads


def reboot(command):
    return f"python3 -IS -c 'import ctypes; ctypes.CDLL(None).reboot({command:#x})'"


GUEST_ENDINGS = {
    "panic": ("echo c > /proc/sysrq-trigger", "guest_panic"),
    "power off": (reboot(0x4321FEDC), "guest_shutdown"),
    "reboot": (reboot(0x01234567), "guest_shutdown"),
    "reset": ("echo b > /proc/sysrq-trigger", "guest_shutdown"),
}


def assert_ended(witness, reason, cause):
    """The output stays readable, and requests are told why they are refused."""
    sandbox = witness.sandbox
    assert sandbox.wait_for_end() == (reason, cause), sandbox.inspect()["ended"]
    with read_output(sandbox, witness.process_id) as response:
        output = Output(response)
        assert output.finish()["reason"] == "sandbox_ended"
    assert output.stdout == witness.output
    send(sandbox, "exec", command="true").problem(409, "sandbox_ended", naming=reason)
    sandbox.destroy()
    assert sandbox.wait_for_end() == (reason, cause)


def test_each_ending_is_typed_and_spares_the_neighbour(own_daemon):
    api = own_daemon.start(spare_slots=0)
    crashed = Witness(api.create())
    (vmm,) = own_daemon.state.vmms().values()
    neighbour = Witness(api.create())
    os.kill(vmm.pid, signal.SIGKILL)
    assert_ended(crashed, "vmm_crashed", "platform")

    expired = Witness(api.create())
    expired.sandbox.update(ttl_seconds=1)
    assert_ended(expired, "expired", "user")

    endings = {}
    for name, (command, _) in GUEST_ENDINGS.items():
        sandbox = api.create()
        assert sandbox.exec(f"{command}; sleep 1000", user="root")["reason"] == "sandbox_ended"
        endings[name] = sandbox.wait_for_end()
    assert endings == {name: (reason, "workload") for name, (_, reason) in GUEST_ENDINGS.items()}
    neighbour.assert_whole()
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_a_silent_agent_and_a_pause_past_the_retention_end_a_sandbox(own_daemon):
    # Set up under the default limits, which a busy host cannot trip.
    api = own_daemon.start(spare_slots=0, on_shutdown="keep")
    forgotten = Witness(api.create())
    pause(forgotten.sandbox)
    silent = Witness(api.create())
    (vmm,) = own_daemon.state.vmms().values()
    assert own_daemon.stop() == 0

    own_daemon.start(spare_slots=0, agent_timeout_seconds=6, retention={"paused_seconds": 1})
    # Whatever its answer, this waits until the daemon has taken up the guest.
    silent.sandbox.get("/etc/hosts")
    os.kill(vmm.pid, signal.SIGSTOP)
    assert_ended(silent, "agent_unresponsive", "workload")
    assert_ended(forgotten, "expired", "user")
    assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_concurrent_requests_in_any_order_never_give_a_server_error(own_daemon):
    api = own_daemon.start(spare_slots=0)
    sandbox = api.create()
    sandbox.upload("kept", b"data")
    id = snapshot(sandbox)["id"]
    requests = {
        "pause": lambda: send(sandbox, "pause"),
        "resume": lambda: send(sandbox, "resume"),
        "snapshot": lambda: send(sandbox, "snapshots"),
        "fork": lambda: send(sandbox, "fork", ttl_seconds=1),
        "rollback": lambda: send(sandbox, "rollback", snapshot_id=id),
        "exec": lambda: send(sandbox, "exec", command="echo ran"),
        "upload": lambda: sandbox.put("new", b"data"),
        "download": lambda: sandbox.get("kept"),
        "metrics": lambda: api.get(f"{sandbox.path}/metrics"),
        "update": lambda: api.request("PATCH", sandbox.path, {"ttl_seconds": 900}),
        "destroy": lambda: api.request("DELETE", sandbox.path),
    }
    chance = random.Random(SEED)

    def storm(names, allowed):
        chance.shuffle(names)
        print(f"seed {SEED}: {names}")
        with threads(4) as background:
            answers = list(background.map(lambda name: requests[name](), names))
        for name, answer in zip(names, answers, strict=True):
            if answer.status >= 300:
                assert answer.problem(409)["code"] in allowed, (name, answer.body)
            elif name == "fork":
                assert "sandbox" in answer.json(201)["items"][0], answer.body

    harmless = [name for name in requests if name != "destroy"]
    storm(harmless * tier.scaled(3, lab=1), {"interrupted", "sandbox_paused"})
    assert sandbox.run("cat kept") == "data"
    storm(list(requests), {"interrupted", "sandbox_paused", "sandbox_ended"})
    assert sandbox.wait_for_end() == ("destroyed", "user")
    for taken in snapshot_ids(sandbox):
        delete_snapshot(api, taken).expect(204)
    assert_nothing_leaked(own_daemon)
