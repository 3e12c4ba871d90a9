"""The warm pool, what makes each machine its own, and a full host."""

import os
import signal
import time
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

from harness import tier
from harness.wait import threads, until

IDENTITY = (
    'read -r a < /etc/machine-id; read -r b < /proc/sys/kernel/random/boot_id; echo "$a $b";'
    "exec od -An -N16 -tx8 -w16 /dev/urandom"
)


def wait_for_idle(api, count):
    until(lambda: api.metric("blastwall_pool_idle", template="base") == count, "the pool to fill")


def assert_the_first_command_sees_the_hosts_time(sandbox):
    before = time.time()
    seen = float(sandbox.run(["date", "+%s.%N"]))
    assert before - 1 <= seen <= time.time() + 1


def test_the_pool_serves_a_create_refills_and_never_reuses_a_machine(api, create):
    hits = api.metric("blastwall_creates_total", started_from="pool")
    for _ in range(2):
        wait_for_idle(api, 1)
        sandbox = create()
        assert sandbox.created["started_from"] == "pool"
        assert_the_first_command_sees_the_hosts_time(sandbox)
        sandbox.run("! ls ~/used && ! ls /dev/shm/used && touch ~/used /dev/shm/used")
        sandbox.destroy()
    assert api.metric("blastwall_creates_total", started_from="pool") == hits + 2


def test_a_burst_that_empties_the_pool_is_served_by_restores(create):
    count = tier.scaled(6, lab=4)
    with threads(count) as background:
        sandboxes = list(background.map(lambda _: create(), range(count)))
    assert "restore" in {sandbox.created["started_from"] for sandbox in sandboxes}
    for sandbox in sandboxes:
        sandbox.run(["mkdir", "only-mine"])


@pytest.mark.heavy
def test_each_restore_of_an_old_snapshot_has_the_time_and_its_own_entropy_and_identity(own_daemon):
    api = own_daemon.start()
    # The snapshot was taken before this, so a clock left as it was is then wrong by too much.
    taken_by = time.time()

    identities = []
    for _ in range(tier.scaled(20, lab=3)):
        with api.create() as sandbox:
            assert sandbox.created["started_from"] == "restore"
            machine_id, boot_id, *random = sandbox.run(IDENTITY).split()
            identities.append((machine_id, boot_id, "".join(random)))
    for column in zip(*identities, strict=True):
        assert len(set(column)) == len(identities), column

    until(lambda: time.time() > taken_by + 5, "the snapshot to age")
    assert_the_first_command_sees_the_hosts_time(api.create())


@pytest.mark.heavy
def test_a_pooled_machine_that_died_is_not_handed_out(own_daemon):
    api = own_daemon.start(pool={"base": {"min": 1, "max": 1}}, spare_slots=0)
    wait_for_idle(api, 1)
    (vmm,) = own_daemon.state.vmms().values()
    os.kill(vmm.pid, signal.SIGKILL)
    until(lambda: not vmm.alive(), "the VMM to die")
    assert api.create().run("echo alive") == "alive\n"


@pytest.mark.heavy
def test_the_pool_grows_with_demand_and_only_within_its_memory(own_daemon):
    pool = {"base": {"min": 1, "max": 3}}

    def gauge(api, name):
        return api.metric(f"blastwall_pool_{name}", template="base")

    def burst(api):
        wait_for_idle(api, 1)
        with threads(4) as background:
            for sandbox in background.map(lambda _: api.create(), range(4)):
                sandbox.destroy()

    api = own_daemon.start(pool=pool, spare_slots=0)
    wait_for_idle(api, 1)
    each = gauge(api, "memory_bytes")
    assert (gauge(api, "target"), each > tier.MIB) == (1, True)
    burst(api)
    wait_for_idle(api, 3)
    own_daemon.reset()

    budget = {"pool_memory_mib": int(1.7 * each / tier.MIB)}
    api = own_daemon.start(pool=pool, spare_slots=0, capacity=budget)
    burst(api)
    until(lambda: gauge(api, "idle") == api.metric("blastwall_machines") == 1, "the pool to rest")
    assert gauge(api, "target") > 1


@pytest.mark.heavy
def test_a_full_host_queues_creates_up_to_a_bound_and_then_refuses(own_daemon):
    api = own_daemon.start(capacity={"sandboxes": 1, "queue": 1, "wait_seconds": 1})
    holder = api.create()
    known = api.ids()
    for fields in ({"wait_seconds": 0}, {}):
        refused = api.post("/v1/sandboxes", fields)
        refused.problem(503, "host_full")
        assert int(refused.headers["Retry-After"]) > 0
    assert api.ids() == known

    with threads(2) as background:
        patient = {"wait_seconds": tier.PATIENCE}
        creates = [background.submit(api.post, "/v1/sandboxes", patient) for _ in range(2)]
        (overflow,), (queued,) = wait(creates, return_when=FIRST_COMPLETED)
        overflow.result().problem(503, "host_full")
        assert not queued.done()
        holder.destroy()
        assert queued.result().json(201)["state"] == "running"


@pytest.mark.heavy
def test_memory_is_a_limit_too_and_pooled_machines_give_way(own_daemon):
    api = own_daemon.start(capacity={"memory_mib": 600}, pool={"base": {"min": 1, "max": 1}})
    wait_for_idle(api, 1)
    # Neither of these fits a pooled machine.
    first, _ = api.create(disk_mib=10300), api.create(disk_mib=10300)
    api.post("/v1/sandboxes", {"wait_seconds": 0}).problem(503, "host_full")
    first.destroy()
    assert api.create().run("echo room") == "room\n"
