"""Requests at and past the limits of docs/limits.md."""

import contextlib
import json
import re
import resource
import socket
from pathlib import Path

import pytest

from harness import tier
from harness.api import gate

TABLE = (Path(__file__).parents[2] / "docs/limits.md").read_text()


def limit(constant):
    row = rf"\| ([\d,]+)( KiB)?[^|]*\|[^|]*\| `{constant}` \|"
    amount, unit = re.search(row, TABLE).groups()
    return int(amount.replace(",", "")) * (tier.KIB if unit else 1)


def test_a_head_past_a_limit_is_refused_by_name(api):
    most = limit("URL_BYTES")
    url = "/healthz?".ljust(most, "a")
    api.request("GET", url).expect(200)
    api.request("GET", url + "a").problem(414, "url_too_long", naming=str(most))

    def with_headers(headers):
        return api.request("GET", "/healthz", headers=headers)

    # The client adds Host, Accept-Encoding and Authorization.
    most = limit("HEADERS")
    headers = {f"X-{number}": "a" for number in range(most - 3)}
    with_headers(headers).expect(200)
    with_headers(headers | {"X": "a"}).problem(431, "headers_too_large", naming=str(most))

    most = limit("HEADER_BYTES")
    with_headers({"X": "a" * (most - 200)}).expect(200)
    with_headers({"X": "a" * most}).problem(431, "headers_too_large", naming=str(most))


def test_json_that_nests_too_deep_is_refused_by_name(api):
    def nested(depth):
        lists = "[" * (depth - 1) + "]" * (depth - 1)
        return api.post("/v1/sandboxes", f'{{"labels": {lists}}}'.encode())

    most = limit("JSON_DEPTH")
    nested(most).problem(422, naming="`labels`")
    for depth in (most + 1, 100_000):
        nested(depth).problem(422, naming=f"at most {most} deep")


@pytest.mark.heavy
def test_slow_connections_past_the_limit_displace_only_each_other(daemon, api, create):
    count, sandbox = limit("CONNECTIONS") + 100, create()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(sandbox.stream(f"{gate('/tmp/go')}; echo done"))
        upload = stack.enter_context(api.begin("POST", "/v1/policy-checks", 64))
        slow = []
        for number in range(count):
            peer = socket.create_connection(("127.0.0.1", api.port), tier.PATIENCE)
            slow.append(stack.enter_context(peer))
            peer.sendall(b"GET /healthz HTTP/1.1\r\nHost: slow")
            if number % 500 == 0:
                api.get(sandbox.path).expect(200)

        sandbox.upload("/tmp/go")
        assert (output.finish()["exit_code"], output.stdout) == (0, b"done\n")
        upload.sendall(json.dumps({"policy": {}}).ljust(64).encode())
        assert upload.recv(12) == b"HTTP/1.1 200"
        slow[-1].sendall(b"\r\n\r\n")
        assert slow[-1].recv(12) == b"HTTP/1.1 200"
        slow[0].setblocking(False)
        with contextlib.suppress(ConnectionResetError):
            assert slow[0].recv(1) == b""
    assert "connections; closing some" in daemon.log.read_text(errors="replace")
