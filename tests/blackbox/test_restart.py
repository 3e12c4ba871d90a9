"""What the next daemon finds after a restart, a reboot of the host and an upgrade."""

import itertools
import os
import shutil
import signal

import pytest

from harness import storage, tier
from harness.api import Output
from harness.lifecycle import Witness, pause, reaches, read_output, resume, state
from harness.outside import BANNER_PORT
from harness.storage import assert_nothing_leaked
from harness.wait import until

SETTINGS = {"on_shutdown": "keep", "spare_slots": 0}
ALLOWED, DENIED = "db.corp.example.com", "denied.corp.example.com"
POLICY = {"allow": [f"*.corp.example.com:{BANNER_PORT}"], "deny": [DENIED]}
COUNTER = "i=0; until [ -e stop ]; do echo $((i += 1)); sleep 0.05; done; echo $i >&2; exit 7"
# Appended to a program, it makes another build that works the same.
MARK = b"another build"


def lines_in(size):
    """How many of the counter's lines it takes to fill this many bytes."""
    ends = itertools.accumulate(len(f"{n}\n") for n in itertools.count(1))
    return next(n for n, end in enumerate(ends, 1) if end >= size)


def assert_policy_holds(sandbox):
    assert (reaches(sandbox, ALLOWED), reaches(sandbox, DENIED)) == (True, False)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_the_next_daemon_takes_up_policies_deadlines_and_processes(own_daemon, how):
    api = own_daemon.start(**SETTINGS)
    running, paused = (Witness(api.create(ttl_seconds=5000, **POLICY)) for _ in range(2))
    expiring = api.create()
    records = [running.sandbox.inspect(), pause(paused.sandbox)]
    with running.sandbox.stream(COUNTER) as cut:
        cut.wait_for(b"2\n")
        expiring.update(ttl_seconds=2)
        own_daemon.stop(how)

    own_daemon.start(**SETTINGS)
    assert [running.sandbox.inspect(), paused.sandbox.inspect()] == records
    assert expiring.wait_for_end() == ("expired", "user")
    with read_output(running.sandbox, cut.process_id) as response:
        output = Output(response)
        process = api.get(f"{running.sandbox.path}/processes/{cut.process_id}").json()
        output.wait_for(b"\n%d\n" % (lines_in(process["stdout_bytes"]) + 2))
        running.sandbox.upload("stop")
        assert output.finish()["exit_code"] == 7
    assert output.stdout.decode() == "".join(f"{n + 1}\n" for n in range(int(output.stderr)))

    # An adopted machine can be paused like any other.
    assert_policy_holds(running.sandbox)
    pause(running.sandbox)
    for witness in (running, paused):
        witness.assert_whole()
    assert_policy_holds(paused.sandbox)
    assert_nothing_leaked(own_daemon)


def test_after_a_reboot_paused_sandboxes_resume_and_running_ones_keep_their_disks(own_daemon):
    api = own_daemon.start(**SETTINGS)
    running, paused = (Witness(api.create(**POLICY)) for _ in range(2))
    running.sandbox.run("sync")
    pause(paused.sandbox)
    own_daemon.kill()
    (vmm,) = own_daemon.state.vmms().values()
    os.kill(vmm.pid, signal.SIGKILL)
    until(lambda: not vmm.alive(), "the VMM to die")
    # Cgroups do not outlast a reboot either.
    own_daemon.state.reclaim()

    own_daemon.start(**SETTINGS)
    assert state(paused.sandbox) == "paused"
    paused.assert_whole()
    assert paused.sandbox.inspect()["boot_reason"] is None
    until(lambda: state(running.sandbox) == "running", "the sandbox to come back unasked")
    running.assert_booted("host restarts")
    running.assert_output()
    assert running.process()["exit"]["reason"] == "sandbox_ended"
    assert_policy_holds(running.sandbox)
    assert_nothing_leaked(own_daemon)


def agent_in(initramfs):
    """The last member called `init` of a cpio archive in the `newc` format."""
    archive, position, agent = initramfs.read_bytes(), 0, None
    while (position := archive.find(b"070701", position)) >= 0:
        size, name_size = (int(archive[position + at : position + at + 8], 16) for at in (54, 94))
        name = archive[position + 110 : position + 109 + name_size]
        start = (position + 110 + name_size + 3) // 4 * 4
        position = start + size
        if name == b"init":
            agent = archive[start:position]
    return agent


@pytest.fixture
def disposable_daemon(own_daemon):
    """Another build discards the template's snapshot, which later tests would have to boot for."""
    with storage.small_disk(own_daemon):
        yield own_daemon


@pytest.mark.heavy
def test_a_sandbox_paused_before_an_upgrade_resumes_on_its_old_vmm_and_agent(
    disposable_daemon, scratch
):
    daemon = disposable_daemon
    api = daemon.start(**SETTINGS)
    old = Witness(api.create())
    pause(old.sandbox)
    manifest = storage.record(daemon.state, "sandboxes", old.sandbox.id)["origin"]
    assert daemon.stop() == 0

    agent = scratch / "agent"
    agent.write_bytes(agent_in(storage.blob(daemon.state, manifest["guest"]["initramfs"])) + MARK)
    build = daemon.state.path / "vmm" / manifest["platform"]["vmm"]["digest"]
    vmm = shutil.copytree(build, scratch / "build") / tier.VMM
    vmm.write_bytes(vmm.read_bytes() + MARK)
    flags = ["--firecracker", vmm] if tier.VMM == "firecracker" else []
    daemon.start(*flags, guest={"agent": str(agent)}, qemu={"binary": str(vmm)}, **SETTINGS)

    def is_upgraded(sandbox):
        """For the VMM and the agent of the only sandbox that runs."""
        (process,) = daemon.state.vmms().values()
        tail = sandbox.run(["tail", "-c", str(len(MARK)), "/proc/1/exe"], user="root")
        return (process.proc / "exe").read_bytes().endswith(MARK), tail == MARK.decode()

    with api.create() as new:
        assert is_upgraded(new) == (True, True)
    assert_nothing_leaked(daemon)
    for _ in range(2):
        assert resume(old.sandbox)["boot_reason"] is None
        assert is_upgraded(old.sandbox) == (False, False)
        old.assert_whole()
        pause(old.sandbox)
