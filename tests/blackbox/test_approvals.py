"""What an `ask` rule holds goes nowhere until someone who may approve it has done so."""

import base64
import hmac
import json
import time
from datetime import UTC, datetime

from harness.background import Background
from harness.lifecycle import fork
from harness.outside import WEB
from harness.policy import API, ELSEWHERE, URL, Approval, approvals, curl, holds, new_key
from harness.wait import until

EGRESS = {"allow": [API], "ask": [{"host": API, "methods": ["DELETE"]}]}
WEBHOOK = {"webhook_url": f"http://{WEB}:8080/hook"}
WEBHOOK_KEY = b"a key that only the test and the daemon know"


def delete(sandbox, *paths):
    return curl(sandbox, *(f"-X DELETE {URL}{path}" for path in paths))


def test_an_approval_for_once_covers_one_request(governed, outside, meanwhile):
    governed.set_policy(egress=EGRESS)
    replies = meanwhile(delete, governed, "/once", "/once")
    first = Approval(governed)
    assert holds(first.subject, type="request", host=API, port=443, method="DELETE", path="/once")
    assert first.record["rule"] == f"DELETE {API}"
    assert outside.requests == []
    assert first.approve()["answer"]["lasts"] == "once"
    governed.api.post(f"{first.path}/deny", None).problem(409, "approval_closed")

    Approval(governed).deny(comment="Once was enough")
    approved, denied = replies.result()
    assert (approved.status, denied.status) == (200, 403)
    assert "Once was enough" in denied.body
    assert replies.result().reasons() == {"not_approved"}
    assert outside.calls() == ["DELETE /once"]


def test_an_approval_for_a_period_covers_the_same_request_until_it_ends(
    governed, outside, meanwhile
):
    governed.set_policy(egress=EGRESS)
    replies = meanwhile(delete, governed, "/long", "/long", "/short")
    Approval(governed).approve(period_seconds=3600)
    other = Approval(governed)
    assert other.subject["path"] == "/short"
    end = datetime.fromisoformat(other.approve(period_seconds=1)["answer"]["until"])
    # So short a period may end before the third request has.
    assert replies.result().statuses()[:2] == [200, 200]

    until(lambda: datetime.now(UTC) > end, "the period to end")
    replies = meanwhile(delete, governed, "/short?again")
    Approval(governed).deny()
    assert replies.result().statuses() == [403]
    assert [path for path in outside.paths() if path != "/short"] == ["/long", "/long"]


def test_an_answer_for_life_yields_to_a_deny_rule_and_is_not_inherited(create, outside, meanwhile):
    sandbox = create(policy={"egress": EGRESS})
    replies = meanwhile(delete, sandbox, "/yes", "/no", "/yes", "/no")
    Approval(sandbox).approve(lasts="life")
    Approval(sandbox).deny(lasts="life")
    assert replies.result().statuses() == [200, 403, 200, 403]

    (child,) = fork(sandbox, count=1)
    with child:
        Background(child, f"curl -X DELETE {URL}/yes")
        held = Approval(child)
    until(lambda: held.state() == "withdrawn", "the approval to end with its sandbox")

    sandbox.set_policy(egress=EGRESS | {"deny": [{"host": API, "paths": ["/yes"]}]})
    assert delete(sandbox, "/yes").reasons() == {"denied"}
    assert outside.paths() == ["/yes", "/yes"]


def test_a_request_whose_client_left_is_withdrawn_and_cannot_be_approved(governed, outside):
    governed.set_policy(egress=EGRESS)
    client = Background(governed, ["curl", "-X", "DELETE", f"{URL}/left"])
    held = Approval(governed)
    client.signal("KILL").expect(204)
    until(lambda: held.state() == "withdrawn", "the approval to be withdrawn")
    governed.api.post(f"{held.path}/approve", None).problem(409, "approval_closed")
    assert outside.requests == []


def test_a_held_request_is_refused_if_the_policy_denies_it_meanwhile(governed, outside, meanwhile):
    governed.set_policy(egress=EGRESS)
    replies = meanwhile(delete, governed, "/overtaken")
    held = Approval(governed)
    governed.set_policy(egress={"allow": [API], "deny": EGRESS["ask"]})
    assert replies.result().reasons() == {"denied"}
    until(lambda: held.state() == "withdrawn", "the approval to be withdrawn")
    assert outside.requests == []


def test_with_default_ask_a_sandbox_starts_closed_and_earns_each_host(governed, outside, meanwhile):
    governed.set_policy(egress={"default": "ask"})
    urls = [f"{URL}/a", f"https://{ELSEWHERE}/b", f"{URL}/c"]
    replies = meanwhile(curl, governed, *urls, each="-H 'Connection: close'")
    first = Approval(governed)
    assert (first.subject, first.record["rule"]) == (
        {"type": "connection", "host": API, "port": 443},
        None,
    )
    outside.assert_untouched()
    first.approve(lasts="life")
    second = Approval(governed)
    assert second.subject["host"] == ELSEWHERE
    second.deny()
    assert replies.result().statuses() == [200, 0, 200]
    assert (outside.paths(), outside.resolver.names()) == (["/a", "/c"], {API})


