"""A daemon's stored records and blobs, and a disk for them that a test can fill."""

import contextlib
import errno
import json
import os
import re
import shutil
import sqlite3
import subprocess

from . import tier
from .wait import eventually

# The blobs that belong to snapshots. The others are the guest image's.
_OWN_BLOB = re.compile(r"(?:disk|memory|state)-[0-9a-f]{32}")
# The options that make each, and those that mount it.
_FILESYSTEMS = {"ext4": ("-b 4096 -m 0", "loop,noinit_itable"), "xfs": ("-m reflink=1", "loop")}


def database(state, mode="ro"):
    uri = f"file:{state.path}/data/db/blastwall.db?mode={mode}"
    return contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None))


def record(state, table, id):
    with database(state) as db:
        (text,) = db.execute(f"SELECT record FROM {table} WHERE id = ?", [id]).fetchone()
    return json.loads(text)


def blob(state, entry):
    """The file for one of a manifest's entries."""
    return state.path / "data/blobs" / entry["id"]


def blobs(state):
    return set(filter(_OWN_BLOB.fullmatch, os.listdir(state.path / "data/blobs")))


def assert_nothing_leaked(daemon):
    """For a daemon with no pool and no spare slots. Also checks that no blob in use is gone."""
    state = daemon.state

    def check():
        vmms = state.vmms()
        assert len(vmms) == len(state.machine_processes()) == len(daemon.api.ids(state="running"))
        for kind, holders in state.machine_resources().items():
            assert holders == set(vmms), kind
        with database(state) as db:
            rows = db.execute(
                "SELECT record FROM sandboxes UNION ALL SELECT record FROM snapshots "
                "UNION ALL SELECT manifest FROM template_snapshots"
            ).fetchall()
        assert blobs(state) == {name for (text,) in rows for name in _OWN_BLOB.findall(text)}
        assert set(os.listdir(state.path / "data/sandboxes")) <= daemon.api.ids()

    eventually(check)


class SmallDisk:
    def __init__(self, path):
        self._filler = path / "filler"

    def leave_free(self, mib):
        self.empty()
        status = os.statvfs(self._filler.parent)
        size = status.f_bavail * status.f_frsize - mib * tier.MIB
        with self._filler.open("wb") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                # The file's own bookkeeping may take the last block.
                if mib or error.errno != errno.ENOSPC:
                    raise

    def used_mib(self):
        _run("sync", "--file-system", self._filler.parent)
        return shutil.disk_usage(self._filler.parent).used / tier.MIB

    def empty(self):
        self._filler.unlink(missing_ok=True)
        # The filesystem counts blocks as free, or as taken, only once it has written that down.
        _run("sync", "--file-system", self._filler.parent)


@contextlib.contextmanager
def small_disk(daemon, filesystem="ext4"):
    """Covers the state directory with a copy of itself, so what happens there is thrown away."""
    daemon.start(spare_slots=0)
    daemon.reset()
    image, mounted = daemon.home / "small.img", daemon.home / "small"
    with contextlib.ExitStack() as stack:
        mounted.mkdir()
        stack.callback(mounted.rmdir)
        image.touch()
        stack.callback(image.unlink)
        os.truncate(image, 4096 * tier.MIB)
        making, mounting = _FILESYSTEMS[filesystem]
        _run(f"mkfs.{filesystem}", "-q", *making.split(), image)
        _run("mount", "-o", mounting, image, mounted)
        stack.callback(_run, "umount", "--lazy", mounted)
        _run("cp", "-a", daemon.state.path, mounted / "state")
        _run("mount", "--bind", mounted / "state", daemon.state.path)
        stack.callback(_run, "umount", "--lazy", daemon.state.path)
        stack.callback(daemon.reset)
        yield SmallDisk(mounted)


def _run(*argv):
    subprocess.run(argv, check=True)
