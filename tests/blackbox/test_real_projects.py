"""Real toolchains under `blastwall ci`: pip, pytest and PostgreSQL; npm and Node; Podman."""

import base64
import hashlib
import json

import pytest

from harness import content, tier, toolbox
from harness.toolbox import Project, counts, steps

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(6 * tier.PATIENCE)]

PACKAGES = "packages.corp.example.com"

PYTHON = """
    image = "{image}"
    memory_mib = 512

    [[service]]
    name = "db"
    user = "postgres"
    run = "exec /usr/lib/postgresql/*/bin/postgres -D /etc/postgresql/*/main -k /tmp"
    ready = {{ run = "pg_isready -q -h 127.0.0.1", timeout_seconds = 240 }}

    [[step]]
    name = "install"
    run = "pip install --index-url https://{index}/simple/ -r requirements.txt"
    cache.inputs = ["requirements.txt"]
    policy.egress.allow = ["@mirrors"]

    [[step]]
    name = "test"
    run = "python3 -m pytest -q --tb=line --junitxml=report.xml"
    services = ["db"]
    artifacts = ["report.xml"]
"""
NOTES = """
    def add(db, text):
        db.execute("insert into notes values (%s)", [text])
"""
TEST_NOTES = """
    import greeting, notes, psycopg2

    def test_the_dependency_is_installed():
        assert greeting.TEXT == "from the index"

    def test_a_note_is_stored():
        db = psycopg2.connect(host="127.0.0.1", user="postgres").cursor()
        db.execute("create table notes (text text)")
        notes.add(db, "Milk")
        db.execute("select text from notes")
        assert db.fetchall() == [("Milk",)]
"""
NODE = """
    template = "node"
    memory_mib = 512

    [[step]]
    name = "install"
    run = "npm ci --no-audit --no-update-notifier"
    cache.inputs = ["package.json", "package-lock.json"]
    policy.egress.allow = ["@mirrors"]

    [[step]]
    name = "test"
    run = "node --test --test-reporter=junit --test-reporter-destination=report.xml"
    artifacts = ["report.xml"]
"""
TEST_SUM = """
    const { test } = require("node:test"), assert = require("node:assert");
    test("the dependency is installed", () => require("greeting"));
    test("sum adds", () => assert.equal(require("./sum")(2, 3), 5));
"""


def passes_and_then_fails(cli, outside, project, mistake, failing_test):
    """The second run is a stranger's, and installs nothing."""
    passed = steps(cli("ci", "--trusted", "--json", project).json())
    assert (passed["install"]["cache"], counts(passed["test"])) == ("saved", (2, 0))
    assert {request.host for request in outside.requests} == {PACKAGES}

    outside.reset()
    project.git("switch", "--create", "pr")
    project.commit(mistake)
    result = cli("ci", "--ref", "pr", "--base", "main", "--json", project)
    run = result.json(1)
    assert (run["state"], run["result"]["cause"]) == ("failed", "workload")
    assert (steps(run)["install"]["cache"], counts(steps(run)["test"])) == ("hit", (1, 1))
    assert any("FAILED" in line and failing_test in line for line in result.stderr.splitlines())
    outside.assert_untouched()


def test_a_python_project_with_postgresql(cli, outside, scratch):
    files = {"requirements.txt": "greeting==1.0\n", "notes.py": NOTES, "test_notes.py": TEST_NOTES}
    files["blastwall.toml"] = PYTHON.format(image=toolbox.image(), index=PACKAGES)
    mistake = {"notes.py": NOTES.replace("(%s)", "(lower(%s))")}
    project = Project(scratch / "app", files)
    passes_and_then_fails(cli, outside, project, mistake, "test_a_note_is_stored")


def test_a_node_project(cli, outside, scratch):
    registry, tarball = f"https://{PACKAGES}/npm/", outside.files / "npm/greeting-1.0.0.tgz"
    if not tarball.exists():
        content.publish_npm_package(outside.files, registry)
    digest = base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()
    package = {"name": "app", "dependencies": {"greeting": "1.0.0"}}
    locked = {"version": "1.0.0", "resolved": registry + tarball.name}
    packages = {"": package, "node_modules/greeting": locked | {"integrity": f"sha512-{digest}"}}
    files = {
        "blastwall.toml": NODE,
        "package.json": json.dumps(package),
        "package-lock.json": json.dumps({"lockfileVersion": 3, "packages": packages}),
        "sum.js": "module.exports = (a, b) => a + b;\n",
        "sum.test.js": TEST_SUM,
    }
    mistake = {"sum.js": "module.exports = (a, b) => a - b;\n"}
    passes_and_then_fails(cli, outside, Project(scratch / "app", files), mistake, "sum adds")


def test_a_podman_container_runs_inside_and_is_held_to_the_steps_policy(cli, outside, scratch):
    description = f"""
        image = "{toolbox.image()}"
        memory_mib = 512

        [[step]]
        name = "podman"
        run = '''
        podman import --quiet /opt/busybox.tar localhost/busybox > /dev/null
        podman run --rm --pull never --volume "$PWD:/app" localhost/busybox sh /app/inside.sh
        '''
        policy.egress.allow = ["web.corp.example.com"]
    """
    inside = """
        echo "process $$ of $container"
        wget -qO /dev/null http://web.corp.example.com/allowed && echo fetched
        wget -qO /dev/null http://other.corp.example.com/denied || echo blocked
    """
    project = Project(scratch / "app", {"blastwall.toml": description, "inside.sh": inside})
    lines = cli("ci", project).text().splitlines()
    assert lines == [f"[podman] {line}" for line in ("process 1 of podman", "fetched", "blocked")]
    assert outside.paths() == ["/allowed"]
