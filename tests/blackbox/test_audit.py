"""The audit log, and what tenants have used."""

import contextlib
import hashlib
import itertools
import json
import secrets
import sqlite3
import time
from datetime import datetime, timedelta

import pytest

from harness.cli import Cli
from harness.lifecycle import fork, pause, resume, snapshot
from harness.policy import ELSEWHERE
from harness.probe import probe
from harness.wait import eventually, until

SIZE = 100_000
UPLOAD = f"head -c {SIZE} /dev/zero | curl -fsS -o /dev/null --data-binary @- https://{ELSEWHERE}/"


class Tenant:
    """A new tenant, and an API that holds a key of its own."""

    def __init__(self, operator, name=None):
        self.operator = operator
        self.name = name or f"audit-{secrets.token_hex(4)}"
        operator.post("/v1/tenants", {"name": self.name}).expect(201)
        scopes = ["read", "use", "sandboxes", "secrets", "keys"]
        self.key = operator.post("/v1/keys", {"tenant": self.name, "scopes": scopes}).json(201)

    @property
    def api(self):
        return self.operator.with_key(self.key["key"])

    def log(self, **filters):
        return self.api.items("/v1/events", order="oldest", **filters)

    def verdict(self, **query):
        return self.api.get("/v1/events/verify", **query).json()

    def used(self):
        (total,) = self.api.items("/v1/usage", since="2020-01-01")
        return total

    def leave_entries(self, count):
        for _ in range(count):
            self.api.post("/v1/tickets", {}).expect(201)

    def delete(self):
        path = f"/v1/tenants/{self.name}"
        assert self.operator.request("DELETE", path, query={"force": "true"}).status < 300
        until(lambda: self.operator.get(path).status == 404, "the tenant to be gone")


@pytest.fixture
def tenant(api):
    tenant = Tenant(api)
    yield tenant
    tenant.delete()


def types(entries):
    return [entry["type"] for entry in entries]


def test_the_log_tells_who_did_what_and_holds_no_secret(api, tenant, outside):
    mine, value = tenant.api, secrets.token_hex(20)
    mine.post("/v1/secrets", {"name": "token", "value": value, "hosts": [ELSEWHERE]}).expect(201)
    mine.request("DELETE", f"/v1/secrets/{value}").problem(404)
    with mine.create(allow=[ELSEWHERE], env={"PRIVATE": value}) as sandbox:
        written = sandbox.put("/tmp/a\nb", value.encode()).expect(204)
        sandbox.download("/tmp/a\nb")
        sandbox.run(f"{UPLOAD} # {value}")
        mine.get(f"{sandbox.path}/ports/9/{value}", token=value).problem(502)
        mine.request("PUT", f"{sandbox.path}/policy", {}).problem(403)
        narrow = mine.post("/v1/keys", {"sandbox_id": sandbox.id}).json(201)
        for route in ("events", "events/export", "events/heads", "events/verify", "usage"):
            api.with_key(narrow["key"]).get(f"/v1/{route}").problem(403)
        pause(sandbox)
    until(lambda: tenant.log(type="sandbox.ended"), "the ending")

    story = tenant.log(sandbox_id=sandbox.id, type="request,refused")
    assert types(story) == [
        "request.create_sandbox",
        "request.upload_file",
        "request.download_file",
        "request.exec",
        "request.guest_port",
        "refused.replace_sandbox_policy",
        "request.pause",
        "request.destroy_sandbox",
    ]
    assert {(x["key_id"], x["client"]) for x in story} == {(tenant.key["id"], "127.0.0.1")}
    assert story[1]["request_id"] == written.headers["X-Request-Id"]
    detail = {"method": "PUT", "outcome": "succeeded", "status": 204, "path": "/tmp/a\nb"}
    assert story[1]["detail"] == detail
    assert [story[4]["detail"][field] for field in ("port", "code")] == [9, "port_not_open"]
    lifecycle = ["sandbox.created", "sandbox.paused", "sandbox.ended"]
    assert types(tenant.log(type="sandbox.*")) == lifecycle
    assert types(tenant.log(object_id=narrow["id"])) == ["request.create_key"]
    assert len(tenant.log(key_id=narrow["id"], type="refused")) == 5

    everything = tenant.log()
    assert [x["sequence"] for x in everything] == list(range(1, len(everything) + 1))
    for private in (value, tenant.key["key"], narrow["key"]):
        assert private not in json.dumps(everything)
    assert mine.items("/v1/events", limit=3) == everything[::-1]
    moment = story[3]["at"]
    assert tenant.log(until=moment) + tenant.log(since=moment) == everything
    assert tenant.log(since=moment)[0]["at"] == moment
    assert api.items("/v1/events", tenant=tenant.name, order="oldest") == everything
    assert api.items("/v1/events", sandbox_id=sandbox.id, type="request,refused") == story[::-1]
    assert tenant.verdict()["entries"] == len(everything)

    used = tenant.used()
    assert used["sandboxes_started"] == 1
    (host,) = (x for x in sandbox.receipt()["hosts"] if x["port"])
    assert used["sent_bytes"] == host["sent_bytes"] > SIZE
    assert used["received_bytes"] == host["received_bytes"]
    for field, wrong in {"type": "sandboxes", "since": "noon", "order": "up"}.items():
        mine.get("/v1/events", **{field: wrong}).problem(422, naming=f"`{field}`")


