"""A secret's value reaches the servers that it is bound to, and nothing else."""

import json
import re

import pytest

from harness import search
from harness.lifecycle import fork, pause, resume
from harness.outside import HTTP2_PORT, UNTRUSTED_PORT
from harness.policy import (
    API,
    ELSEWHERE,
    URL,
    Secret,
    basic,
    bearer,
    curl,
    holds,
    new_key,
    new_value,
)

OPEN = {"allow": [API, ELSEWHERE]}
USE = f"{bearer()} {URL}/"


def grant(sandbox, secret, egress=OPEN):
    """Gives the placeholder."""
    sandbox.set_policy(egress=egress, secrets={"TOKEN": secret.name})
    return sandbox.run("printf %s $TOKEN")


@pytest.mark.parametrize("flag", ["--http1.1", "--http2"])
def test_the_value_replaces_the_placeholder_in_any_header(governed, outside, secret, flag):
    placeholder = grant(governed, secret.store())
    assert re.fullmatch("bwsecret_[0-9a-f]{32}", placeholder)
    replies = curl(
        governed,
        f"{bearer()} {URL}/",
        f"-u agent:$TOKEN {URL}/",
        f"-u $TOKEN: {URL}/",
        f'-b "a=1; session=$TOKEN; b=2" -H "X-Api-Key: $TOKEN" {URL}/',
        each=flag,
    )
    assert replies.statuses() == [200] * 4
    assert outside.header("Authorization") == [
        f"Bearer {secret.value}",
        f"Basic {basic(f'agent:{secret.value}')}",
        f"Basic {basic(f'{secret.value}:')}",
        None,
    ]
    assert outside.header("Cookie")[3] == f"a=1; session={secret.value}; b=2"
    assert outside.header("X-Api-Key")[3] == secret.value


def test_a_server_that_speaks_only_http2_gets_the_value_and_keeps_its_trailers(
    governed, outside, secret
):
    host = f"{API}:{HTTP2_PORT}"
    grant(governed, secret.store([host]), {"allow": [{"host": host, "paths": ["/Get"]}]})
    each = f"--http2 -D - {bearer()} -H 'TE: trailers' -d message"
    allowed, denied = curl(governed, f"https://{host}/Get", f"https://{host}/Drop", each=each)
    assert (allowed.status, denied.status) == (200, 403)
    assert "message" in allowed.body
    assert "grpc-status: 0" in allowed.body
    (request,) = outside.requests
    assert (request.host, request.path, request.body) == (host, "/Get", b"message")
    assert request.headers["Authorization"] == f"Bearer {secret.value}"
    assert request.headers["TE"] == "trailers"


def test_a_body_and_a_query_pass_byte_for_byte(governed, outside, secret):
    placeholder = grant(governed, secret.store())
    curl(governed, f"{bearer()} -d token=$TOKEN {URL}/gists?token=$TOKEN")
    (request,) = outside.requests
    assert request.headers["Authorization"] == f"Bearer {secret.value}"
    assert request.path == f"/gists?token={placeholder}"
    assert request.body.decode() == f"token={placeholder}"


def test_a_secret_goes_only_to_its_hosts_methods_and_paths_over_tls(governed, outside, secret):
    secret.store(methods=["GET"], paths=["/v1/**"])
    grant(governed, secret, {"allow": [API, {"host": ELSEWHERE, "methods": ["GET"]}]})
    replies = curl(
        governed,
        f"https://{ELSEWHERE}/v1/a",
        f"http://{ELSEWHERE}/v1/a",
        f"http://{API}/v1/a",
        f"-X DELETE {URL}/v1/a",
        f"{URL}/v2/a",
        f"--path-as-is {URL}/v1/../v2/a",
        f"-H 'Host: {ELSEWHERE}' {URL}/v1/a",
        f"{URL}/v1/a",
        each=bearer(),
    )
    assert replies.statuses() == [403] * 7 + [200]
    assert replies.reasons() == {"misplaced_secret", "name_mismatch"}
    assert outside.calls() == ["GET /v1/a"]


def test_a_host_that_is_passed_through_gets_only_the_placeholder(governed, outside, secret):
    placeholder = grant(governed, secret.store())
    curl(governed, f"--location-trusted {bearer()} {URL}/redirect?https://{ELSEWHERE}/")
    assert [(request.host, request.headers["Authorization"]) for request in outside.requests] == [
        (API, f"Bearer {secret.value}"),
        (ELSEWHERE, f"Bearer {placeholder}"),
    ]


