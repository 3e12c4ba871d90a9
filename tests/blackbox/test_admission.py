"""Room on the host, who gets it next, memory that runs short, and limits on rates."""

import contextlib
import shutil
import subprocess
import time
from concurrent.futures import as_completed
from pathlib import Path

import pytest

from harness import namespaces, tier
from harness.api import Sandbox, gate
from harness.host import cgroup_root
from harness.lifecycle import Witness, fork, pause, resume, send, snapshot, state, wait_for_pause
from harness.storage import record
from harness.wait import threads, until

RESERVE_MIB = 1000
RATES = {
    "cpu_percent": None,
    "disk_bytes_per_second": tier.MIB,
    "disk_ops_per_second": 1000,
    "network_bytes_per_second": 128 * tier.KIB,
}


def can_limit_cpu():
    offered = (cgroup_root() / "cgroup.controllers").read_text().split()
    return {"cpu", "memory", "pids"} <= set(offered)


@contextlib.contextmanager
def pretended_memory(scratch):
    """Sets what /proc/meminfo calls available, which on a shared host is anybody's to change."""
    real, pretended = Path("/proc/meminfo"), scratch / "meminfo"
    others = [line for line in real.read_text().splitlines(True) if "MemAvailable" not in line]
    pretended.touch(0o644)

    def leave_available(mib):
        # In place and at one length, so that a reader never finds the file empty.
        with pretended.open("r+") as file:
            file.write(f"MemAvailable: {mib * 1024:>12} kB\n{''.join(others)}")

    leave_available(2 * RESERVE_MIB)
    namespaces.cover(real, pretended)
    try:
        yield leave_available
    finally:
        subprocess.run(["umount", "--lazy", real], check=True)


def seconds_of(sandbox, command):
    """By the host's clock, which can only overstate them."""
    began = time.monotonic()
    sandbox.run(command)
    return time.monotonic() - began


def assert_disk_is_limited(sandbox):
    # A second's worth is free, and the last write is paid for afterwards.
    write = "dd if=/dev/zero of=written bs=256K count=14 oflag=direct"
    assert seconds_of(sandbox, write) >= 2


def assert_network_is_limited(sandbox):
    # Echoed, so that each direction carries it in turn.
    echo = "head -c 320K /dev/zero | curl -fsS -H Expect: -T - http://web.corp.example.com/ | wc -c"
    assert seconds_of(sandbox, f"test $({echo}) = {320 * tier.KIB}") >= 1.5


def machine_of(daemon, sandbox):
    return daemon.state.vmms()[record(daemon.state, "sandboxes", sandbox.id)["machine"]["id"]]


def test_rates_hold_on_each_machine_of_a_sandbox_and_stay_out_of_its_snapshots(own_daemon, outside):
    api = own_daemon.start(pool={"base": {"min": 1, "max": 1}})
    until(lambda: api.metric("blastwall_pool_idle", template="base") == 1, "the pool to fill")
    rates = RATES | {"cpu_percent": 90 if can_limit_cpu() else None}
    if not can_limit_cpu():
        refused = api.post("/v1/sandboxes", {"rates": {"cpu_percent": 90}})
        refused.problem(422, naming="`rates.cpu_percent` cannot be applied")
    sandbox = api.create(rates=rates, allow=["web.corp.example.com"])
    assert sandbox.created["started_from"] == "pool"

    def assert_limited(sandbox):
        assert sandbox.inspect()["rates"] == rates
        assert_disk_is_limited(sandbox)
        if can_limit_cpu():
            limit = machine_of(own_daemon, sandbox).cgroup() / "cpu.max"
            assert limit.read_text().split() == ["90000", "100000"]

    assert_limited(sandbox)
    assert_network_is_limited(sandbox)
    assert (machine_of(own_daemon, sandbox).proc / "oom_score_adj").read_text() == "1000\n"

    clone = api.create(snapshot_id=snapshot(sandbox)["id"])
    assert set(clone.created["rates"].values()) == {None}
    # Were the source's rate still in force, this would outlast the test's time limit.
    clone.run("sudo dd if=/dev/vdc of=/dev/null bs=4M count=128 iflag=direct")
    pause(clone)
    send(sandbox, "rollback", snapshot_id=snapshot(clone)["id"]).expect(200)
    assert_limited(sandbox)


