"""A REST client that hides nothing: one connection a request, no retries."""

import base64
import contextlib
import http.client
import json
import socket
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from . import tier
from .wait import until


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def expect(self, status):
        assert self.status == status, f"got {self.status}, not {status}: {self.body[:2000]!r}"
        return self

    def json(self, status=200):
        return json.loads(self.expect(status).body)

    def problem(self, status, code=None, *, naming=""):
        """Checks that this is a well-formed error whose detail holds `naming`."""
        problem = self.json(status)
        assert self.headers["Content-Type"] == "application/problem+json"
        assert problem["status"] == status
        assert all(problem[field] for field in ("code", "title", "detail")), problem
        assert code in (None, problem["code"]), problem
        assert naming in problem["detail"], problem
        return problem


class Api:
    def __init__(self, url, key):
        self.connect(url, key)

    def connect(self, url, key):
        self.url = url
        self.key = key
        self.port = urlsplit(url).port
        self._host = urlsplit(url).hostname

    def with_key(self, key):
        return Api(self.url, key)

    @contextlib.contextmanager
    def open(self, method, path, body=None, *, query=None, headers=None):
        """The response, unread. A dict is sent as JSON; bytes, or an iterator of them, as is."""
        sent = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            sent["Content-Type"] = "application/json"
        if query:
            path += "?" + urlencode(query, doseq=True)
        connection = http.client.HTTPConnection(self._host, self.port, timeout=2 * tier.PATIENCE)
        with contextlib.closing(connection):
            # A server may answer and hang up before it has read a body that it refuses.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, path, body, sent | (headers or {}))
            with connection.getresponse() as response:
                yield response

    def request(self, method, path, body=None, **options):
        with self.open(method, path, body, **options) as response:
            return Answer(response.status, response.headers, response.read())

    def get(self, path, /, **query):
        return self.request("GET", path, query=query)

    def post(self, path, body):
        return self.request("POST", path, body)

    def begin(self, method, path, length):
        """A socket on which a request's head has been sent, for a client that will misbehave."""
        client = socket.create_connection((self._host, self.port), timeout=tier.PATIENCE)
        client.sendall(
            f"{method} {path} HTTP/1.1\r\nHost: {self._host}:{self.port}\r\n"
            f"Authorization: Bearer {self.key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {length}\r\n\r\n".encode()
        )
        return client

    def create(self, *, allow=(), deny=(), **fields):
        if allow or deny:
            fields["policy"] = {"egress": {"allow": list(allow), "deny": list(deny)}}
        return Sandbox(self, self.post("/v1/sandboxes", fields).json(201))

    def sandbox(self, id):
        return Sandbox(self, self.get(f"/v1/sandboxes/{id}").json())

    def items(self, path, /, **query):
        """A list, through all its pages."""
        page = self.get(path, **query).json()
        items = page["items"]
        while page["next_cursor"]:
            page = self.get(path, **query | {"cursor": page["next_cursor"]}).json()
            items += page["items"]
        return items

    def sandboxes(self, **query):
        return self.items("/v1/sandboxes", **query)

    def ids(self, **query):
        return {sandbox["id"] for sandbox in self.sandboxes(**query)}

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        total = 0
        for line in self.get("/metrics").expect(200).body.decode().splitlines():
            series, _, value = line.rpartition(" ")
            wanted = all(f'{key}="{text}"' in series for key, text in labels.items())
            if series.partition("{")[0] == name and wanted:
                total += float(value)
        return total


class Sandbox:
    def __init__(self, api, created):
        self.api = api
        self.created = created
        self.id = created["id"]
        self.path = f"/v1/sandboxes/{self.id}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.destroy()

    def inspect(self):
        return self.api.get(self.path).json()

    def update(self, **fields):
        return self.api.request("PATCH", self.path, fields).json()

    def destroy(self):
        self.api.request("DELETE", self.path).expect(204)

    def set_policy(self, **policy):
        return self.api.request("PUT", f"{self.path}/policy", policy).json()

    def events(self, *types):
        query = {"type": ",".join(types)} if types else {}
        return self.api.items(f"{self.path}/events", **query)

    def receipt(self):
        return self.api.get(f"{self.path}/receipt").json()

    def wait_for_end(self):
        """Its reason and cause."""
        ended = until(lambda: self.inspect()["ended"], "the sandbox to end")
        return ended["reason"], ended["cause"]

    def exec(self, command, **fields):
        """Runs a shell line or an argument list, whatever comes of it."""
        return self.api.post(f"{self.path}/exec", _command(command) | fields).json()

    def run(self, command, **fields):
        """The standard output of a command that must succeed."""
        result = self.exec(command, **fields)
        assert (result["reason"], result["exit_code"]) == ("exited", 0), result
        return result["stdout"]

    @contextlib.contextmanager
    def stream(self, command, **fields):
        body, headers = _command(command) | fields, {"Accept": "application/x-ndjson"}
        with self.api.open("POST", f"{self.path}/exec", body, headers=headers) as response:
            yield Output(response)

    def put(self, path, data, **query):
        return self.api.request("PUT", f"{self.path}/files", data, query={"path": path, **query})

    def get(self, path, /, **query):
        return self.api.get(f"{self.path}/files", path=path, **query)

    def upload(self, path, data=b""):
        self.put(path, data).expect(204)

    def download(self, path):
        return self.get(path).expect(200).body

    def wait_for_file(self, path):
        until(lambda: self.get(path).status == 200, f"{path} to appear in the guest")


class Output:
    """A stream of output events, checked for gaps and repeats as it is read."""

    def __init__(self, response):
        assert response.status == 200, response.read()
        assert response.headers["Content-Type"] == "application/x-ndjson"
        self._response = response
        self.stdout = bytearray()
        self.stderr = bytearray()
        self.exit = None
        start = self._read()
        assert start["type"] == "start", start
        self.process_id = start["process_id"]

    def wait_for(self, data):
        """Reads until `data` has come on standard output, with the process still running."""
        while data not in self.stdout:
            self._read()
            assert self.exit is None, (self.exit, self.stdout[-500:], self.stderr[-500:])

    def finish(self):
        while self.exit is None:
            self._read()
        assert self._response.read() == b"", "events followed the exit"
        return self.exit

    def _read(self):
        line = self._response.readline()
        assert line, "the stream stopped without an exit event"
        event = json.loads(line)
        assert event["type"] != "gap", event
        if event["type"] in ("stdout", "stderr"):
            stream = getattr(self, event["type"])
            assert event["offset"] == len(stream)
            stream += base64.b64decode(event["data"], validate=True)
        elif event["type"] == "exit":
            self.exit = event
        return event


def gate(path):
    """A shell line that waits until the test uploads `path`."""
    return f"until [ -e {path} ]; do sleep 0.1; done"


def _command(command):
    return {"command" if isinstance(command, str) else "argv": command}