def test_a_secret_is_not_sent_to_a_server_that_fails_verification(governed, outside, secret):
    host = f"{API}:{UNTRUSTED_PORT}"
    grant(governed, secret.store([host]), {"allow": [host]})
    assert curl(governed, f"--insecure {bearer()} https://{host}/").statuses() == [502]
    assert outside.requests == []


def test_a_secret_does_not_allow_its_hosts(governed, outside, secret):
    grant(governed, secret.store(), {})
    assert curl(governed, USE).reasons() == {"not_allowed"}
    outside.assert_untouched()


def test_a_value_that_is_echoed_is_redacted_and_trace_is_refused(governed, outside, secret):
    grant(governed, secret.store())
    *echoes, trace = curl(
        governed,
        f"{bearer()} {URL}/echo",
        f"{bearer()} {URL}/echo?bytewise",
        f"{bearer()} --compressed {URL}/echo?gzip",
        f"{bearer()} --http1.1 {URL}/echo",
        f"-u agent:$TOKEN {URL}/echo",
        f"{bearer()} -X TRACE {URL}/echo",
        each="--include",
    )
    assert outside.header("Authorization")[:4] == [f"Bearer {secret.value}"] * 4
    for reply in echoes:
        assert reply.status == 200
        assert re.search(r"(?is)x-echo: B\w+ .*you sent B\w+ .*\.$", reply.body), reply
        assert secret.value not in reply.body
        assert basic(f"agent:{secret.value}") not in reply.body
    assert trace.status == 403
    assert "TRACE /echo" not in outside.calls()


def test_a_stream_is_not_held_back_for_redaction(governed, outside, secret):
    grant(governed, secret.store())
    with governed.stream(f"curl -fsSN {bearer()} {URL}/events") as output:
        output.wait_for(b"data: first\n\n")
        outside.proceed.set()
        assert output.finish()["exit_code"] == 0


def test_only_secrets_refuses_a_credential_that_the_guest_brought(governed, outside, secret):
    grant(governed, secret.store(), {"allow": [{"host": API, "only_secrets": True}]})
    replies = curl(
        governed,
        f"{bearer()} -d data {URL}/ours",
        f"-H 'Authorization: Bearer theirs' -d data {URL}/",
        f"-u them:password -d data {URL}/",
        f"{bearer()} -b session=theirs -d data {URL}/",
    )
    assert replies.statuses() == [200, 403, 403, 403]
    assert outside.calls() == ["POST /ours"]


def test_rotation_and_revocation_hold_on_a_connection_that_is_open(
    governed, outside, secret, meanwhile
):
    grant(governed, secret.store())
    rotated = new_value()

    def between_two_requests(change):
        outside.reset()
        replies = meanwhile(curl, governed, f"{bearer()} {URL}/events", USE)
        outside.wait_for_request()
        change()
        outside.proceed.set()
        return replies.result().reasons(), outside.header("Authorization")

    assert between_two_requests(lambda: secret.update(value=rotated).expect(200)) == (
        set(),
        [f"Bearer {secret.value}", f"Bearer {rotated}"],
    )
    assert secret.api.get(secret.path).json()["revision"] == secret.created["revision"] + 1
    violations = governed.events("violation")
    reasons, sent = between_two_requests(lambda: secret.delete().expect(204))
    assert (reasons, sent) == ({"revoked_secret"}, [f"Bearer {rotated}"])
    assert governed.events("violation") == violations


def test_a_placeholder_works_in_forks_and_after_a_pause_and_in_no_stranger(
    create, governed, outside, secret
):
    parent = create(policy={"egress": OPEN, "secrets": {"TOKEN": secret.store().name}})
    # As a running program would, they use the placeholder that the parent had.
    use = f"-H 'Authorization: Bearer {parent.run('printf %s $TOKEN')}' {URL}/"
    (child,) = fork(parent, count=1)
    with child:
        assert curl(child, use, USE).statuses() == [200, 200]
    pause(parent)
    rotated = new_value()
    secret.update(value=rotated).expect(200)
    resume(parent)
    assert curl(parent, use).statuses() == [200]

    governed.set_policy(egress={"allow": [{"host": API, "methods": ["GET"]}]})
    assert curl(governed, use).reasons() == {"misplaced_secret"}
    parent.set_policy(egress={"allow": [{"host": API, "methods": ["GET"]}]})
    assert curl(parent, use).statuses() == [403]
    assert outside.header("Authorization") == [f"Bearer {secret.value}"] * 2 + [f"Bearer {rotated}"]