@pytest.mark.heavy
def test_the_operators_rates_reach_resumed_forked_and_adopted_sandboxes(own_daemon, outside):
    api = own_daemon.start(on_shutdown="keep")
    sandbox = api.create(allow=["web.corp.example.com"])
    own_daemon.kill()
    most = {"disk_bytes_per_second": tier.MIB, "network_bytes_per_second": 128 * tier.KIB}
    usual = {"disk_ops_per_second": 1000}
    own_daemon.start(capacity={"max_rates": most, "default_rates": usual})
    for rates in ({"disk_bytes_per_second": 2 * tier.MIB}, {"disk_ops_per_second": 0}):
        api.post("/v1/sandboxes", {"rates": rates}).problem(422, naming=f"rates.{min(rates)}")
    assert api.create().created["rates"] == RATES

    assert sandbox.inspect()["rates"] == RATES | {"disk_ops_per_second": None}
    assert_disk_is_limited(sandbox)
    assert_network_is_limited(sandbox)
    pause(sandbox)
    (child,) = fork(sandbox)
    resume(sandbox)
    assert child.created["rates"] == sandbox.inspect()["rates"]
    for limited in (sandbox, child):
        assert_disk_is_limited(limited)


@pytest.mark.heavy
def test_when_memory_runs_short_sandboxes_wait_or_pause_and_lose_nothing(
    own_daemon, scratch, meanwhile
):
    with pretended_memory(scratch) as leave_available:
        capacity = {"memory_reserve_mib": RESERVE_MIB, "wait_seconds": tier.PATIENCE}
        api = own_daemon.start(capacity=capacity, pool={"base": {"min": 1, "max": 1}})
        busy, idle = api.create(), Witness(api.create())
        working = meanwhile(busy.run, f"touch begun; {gate('go')}; echo finished")
        busy.wait_for_file("begun")
        until(lambda: api.metric("blastwall_pool_idle") == 1, "the pool to fill")

        leave_available(RESERVE_MIB + 1)
        refused = api.post("/v1/sandboxes", {"wait_seconds": 0})
        refused.problem(503, "host_full", naming="capacity.memory_reserve_mib")
        until(lambda: api.metric("blastwall_pool_idle") == 0, "the pool to give way")
        assert state(busy) == state(idle.sandbox) == "running"

        leave_available(RESERVE_MIB - 1)
        for sandbox in (idle.sandbox, busy):
            wait_for_pause(sandbox)
            (event,) = until(lambda sandbox=sandbox: sandbox.events("paused"), "the event")
            assert event["reason"] == "host_memory"
        creating = meanwhile(api.create)
        until(lambda: api.metric("blastwall_queued") == 2, "the create and the command to queue")

        leave_available(2 * RESERVE_MIB)
        assert creating.result().created["state"] == "running"
        assert api.metric("blastwall_queue_wait_seconds_count") >= 1
        until(lambda: state(busy) == "running", "the awaited sandbox to wake by itself")
        busy.upload("go")
        assert working.result() == "finished\n"
        assert state(idle.sandbox) == "paused"
        idle.assert_whole()


@pytest.mark.heavy
def test_a_refusal_names_the_disk_setting_that_caused_it(own_daemon):
    api = own_daemon.start(capacity={"disk_reserve_mib": 2**32 - 1})
    api.post("/v1/sandboxes", {}).problem(503, "host_disk_full", naming="capacity.disk_reserve_mib")
    own_daemon.stop()

    disk_mib = shutil.disk_usage(own_daemon.state.path).total / tier.MIB
    own_daemon.start(capacity={"disk_overcommit": 15_000 / disk_mib, "wait_seconds": 0})
    api.post("/v1/sandboxes", {"disk_mib": 20_000}).problem(422, naming="`disk_mib` is 20000")
    first = api.create()
    api.post("/v1/sandboxes", {}).problem(503, "host_full", naming="capacity.disk_overcommit")
    first.destroy()
    assert api.create().created["state"] == "running"


@pytest.mark.heavy
def test_a_tenant_gets_a_place_and_a_turn_in_a_queue_that_another_has_filled(own_daemon):
    api = own_daemon.start(capacity={"sandboxes": 1, "queue": 4, "wait_seconds": tier.PATIENCE})
    api.post("/v1/tenants", {"name": "quiet"}).expect(201)
    quiet = api.with_key(api.post("/v1/keys", {"tenant": "quiet"}).json(201)["key"])
    holder = api.create()

    with threads(5) as background:
        burst = [background.submit(api.post, "/v1/sandboxes", {}) for _ in range(4)]
        until(lambda: api.metric("blastwall_queued") == 4, "the burst to fill the queue")
        single = background.submit(quiet.create)
        answers = (future.result() for future in as_completed(burst))
        next(answers).problem(503, "host_full", naming="capacity.queue")

        holder.destroy()
        Sandbox(api, next(answers).json(201)).destroy()
        with single.result():
            assert api.metric("blastwall_queued") == 2
        for answer in answers:
            Sandbox(api, answer.json(201)).destroy()
