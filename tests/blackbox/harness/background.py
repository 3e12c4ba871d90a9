"""A process that was started in the background."""

import base64
import contextlib
import json

from .wait import until


class Background:
    def __init__(self, sandbox, command, **fields):
        self.api = sandbox.api
        fields["command" if isinstance(command, str) else "argv"] = command
        self.started = self.api.post(f"{sandbox.path}/processes", fields).json(201)
        self.id = self.started["id"]
        self.path = f"{sandbox.path}/processes/{self.id}"

    def inspect(self):
        return self.api.get(self.path).json()

    def wait(self):
        return until(lambda: self.inspect()["exit"], "the process to exit")

    def write(self, data=b"", **query):
        return self.api.request("POST", f"{self.path}/stdin", data, query=query)

    def signal(self, signal):
        return self.api.post(f"{self.path}/signal", {"signal": signal})

    def resize(self, **size):
        return self.api.post(f"{self.path}/resize", size)

    @contextlib.contextmanager
    def events(self, **query):
        """The events after `start`, with their data decoded."""
        with self.api.open("GET", f"{self.path}/output", query=query) as response:
            assert response.status == 200, response.read()
            events = map(_decoded, response)
            assert next(events) == {"type": "start", "process_id": self.id}
            yield (event for event in events if event["type"] != "keepalive")

    def output(self, **query):
        """Both streams, checked for gaps and repeats, and the exit if it came."""
        streams, exit = {"stdout": bytearray(), "stderr": bytearray()}, None
        with self.events(**query) as events:
            for event in events:
                kind = event["type"]
                assert exit is None, "events followed the exit"
                if kind == "exit":
                    exit = event
                    continue
                assert kind in streams, event
                assert event["offset"] == query.get(f"{kind}_offset", 0) + len(streams[kind])
                streams[kind] += event["data"]
        return streams["stdout"], streams["stderr"], exit

    def wait_for(self, data):
        """Its standard output so far, once that holds `data`."""
        seen = b""
        with self.events() as events:
            for event in events:
                seen += event["data"] if event["type"] == "stdout" else b""
                if data in seen:
                    return seen
        raise AssertionError(f"{data!r} never came: {self.output()}")


def _decoded(line):
    event = json.loads(line)
    if "data" in event:
        event["data"] = base64.b64decode(event["data"], validate=True)
    return event
