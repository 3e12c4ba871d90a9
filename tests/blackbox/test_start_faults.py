"""A start that fails at any step gives back all that it had taken."""

import pytest

from harness.wait import eventually

STEPS = ["slot.prepared", "restore.equipped", "restore.loaded", "restore.ready", "create.claimed"]


@pytest.mark.heavy
def test_a_create_that_fails_at_any_step_leaks_nothing(own_daemon, scratch):
    scratch.chmod(0o777)
    state = own_daemon.state
    # With room for one, a place that is not given back makes the next create a 503.
    api = own_daemon.start(
        env={"BLASTWALL_FAULT_DIR": scratch},
        spare_slots=0,
        capacity={"sandboxes": 1, "wait_seconds": 10},
    )

    def holdings():
        daemons = [own_daemon.process, *own_daemon.process.children()]
        # The store's connections and the clients' sockets come and go by themselves.
        held = (x for one in daemons for x in one.descriptors())
        assert [x for x in held if "/jails/" in x or "/machines/" in x or "pidfd" in x] == []
        assert state.machine_resources() == {"jails": set(), "disks": set(), "cgroups": set()}
        assert state.machine_processes() == []
        assert api.metric("blastwall_machines") == 0
        return api.ids(), set(state.path.glob("data/sandboxes/*"))

    before = eventually(holdings)
    for step in STEPS:
        fault = scratch / f"fail.{step}"
        fault.touch()
        answer = api.post("/v1/sandboxes", {})
        assert not fault.exists(), f"{step} was not reached: {answer}"
        answer.problem(500, "internal")
        assert eventually(holdings) == before, step
    assert api.create().run("echo usable") == "usable\n"
