"""A sandbox's events, its receipt, and what a violation leads to."""

import json
import re
from pathlib import Path

import pytest

from harness import tier
from harness.lifecycle import pause, resume, state, wait_for_pause
from harness.policy import API, ELSEWHERE, URL, Secret, bearer, curl, holds
from harness.probe import probe
from harness.wait import until

SIZE = 100_000
UPLOAD = f"head -c {SIZE} /dev/zero | curl -fsS -o /dev/null --data-binary @- https://{ELSEWHERE}/"
BURST = "[dns(f'host{number}.example.com') for number in range(100)]"


def read_events(response):
    assert response.headers["Content-Type"] == "application/x-ndjson"
    return (event for event in map(json.loads, response) if event["type"] != "keepalive")


@pytest.fixture(scope="module")
def ended(api):
    """A sandbox that did one of each thing, and is gone."""
    secret = Secret(api, "for-the-receipt").store()
    policy = {
        "egress": {"allow": [{"host": API, "methods": ["GET"]}, ELSEWHERE]},
        "commands": {"deny": ["reboot"]},
        "secrets": {"TOKEN": secret.name},
    }
    with api.create() as sandbox:
        sandbox.set_policy(**policy)
        sandbox.run(UPLOAD)
        requests = [f"{bearer()} {URL}/a?private=1", f"-X PUT {URL}/b", "https://no.example.com/"]
        assert curl(sandbox, *requests).statuses() == [200, 403, 0]
        api.post(f"{sandbox.path}/exec", {"command": "reboot"}).problem(403)
        pause(sandbox)
        resume(sandbox)
        sandbox.exec("exit 3")
    secret.delete().expect(204)
    return sandbox


def test_each_thing_that_happened_is_an_event_that_outlives_the_sandbox(ended):
    events = ended.events()
    assert (events[0]["type"], events[-1]["type"]) == ("created", "ended")
    remaining = iter(events)
    for kind, fields in (
        ("policy_changed", {}),
        ("command", {"command": UPLOAD, "outcome": "allowed"}),
        ("connection", {"host": ELSEWHERE, "port": 443, "outcome": "allowed"}),
        ("command_exited", {"reason": "exited", "exit_code": 0}),
        ("secret_used", {"secret": "for-the-receipt", "host": API, "path": "/a"}),
        ("request", {"method": "PUT", "path": "/b", "outcome": "blocked", "reason": "not_allowed"}),
        ("lookup", {"host": "no.example.com", "outcome": "blocked"}),
        ("command", {"command": "reboot", "outcome": "blocked", "rule": "reboot"}),
        ("paused", {}),
        ("resumed", {}),
        ("command_exited", {"exit_code": 3}),
        ("ended", {"ended": ended.inspect()["ended"]}),
    ):
        assert any(holds(event, type=kind, **fields) for event in remaining), (kind, events)
    assert [event["path"] for event in ended.events("request")] == ["/a", "/b"]


def test_events_come_in_pages_and_by_type(ended):
    events, path = ended.events(), f"{ended.path}/events"
    ids = [event["id"] for event in events]
    assert ids == sorted(set(ids))
    assert ended.api.items(path, limit=3) == events
    assert ended.api.get(path, limit=2, cursor=ids[4]).json()["items"] == events[5:7]
    assert [event["type"] for event in ended.events("resumed", "paused")] == ["paused", "resumed"]
    ended.api.get(path, type="pasued").problem(422, naming="pasued")
    with ended.api.open("GET", path, query={"follow": "true", "cursor": ids[4]}) as response:
        assert list(read_events(response)) == events[5:]


