"""The Debian package, installed by dpkg on a throw-away overlay of this host."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import namespaces, tier

PACKAGE = Path(__file__).parents[2] / "scripts/package"


# The lab has no checkout. There, tests/lab/systemd-test installs the package.
@pytest.mark.vmm("qemu")
def test_the_package_installs_runs_a_command_and_is_purged_without_its_data(own_daemon, scratch):
    built = subprocess.run(
        [PACKAGE, "--binary", tier.BIN, "--out", scratch], check=True, stdout=subprocess.PIPE
    )
    deb = built.stdout.decode().strip()
    # With a /run of its own, the package finds no systemd to talk to.
    mounts = "mount -t tmpfs tmpfs /run"
    for lower in ("/usr", "/etc", "/var/lib"):
        upper, work = (f"{scratch}/{part}{lower}" for part in ("upper", "work"))
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        mounts += f"\nmkdir -p {upper} {work}; mount -t overlay -o {options} overlay {lower}"

    def shell(script):
        result = subprocess.run(
            namespaces.with_mounts(mounts, ["bash", "-euo", "pipefail", "-c", script]),
            env=tier.environment(scratch, PATH="/usr/sbin:/usr/bin"),
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    dpkg = f"dpkg --no-triggers --log={os.devnull}"
    shell(f"{dpkg} --install {deb}")
    shell("test -L /etc/systemd/system/multi-user.target.wants/blastwall.service")
    assert "backup" in shell("zcat /usr/share/man/man1/blastwall.1.gz")
    assert "timeout" in shell("zcat /usr/share/man/man1/blastwall-drain.1.gz")
    complete = "COMP_WORDS=(blastwall dr) COMP_CWORD=1; _blastwall blastwall dr blastwall"
    completions = "source /usr/share/bash-completion/completions/blastwall"
    assert shell(f"set +eu; {completions}; {complete}; echo ${{COMPREPLY[*]}}") == "drain\n"
    shell(f"blastwall doctor --quick --vmm qemu --image-dir {tier.IMAGE_DIR}")

    # The shared state directory saves a boot.
    shell(f"cp {own_daemon.config} /etc/blastwall/config.toml; {dpkg} --install {deb}")
    assert shell("cat /etc/blastwall/config.toml") == own_daemon.config.read_text()
    run = f"blastwall run --state-dir {own_daemon.state.path} -- python3 -c 'print(6 * 7)'"
    assert shell(run) == "42\n"

    shell("mkdir -p /var/lib/blastwall; touch /var/lib/blastwall/master.key")
    shell(f"{dpkg} --purge blastwall")
    shell("test ! -e /usr/bin/blastwall -a ! -e /etc/blastwall -a -e /var/lib/blastwall/master.key")