@pytest.mark.heavy
def test_approvals_violations_and_abandoned_requests_leave_entries(api, create):
    sandbox = create()

    def entry(kind):
        (only,) = until(lambda: api.items("/v1/events", sandbox_id=sandbox.id, type=kind), kind)
        return only

    body = json.dumps({"command": "touch began; sleep 600"}).encode()
    with api.begin("POST", f"{sandbox.path}/exec", len(body)) as client:
        client.sendall(body)
        sandbox.wait_for_file("began")
    assert entry("request.exec")["detail"]["outcome"] == "abandoned"
    assert entry("command.started")["object_id"] == api.items(f"{sandbox.path}/processes")[0]["id"]

    proposal = api.post(f"{sandbox.path}/proposals", {"policy": {}}).json(201)
    api.post(f"/v1/approvals/{proposal['id']}/deny", {}).expect(200)
    assert entry("approval.pending")["object_id"] == proposal["id"]
    assert entry("approval.denied")["key_id"] == "admin"

    probe(sandbox, burst="[dns(f'host{number}.example.com') for number in range(100)]")
    assert entry("violation.denied_burst")["detail"] == {"reaction": "record"}


def test_a_tenant_sees_nothing_of_others_or_of_its_names_last_holder(api, tenant):
    tenant.api.create().destroy()
    for route in ("events", "events/export", "events/heads", "events/verify", "usage"):
        tenant.api.get(f"/v1/{route}", tenant="default").problem(403)
    tenant.api.get("/v1/webhooks").problem(403)
    assert tenant.log(key_id="admin") == []
    old = tenant.log()
    tenant.delete()

    heir = Tenant(api, tenant.name)
    assert [(x["type"], x["sequence"]) for x in heir.log()] == [("tenant.created", 1)]
    assert heir.log(cursor=old[0]["id"], since="2020-01-01") == heir.log()
    assert heir.api.items("/v1/usage") == []
    assert len(heir.api.items("/v1/events/heads")) == 1
    heir.api.get("/v1/events/verify", chain=old[0]["chain"]).problem(403)
    assert api.items("/v1/events", tenant=tenant.name, order="oldest")[: len(old)] == old
    assert api.items("/v1/usage", tenant=tenant.name)[0]["sandboxes_started"] == 1


