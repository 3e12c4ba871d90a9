"""Requests made from a guest, and the secrets, keys and approvals that govern them."""

import base64
import json
import secrets
import shlex
from dataclasses import dataclass, field

from .wait import until

API = "api.corp.example.com"
ELSEWHERE = "elsewhere.corp.example.com"
URL = f"https://{API}"


@dataclass
class Reply:
    # 0 if no answer came.
    status: int
    version: str
    body: str


class Replies(list):
    """One for each request, and in `blocked` what the daemon says it refused meanwhile."""

    def __init__(self, result):
        super().__init__()
        self.blocked = result["blocked"]
        for part in result["stdout"].split("\x1e")[:-1]:
            body, status, version = part.rsplit("\x1f", 2)
            self.append(Reply(int(status), version, body))

    def statuses(self):
        return [reply.status for reply in self]

    def reasons(self):
        return {entry["reason"] for entry in self.blocked}


def curl(sandbox, *requests, each=""):
    """Each request is curl's arguments, as shell words. They share a process, and connections."""
    form = r"-w $'\x1f%{http_code}\x1f%{http_version}\x1e'"
    line = "curl -sS " + " --next ".join(f"{form} {each} {request}" for request in requests)
    result = sandbox.exec(["bash", "-c", line])
    replies = Replies(result)
    assert len(replies) == len(requests), result
    return replies


def bearer(variable="TOKEN"):
    return f'-H "Authorization: Bearer ${variable}"'


def basic(credentials):
    return base64.b64encode(credentials.encode()).decode()


def graphql(body):
    """Arguments that post a document, or a whole JSON body."""
    body = {"query": body} if isinstance(body, str) else body
    return f"--json {shlex.quote(json.dumps(body))} {URL}/graphql"


def new_value():
    return f"live-{secrets.token_hex(16)}"


@dataclass
class Secret:
    api: object
    name: str = field(default_factory=lambda: f"secret-{secrets.token_hex(4)}")
    value: str = field(default_factory=new_value)

    @property
    def path(self):
        return f"/v1/secrets/{self.name}"

    def store(self, hosts=(API,), **fields):
        body = {"name": self.name, "value": self.value, "hosts": list(hosts)} | fields
        self.created = self.api.post("/v1/secrets", body).json(201)
        return self

    def update(self, **fields):
        return self.api.request("PATCH", self.path, fields)

    def delete(self):
        return self.api.request("DELETE", self.path)


class Approval:
    """The one approval that a sandbox waits for, once there is one."""

    def __init__(self, sandbox):
        self.api = sandbox.api
        (self.record,) = until(lambda: approvals(sandbox, state="pending"), "an approval")
        self.subject = self.record["subject"]
        self.path = f"/v1/approvals/{self.record['id']}"

    def state(self):
        return self.api.get(self.path).json()["state"]

    def approve(self, **fields):
        return self.api.post(f"{self.path}/approve", fields or None).json()

    def deny(self, **fields):
        return self.api.post(f"{self.path}/deny", fields or None).json()


def approvals(sandbox, **query):
    return sandbox.api.items("/v1/approvals", sandbox_id=sandbox.id, **query)


def new_key(api, **fields):
    """A client with a new key, and that key's id."""
    made = api.post("/v1/keys", fields).json(201)
    return api.with_key(made["key"]), made["id"]


def holds(record, **fields):
    return {name: record.get(name) for name in fields} == fields
