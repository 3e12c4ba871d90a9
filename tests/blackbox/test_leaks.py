"""Whatever a sandbox used is given back."""

import os

import pytest

from harness import tier
from harness.wait import eventually, threads, until


def census(daemon):
    """Counts, since the pooled and spare machines are different ones each time."""
    state = daemon.state
    daemons = [daemon.process, *daemon.process.children()]
    machines = state.machine_processes()
    # The store opens connections as load requires, up to its own bound.
    descriptors = [x for one in daemons for x in one.descriptors() if "/data/db/" not in x]
    try:
        namespaces = {process.namespace("net") for process in machines}
    except (FileNotFoundError, ProcessLookupError) as error:
        raise AssertionError(f"a VMM is dead and not reaped: {error}") from None
    kept = (f"{state.path}/data/sandboxes", f"{state.path}/data/db")
    files = [
        name
        for directory, directories, names in os.walk(state.path)
        for name in directories + names
        if not directory.startswith(kept)
    ]
    return {
        **{kind: len(ids) for kind, ids in state.machine_resources().items()},
        "processes": len(daemons) + len(machines),
        "namespaces": len(namespaces),
        "descriptors": len(descriptors),
        "mounts": len((daemon.process.proc / "mounts").read_text().splitlines()),
        "interfaces": len(daemon.process.interfaces()),
        "files": len(files),
        "machines": daemon.api.metric("blastwall_machines"),
    }


def use_and_destroy(api, index):
    if index % 5 == 1:
        # The client is gone before its answer. Only the deadline can end what it asked for.
        body = b'{"ttl_seconds": 1}'
        with api.begin("POST", "/v1/sandboxes", len(body)) as client:
            client.sendall(body)
            api.get("/healthz")
        return

    sandbox = api.create(allow=["leak.corp.example.com:2222"])
    if index % 20 == 2:
        script = "exec 3<>/dev/tcp/leak.corp.example.com/2222 && echo connected && read -u3 -d0"
        with sandbox.stream(script) as output:
            output.wait_for(b"connected")
    elif index % 20 == 3:
        with api.begin("PUT", f"{sandbox.path}/files?path=half", 100_000) as client:
            client.sendall(bytes(50_000))
            sandbox.inspect()
    elif index % 5 == 4:
        with api.begin("DELETE", sandbox.path, 0):
            api.get("/healthz")
    sandbox.destroy()


@pytest.mark.timeout(900)
def test_many_sandboxes_and_vanishing_clients_leave_nothing_behind(own_daemon):
    api = own_daemon.start(pool={"base": {"min": 1, "max": 1}}, spare_slots=1)

    def at_rest():
        assert api.metric("blastwall_pool_idle", template="base") == 1
        assert api.ids(state="running") | api.ids(state="starting") == set()
        counts = census(own_daemon)
        assert (counts["jails"], counts["cgroups"]) == (2, 2), counts
        return counts

    def settled():
        """A spare machine may be half made, which shows as a change between two readings."""
        readings = []
        return until(
            lambda: (
                readings.append(eventually(at_rest))
                or (readings[-8:].count(readings[-1]) == 8 and readings[-1])
            ),
            "the daemon to settle",
        )

    # The first use opens what the daemon then keeps, such as its resolver's sockets.
    use_and_destroy(api, 2)
    baseline = settled()

    with threads(2) as background:
        list(background.map(lambda x: use_and_destroy(api, x), range(tier.scaled(200, lab=6))))

    def back_at_the_baseline():
        counts = at_rest()
        assert {k: (baseline[k], n) for k, n in counts.items() if n > baseline[k]} == {}

    eventually(back_at_the_baseline)
