"""Rules for methods, paths and bodies, judged by what the servers received."""

import hashlib
import shlex

import pytest

from harness import tier
from harness.api import gate
from harness.outside import BANNER_PORT, HOST_TRUSTED_PORT, UNTRUSTED_PORT, WEB
from harness.policy import API, ELSEWHERE, URL, curl, graphql
from harness.probe import probe
from harness.wait import until

DOWNLOADS = {
    "allow": [{"host": API, "methods": ["GET"], "paths": ["/v1/**"]}, ELSEWHERE],
    "deny": [{"host": API, "paths": ["/v1/admin/**"]}],
}
ANY_PATH = {"allow": [{"host": API, "methods": ["GET", "PUT"]}]}
TLS_VERSIONS = ["--http1.1", "--http2"]


def raw(line, *headers, body=""):
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {API}", *headers, "", body]).encode()


@pytest.mark.parametrize(
    ("url", "flag", "version"),
    [(f"http://{API}", "", "1.1"), (URL, "--http1.1", "1.1"), (URL, "--http2", "2")],
    ids=["plain", "http1", "http2"],
)
def test_each_request_is_judged_and_a_403_names_the_rule(governed, outside, url, flag, version):
    governed.set_policy(egress=DOWNLOADS)
    replies = curl(
        governed,
        f"'{url}/v1/files/a?b=c'",
        f"-d data {url}/v1/files/a",
        f"{url}/v2/files",
        f"{url}/v1/admin/users",
        f"{url}/v1/last",
        each=flag,
    )
    assert replies.statuses() == [200, 403, 403, 403, 200]
    assert {reply.version for reply in replies} == {version}
    assert replies[0].body == WEB
    assert f"{API} /v1/admin/**" in replies[3].body
    assert outside.calls() == ["GET /v1/files/a?b=c", "GET /v1/last"]
    assert {request.tls for request in outside.requests} == {url == URL}
    assert {(x["request"], x["reason"], x["rule"]) for x in replies.blocked} == {
        ("POST /v1/files/a", "not_allowed", None),
        ("GET /v2/files", "not_allowed", None),
        ("GET /v1/admin/users", "denied", f"{API} /v1/admin/**"),
    }


