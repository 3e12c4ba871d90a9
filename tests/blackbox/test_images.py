"""Building guest images and fetching Firecracker, when either goes wrong."""

import functools
import hashlib
import io
import os
import select
import subprocess
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from harness import tier
from harness.cli import Cli

RECIPE = Path(__file__).parents[2] / "images/firecracker.sh"
PROGRAMS = {"firecracker": b"the VMM", "jailer": b"its jailer"}

# Stands in for the recipe's first download. The recipe is PID 1, and its last argument its output.
STALLED_DOWNLOAD = """
out=$(tr '\\0' '\\n' < /proc/1/cmdline | tail -1)
echo half > "$out/vmlinux"
exec 3> "$HOME/alive"
echo "$out" >&3
exec sleep 1000
"""


@pytest.fixture
def release(scratch):
    """The URL and the hash of an archive laid out as Firecracker's are."""
    archive = scratch / "release.tgz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, content in PROGRAMS.items():
            for suffix, data in (("", content), (".debug", b"symbols")):
                member = tarfile.TarInfo(f"release-v1.2.3-x86_64/{name}-v1.2.3-x86_64{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=scratch)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        yield url, hashlib.sha256(archive.read_bytes()).hexdigest()
        server.shutdown()


def test_a_release_is_unpacked_only_if_it_has_the_pinned_hash(scratch, release):
    url, digest = release
    out, work = scratch / "out", scratch / "work"
    out.mkdir()
    work.mkdir()

    def fetch(pinned):
        environment = tier.environment(scratch, TMPDIR=work)
        argv = ["bash", RECIPE, out, url, pinned]
        return subprocess.run(argv, env=environment, capture_output=True, text=True)

    refused = fetch("0" * 64)
    assert refused.returncode == 1
    assert f"has SHA-256 {digest}" in refused.stderr
    assert os.listdir(out) + os.listdir(work) == []

    fetch(digest).check_returncode()
    assert {file.name: file.read_bytes() for file in out.iterdir()} == PROGRAMS
    assert all(os.access(file, os.X_OK) for file in out.iterdir())
    assert os.listdir(work) == []


@pytest.mark.vmm("firecracker")
def test_the_daemon_refuses_a_download_that_is_not_the_pinned_release(
    own_daemon, scratch, release, monkeypatch
):
    url, digest = release
    for name in ("BLASTWALL_FIRECRACKER", "BLASTWALL_JAILER"):
        monkeypatch.delenv(name, raising=False)
    images, builds = scratch / "images", own_daemon.state.path / "vmm"
    own_daemon.configure(image_dir=str(images), firecracker={"download_url": url})
    before = set(builds.glob("*"))
    Cli(scratch)("serve", "--config", own_daemon.config).refusal(digest, "firecracker.binary")
    assert os.listdir(images) == ["build.lock"]
    assert set(builds.glob("*")) == before


def test_a_killed_image_build_ends_its_recipe_and_leaves_nothing_taken_for_an_image(scratch):
    tools, images = scratch / "tools", scratch / "images"
    tools.mkdir()

    def add_tool(name, script):
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)

    for name in ("mmdebstrap", "mkfs.erofs", "cpio", "xz"):
        add_tool(name, "exit 1")
    add_tool("apt-get", STALLED_DOWNLOAD)
    cli = Cli(
        scratch,
        PATH=f"{tools}:{os.environ['PATH']}",
        BLASTWALL_DEBIAN_MIRROR="http://127.0.0.1:1/debian",
        BLASTWALL_DEBIAN_SECURITY_MIRROR="http://127.0.0.1:1/security",
    )
    build = ["serve", "--images-only", "--image-dir", images, "--config", os.devnull]

    os.mkfifo(scratch / "alive")
    with cli.spawn(*build) as builder, open(scratch / "alive") as alive:
        assert (Path(alive.readline().strip()) / "vmlinux").read_text() == "half\n"
        builder.kill()
        assert select.select([alive], [], [], tier.PATIENCE)[0], "the recipe outlived its build"
        assert alive.read() == ""

    add_tool("apt-get", "echo the mirror is down; exit 1")
    cli(*build).refusal("Preparing the guest kernel", "the mirror is down")
    assert os.listdir(images) == ["build.lock"]
