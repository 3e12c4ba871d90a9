"""Creating, listing, changing and ending sandboxes."""

import re
import time
from datetime import datetime

import pytest

from harness import tier
from harness.tier import MIB
from harness.wait import threads

SIZES = "nproc; awk '/MemTotal/ {print $2 * 1024}' /proc/meminfo; df -B1 --output=size . | tail -1"


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def test_a_new_sandbox_has_the_defaults(api, create):
    before = time.time()
    sandbox = create()
    record = sandbox.created
    assert re.fullmatch("[0-9a-f]{12}7[0-9a-f]{19}", record["id"])
    expected = {
        "state": "running",
        "template": "base",
        "isolation": "emulated" if tier.VMM == "qemu" else "kvm",
        "vcpus": 1,
        "memory_mib": 256,
        "disk_mib": 10240,
        "labels": {},
        "ended": None,
    }
    assert {name: record[name] for name in expected} == expected
    assert record["started_from"] in ("pool", "restore")
    assert record["policy"]["egress"]["allow"] == []
    assert before - 1 <= seconds(record["created_at"]) <= time.time()
    assert before - 1 <= seconds(record["expires_at"]) - 900 <= time.time()
    assert sandbox.inspect() == record
    assert record in api.sandboxes()


def test_lists_are_filtered_and_paged_and_a_group_is_destroyed_by_label(api, box, create):
    odd = "a=b & 'c' %_ \"€\""
    first = create(labels={"group": "listed", "note": odd})
    second = create(labels={"group": "listed"})
    outsider = create(labels={"group": "listed-not"})

    assert first.inspect()["labels"]["note"] == odd
    assert api.ids(label="group=listed") == {first.id, second.id}
    assert api.ids(label="group") == {first.id, second.id, outsider.id}
    assert api.ids(label=["group=listed", f"note={odd}"]) == {first.id}
    assert api.ids(label="group=%") == set()

    page = api.get("/v1/sandboxes", label="group", limit=2).json()
    assert len(page["items"]) == 2
    assert page["next_cursor"]
    assert api.sandboxes(label="group", limit=1) == api.sandboxes(label="group")

    api.request("DELETE", "/v1/sandboxes", query={"label": "group=listed"})
    assert api.ids(label="group", state="ended") == {first.id, second.id}
    assert api.ids(label="group", state="running") == {outsider.id}
    assert box.inspect()["state"] == "running"


def test_labels_and_the_deadline_change_independently(create):
    sandbox = create(labels={"old": "1"})
    deadline = sandbox.created["expires_at"]
    changed = sandbox.update(labels={"new": "2"})
    assert (changed["labels"], changed["expires_at"]) == ({"new": "2"}, deadline)

    before = time.time()
    changed = sandbox.update(ttl_seconds=5000)
    assert before - 1 <= seconds(changed["expires_at"]) - 5000 <= time.time()
    assert changed["labels"] == {"new": "2"}

    assert sandbox.update(ttl_seconds=None)["expires_at"] is None
    assert sandbox.inspect()["expires_at"] is None


def test_a_sandbox_expires_at_its_deadline_and_not_before(create):
    sandbox = create(ttl_seconds=1)
    assert sandbox.wait_for_end()[0] == "expired"
    assert seconds(sandbox.inspect()["ended"]["at"]) >= seconds(sandbox.created["expires_at"])


def test_a_deadline_brought_forward_ends_a_running_command(create):
    sandbox = create(ttl_seconds=None)
    with sandbox.stream("echo started; sleep 1000") as output:
        output.wait_for(b"started")
        sandbox.update(ttl_seconds=1)
        assert output.finish()["reason"] == "sandbox_ended"
    assert sandbox.wait_for_end()[0] == "expired"


def test_a_destroyed_sandbox_stays_readable_and_refuses_work(api, create):
    sandbox = create()
    with threads(1) as background:
        running = background.submit(sandbox.exec, "echo so far; touch started; sleep 1000")
        sandbox.wait_for_file("started")
        sandbox.destroy()
        assert running.result()["reason"] == "sandbox_ended"

    record = sandbox.inspect()
    assert record["state"] == "ended"
    assert (record["ended"]["reason"], record["ended"]["cause"]) == ("destroyed", "user")
    api.post(f"{sandbox.path}/exec", {"command": "true"}).problem(409, "sandbox_ended")
    api.request("PATCH", sandbox.path, {"ttl_seconds": 60}).problem(409, "sandbox_ended")
    sandbox.get("started").problem(409, "sandbox_ended")
    sandbox.put("late", b"x").problem(409, "sandbox_ended")
    sandbox.destroy()
    assert sandbox.inspect() == record


@pytest.mark.heavy
def test_a_new_shape_is_built_once_and_its_sizes_are_enforced(api, create):
    builds = api.metric("blastwall_snapshot_builds_total")
    size = {"vcpus": 2, "memory_mib": 300, "disk_mib": 256}
    with threads(2) as background:
        together = list(background.map(lambda _: create(**size), range(2)))
    later = create(**size)
    assert api.metric("blastwall_snapshot_builds_total") == builds + 1
    for sandbox in (*together, later):
        assert [sandbox.created[name] for name in size] == [2, 512, 256]

    cpus, memory, disk = map(float, later.run(SIZES).split())
    assert cpus == 2
    assert 400 * MIB < memory <= 512 * MIB
    assert 200 * MIB < disk <= 256 * MIB
    assert "No space left" in later.exec(["fallocate", "-l", "300M", "large"])["stderr"]
    together[0].run(["fallocate", "-l", "100M", "large"])


def test_a_larger_disk_needs_no_new_snapshot(api, create):
    builds = api.metric("blastwall_snapshot_builds_total")
    cpus, memory, disk = map(float, create(disk_mib=12288).run(SIZES).split())
    assert cpus == 1
    assert memory <= 256 * MIB
    assert 11264 * MIB < disk <= 12288 * MIB
    assert api.metric("blastwall_snapshot_builds_total") == builds


def test_a_guests_kernel_has_no_work_that_would_keep_it_from_resting(box):
    settings = "/proc/sys/kernel/watchdog /proc/sys/vm/compaction_proactiveness"
    tracked = "/sys/fs/cgroup/cgroup.pressure /sys/fs/cgroup/workload/cgroup.pressure"
    assert box.run(f"cat {settings} {tracked}").split() == ["0", "0", "0", "1"]
    wakes = "grep ^voluntary /proc/$(pgrep -x kcompactd0)/status"
    before, after = box.run(f"{wakes}; sleep 1.5; {wakes}").splitlines()
    assert before == after
