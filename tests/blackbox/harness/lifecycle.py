"""Lifecycle requests, and a sandbox that can show that it has lost nothing."""

import base64
import copy
import json
import os
import random

from . import tier
from .api import Sandbox
from .outside import BANNER, BANNER_PORT
from .wait import until

SEED = int(os.environ.get("BLASTWALL_TEST_SEED", "1"))

# Only its memory knows how many lines it has seen.
_ECHO = 'n=0; while read -r line; do echo "$((n += 1)) $line"; done'
_contents = random.Random(SEED)


def send(sandbox, action, key=None, **fields):
    headers = {"Idempotency-Key": key} if key else {}
    return sandbox.api.request("POST", f"{sandbox.path}/{action}", fields, headers=headers)


def pause(sandbox):
    paused = send(sandbox, "pause").json()
    assert paused["state"] == "paused"
    return paused


def resume(sandbox, **fields):
    resumed = send(sandbox, "resume", **fields).json()
    assert resumed["state"] == "running"
    return resumed


def snapshot(sandbox, **fields):
    return send(sandbox, "snapshots", **fields).json(201)


def fork(sandbox, **fields):
    items = send(sandbox, "fork", **fields).json(201)["items"]
    assert [item for item in items if "error" in item] == []
    return [Sandbox(sandbox.api, item["sandbox"]) for item in items]


def snapshot_ids(sandbox):
    page = sandbox.api.get("/v1/snapshots", sandbox_id=sandbox.id).json()
    return [item["id"] for item in page["items"]]


def delete_snapshot(api, reference):
    return api.request("DELETE", f"/v1/snapshots/{reference}")


def state(sandbox):
    return sandbox.inspect()["state"]


def wait_for_pause(sandbox):
    until(lambda: state(sandbox) == "paused", "the sandbox to pause")


def read_output(sandbox, process_id):
    """A context that gives the response with a process's output from its start."""
    return sandbox.api.open("GET", f"{sandbox.path}/processes/{process_id}/output")


def reaches(sandbox, host):
    """Whether the guest can talk to the banner server under this name or address."""
    result = sandbox.exec(f"read -r line </dev/tcp/{host}/{BANNER_PORT} && echo $line")
    return result["stdout"].encode() == BANNER


class Witness:
    """Keeps data on a sandbox's disk, in its memory and in a running process."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.files = {}
        self.lines = []
        self.inherited_bytes = 0
        started = sandbox.api.post(
            f"{sandbox.path}/processes", {"command": _ECHO, "open_stdin": True}
        ).json(201)
        self.process_id, self.pid = started["id"], started["pid"]
        self.change()

    @property
    def output(self):
        return "".join(f"{n} {line}\n" for n, line in enumerate(self.lines, 1)).encode()

    def process(self):
        return self.sandbox.api.get(f"{self.sandbox.path}/processes/{self.process_id}").json()

    def change(self):
        """Adds to all three. Earlier data stays, so a snapshot of recent changes alone fails."""
        for directory in ("/home/user", "/dev/shm"):
            path = f"{directory}/witness-{len(self.files)}"
            self.files[path] = _contents.randbytes(8 * tier.KIB)
            self.sandbox.upload(path, self.files[path])
        self.talk()

    def talk(self):
        self.lines.append(_contents.randbytes(4).hex())
        path = f"{self.sandbox.path}/processes/{self.process_id}/stdin"
        self.sandbox.api.post(path, f"{self.lines[-1]}\n".encode()).expect(204)
        self.assert_output()

    def assert_output(self):
        """A clone's log may lack what the source's had already taken, and nothing else."""
        expected, position = self.output, 0
        with read_output(self.sandbox, self.process_id) as response:
            assert response.status == 200, response.read()
            while position < len(expected):
                event = json.loads(response.readline())
                assert event["type"] not in ("exit", "stderr"), event
                if event["type"] == "gap":
                    assert event["from"] == position == 0, event
                    position = event["to"]
                    assert position <= self.inherited_bytes, event
                elif event["type"] == "stdout":
                    data = base64.b64decode(event["data"])
                    assert event["offset"] == position
                    assert data == expected[position : position + len(data)]
                    position += len(data)

    def assert_whole(self):
        self.talk()
        for path, data in self.files.items():
            assert self.sandbox.download(path) == data, path

    def assert_booted(self, because):
        """It has its disk and none of its memory, and says so."""
        for path, data in self.files.items():
            if path.startswith("/dev/shm"):
                self.sandbox.get(path).problem(404)
            else:
                assert self.sandbox.download(path) == data, path
        record = self.sandbox.inspect()
        assert record["started_from"] == "boot"
        assert because in record["boot_reason"]
        assert self._running() == []

    def copy(self, sandbox=None):
        """What is true now, to be expected later or of another sandbox."""
        other = copy.copy(self)
        other.sandbox = sandbox or self.sandbox
        other.files, other.lines = dict(self.files), list(self.lines)
        return other

    def inherited_by(self, sandbox):
        """The witness in a clone, where the process runs on under a new id."""
        heir = self.copy(sandbox)
        (process,) = heir._running()
        assert process["pid"] == self.pid
        assert process["id"] != self.process_id
        heir.process_id, heir.inherited_bytes = process["id"], len(self.output)
        return heir

    def _running(self):
        items = self.sandbox.api.get(f"{self.sandbox.path}/processes").json()["items"]
        return [item for item in items if item["command"] == _ECHO and not item["exit"]]