def test_widening_a_secret_takes_its_value(secret):
    secret.store([API, ELSEWHERE], methods=["GET", "POST"], paths=["/v1/**"])
    narrow = {"hosts": [API], "methods": ["GET"], "paths": ["/v1/files/**"]}
    assert holds(secret.update(**narrow).json(), **narrow)
    for wider in (
        {"hosts": [API, ELSEWHERE]},
        {"hosts": ["*.corp.example.com"]},
        {"hosts": [f"{API}:8443"]},
        {"methods": ["GET", "POST"]},
        {"methods": None},
        {"paths": ["/v1/**"]},
        {"paths": None},
    ):
        secret.update(**wider).problem(422, "invalid_request", naming="value")
    assert holds(secret.api.get(secret.path).json(), **narrow)
    assert secret.update(value=new_value(), methods=None).json()["methods"] is None


def test_a_bad_secret_is_refused_without_repeating_its_value(api, secret):
    good = {"name": secret.name, "value": secret.value, "hosts": [API]}
    for bad in (
        {"hosts": []},
        {"hosts": ["*"]},
        {"hosts": ["*.com"]},
        {"name": "../up"},
        {"value": ""},
        {"value": f"{secret.value}\r\nX-Injected: 1"},
    ):
        answer = api.post("/v1/secrets", good | bad)
        answer.problem(422)
        assert secret.value.encode() not in answer.body
    api.get(secret.path).problem(404, "secret_not_found")
    policy = {"secrets": {"TOKEN": secret.name}}
    for path, more in (("/v1/sandboxes", {}), ("/v1/policies", {"name": "never-stored"})):
        problem = api.post(path, {"policy": policy} | more).problem(422, "invalid_policy")
        assert problem["field"] == "secrets.TOKEN"
    secret.store()
    api.post("/v1/secrets", good).problem(409, "secret_exists")


@pytest.mark.heavy
def test_a_used_value_is_in_no_memory_disk_record_log_or_answer(own_daemon, outside):
    settings = {"on_shutdown": "keep", "spare_slots": 0, "env": {"BLASTWALL_LOG": "trace"}}
    api = own_daemon.start(**settings)
    secret = Secret(api)
    body = {"name": secret.name, "value": secret.value, "hosts": [API]}
    answers = [api.request("POST", "/v1/secrets", body, headers={"Idempotency-Key": "a"}).json(201)]
    sandbox = api.create(policy={"egress": OPEN, "secrets": {"TOKEN": secret.name}})
    placeholder = sandbox.run("printf %s $TOKEN")
    # The guest keeps all that it can get, on its disk and in its memory.
    sandbox.run(
        f"set -e; {{ env; curl -fsSi {bearer()} {URL}/echo {URL}/echo?bytewise; "
        f"curl -fsSi -u agent:$TOKEN {URL}/echo; }} | tee kept /dev/shm/kept; sync"
    )

    # The next daemon opens the stored value, and knows the placeholder.
    own_daemon.kill()
    own_daemon.start(**settings)
    assert curl(sandbox, USE).statuses() == [200]
    encoded = basic(f"agent:{secret.value}")
    as_bearer = f"Bearer {secret.value}"
    assert outside.header("Authorization") == [as_bearer, as_bearer, f"Basic {encoded}", as_bearer]

    pause(sandbox)
    answers += [api.items("/v1/secrets"), sandbox.inspect(), sandbox.events(), sandbox.receipt()]
    answers.append(api.get("/metrics").body.decode())
    assert secret.name in json.dumps(sandbox.events("secret_used"))
    assert secret.value not in json.dumps(answers)

    key = new_key(api)[0].key
    forms = [key, secret.value, encoded, basic(secret.value), secret.value.encode().hex()]
    found = search.files_holding(own_daemon.home, [placeholder, sandbox.id, *forms])
    assert {form: found[form] for form in forms if found[form]} == {}
    assert {"memory", "disk"} <= {path.name.partition("-")[0] for path in found[placeholder]}
    assert own_daemon.log in found[sandbox.id]
    assert any(path.name.startswith("blastwall.db") for path in found[sandbox.id])
    secret.delete().expect(204)
