"""The walls around a guest, and around the daemon that reads what guests send."""

import os
import subprocess

import pytest

from harness import tier
from harness.host import Process
from harness.outside import WEB
from harness.probe import GATEWAY, GUEST, probe

NO_CAPABILITIES = "0" * 16


def assert_unprivileged(process, uid):
    for thread in process.threads():
        assert thread["Uid"].split() == [str(uid)] * 4
        assert "0" not in thread["Gid"].split() + thread["Groups"].split()
        assert [thread[x] for x in ("CapPrm", "CapEff", "CapAmb")] == [NO_CAPABILITIES] * 3
        assert thread["NoNewPrivs"] == "1"


def test_only_the_helper_keeps_root(daemon):
    uid = daemon.state.layout()["uid_base"]
    assert uid != 0
    assert_unprivileged(daemon.process, uid)
    # The other one only reads the configuration for a reload.
    helpers = daemon.process.children()
    assert [helper.status()["Uid"].split() for helper in helpers] == [["0"] * 4] * 2

    # Nothing from the network may be parsed by root.
    tables = (daemon.process.proc / "net" / name for name in ("tcp", "udp"))
    rows = [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
    assert rows
    for helper in helpers:
        assert not {f"socket:[{row[9]}]" for row in rows} & set(helper.descriptors())


def test_each_vmm_is_confined_on_its_own(own_daemon):
    api = own_daemon.start(spare_slots=0)
    state, suite = own_daemon.state, Process(os.getpid())
    for _ in range(2):
        api.create()
    vmms = state.vmms()
    assert len(vmms) == 2

    uids = {id: int(vmm.status()["Uid"].split()[0]) for id, vmm in vmms.items()}
    assert len(set(uids.values())) == 2
    for kind in ("net", "pid"):
        assert len({process.namespace(kind) for process in (suite, *vmms.values())}) == 3

    for id, vmm in vmms.items():
        assert 0 < uids[id] - state.layout()["uid_base"] <= 65535
        assert_unprivileged(vmm, uids[id])
        assert vmm.status()["Seccomp"] == "2"
        assert vmm.cgroup() == state.cgroup() / id
        assert len(vmm.interfaces().keys() - {"lo"}) == 1
        if tier.VMM == "firecracker":
            assert vmm.namespace("mnt") != suite.namespace("mnt")
            assert not (vmm.proc / "root/etc").exists()
            assert vmm.status()["THP_enabled"] == "0"
            assert 256 * tier.MIB < int((vmm.cgroup() / "memory.max").read_text()) < 1024 * tier.MIB
            assert (vmm.cgroup() / "cpu.max").read_text().split()[0] != "max"
            assert (vmm.cgroup() / "pids.max").read_text().strip() != "max"

        # A VMM that its guest has taken over still cannot read the key or another's disk.
        (other,) = vmms.keys() - {id}
        private = [state.path / "admin.key", state.path / "jails" / other]
        private += [state.path / "data/machines" / other, state.path / "data/db"]
        found = subprocess.run(
            ["find", *private, "-readable"],
            user=uids[id],
            group=uids[id],
            extra_groups=[],
            cwd="/",
            capture_output=True,
        )
        assert found.stdout == b""


def test_a_sandbox_reaches_neither_another_sandbox_nor_the_daemon(api, create, outside):
    server = create(allow=["theirs.corp.example.com"])
    listen = "import socket; s = socket.create_server(('', 8000)); print('up', flush=True)"
    theirs = probe(server, address="lookup('theirs.corp.example.com')")["address"]
    # The operator lists 127.0.0.0/24 for this name, and the daemon listens within it.
    outside.resolver.records["daemon.corp.example.com"] = "127.0.0.1"
    client = create(allow=["*"])

    with server.stream(["python3", "-c", f"{listen}; print(s.accept()[0].recv(5))"]) as output:
        output.wait_for(b"up")
        found = probe(
            client,
            their_address=f"http('theirs.corp.example.com', via='{theirs}')",
            same_address=f"http('{GUEST}', 8000)",
            through_gateway=f"http('{GATEWAY}', 8000)",
            daemon_at_gateway=f"http('{GATEWAY}', {api.port}, path='/healthz')",
            daemon_by_name=f"http('daemon.corp.example.com', {api.port}, path='/healthz')",
        )
        assert found == dict.fromkeys(found, "refused")
        assert ("daemon.corp.example.com", "private_address") in found.reasons()
        assert outside.connections == []

        # The server's first and only visitor is its own sandbox.
        server.run(f"printf owner > /dev/tcp/{GUEST}/8000")
        output.finish()
        assert output.stdout == b"up\nb'owner'\n"
    assert probe(client, control="http('web.corp.example.com')") == {"control": WEB}


@pytest.mark.vmm("qemu")
def test_an_emulated_kernel_avoids_the_instruction_that_qemu_gets_wrong(box):
    flags = box.run(["grep", "-m1", "^flags", "/proc/cpuinfo"]).split()
    assert "sse2" in flags
    assert "cx16" not in flags