def test_tls_is_terminated_only_where_needed_and_passes_strict_verification(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    found = probe(governed, seen=f"certificate('{API}')", other=f"certificate('{ELSEWHERE}')")
    issuer, age_seconds = found["seen"]
    assert issuer.startswith("Blastwall CA")
    # A guest's clock may be behind.
    assert age_seconds > 1800
    assert found["other"][0] == "Company CA"
    assert [request.host for request in outside.requests] == [ELSEWHERE]


def test_a_server_with_a_bad_certificate_gets_no_request(governed, outside):
    # A certificate for `*.corp.example.com` does not cover this name.
    misnamed = f"deep.{API}"
    hosts = [f"{API}:{UNTRUSTED_PORT}", misnamed, f"{API}:{HOST_TRUSTED_PORT}"]
    governed.set_policy(egress={"allow": [{"host": host, "methods": ["GET"]} for host in hosts]})
    replies = curl(governed, *(f"https://{host}/" for host in hosts), each="--insecure")
    assert replies.statuses() == [502, 502, 200]
    assert all("certificate" in reply.body for reply in replies[:2]), replies
    assert [request.port for request in outside.requests] == [HOST_TRUSTED_PORT]


def test_host_inside_terminated_tls_must_be_the_name_that_was_looked_up(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    fronted = f"-H 'Host: {ELSEWHERE}' {URL}/v1/a"
    replies = curl(governed, *(f"{flag} {fronted}" for flag in TLS_VERSIONS))
    assert replies.statuses() == [403, 403]
    assert replies.reasons() == {"name_mismatch"}
    assert outside.requests == []


def test_pipelined_requests_are_judged_one_by_one(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    data = raw("GET /v1/a") + raw("GET /v1/b") + raw("DELETE /v1/c", "Connection: close")
    assert probe(governed, answers=f"statuses('{API}', {data})") == {"answers": [200, 200, 403]}
    assert outside.calls() == ["GET /v1/a", "GET /v1/b"]


def test_streams_of_one_http2_connection_are_judged_one_by_one(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    form = r"%{url} %{http_code} %{num_connects}\n"
    urls = f"{URL}/{{v1,v2,v1/admin}}/[1-3]"
    lines = governed.run(["curl", "-sZ", "--http2", "-o", "/dev/null", "-w", form, urls])
    rows = [line.split() for line in lines.splitlines()]
    allowed = [f"/v1/{number}" for number in (1, 2, 3)]
    assert sorted(status for _, status, _ in rows) == ["200"] * 3 + ["403"] * 6
    assert sum(int(connects) for *_, connects in rows) == 1
    assert sorted(outside.paths()) == allowed


def test_an_ambiguous_request_is_refused_with_what_it_smuggles(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    hidden = raw("DELETE /v1/smuggled").decode()
    length, chunked = f"Content-Length: {len(hidden) + 5}", "Transfer-Encoding: chunked"
    attempts = {
        "length_and_chunks": [length, chunked],
        "chunks_and_length": [chunked, length],
        "two_lengths": ["Content-Length: 5", length],
        "unknown_coding": ["Transfer-Encoding: chunked, identity"],
        "space_before_colon": ["Transfer-Encoding : chunked"],
        "two_hosts": [f"Host: {ELSEWHERE}"],
    }
    requests = {
        name: raw("GET /v1/a", *headers, "Connection: close", body=f"0\r\n\r\n{hidden}")
        for name, headers in attempts.items()
    }
    found = probe(governed, **{name: f"statuses('{API}', {x})" for name, x in requests.items()})
    assert {name: x for name, x in found.items() if x not in ([400], [403])} == {}
    assert outside.requests == []


def test_no_spelling_of_a_path_gets_past_a_rule(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    tricks = [
        *("/v1/../secret", "/v1/%2e%2e/secret", "/v1/.%2E/secret", "/v1/..%2fsecret"),
        *("/v1/..\\secret", "/v1/..%5csecret", "/v1/..;/secret", "/v1/%00/../../secret"),
        *("/v1//admin/a", "/v1/./admin/a", "/v1/%61dmin/a", "/v1/a/../admin/a", "/v1/admin%2fa"),
    ]
    targets = [f"--request-target {shlex.quote(path)} {URL}" for path in [*tricks, "/v1/a/../%62"]]
    *refused, normalised = curl(governed, *targets, each="--http1.1")
    statuses = dict(zip(tricks, (reply.status for reply in refused), strict=True))
    assert {path: status for path, status in statuses.items() if status not in (400, 403)} == {}
    assert normalised.status == 200
    assert outside.paths() == ["/v1/b"]


def test_a_header_or_a_query_cannot_stand_in_for_the_method_or_the_path(governed, outside):
    governed.set_policy(egress=DOWNLOADS)
    replies = curl(
        governed,
        f"-H 'X-HTTP-Method-Override: DELETE' {URL}/v1/a",
        f"{URL}/v1/a?_method=DELETE",
        f"-H 'X-Original-URL: /v1/admin/users' {URL}/v1/a",
    )
    assert (replies.statuses(), replies.reasons()) == ([403] * 3, {"malformed"})
    assert outside.connections == []


def test_nothing_but_http_reaches_a_host_whose_requests_are_judged(governed, outside):
    ssh = {"host": f"{API}:{BANNER_PORT}", "methods": ["GET"]}
    governed.set_policy(egress={"allow": [{"host": API, "paths": ["/**"]}, ssh]})
    tunnel = raw(f"CONNECT {API}:443", "Connection: close")
    h2c = raw("GET /h2c", "Connection: Upgrade, close", "Upgrade: h2c")
    found = probe(
        governed,
        tunnel=f"statuses('{API}', {tunnel})",
        h2c=f"statuses('{API}', {h2c})",
        inside_tls=rf"statuses('{API}', b'SSH-2.0-client\r\n')",
        bare=rf"refusable(exchange)(connect('{API}', {BANNER_PORT}), b'SSH-2.0-client\r\n')",
    )
    assert (found["tunnel"], found["h2c"], found["bare"]) == ([403], [403], "refused")
    assert found["inside_tls"] in ([], [400])
    assert outside.connections == []


def test_a_websocket_is_judged_by_its_handshake_and_then_carried(governed, outside):
    governed.set_policy(egress={"allow": [{"host": API, "paths": ["/socket"]}]})
    found = probe(
        governed,
        allowed=f"websocket('{API}', '/socket', b'hello')",
        denied=f"websocket('{API}', '/other', b'hello')",
    )
    assert found == {"allowed": b"hello", "denied": 403}
    assert outside.paths() == ["/socket"]


@pytest.mark.parametrize("flag", TLS_VERSIONS)
def test_an_upload_reaches_the_server_before_it_has_ended(governed, outside, flag):
    governed.set_policy(egress=ANY_PATH)
    size = tier.scaled(4096, lab=512) * tier.KIB
    source = f"printf start; {gate('rest')}; head -c {size} /dev/urandom"
    upload = f"curl -fsS {flag} -H Expect: -o /dev/null -T - {URL}/upload"
    line = f"rm -f rest; echo ready; ({source}) | tee sent | {upload} && sha256sum < sent"
    with governed.stream(line) as output:
        output.wait_for(b"ready\n")
        until(lambda: outside.requests and outside.requests[0].body == b"start", "the first bytes")
        governed.upload("rest")
        assert output.finish()["exit_code"] == 0, output.stderr
    (request,) = outside.requests
    assert len(request.body) == len("start") + size
    assert hashlib.sha256(request.body).hexdigest().encode() in output.stdout


@pytest.mark.parametrize("flag", TLS_VERSIONS)
def test_a_server_sent_event_arrives_before_the_next_is_sent(governed, outside, flag):
    governed.set_policy(egress=ANY_PATH)
    with governed.stream(f"curl -fsSN {flag} {URL}/events") as output:
        output.wait_for(b"data: first\n\n")
        outside.proceed.set()
        assert output.finish()["exit_code"] == 0, output.stderr
    assert output.stdout == b"data: first\n\ndata: second\n\n"


def test_the_proxy_follows_no_redirect_and_judges_each_hop(governed, outside):
    denied = {"host": API, "paths": ["/admin"]}
    governed.set_policy(egress=ANY_PATH | {"deny": [denied]})
    replies = curl(
        governed,
        f"{URL}/redirect?/unfollowed",
        f"-L {URL}/redirect?/allowed",
        f"-L {URL}/redirect?/admin",
        f"-L {URL}/redirect?https://{ELSEWHERE}/",
    )
    assert replies.statuses() == [307, 200, 403, 307]
    assert [path for path in outside.paths() if not path.startswith("/redirect")] == ["/allowed"]
    assert outside.resolver.names() == {API}


def test_graphql_is_judged_by_operation_and_field_however_it_is_dressed(governed, outside):
    queries = {"operations": ["query"]}
    comments = {"operations": ["mutation"], "fields": ["comment*"]}
    rules = [{"host": API, "paths": ["/graphql"], "graphql": x} for x in (queries, comments)]
    governed.set_policy(egress={"allow": rules})
    allowed = ["{ volumes { id } }", 'mutation { commentAdd(text: "volumeDelete") { id } }']
    delete = "mutation { volumeDelete(id: 1) }"
    refused = [
        graphql(delete),
        graphql("mutation commentAdd { commentAdd: volumeDelete(id: 1) }"),
        graphql("mutation { commentAdd { id } volumeDelete(id: 1) }"),
        graphql("mutation { ...F } fragment F on Mutation { volumeDelete(id: 1) }"),
        graphql({"query": "query A { a } mutation B { volumeDelete }", "operationName": "B"}),
        graphql([{"query": "{ a }"}, {"query": delete}]),
        graphql({"extensions": {"persistedQuery": {"version": 1, "sha256Hash": "00"}}}),
        graphql("mutation { volumeDelete("),
        f"-G --data-urlencode 'query={delete}' {URL}/graphql",
        f"-H 'Content-Type: application/graphql' -d '{delete}' {URL}/graphql",
    ]
    replies = curl(governed, *map(graphql, allowed), *refused)
    assert replies.statuses() == [200] * len(allowed) + [403] * len(refused)
    assert replies.reasons() == {"not_allowed", "malformed"}
    sent = [shlex.split(graphql(document))[1].encode() for document in allowed]
    assert [request.body for request in outside.requests] == sent


def test_a_tighter_policy_cuts_what_it_forbids_and_spares_the_rest(governed, outside):
    spared, ssh = "spared.corp.example.com", f"{ELSEWHERE}:{BANNER_PORT}"
    governed.set_policy(egress={"allow": [*ANY_PATH["allow"], ELSEWHERE, spared, ssh]})
    talk = f"exec 3<>/dev/tcp/{ssh.replace(':', '/')}; cat <&3"
    with (
        governed.stream(f"curl -fsSN {URL}/events") as terminated,
        governed.stream(f"curl -fsSN https://{ELSEWHERE}/events") as passed_through,
        governed.stream(f"curl -fsSN https://{spared}/events") as kept,
        governed.stream(["bash", "-c", talk]) as plain,
    ):
        for output in (terminated, passed_through, kept):
            output.wait_for(b"first\n\n")
        plain.wait_for(b"SSH")
        # From now on its requests are judged, which the connection that is open would escape.
        judged = {"host": ELSEWHERE, "methods": ["GET"], "paths": ["/other"]}
        governed.set_policy(egress={"allow": [judged, spared]})
        outside.proceed.set()
        for output in (terminated, passed_through, plain):
            assert output.finish()["exit_code"] != 0
            assert b"second" not in output.stdout
        assert kept.finish()["exit_code"] == 0
        assert kept.stdout.endswith(b"second\n\n")
