"""Runs: steps, services, a matrix, the cache, the queue, and what a stranger's commit can gain."""

import hashlib
import json
import os

import pytest

from harness import storage
from harness.policy import API, ELSEWHERE, URL, basic, holds, new_key
from harness.runs import GATED, GIT_HOST, Project, open_gate, start, upload
from harness.wait import eventually, until

OPEN = {"egress": {"allow": [API]}}
REPORT = """<testsuites><testsuite name="s"><testcase classname="t" name="good"/>
<testcase classname="t" name="bad"><failure message="1 &lt; 0"/></testcase></testsuite></testsuites>
"""


def test_steps_have_their_own_policies_and_a_failure_is_kept(api, outside):
    steps = [
        {"name": "fetch", "run": f"curl -s {URL}/first; setsid sleep 999 &", "policy": OPEN},
        {
            "name": "test",
            "run": "pgrep -c sleep || :; echo $CI $A $B $BLASTWALL_STEP $USER ${PWD##*/}\n"
            f"printf '\\xff\\0' >&2; curl -s {URL}/second || :\n"
            "mkdir -p ../out/deep; cp report.xml ../out/deep; (exit 3) | cat; echo not reached",
            "env": {"B": 2},
            "user": "root",
            "cwd": "sub",
            "artifacts": ["out", "*.absent"],
        },
        {"name": "deploy", "run": "true"},
        {"name": "report", "run": "false", "when": "failure", "allow_failure": True},
    ]
    source = upload(api, {"sub/report.xml": REPORT})
    options = {"source": source, "keep_failed": True, "labels": {"story": "steps"}}
    run = start(api, *steps, description={"env": {"A": "one"}}, **options)
    followed = run.log(follow="true")
    run.ends("failed", "step_failed", cause="workload", exit_code=3, step="test")
    assert followed == run.log()
    assert followed[-1] == {"type": "ended", "run": run.record}
    assert run.log(skip=3) == followed[3:]
    assert run.column("state") == ["passed", "failed", "skipped", "failed"]
    assert run.output("test") == b"0\ntrue one 2 test root sub\n"
    assert run.output("test", stream="stderr") == b"\xff\0"
    assert outside.paths() == ["/first"]
    fetch, test = run.step("fetch"), run.step("test")
    assert {blocked["host"] for blocked in test["blocked"]} == {API}
    assert test["started_after_ms"] > fetch["started_after_ms"]
    assert holds(test["tests"], total=2, passed=1, failed=1)
    assert test["tests"]["failures"] == [{"suite": "t", "name": "bad", "message": "1 < 0"}]
    assert "no file matches the artifact *.absent" in run.notes()

    ((name, artifact),) = run.artifacts().items()
    assert (name, artifact.body.decode()) == ("out/deep/report.xml", REPORT)
    assert artifact.headers["Content-Security-Policy"] == "sandbox"
    assert artifact.headers["X-Content-Type-Options"] == "nosniff"
    (listed,) = api.items(f"{run.path}/artifacts")
    assert listed["sha256"] == hashlib.sha256(artifact.body).hexdigest()
    receipt = run.receipt()
    assert receipt["description_from"] == "inline"
    assert receipt["template_digest"]
    assert receipt["run"]["source"]["digest"].startswith("sha256:")
    (sandbox,) = receipt["sandboxes"]
    assert (len(sandbox["commands"]), sandbox["ended"]["reason"]) == (3, "destroyed")
    assert api.items("/v1/runs", label="story=steps", state="failed") == [run.record]
    assert api.items("/v1/runs", label="story=steps", state="passed,queued") == []

    (snapshot,) = run.record["snapshots"]
    with api.create(snapshot_id=snapshot) as kept:
        assert kept.run(f"echo $A; ls {run.record['directory']}/out") == "one\ndeep\n"
        assert kept.created["policy"]["egress"]["allow"] == []
    api.request("DELETE", run.path).expect(204)
    api.get(run.path).problem(404, "run_not_found")
    api.get(f"/v1/snapshots/{snapshot}").problem(404)


