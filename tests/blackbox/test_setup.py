"""Commands that start a daemon themselves, on a throw-away /etc, /run and /usr/local/bin."""

import os
import shutil
import stat
import tomllib
from pathlib import Path

import pytest

from harness import tier
from harness.cli import Cli
from harness.namespaces import WITHOUT_KVM
from harness.outside import HOST_TRUST_STORE, WEB
from harness.wait import until

NEEDED_FROM_ETC = ["/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf", HOST_TRUST_STORE]

# Stands in for systemd as far as to start the unit's own command line.
SYSTEMCTL = """
if [ "$1" = enable ]; then
    line=$(sed -n 's/^ExecStart=//p' /etc/systemd/system/blastwall.service)
    eval "exec setsid $line" < /dev/null >> "$LOG" 2>&1 &
fi
"""


class Machine:
    """A host on which no package is installed yet, and whose system tools only take notes."""

    def __init__(self, root, daemon):
        self.root = root
        self.config = root / "etc/blastwall/config.toml"
        self.user_config = root / ".config/blastwall/config.toml"
        for directory in ("etc/blastwall", "etc/ssl/certs", "run", "usr/local/bin", "tools"):
            (root / directory).mkdir(parents=True)
        for path in map(Path, NEEDED_FROM_ETC):
            shutil.copy(path, root / path.relative_to("/"))
        (root / "calls").touch()
        (root / "calls").chmod(0o666)
        for name in ("apt-get", "dpkg-query", "journalctl"):
            self.add_tool(name, "")
        self.add_tool("systemctl", SYSTEMCTL)
        self.add_tool("sudo", "exit 1")

        # The binary under test, and the VMM, may themselves be in /usr/local/bin.
        self._mounts = "\n".join(f"mount --bind {root}/{x} /{x}" for x in ("etc", "run"))
        self._mounts += f"""
            for program in /usr/local/bin/*; do
                case $program in {tier.BIN} | */firecracker | */jailer)
                    touch {root}$program; mount --bind $program {root}$program
                esac
            done
            mount --rbind {root}/usr/local/bin /usr/local/bin"""
        self.cli = Cli(
            root,
            PATH=f"{root}/tools:{os.environ['PATH']}",
            LOG=daemon.log,
            BLASTWALL_IMAGE_DIR=tier.IMAGE_DIR,
        )

    def add_tool(self, name, script):
        tool = self.root / "tools" / name
        tool.write_text(f'#!/bin/sh\necho {name} "$@" >> {self.root}/calls\n{script}\n')
        tool.chmod(0o755)

    def calls(self, name):
        lines = map(str.split, (self.root / "calls").read_text().splitlines())
        return [words[1:] for words in lines if words[:1] == [name]]

    def __call__(self, *arguments, mounts=""):
        return self.cli(*arguments, mounts=f"{self._mounts}\n{mounts}")


@pytest.fixture
def machine(scratch, own_daemon):
    return Machine(scratch, own_daemon)


@pytest.mark.heavy
def test_run_as_root_starts_a_private_daemon_and_leaves_nothing_running(
    machine, own_daemon, outside
):
    state = own_daemon.state
    own_daemon.configure(vmm=None, state_dir=None, on_shutdown=None, egress={"private": None})
    shutil.copy(own_daemon.config, machine.config)
    flags = ["--vmm", tier.VMM, "--state-dir", state.path, "--allow", "*.example.com"]
    fetch = ["curl", "-fs", "a.example.com", "b.example.com"]
    result = machine("run", *flags, "--allow-private", "a.example.com", "--", *fetch)
    assert result.refusal("--allow-private b.example.com").stdout == WEB.encode()
    assert [request.host for request in outside.requests] == ["a.example.com"]
    until(lambda: not state.api_processes(), "the private daemon to exit")
    assert state.machine_processes() == []


def test_setup_starts_a_daemon_configures_the_user_and_is_safe_to_repeat(machine, own_daemon):
    shutil.copy(own_daemon.config, machine.config)
    machine("setup").expect(0)
    assert any("install" in call and "nftables" in call for call in machine.calls("apt-get"))
    assert stat.S_IMODE(machine.user_config.stat().st_mode) == 0o600
    assert machine.cli("run", "--", "echo", "hi").text() == "hi\n"

    def installation():
        daemons = [process.pid for process in own_daemon.state.api_processes()]
        return daemons, machine.user_config.read_text(), machine.config.read_text()

    first = installation()
    machine("setup").expect(0)
    assert installation() == first
    assert machine.config.read_text() == own_daemon.config.read_text()


def test_setup_installs_a_unit_that_starts_the_daemon_where_systemd_runs(machine, own_daemon):
    shutil.copy(own_daemon.config, machine.config)
    (machine.root / "run/systemd/system").mkdir(parents=True)
    machine("setup").expect(0)
    assert ["enable", "--now", "blastwall.service"] in machine.calls("systemctl")
    url = (own_daemon.state.path / "address").read_text().strip()
    assert tomllib.loads(machine.user_config.read_text())["url"] == url
    assert machine.cli("ls", "--json").json() == []


@pytest.mark.heavy
def test_setup_never_falls_back_to_emulation_and_its_advice_works(machine, own_daemon):
    flags = ["--state-dir", own_daemon.state.path, "--listen", "127.0.0.1:0"]
    machine("setup", *flags, mounts=WITHOUT_KVM).refusal("--vmm qemu")
    assert not machine.config.exists()
    assert not machine.user_config.exists()
    assert machine.calls("apt-get") == []

    advised = machine("setup", *flags, "--vmm", "qemu", mounts=WITHOUT_KVM)
    assert tomllib.loads(machine.config.read_text())["vmm"] == "qemu"
    assert any("qemu-system-x86" in call for call in machine.calls("apt-get"))
    if shutil.which("qemu-system-x86_64"):
        advised.expect(0)
        assert machine.cli("ls", "--json").json() == []
    else:
        # The stand-in for apt installs nothing.
        advised.refusal("qemu-system-x86_64 is not installed")


def test_setup_asks_for_root_once_and_changes_nothing_if_refused(machine):
    machine.cli("setup", root=False).refusal("sudo")
    assert len(machine.calls("sudo")) == 1
    assert not machine.user_config.exists()
