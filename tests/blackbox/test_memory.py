"""What a guest's memory costs the host, while it runs and once it is saved."""

import pytest

from harness import storage, tier
from harness.lifecycle import Witness, delete_snapshot, pause, resume, snapshot
from harness.storage import assert_nothing_leaked
from harness.wait import until

BALLAST_MIB = 48


def fill(sandbox, mib):
    sandbox.run(f"dd if=/dev/zero of=/dev/shm/ballast bs=1M count={mib}")


def layers(daemon, table, id):
    record = storage.record(daemon.state, table, id)
    manifest = record.get("manifest") or record["origin"]
    return [manifest["memory"], *manifest["changes"]]


def test_a_templates_disk_holds_little_for_each_clone_to_copy(daemon, box):
    disk = storage.record(daemon.state, "sandboxes", box.id)["origin"]["disk"]
    assert storage.blob(daemon.state, disk).stat().st_blocks * 512 < 1.5 * tier.MIB


def test_a_pause_stores_only_what_changed_since_the_last_one(own_daemon):
    witness = Witness(own_daemon.start(spare_slots=0).create())
    sandbox = witness.sandbox
    fill(sandbox, BALLAST_MIB)
    pause(sandbox)
    first = layers(own_daemon, "sandboxes", sandbox.id)
    assert BALLAST_MIB < first[-1]["bytes"] / tier.MIB < 2 * BALLAST_MIB
    resume(sandbox)
    witness.change()
    pause(sandbox)
    *kept, added = layers(own_daemon, "sandboxes", sandbox.id)
    assert kept == first
    assert added["bytes"] / tier.MIB < BALLAST_MIB / 2
    witness.assert_whole()


def test_a_snapshot_is_whole_after_those_before_it_are_gone_and_a_restart(own_daemon):
    api = own_daemon.start(spare_slots=0)
    witness = Witness(api.create())
    first = snapshot(witness.sandbox)["id"]
    its_pages = storage.blob(own_daemon.state, layers(own_daemon, "snapshots", first)[-1])
    delete_snapshot(api, first).expect(204)
    until(lambda: not its_pages.exists(), "the first snapshot's pages to go")
    own_daemon.kill()
    api = witness.sandbox.api = own_daemon.start(spare_slots=0)
    witness.change()
    second = snapshot(witness.sandbox)["id"]
    with api.create(snapshot_id=second) as clone:
        witness.inherited_by(clone).assert_whole()
    delete_snapshot(api, second).expect(204)
    assert_nothing_leaked(own_daemon)
    blobs = own_daemon.state.path / "data/blobs"
    until(lambda: not list(blobs.glob("flat-*")), "the clone's memory file to go")


@pytest.mark.heavy
def test_many_pauses_lose_nothing_and_leave_few_layers(own_daemon):
    witness = Witness(own_daemon.start(spare_slots=0).create())
    for _ in range(10):
        witness.change()
        pause(witness.sandbox)
    assert len(layers(own_daemon, "sandboxes", witness.sandbox.id)) < 10
    witness.assert_whole()
    assert_nothing_leaked(own_daemon)


@pytest.mark.firecracker_from(1, 14)
def test_memory_that_a_guest_frees_goes_back_to_the_host(own_daemon):
    api = own_daemon.start(spare_slots=0)
    witness = Witness(api.create())
    (vmm,) = own_daemon.state.vmms().values()

    def held_mib():
        return int(vmm.status()["RssAnon"].split()[0]) / 1024

    before = held_mib()
    fill(witness.sandbox, 96)
    assert held_mib() > before + 80
    witness.sandbox.run("rm /dev/shm/ballast")
    until(lambda: held_mib() < before + 24, "the freed memory to go back")
    # Giving pages back must change neither this guest's snapshots nor the one that it came from.
    pause(witness.sandbox)
    witness.assert_whole()
    assert api.create().run("echo whole") == "whole\n"


@pytest.mark.heavy
def test_with_reflinks_a_snapshot_and_its_clones_share_the_disk_and_the_memory(own_daemon):
    with storage.small_disk(own_daemon, "xfs") as disk:
        api = own_daemon.start(spare_slots=0)
        witness = Witness(api.create())
        # Past the guest's cache, so that it is on the disk alone.
        witness.sandbox.run("yes | dd of=large bs=1M count=64 iflag=fullblock oflag=direct")
        snapshot(witness.sandbox)
        witness.change()
        before, taken = disk.used_mib(), snapshot(witness.sandbox)
        clones = [api.create(snapshot_id=taken["id"]) for _ in range(3)]
        # Less than one copy of the file, where there would be four, and one of the memory.
        assert disk.used_mib() - before < 64
        heirs = [witness.inherited_by(clone) for clone in clones]
        for each in [witness, *heirs]:
            each.change()
            pause(each.sandbox)
        for each in [witness, *heirs]:
            each.assert_whole()
        assert clones[0].run("yes | head -c 64M | cmp - large; echo ${PIPESTATUS[2]}") == "0\n"