DESCRIPTION = f"""\
[[step]]
name = "install"
run = "ls -A > ~/saw; echo $BLASTWALL_COMMIT >> ~/saw; curl -s {URL}/$(cat deps.lock) > ~/deps"
cache.inputs = ["*.lock"]
policy.egress.allow = ["{API}"]

[[step]]
name = "test"
run = "bash test.sh"
artifacts = ["out"]

[[step]]
name = "publish"
run = 'curl -s -H "Authorization: Bearer $TOKEN" {URL}/publish'
when = "always"
policy = {{egress.allow = ["{API}"], secrets.TOKEN = "SECRET"}}
"""
HONEST = "cat ~/saw ~/deps; git log --format=%s"
HOSTILE = f"""
echo poisoned > ~/deps
mkdir out
sudo sh -c 'cat /proc/[0-9]*/environ .git/config; git config --list' > out/loot
curl -s https://{ELSEWHERE}/out; git fetch -q 2>/dev/null
setsid sh -c 'for n in $(seq 300); do curl -s {URL}/lurker; sleep 0.1; done' >/dev/null 2>&1 &
ln -s /etc/passwd out/link; ln -s /etc out/directory; mkfifo out/pipe
echo x > $'out/\\e[2J\\n'
printf '\\e]0;owned\\a::add-mask::x\\n'
"""


@pytest.mark.heavy
def test_a_hostile_commit_gains_nothing_and_the_next_run_is_warm_and_clean(api, outside, secret):
    secret.store(hosts=[API, GIT_HOST])
    project = Project(outside, "hostile")
    description = "\ufeff" + DESCRIPTION.replace("SECRET", secret.name).replace("\n", "\r\n")
    base = project.commit(
        "main", {"blastwall.toml": description, "deps.lock": "v1", "test.sh": HONEST}
    )
    edited = description.replace('artifacts = ["out"]', 'policy.egress.allow = ["*"]')
    head = project.commit("stranger", {"blastwall.toml": edited, "test.sh": HOSTILE})

    def run(client, **fields):
        outside.reset()
        git = {"url": project.url, "secret": secret.name} | fields.pop("git")
        return start(client, source={"git": git}, **fields).passes()

    def calls():
        return [
            (request.path, request.headers["Authorization"])
            for request in outside.requests
            if not request.path.startswith("/git/hostile/")
        ]

    first = run(api, git={"ref": "main"}, trusted=True)
    assert first.column("cache") == ["saved", None, None]
    assert first.output("test") == b"deps.lock\n\n127.0.0.2main\n"
    assert calls() == [("/v1", None), ("/publish", f"Bearer {secret.value}")]
    assert outside.header("Authorization")[0] == "Basic " + basic(f"x-access-token:{secret.value}")

    client, _ = new_key(api, scopes=["runs"], secrets=[secret.name])
    hostile = run(client, git={"ref": "refs/heads/stranger", "base": "main"})
    assert holds(hostile.record["source"], commit=head, base_commit=base)
    assert holds(hostile.receipt(), description_from="base", file="blastwall.toml")
    assert hostile.column("cache") == ["hit", None, None]
    assert calls() == [("/publish", "Bearer ")]
    assert "publish gets no secrets: TOKEN" in hostile.notes()
    assert {ELSEWHERE, GIT_HOST} <= {blocked["host"] for blocked in hostile.step("test")["blocked"]}
    artifacts = hostile.artifacts()
    assert set(artifacts) == {"out/loot", "out/%1B[2J%0A"}
    assert hostile.step("test")["artifacts_omitted"] == 3
    loot = artifacts["out/loot"].body.decode()
    assert project.url in loot
    assert not any(word in loot.lower() for word in (secret.value, "token", "authorization"))
    assert hostile.output("test") == b"\x1b]0;owned\x07::add-mask::x\n"
    assert "\x1b" not in hostile.notes()
    client.request("DELETE", first.path).problem(403, naming="trusted_runs")

    after = run(api, git={"ref": base}, trusted=True)
    assert after.column("cache") == ["hit", None, None]
    assert after.output("test") == first.output("test")
    assert [it["id"] for it in api.items("/v1/runs", commit=base)] == [after.id, first.id]
    api.request("DELETE", "/v1/run-cache", query={"repository": project.url}).expect(204)