def test_a_follower_misses_nothing_and_an_export_is_checked_without_the_daemon(
    api, tenant, cli, unconfigured_cli, scratch
):
    tenant.leave_entries(3)
    query = {"follow": "true", "cursor": tenant.log()[1]["id"]}
    with tenant.api.open("GET", "/v1/events", query=query) as response:
        tenant.leave_entries(4)
        entries = (x for x in map(json.loads, response) if x["type"] != "keepalive")
        assert list(itertools.islice(entries, 6)) == tenant.log()[2:]
    own = ("--tenant", tenant.name)
    with cli.spawn("audit", "follow", "--json", "--since", "1h", *own) as child:
        assert [json.loads(child.stdout.readline()) for _ in range(8)] == tenant.log()
    assert cli("audit", "ls", "--json", "-n", 2, *own).json() == tenant.log()[-2:]
    assert cli("audit", "ls", "--type", "request.*", *own).text().count("create_ticket") == 7
    assert "intact, 8 entries" in cli("audit", "verify", *own).text()

    (head,) = (x["head"] for x in tenant.api.items("/v1/events/heads"))
    cli("audit", "export", "-o", "log", *own).expect(0)
    cli("audit", "export", "-o", "log", *own).refusal("exists")
    lines = (scratch / "log").read_text().splitlines()
    previous = ""
    for entry in map(json.loads, lines):
        hashed = {name: value for name, value in entry.items() if name not in ("hash", "mac")}
        text = json.dumps(hashed, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        assert entry["previous"] == previous
        previous = hashlib.sha256(text.encode()).hexdigest()
    assert head == f"8:{previous}"

    def check(kept, code):
        (scratch / "copy").write_bytes(("\ufeff" + "\r\n".join(kept) + "\r\n\r\n").encode())
        (verdict,) = unconfigured_cli("audit", "verify", "copy", "--json", "--head", head).json(
            code
        )
        return verdict["flaw"] and (verdict["flaw"]["kind"], verdict["flaw"]["sequence"])

    assert check(lines, 0) is None
    assert check(lines[3:], 0) is None
    assert check(lines[:-1], 1) == ("head_missing", 8)
    assert check(lines[:2] + lines[3:], 1) == ("removed", 3)
    assert check(lines[:3] + lines[2:], 1) == ("inserted", 4)
    assert check([x.replace("127.0.0.1", "127.0.0.2") for x in lines], 1) == ("altered", 2)
    unconfigured_cli("audit", "verify", "-", stdin=b"{}\n").refusal("line 1", "not an entry")


@pytest.mark.heavy
def test_changes_to_the_database_are_named_and_floods_and_old_entries_are_bounded(own_daemon):
    api = own_daemon.start()
    began = api.get("/v1/events", limit=1).json()["items"][0]["id"]
    altered, thinned, cut, sound = tenants = [Tenant(api) for _ in range(4)]
    for tenant in tenants:
        tenant.leave_entries(4)
    victim, (noted,) = altered.log()[2], cut.api.items("/v1/events/heads")
    for _ in range(300):
        api.with_key("bw_guess").get("/v1/sandboxes").problem(401)
    own_daemon.stop()

    path = own_daemon.state.path / "data/db/blastwall.db"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        change = "UPDATE audit_entries SET record = replace(record, '127.0.0.1', '') WHERE id = ?"
        database.execute(change, [victim["id"]])
        remove = "DELETE FROM audit_entries WHERE tenant = ? AND record LIKE ?"
        database.execute(remove, [thinned.name, '%"sequence":2,%'])
        database.execute(remove, [cut.name, '%"sequence":5,%'])
    own_daemon.start()

    for tenant in tenants:
        tenant.leave_entries(1)
    assert altered.verdict()["flaw"] == {"kind": "altered", "sequence": 3, "id": victim["id"]}
    assert thinned.verdict()["flaw"] == {"kind": "removed", "sequence": 2, "id": None}
    assert cut.verdict(head=noted["head"])["flaw"]["sequence"] == 5
    assert sound.verdict()["intact"]
    assert sound.verdict(head=noted["head"])["flaw"]["kind"] == "head_missing"
    cli = Cli(own_daemon.home, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key)
    told = cli("audit", "verify").expect(1).stdout.decode()
    assert f"{altered.name}: NOT VERIFIED: entry 3 was altered" in told
    assert f"{sound.name}: intact" in told

    host = api.items("/v1/events", tenant="@host", order="oldest", cursor=began)
    single = types(host).count("refused.list_sandboxes")
    summed = [x["detail"] for x in host if x["type"] == "audit.coalesced"]
    assert 30 <= single <= 60
    assert single + sum(x["clients"]["127.0.0.1"] for x in summed) == 300
    assert host[-1]["detail"]["after_clean_stop"] is True

    own_daemon.stop()
    own_daemon.start(audit={"retention_seconds": 1})
    until(lambda: not any(tenant.log() for tenant in tenants), "the entries to expire")
    assert [sound.verdict()[x] for x in ("intact", "entries", "earlier")] == [True, 0, 6]


@pytest.mark.heavy
def test_usage_counts_running_time_across_pauses_and_a_killed_daemon(own_daemon):
    api = own_daemon.start(on_shutdown="keep")
    api.create().destroy()
    tenant = Tenant(api)
    before = time.time()
    sandbox = tenant.api.create()
    created = time.time()
    until(lambda: tenant.used()["vcpu_seconds"] > 0.5, "a running sandbox to count")

    own_daemon.kill()
    own_daemon.start(on_shutdown="keep")
    sandbox.api = tenant.api
    (start,) = api.get("/v1/events", type="daemon.started", limit=1).json()["items"]
    assert start["detail"]["after_clean_stop"] is False
    pausing = time.time()
    pause(sandbox)
    paused = tenant.used()
    assert pausing - created - 0.01 <= paused["vcpu_seconds"] <= time.time() - before
    assert paused["memory_mib_seconds"] == pytest.approx(256 * paused["vcpu_seconds"])

    own_daemon.stop()
    own_daemon.start()
    sandbox.api = tenant.api
    later = tenant.used()
    assert later["vcpu_seconds"] == paused["vcpu_seconds"]
    assert later["storage_mib_seconds"] > paused["storage_mib_seconds"]

    resume(sandbox)
    saved = snapshot(sandbox)
    (child,) = fork(sandbox, count=1)
    assert tenant.log(type="request.create_snapshot")[0]["object_id"] == saved["id"]
    assert tenant.log(type="request.fork")[0]["detail"]["children"] == [child.id]
    tenant.delete()

    def check_periods():
        cli = Cli(own_daemon.home, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key)
        asked = ("usage", "--tenant", tenant.name, "--since", "2d")
        (total,), hours = cli(*asked, "--json").json(), cli(*asked, "--json", "--by", "hour").json()
        assert total["sandboxes_started"] == 2
        assert total["vcpu_seconds"] > paused["vcpu_seconds"]
        assert sum(x["vcpu_seconds"] for x in hours) == pytest.approx(total["vcpu_seconds"])
        start, end = (datetime.fromisoformat(hours[0][field]) for field in ("start", "end"))
        assert (start.minute, end - start) == (0, timedelta(hours=1))
        assert tenant.name in cli(*asked).text()

    eventually(check_periods)
    paged = [x["tenant"] for x in api.items("/v1/usage", limit=1)]
    assert paged == sorted({*paged, "default", tenant.name})
