"""Runs, and the trees and repositories that they are made from."""

import base64
import io
import json
import subprocess
import tarfile

from . import tier
from .policy import API
from .wait import until

GIT_HOST = "git.corp.example.com"
# A step that waits until the test calls `open_gate`, and counts meanwhile.
GATED = {
    "run": f"n=0; until curl -s http://{API}/gate | grep -q open; do echo $((n += 1)); done\n"
    "echo $n >&2",
    "policy": {"egress": {"allow": [API]}},
}


def open_gate(outside):
    outside.answers["/gate"] = "open"


def upload(api, files):
    """A source that holds these texts, by name."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            tar.addfile(entry, io.BytesIO(text.encode()))
    return {"upload_id": api.post("/v1/uploads", data.getvalue()).json(201)["id"]}


def start(api, *steps, description=None, **fields):
    """A step is a table, or only its script."""
    if steps:
        tables = [{"run": step} if isinstance(step, str) else step for step in steps]
        fields["description"] = (description or {}) | {"step": tables}
    return Run(api, api.post("/v1/runs", fields).json(201))


class Run:
    def __init__(self, api, record):
        self.api = api
        self.record = record
        self.id = record["id"]
        self.path = f"/v1/runs/{self.id}"

    def inspect(self):
        self.record = self.api.get(self.path).json()
        return self.record

    def ends(self, state, reason, **result):
        """Waits for its end, which must be this one."""
        self.record = self.api.get(self.path, wait_seconds=tier.PATIENCE).json()
        got = {"state": self.record["state"]} | (self.record["result"] or {})
        wanted = {"state": state, "reason": reason} | result
        assert got.items() >= wanted.items(), (got, self.notes(), self.output(stream="stderr"))
        return self

    def passes(self):
        return self.ends("passed", "passed", cause=None, exit_code=0)

    def cancel(self):
        return self.api.post(f"{self.path}/cancel", None).json()

    def step(self, name, cell=None):
        (step,) = [it for it in self.record["steps"] if (it["name"], it["cell"]) == (name, cell)]
        return step

    def column(self, field):
        return [step[field] for step in self.record["steps"]]

    def log(self, **query):
        body = self.api.get(f"{self.path}/log", **{"follow": "false"} | query).expect(200).body
        return [
            event for event in map(json.loads, body.splitlines()) if event["type"] != "keepalive"
        ]

    def notes(self):
        return "\n".join(event["text"] for event in self.log() if event["type"] == "note")

    def output(self, name=None, *, cell=None, stream="stdout"):
        """Of one step or service, or of all."""
        return b"".join(
            base64.b64decode(event["data"])
            for event in self.log()
            if event["type"] == "output" and event["stream"] == stream
            if name is None or (event["from"]["name"], event["from"]["cell"]) == (name, cell)
        )

    def wait_for(self, data):
        until(lambda: data in self.output(), f"{data!r} in the run's log")
        return self

    def artifacts(self):
        """Each one's answer, by name."""
        items = self.api.items(f"{self.path}/artifacts")
        return {it["name"]: self.api.get(f"{self.path}/artifacts/{it['id']}") for it in items}

    def receipt(self):
        return self.api.get(f"{self.path}/receipt").json()


class Project:
    """A repository that the git server has."""

    def __init__(self, outside, name):
        self._path = outside.files / "git" / name
        self._path.mkdir(parents=True)
        self.url = f"https://{GIT_HOST}/git/{name}"
        self._git("init", "--initial-branch=main")

    def commit(self, branch, files):
        """Makes the branch a child of the last commit, and gives its id."""
        self._git("checkout", "-B", branch)
        for name, text in files.items():
            (self._path / name).write_text(text)
        self._git("add", "--all")
        self._git("-c", "user.name=Test", "-c", "user.email=t@example.com", "commit", "-m", branch)
        return self._git("rev-parse", "HEAD").strip()

    def _git(self, *arguments):
        environment = tier.environment(self._path, GIT_CONFIG_NOSYSTEM=1)
        options = {"cwd": self._path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["git", *arguments], check=True, **options).stdout