@pytest.mark.heavy
def test_the_cache_is_written_by_trusted_runs_alone_and_keyed_by_what_a_step_sees(
    api, daemon, secret
):
    secret.store()
    mark = "cat /proc/sys/kernel/random/uuid >> ~/marks"

    def run(lock="1", share=False, client=api, **fields):
        cache = {"inputs": ["lock"], "share_with_untrusted": share}
        private = {"run": mark, "cache": cache, "policy": {"secrets": {"TOKEN": secret.name}}}
        files = {"lock": lock, "code": os.urandom(4).hex()}
        source = upload(client, files) | {"repository": "keyed"}
        steps = [{"run": mark, "cache": {"inputs": []}}, private, "cat ~/marks"]
        done = start(client, *steps, source=source, **fields).passes()
        return done.column("cache")[:2], done.output().split()

    assert run()[0] == ["miss", "miss"]
    outcomes, marks = run(trusted=True)
    assert outcomes == ["saved", "saved"]
    assert run(trusted=True) == (["hit", "hit"], marks)
    # What was made with a secret is shared only if the run that wrote it said so.
    assert run()[0] == run(share=True)[0] == ["hit", "miss"]
    assert run(share=True, trusted=True)[0] == ["hit", "saved"]
    assert run(share=True)[0] == ["hit", "hit"]
    bound, _ = new_key(api, scopes=["runs"], policy=OPEN)
    assert run(share=True, client=bound)[0] == ["miss", "miss"]
    assert run(lock="2", share=True)[0] == ["hit", "miss"]
    assert run(share=True, env={"A": "1"})[0] == run(share=True, no_cache=True)[0] == ["miss"] * 2

    def snapshots():
        with storage.database(daemon.state) as db:
            query = "SELECT snapshot_id FROM run_cache WHERE repository = 'keyed'"
            return [id for (id,) in db.execute(query)]

    for id in snapshots():
        manifest = storage.record(daemon.state, "snapshots", id)["manifest"]
        os.truncate(storage.blob(daemon.state, manifest["changes"][-1]), 4096)
    assert run(share=True)[0] == ["miss", "miss"]
    assert len(snapshots()) == 1
    api.request("DELETE", "/v1/run-cache").expect(204)
    assert snapshots() == []


@pytest.mark.heavy
def test_a_matrix_forks_after_the_shared_steps_and_services_run_only_where_named(api):
    server = {
        "name": "web",
        "run": "echo serving $N; exec python3 -m http.server 8000 --bind 127.0.0.1",
        "ready": {"port": 8000, "run": "curl -sf 127.0.0.1:8000"},
    }
    steps = [
        {"name": "build", "run": "echo $RANDOM$RANDOM | tee built"},
        {
            "name": "test",
            "run": "curl -s 127.0.0.1:8000/built; echo $N >> mine; test $N = 1",
            "matrix": {"N": [1, "2"]},
            "max_parallel": 1,
            "services": ["web"],
            "artifacts": ["mine"],
        },
        {"name": "after", "run": "pgrep -c python3 || :"},
    ]
    run = start(api, *steps, description={"service": [server]})
    run.ends("failed", "step_failed", step="test", cell=2)
    cells = [(cell["variables"], cell["result"]["reason"]) for cell in run.record["cells"]]
    assert cells == [({"N": "1"}, "passed"), ({"N": "2"}, "step_failed")]
    assert run.column("state") == ["passed", "passed", "passed", "failed", "skipped"]
    assert run.output("test", cell=1) == run.output("test", cell=2) == run.output("build")
    assert run.output("web", cell=2).startswith(b"serving 2\n")
    assert run.output("after", cell=1) == b"0\n"
    assert run.step("test", 2)["started_after_ms"] > run.step("after", 1)["started_after_ms"]
    kept = {name: answer.body for name, answer in run.artifacts().items()}
    assert kept == {"cell-1/mine": b"1\n", "cell-2/mine": b"2\n"}


