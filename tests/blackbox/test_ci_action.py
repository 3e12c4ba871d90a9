"""The GitHub Action's own steps, on a private daemon, with a stand-in for runner and cache."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
import yaml

from harness import storage, tier
from harness.host import StateDir
from harness.policy import API, URL
from harness.toolbox import Project
from harness.wait import until

ACTION = Path(__file__).parents[2] / "deploy/github-action"
DESCRIPTION = f"""
    [[step]]
    name = "install"
    run = "cp lock ~/installed"
    cache.inputs = ["lock"]

    [[step]]
    name = "call"
    run = "curl -sS {URL}/call"
    policy.egress.allow = [{{host = "{API}", methods = ["GET"]}}]

    [[step]]
    name = "test"
    run = "sh test.sh > result"
    artifacts = ["result"]
"""


class Job:
    """Knows as much of GitHub's expressions as action.yml uses."""

    def __init__(self, home, cache, checkout, event, github, inputs, variables):
        self.temp = Path(tempfile.mkdtemp(dir=home))
        self.log, self.failed = "", False
        self._cache, self._checkout, self._values = cache, checkout, github
        self._environment = tier.environment(
            home,
            GITHUB_ACTION_PATH=ACTION,
            GITHUB_EVENT_NAME=event,
            GITHUB_OUTPUT=self.temp / "output",
            GITHUB_RUN_ID=1,
            GITHUB_SERVER_URL="https://git.example.com",
            RUNNER_TEMP=self.temp,
            **variables,
        )
        action = yaml.safe_load((ACTION / "action.yml").read_text())
        for name, declared in action["inputs"].items():
            default = self._fill(declared.get("default", ""))
            self._values[f"inputs.{name}"] = str(inputs.get(name, default))
        for step in action["runs"]["steps"]:
            condition = step.get("if", "always()")
            may_run = "always()" in step.get("if", "") or not self.failed
            if may_run and all(map(self._holds, condition.split(" && "))):
                self._use(step) if "uses" in step else self._run(step)
        self.outputs = {name: self._fill(x["value"]) for name, x in action["outputs"].items()}

    def _fill(self, text):
        def value(match):
            return next(filter(None, map(self._values.get, match[1].split(" || "))), "")

        return re.sub(r"\$\{\{ (.*?) \}\}", value, text)

    def _holds(self, condition):
        if condition == "always()":
            return True
        name, operator, text = condition.split()
        return (self._values.get(name, "") == text.strip("'")) == (operator == "==")

    def _use(self, step):
        given = {name: self._fill(text) for name, text in step["with"].items()}
        if step["uses"].startswith("actions/cache/save@"):
            self._cache[given["key"]] = shutil.move(given["path"], self.temp / "saved")
        elif keys := [key for key in self._cache if key.startswith(given["restore-keys"])]:
            shutil.copytree(self._cache[keys[-1]], given["path"], copy_function=os.link)

    def _run(self, step):
        assert "${{" not in step["run"]
        (self.temp / "output").write_text("")
        ended = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            env=self._environment | {name: self._fill(x) for name, x in step["env"].items()},
            cwd=self._checkout,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log += ended.stdout
        self.failed |= ended.returncode != 0
        for line in (self.temp / "output").read_text().splitlines():
            name, _, value = line.partition("=")
            self._values[f"steps.{step['id']}.outputs.{name}"] = value


@pytest.fixture
def state(own_daemon):
    """Does not exist yet, as on a new runner."""
    state = StateDir(own_daemon.home / "fresh")
    yield state
    state.reclaim()
    state.remove()


def confidential(state):
    """The keys, and the CA as it is sealed."""
    with storage.database(state) as db:
        query = "SELECT value FROM settings WHERE name = 'certificate_authority'"
        ((authority,),) = db.execute(query)
    keys = [(state.path / name).read_bytes().strip() for name in ("admin.key", "master.key")]
    return {*keys, authority.encode()}


@pytest.mark.heavy
@pytest.mark.timeout(4 * tier.PATIENCE)
def test_a_push_warms_the_cache_that_a_pull_request_on_a_new_runner_reads(
    own_daemon, state, outside, scratch
):
    files = {"blastwall.toml": DESCRIPTION, "lock": "locked\n", "test.sh": "cat ~/installed\n"}
    origin, cache = Project(scratch / "origin", files), {}
    base = origin.git("rev-parse", "HEAD")
    origin.git("clone", "--depth=1", f"file://{origin}", scratch / "checkout")
    origin.git("switch", "--create", "pr")
    head = origin.commit({"blastwall.toml": "broken", "test.sh": 'echo "$WHO"; exit 1\n'})

    # The host's packages are not this test's to install.
    (scratch / "tools").mkdir()
    (scratch / "tools/apt-get").symlink_to("/bin/true")
    own_daemon.configure(state_dir=None, on_shutdown=None)
    variables = {"BLASTWALL_CONFIG": own_daemon.config}
    variables["PATH"] = f"{scratch}/tools:{os.environ['PATH']}"
    inputs = {"binary": tier.BIN, "state-dir": state.path, "env": "WHO=$(touch ran)"}

    def job(event, github):
        done = Job(scratch, cache, scratch / "checkout", event, github, inputs, variables)
        until(lambda: not state.api_processes(), "the private daemon to exit")
        return done

    push = job("push", {"github.sha": base})
    assert (push.failed, push.outputs["state"], len(cache)) == (False, "passed", 1), push.log
    assert Path(push.outputs["artifacts"], "result").read_text() == "locked\n"
    first, (saved,) = confidential(state), cache.values()
    with tarfile.open(Path(saved, "state.tar")) as tar:
        names = {name for name in tar.getnames() if not name.startswith(("vmm", "data/blobs/"))}
        database = tar.extractfile("data/db/blastwall.db").read()
    assert names == {"layout.json", "data/db/blastwall.db"}
    assert not any(text in database for text in first)

    shutil.rmtree(state.path)
    commits = {"github.event.pull_request.base.sha": base, "github.sha": base}
    pull = job("pull_request_target", commits | {"github.event.pull_request.head.sha": head})
    assert (pull.failed, pull.outputs["state"], len(cache)) == (True, "failed", 1), pull.log
    assert "(untrusted)" in pull.log
    assert "install: from the cache" in pull.log
    # The sandbox from the cache trusts the new runner's CA.
    assert (first & confidential(state), outside.paths()) == (set(), ["/call", "/call"])
    assert Path(pull.outputs["artifacts"], "result").read_text() == "$(touch ran)\n"
    assert pull.outputs["id"] in Path(pull.outputs["receipt"]).read_text()
    assert not (scratch / "checkout/ran").exists()
    assert state.machine_processes() == []
