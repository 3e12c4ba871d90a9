"""A client that repeats a request after a killed daemon, and accepts no other failure."""

import collections
import contextlib
import http.client
import json
import threading
import time
import uuid

from harness import tier

# What a full quota or host answers. Any other error is the daemon's fault.
REFUSALS = {(429, "quota_exceeded"), (503, "host_full")}


class Refused(Exception):
    pass


class Outages:
    """Kills the daemon, and tells clients whether that explains a broken connection."""

    def __init__(self, daemon, settings):
        self.kills = 0
        self._daemon, self._settings = daemon, settings
        self._down = threading.Lock()

    def cause(self):
        with self._down:
            self.kills += 1
            self._daemon.kill()
            self._daemon.start(**self._settings)

    def survive(self, attempt):
        """The result of `attempt`, which is told whether it is a repeat."""
        repeat = False
        while True:
            with self._down:
                kills = self.kills
            try:
                return attempt(repeat)
            except (OSError, http.client.HTTPException):
                if self.kills == kills:
                    raise
            repeat = True


class Client:
    """For one lifecycle. All that it creates has its label."""

    def __init__(self, api, outages, number):
        self.labels = {"soak": str(number)}
        self.seconds = collections.Counter()
        self._api, self._outages = api, outages
        self._snapshots = []

    def call(self, method, path, body=None, /, *, status=200, timed=None, **query):
        headers = {"Idempotency-Key": uuid.uuid4().hex} if status == 201 else {}

        def attempt(repeat):
            answer = self._api.request(method, path, body, query=query, headers=headers)
            if repeat and (method, answer.status) == ("DELETE", 404):
                return answer
            if answer.status in (429, 503):
                refuse(answer.problem(answer.status))
            return answer.expect(status)

        began = time.monotonic()
        answer = self._outages.survive(attempt)
        if timed:
            self.seconds[timed] = time.monotonic() - began
        return answer

    def abort(self, method, path, body=b"", *, missing=0):
        """Sends a request, less its last `missing` bytes, and leaves without the answer."""

        def attempt(_):
            with self._api.begin(method, path, len(body) + missing) as connection:
                connection.sendall(body)
                self._api.get("/healthz")

        self._outages.survive(attempt)

    def create(self, **fields):
        """The new sandbox's path."""
        body = {"labels": self.labels, **fields}
        answer = self.call("POST", "/v1/sandboxes", body, status=201, timed="create")
        return f"/v1/sandboxes/{answer.json(201)['id']}"

    def true(self, sandbox):
        result = self.call("POST", f"{sandbox}/exec", {"argv": ["true"]}, timed="exec").json()
        assert (result["reason"], result["exit_code"]) == ("exited", 0), result

    def write(self, sandbox):
        data = uuid.uuid4().bytes * 4 * tier.KIB
        self.call("PUT", f"{sandbox}/files", data, status=204, path="kept")
        return data

    def assert_has(self, sandbox, data):
        assert self.call("GET", f"{sandbox}/files", path="kept").body == data

    def snapshot(self, sandbox):
        self._snapshots.append(self.call("POST", f"{sandbox}/snapshots", {}, status=201).json(201))
        return self._snapshots[-1]["id"]

    def destroy(self, sandbox):
        self.call("DELETE", sandbox, status=204, timed="destroy")

    @contextlib.contextmanager
    def cleaning_up(self):
        try:
            yield
        finally:
            self.call("DELETE", "/v1/sandboxes", status=204, label=f"soak={self.labels['soak']}")
            for snapshot in self._snapshots:
                self.call("DELETE", f"/v1/snapshots/{snapshot['id']}", status=204)


def refuse(problem):
    assert (problem["status"], problem["code"]) in REFUSALS, json.dumps(problem)
    raise Refused(problem["code"])