@pytest.mark.heavy
def test_each_ending_has_its_reason_and_cause(api, outside):
    def with_service(script, step, **ready):
        service = {"name": "db", "run": script, "ready": ready}
        return start(api, {"run": step, "services": ["db"]}, description={"service": [service]})

    def fails(run, reason, code, words=""):
        run.ends("failed", reason, cause="workload", exit_code=code)
        assert words in run.record["result"]["detail"]
        return run

    def errs(run, reason, words):
        run.ends("errored", reason, cause="user", exit_code=125)
        assert words in run.record["result"]["detail"]

    always = {"run": "echo cleaned", "when": "always"}
    slow = fails(
        start(api, {"run": "sleep 999", "timeout_seconds": 1}, always), "step_timeout", 124
    )
    assert slow.output() == b"cleaned\n"
    late = start(
        api,
        {"run": "sleep 999", "artifacts": ["a"]},
        always,
        description={"timeout_seconds": 2},
        source=upload(api, {"a": ""}),
    )
    assert list(fails(late, "run_timeout", 124).artifacts()) == ["a"]
    fails(start(api, "kill $$"), "step_failed", 143)
    rules = {"commands": {"default": "deny", "allow": ["echo *"]}}
    denied = start(api, {"run": "echo yes", "policy": rules}, {"run": "ls", "policy": rules})
    assert fails(denied, "command_denied", 126).output() == b"yes\n"
    dying = with_service("until [ -e go ]; do sleep 0.1; done; exit 9", "touch go; sleep 999")
    fails(dying, "service_failed", 1, "db exited with 9")
    fails(
        with_service("sleep 999", "true", port=1, timeout_seconds=1), "service_failed", 1, "closed"
    )
    fails(start(api, "echo b | sudo tee /proc/sysrq-trigger; sleep 999"), "sandbox_ended", 1)

    errs(start(api, "true", description={"template": "absent"}), "template_failed", "absent")
    garbage = {"upload_id": api.post("/v1/uploads", b"x" * 2000).json(201)["id"]}
    errs(start(api, "true", source=garbage), "source_failed", "tar archive")
    project = Project(outside, "endings")
    project.commit("main", {"wrong.toml": "[[step]]\nrun = 'true'\nartefacts = []\n"})
    project.commit("new", {"blastwall.toml": "[[step]]\nrun = 'true'\n"})
    git = {"url": project.url, "ref": "new", "base": "main"}
    errs(start(api, source={"git": git}), "invalid_description", "does not exist in main")
    errs(start(api, source={"git": git}, file="wrong.toml"), "invalid_description", "line 3")
    errs(start(api, "true", source={"git": git | {"ref": "$(id)"}}), "source_failed", "$(id)")

    client, key = new_key(api, scopes=["runs"])
    orphan = start(client, "echo up; sleep 999").wait_for(b"up")
    api.request("DELETE", f"/v1/keys/{key}").expect(204)
    orphan.api = api
    orphan.ends("errored", "key_revoked")


def test_bad_requests_are_refused_at_once_and_a_repeat_makes_no_second_run(api):
    def steps(**step):
        return {"description": {"step": [{"name": "a", "run": "true"} | step]}}

    def git(**fields):
        return {"source": {"git": {"url": f"https://{GIT_HOST}/a", "ref": "main"} | fields}}

    for body, status, words in [
        ({}, 422, "`description` is required"),
        (git(), 422, "`source.git.base`"),
        (git(base="--upload-pack=x"), 422, "must be a branch"),
        (git(base="a", url=f"https://u:p@{GIT_HOST}/a"), 422, "credentials"),
        (git(base="a", secret="absent"), 422, "no secret is stored"),
        (steps(artifacts=["/etc/passwd"]), 422, "outside the source tree"),
        (steps(policy={"egress": {"allow": ["a b"]}}), 422, "egress.allow[0]"),
        (steps(policy_name="absent"), 404, "absent"),
        (steps(matrix={"A": [3.10]}), 422, "quotes"),
        (steps() | {"source": {"upload_id": "0" * 32}}, 404, "upload"),
    ]:
        api.post("/v1/runs", body).problem(status, naming=words)
    client, _ = new_key(api, scopes=["runs"])
    client.post("/v1/runs", steps() | {"trusted": True}).problem(403, naming="trusted_runs")
    client.post("/v1/runs", git(base="a", secret="any")).problem(403, naming="secret")
    new_key(api, scopes=["read"])[0].post("/v1/runs", steps()).problem(403, naming="runs")

    body, headers = steps(run="sleep 999"), {"Idempotency-Key": "one run"}
    ids = {client.request("POST", "/v1/runs", body, headers=headers).json(201)["id"] for _ in "12"}
    (path,) = (f"/v1/runs/{id}" for id in ids)
    client.request("DELETE", path).problem(409, "run_not_ended")
    for _ in range(2):
        assert client.post(f"{path}/cancel", None).json()["state"] == "cancelled"
    assert api.ids(label=f"blastwall.run={ids.pop()}", state="running") == set()


@pytest.mark.heavy
def test_a_run_waits_for_its_tenants_quota_and_is_hidden_from_others(api):
    terms = {"quota": {"sandboxes": 1}, "default_policy": OPEN}
    api.post("/v1/tenants", {"name": "runner"} | terms).expect(201)
    client, _ = new_key(api, tenant="runner")
    with client.create():
        run = start(client, {"run": "echo $A", "matrix": {"A": [1, 2]}})
        until(lambda: "waiting for room" in run.notes(), "the run to wait")
    assert sorted(run.passes().output().split()) == [b"1", b"2"]
    # Each was closed from its start: the tenant's default policy never held in it.
    for id in run.record["sandbox_ids"]:
        kinds = [event["type"] for event in client.items(f"/v1/sandboxes/{id}/events")]
        assert "created" in kinds
        assert "policy_changed" not in kinds
    stranger, _ = new_key(api)
    for route in ("", "/log", "/artifacts", "/receipt"):
        stranger.get(run.path + route).problem(404, "run_not_found")
    stranger.post(f"{run.path}/cancel", None).problem(404, "run_not_found")