def test_a_held_command_starts_only_once_it_is_approved(governed, meanwhile):
    governed.set_policy(commands={"ask": ["touch *"]})
    execute = f"{governed.path}/exec"
    answer = meanwhile(governed.api.post, execute, {"command": "echo early > early; touch denied"})
    held = Approval(governed)
    assert holds(held.subject, type="command", command="echo early > early; touch denied")
    assert held.record["rule"] == "touch *"
    held.deny(comment="Not that file")
    answer.result().problem(403, "command_not_approved", naming="Not that file")

    answer = meanwhile(governed.api.post, execute, {"argv": ["touch", "approved"]})
    held = Approval(governed)
    governed.get("approved").problem(404)
    held.approve()
    assert answer.result().json()["exit_code"] == 0
    assert [governed.get(name).status for name in ("early", "denied", "approved")] == [
        404,
        404,
        200,
    ]


def test_a_held_command_shows_its_reach_and_is_judged_again_by_a_new_policy(governed, meanwhile):
    governed.set_policy(commands={"ask": ["touch *"]})
    body = {"command": "touch overtaken", "open_stdin": True, "filesystem": {"writable": ["."]}}
    answer = meanwhile(governed.api.post, f"{governed.path}/processes", body)
    held = Approval(governed)
    assert holds(held.subject, interactive=True, filesystem=body["filesystem"])
    governed.set_policy(commands={"deny": ["touch *"]})
    answer.result().problem(403, "command_denied")
    until(lambda: held.state() == "withdrawn", "the approval to be withdrawn")
    governed.get("overtaken").problem(404)


def test_a_key_that_uses_a_sandbox_can_propose_a_policy_but_not_approve_it(api, governed, outside):
    before = governed.set_policy()["policy"]
    (agent, _), (reviewer, reviewer_id) = new_key(api), new_key(api, scopes=["read", "approve"])
    proposal = {"policy": {"egress": {"allow": [API]}}, "reason": "To fetch the data"}

    agent.post(f"{governed.path}/proposals", proposal).expect(201)
    Approval(governed).deny()
    agent.post(f"{governed.path}/proposals", proposal).expect(201)
    held = Approval(governed)
    assert held.record["reason"] == "To fetch the data"
    for verb in ("approve", "deny"):
        agent.post(f"{held.path}/{verb}", None).problem(403, "scope_missing", naming="approve")
    agent.request("PUT", f"{governed.path}/policy", proposal["policy"]).problem(
        403, "scope_missing"
    )
    assert governed.inspect()["policy"] == before

    assert reviewer.post(f"{held.path}/approve", None).json()["answer"]["by"] == reviewer_id
    assert curl(governed, f"{URL}/").statuses() == [200]
    assert outside.calls() == ["GET /"]


def announcements(outside):
    """The approval in each call of the webhook, whose signature is checked."""
    found = []
    for request in [x for x in outside.requests if x.path == "/hook"]:
        id, timestamp = request.headers["webhook-id"], request.headers["webhook-timestamp"]
        signature = hmac.digest(WEBHOOK_KEY, f"{id}.{timestamp}.".encode() + request.body, "sha256")
        assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"
        assert abs(int(timestamp) - time.time()) < 600
        body = json.loads(request.body)
        assert body["type"] == "approval.pending"
        found.append(body["approval"])
    return found


def test_no_answer_in_time_denies_and_a_webhook_that_announces_decides_nothing(own_daemon, outside):
    settings = WEBHOOK | {"webhook_secret": WEBHOOK_KEY.decode(), "timeout_seconds": 3}
    outside.answers["/hook"] = {"decision": "approve"}
    policy = {"egress": EGRESS, "commands": {"ask": ["touch *"]}}
    sandbox = own_daemon.start(approvals=settings).create(policy=policy)
    replies = delete(sandbox, "/late")
    assert (replies.statuses(), replies.reasons()) == ([403], {"not_approved"})
    answer = sandbox.api.post(f"{sandbox.path}/exec", {"command": "touch late"})
    answer.problem(403, "command_not_approved")

    records = approvals(sandbox)
    assert [record["state"] for record in records] == ["expired"] * 2
    assert [x["id"] for x in announcements(outside)] == [x["id"] for x in reversed(records)]
    assert outside.calls() == ["POST /hook"] * 2
    sandbox.get("late").problem(404)


def test_a_signed_webhook_can_decide(own_daemon, outside, meanwhile):
    key = f"whsec_{base64.b64encode(WEBHOOK_KEY).decode()}"
    settings = WEBHOOK | {"webhook_secret": key, "webhook_decides": True}
    sandbox = own_daemon.start(approvals=settings).create(policy={"egress": EGRESS})
    outside.answers["/hook"] = {"decision": "approve"}
    assert delete(sandbox, "/yes").statuses() == [200]
    outside.answers["/hook"] = {"decision": "deny", "comment": "Frozen until Monday"}
    assert "Frozen until Monday" in delete(sandbox, "/no")[0].body
    assert [record["answer"]["by"] for record in approvals(sandbox)] == ["webhook"] * 2

    # An answer that is no decision leaves it to a person.
    outside.answers["/hook"] = {"decision": "perhaps"}
    replies = meanwhile(delete, sandbox, "/unsure")
    until(lambda: len([x for x in outside.requests if x.path == "/hook" and x.body]) > 2, "a call")
    Approval(sandbox).deny()
    assert replies.result().statuses() == [403]
    assert [x["subject"]["path"] for x in announcements(outside)][:3] == ["/yes", "/no", "/unsure"]
    assert [path for path in outside.paths() if path != "/hook"] == ["/yes"]
