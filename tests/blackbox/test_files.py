"""Uploads and downloads."""

import hashlib
import random
from urllib.parse import quote

import pytest

from harness import tier
from harness.tier import KIB, MIB
from harness.wait import eventually


@pytest.mark.parametrize("size", [0, 19 * KIB])
def test_a_file_goes_in_and_comes_out_unchanged(box, size):
    data = random.Random(size).randbytes(size)
    box.upload("/tmp/round-trip", data)
    assert box.run(["sha256sum", "/tmp/round-trip"]).split()[0] == hashlib.sha256(data).hexdigest()
    assert box.download("/tmp/round-trip") == data


@pytest.mark.timeout(1800)
def test_large_transfers_are_exact_and_the_daemons_memory_stays_flat(own_daemon):
    sandbox = own_daemon.start().create(ttl_seconds=None)
    block = random.Random(0).randbytes(MIB - 8)
    baseline, heap = own_daemon.process.heap_bytes(), []

    def content(mebibytes, digest):
        for index in range(mebibytes):
            piece = index.to_bytes(8) + block
            digest.update(piece)
            heap.append(own_daemon.process.heap_bytes())
            yield piece

    # MD5 only because an emulated guest computes it several times faster.
    sent = hashlib.md5()
    sandbox.upload("large", content(tier.scaled(1024, lab=8), sent))
    assert sandbox.run(["md5sum", "large"]).split()[0] == sent.hexdigest()

    returned = tier.scaled(96, lab=4)
    sandbox.run(["truncate", "-s", f"{returned}M", "large"])
    with sandbox.api.open("GET", f"{sandbox.path}/files?path=large") as response:
        assert all(response.read(MIB) == piece for piece in content(returned, hashlib.md5()))
        assert response.read() == b""
    assert max(heap) - baseline < 32 * MIB


def test_an_aborted_upload_leaves_the_old_file_and_no_litter(api, create):
    sandbox = create()
    sandbox.upload("kept/file", b"old")

    def disk_used():
        return int(sandbox.run("sync; df -B1 --output=used . | tail -1"))

    def half_has_arrived():
        assert disk_used() > before + MIB

    def nothing_is_left():
        assert disk_used() < before + MIB
        assert sandbox.run(["ls", "-A", "kept"]) == "file\n"

    before = disk_used()
    with api.begin("PUT", f"{sandbox.path}/files?path=kept/file", 8 * MIB) as client:
        client.sendall(b"n" * 4 * MIB)
        eventually(half_has_arrived)
        assert sandbox.download("kept/file") == b"old"
    eventually(nothing_is_left)
    assert sandbox.download("kept/file") == b"old"


def test_an_upload_makes_its_parents_and_belongs_to_the_user(box):
    box.upload("made/on/the/way", b"x")
    owners = box.run(["stat", "-c", "%U %a", "/home/user/made", "/home/user/made/on/the/way"])
    assert owners.splitlines() == ["user 755", "user 644"]


def test_a_replaced_file_keeps_its_mode(box):
    box.run("echo old > /tmp/script; chmod 750 /tmp/script")
    box.upload("/tmp/script", b"#!/bin/sh\necho new\n")
    assert box.run(["/tmp/script"]) == "new\n"


@pytest.mark.parametrize("name", ["a b+c&d=e#f?%41", "€ 日本", "line\nbreak", "-rf", "$(id);'\""])
def test_odd_names_stay_as_they_are(box, name):
    box.upload(f"/tmp/odd/{name}", b"odd")
    assert box.run(["cat", f"/tmp/odd/{name}"]) == "odd"
    assert box.api.get(f"{box.path}/files?path=/tmp/odd/{quote(name)}").body == b"odd"


def test_a_download_cannot_run_in_a_browser(box):
    box.upload("/tmp/page.html", b"<script>alert(1)</script>")
    headers = box.get("/tmp/page.html").expect(200).headers
    assert "sandbox" in headers["Content-Security-Policy"]
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_file_errors_name_the_path(box):
    box.get("/tmp/absent").problem(404, "file_not_found", naming="/tmp/absent")
    box.api.get(f"{box.path}/files").problem(422, "invalid_request", naming="path")
    box.run(["mkfifo", "/tmp/fifo"])
    for path, answer in [
        ("/tmp", box.get("/tmp")),
        ("/tmp", box.put("/tmp", b"x")),
        ("/tmp/fifo", box.get("/tmp/fifo")),
        ("/etc/shadow", box.get("/etc/shadow")),
        ("/etc/passwd", box.put("/etc/passwd", b"x")),
    ]:
        assert 400 <= answer.status < 500, path
        answer.problem(answer.status, naming=path)


def test_paths_never_lead_to_the_host(box, scratch):
    secret = scratch / "secret"
    secret.write_text("the host's")
    box.run(["ln", "-s", str(secret), "/tmp/link"])
    for path in (secret, f"../../../..{secret}", "/tmp/link"):
        box.get(path).problem(404, "file_not_found")