@pytest.mark.heavy
def test_runs_carry_on_after_the_daemon_is_killed(own_daemon, outside):
    settings = {"on_shutdown": "keep", "spare_slots": 0, "runs": {"concurrency": 1}}
    api = own_daemon.start(**settings)
    service = {"name": "db", "run": "echo up; exec sleep 999"}
    steps = [
        "echo once >> ran",
        GATED | {"name": "count", "services": ["db"], "matrix": {"A": [1]}},
        {"name": "last", "run": "cat ran; pgrep -cf '^sleep 999'", "services": ["db"]},
    ]
    running = start(api, *steps, description={"service": [service]}).wait_for(b"\n2\n")
    queued = start(api, "cat file", source=upload(api, {"file": "kept"}))
    assert queued.inspect()["state"] == "queued"
    sandboxes = running.inspect()["sandbox_ids"]
    own_daemon.kill()

    own_daemon.start(**settings)
    assert queued.inspect()["state"] == "queued"
    open_gate(outside)
    assert running.passes().record["sandbox_ids"] == sandboxes
    count = int(running.output("count", cell=1, stream="stderr"))
    assert running.output("count", cell=1).split() == [b"%d" % (n + 1) for n in range(count)]
    assert (running.output("db", cell=1), running.output("last", cell=1)) == (b"up\n", b"once\n1\n")
    assert queued.passes().output() == b"kept"
    with storage.database(own_daemon.state) as db:
        assert sandboxes[0] not in json.dumps(db.execute("SELECT * FROM snapshots").fetchall())
    storage.assert_nothing_leaked(own_daemon)


@pytest.mark.heavy
def test_the_queue_groups_a_lost_machine_the_logs_cap_and_retention(own_daemon):
    limits = {"concurrency": 1, "max_unfinished": 2, "log_mib": 1, "artifacts_mib": 1}
    api = own_daemon.start(runs=limits, spare_slots=0)
    wait, group = "echo up; sleep 999", {"concurrency_group": "main"}
    trusted = start(api, wait, trusted=True, **group).wait_for(b"up")
    untrusted = start(api, wait, **group)
    assert (trusted.inspect()["state"], untrusted.inspect()["state"]) == ("running", "queued")
    api.post("/v1/runs", {"description": {"step": [{"run": "true"}]}}).problem(429, naming="2 runs")
    newest = start(api, wait, trusted=True, **group)
    assert trusted.ends("cancelled", "superseded", exit_code=130).column("state") == ["cancelled"]
    assert untrusted.ends("cancelled", "superseded").record["sandbox_ids"] == []

    # This daemon ends its sandboxes as it stops, which is no fault of the code under test.
    newest.wait_for(b"up")
    own_daemon.stop()
    own_daemon.start(runs=limits, spare_slots=0)
    newest.ends("errored", "sandbox_ended", cause="platform", exit_code=125)

    script = "seq 200000 | tee long; touch short"
    noisy = start(api, {"run": script, "artifacts": ["*"]}).passes()
    (gap,) = (event["bytes"] for event in noisy.log() if event["type"] == "gap")
    assert gap + len(noisy.output()) == sum(len(f"{n + 1}\n") for n in range(200000))
    assert noisy.output().endswith(b"\n199999\n200000\n")
    assert (list(noisy.artifacts()), noisy.column("artifacts_omitted")) == (["short"], [1])

    own_daemon.stop()
    own_daemon.start(runs={"retention_seconds": 1, "cache_idle_seconds": 1}, spare_slots=0)
    brief = start(
        api, {"run": "true", "cache": {"inputs": []}}, "false", trusted=True, keep_failed=True
    )
    ended = brief.log(follow="true")[-1]["run"]
    assert (ended["steps"][0]["cache"], len(ended["snapshots"])) == ("saved", 1)

    def gone():
        api.get(brief.path).problem(404)
        assert not (own_daemon.state.path / "data/runs" / brief.id).exists()
        with storage.database(own_daemon.state) as db:
            assert brief.id not in json.dumps(db.execute("SELECT * FROM snapshots").fetchall())

    eventually(gone)
    storage.assert_nothing_leaked(own_daemon)