def test_a_receipt_sums_up_a_sandbox(ended):
    receipt, record = ended.receipt(), ended.inspect()
    assert re.fullmatch("sha256:[0-9a-f]{64}", receipt["image_digest"])
    assert holds(receipt, policy=record["policy"], policy_changes=1, ended=record["ended"])
    assert [(x["outcome"], x["reason"], x["exit_code"]) for x in receipt["commands"]] == [
        ("allowed", "exited", 0),
        ("allowed", "exited", 6),
        ("blocked", None, None),
        ("allowed", "exited", 3),
    ]
    assert receipt["peaks"]["cpu_ms"] > 0
    assert tier.MIB < receipt["peaks"]["memory_bytes"] < 4 * record["memory_mib"] * tier.MIB

    hosts = {(host["host"], host["port"]): host for host in receipt["hosts"]}
    assert hosts.keys() == {(ELSEWHERE, 443), (API, 443), ("no.example.com", None)}
    for direction in ("sent_bytes", "received_bytes"):
        assert SIZE < hosts[ELSEWHERE, 443][direction] < 1.2 * SIZE
        assert hosts[API, 443][direction] > 0
    assert holds(hosts[ELSEWHERE, 443], allowed=1, blocked=0)
    assert hosts[API, 443]["blocked"] == 1
    assert hosts["no.example.com", None]["allowed"] == 0 < hosts["no.example.com", None]["blocked"]
    assert receipt["secrets"] == [{"secret": "for-the-receipt", "host": API, "uses": 1}]
    assert receipt["violations"] == []
    assert not any(receipt["omitted"].values())


def test_a_follower_gets_each_event_as_it_happens_until_the_end(create):
    sandbox = create()
    with sandbox.api.open("GET", f"{sandbox.path}/events", query={"follow": "true"}) as response:
        events = read_events(response)
        seen = [next(events)]
        sandbox.run("true")
        seen += [next(events), next(events)]
        sandbox.destroy()
        seen += events
    assert [event["type"] for event in seen] == ["created", "command", "command_exited", "ended"]
    assert seen == sandbox.events()


def test_events_and_receipts_go_on_after_a_restart(own_daemon):
    settings = {"on_shutdown": "keep", "spare_slots": 0}
    sandbox = own_daemon.start(**settings).create(allow=[API])
    curl(sandbox, f"{URL}/")
    until(lambda: sandbox.events("connection_closed"), "the connection to close")
    before = sandbox.events()
    own_daemon.kill()
    own_daemon.start(**settings)
    curl(sandbox, f"{URL}/")
    sandbox.destroy()
    events, receipt = sandbox.events(), sandbox.receipt()
    assert events[: len(before)] == before
    assert len(receipt["commands"]) == 2
    assert [(host["host"], host["allowed"]) for host in receipt["hosts"]] == [(API, 2)]

    own_daemon.stop()
    own_daemon.start(**settings)
    assert (sandbox.events(), sandbox.receipt()) == (events, receipt)


def test_a_violation_is_recorded_or_pauses_or_ends_the_sandbox(create, outside, secret):
    policy = {"egress": {"allow": [API]}, "secrets": {"TOKEN": secret.store(paths=["/v1"]).name}}
    # The second request is allowed, but comes after the violation.
    misplace = {"command": f"curl {bearer()} {URL}/v2 {URL}/v1"}
    sandbox = create(policy=policy | {"violations": {"misplaced_secret": "pause"}})

    def violations():
        return [(x["kind"], x["reaction"]) for x in sandbox.receipt()["violations"]]

    probe(sandbox, burst=BURST)
    until(lambda: violations() == [("denied_burst", "record")], "the burst to be noticed")
    assert state(sandbox) == "running"
    sandbox.api.post(f"{sandbox.path}/processes", misplace).expect(201)
    wait_for_pause(sandbox)
    assert violations()[1:] == [("misplaced_secret", "pause")]
    assert secret.name in sandbox.events("violation")[1]["detail"]

    sandbox = create(policy=policy | {"violations": {"default": "end"}})
    sandbox.api.post(f"{sandbox.path}/processes", misplace).expect(201)
    assert sandbox.wait_for_end() == ("policy_violation", "workload")
    assert violations() == [("misplaced_secret", "end")]
    assert outside.requests == []


def test_a_guest_that_breaks_the_agents_protocol_raises_a_violation(create):
    sandbox = create(policy={"violations": {"agent_protocol": "end"}})
    script = (Path(__file__).parent / "guest/misspeak.py").read_text()
    sandbox.exec(["python3", "-I", "-S", "-"], stdin=script, user="root")
    assert sandbox.wait_for_end() == ("policy_violation", "workload")
    assert [violation["kind"] for violation in sandbox.receipt()["violations"]] == [
        "agent_protocol"
    ]
