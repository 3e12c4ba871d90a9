"""Metrics, logs, traces and lifecycle webhooks."""

import base64
import hmac
import json
import re
import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.lifecycle import pause, resume
from harness.wait import until

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
KEY = b"0123456789abcdef"


class Receiver(ThreadingHTTPServer):
    """Keeps each POST's headers and body, with the status that it got."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200
        self.posts = []

    def deliveries(self, path, status=200):
        entries = []
        for _, headers, body, _ in [x for x in self.posts if (x[0], x[3]) == (path, status)]:
            signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
            signature = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
            assert headers["webhook-signature"] == f"v1,{signature}"
            told = json.loads(body)
            assert (told["type"], headers["webhook-id"]) == (
                told["data"]["type"],
                told["data"]["id"],
            )
            entries.append(told["data"])
        return entries


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.posts.append((self.path, self.headers, body, status))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_metrics_cover_the_alerts_and_the_dashboard_and_hold_nothing_of_a_clients(api, create):
    word = f"x{secrets.token_hex(8)}"
    refused = api.metric("blastwall_denials_total", code="unauthorized")
    sandbox = create(labels={word: word})
    sandbox.run("true")
    api.with_key(word).get("/v1/sandboxes").problem(401)
    api.request(word.upper(), f"/{word}").problem(404)
    api.post("/v1/sandboxes", {"template": word}).problem(404)

    text = api.get("/metrics").expect(200).body.decode()
    assert word not in text.lower()
    assert sandbox.id not in text
    assert api.metric("blastwall_denials_total", code="unauthorized") == refused + 1
    assert api.metric("blastwall_operation_seconds_count", operation="exec") > 0
    assert api.metric("blastwall_http_request_seconds_count", route="/v1/sandboxes") > 0
    for name in ("blastwall_host_disk_bytes", "blastwall_host_memory_bytes"):
        assert 0 < api.metric(name, kind="available") <= api.metric(name, kind="total")

    declared = dict(re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE))
    exported = {name + "_bucket" * (kind == "histogram") for name, kind in declared.items()}
    for file in ("alerts.yml", "dashboard.json"):
        named = set(re.findall(r"blastwall_\w+", (MONITORING / file).read_text()))
        assert named
        assert named <= exported, file


@pytest.mark.heavy
def test_webhooks_come_signed_and_in_order_across_failures_and_a_kill(own_daemon, receiver):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = {
            "silent": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "all": f"{receiver.url}/all",
            "endings": f"{receiver.url}/endings",
            "other": f"{receiver.url}/other",
        }
        hooks = [{"name": name, "url": url, "secret": KEY.decode()} for name, url in urls.items()]
        hooks[2]["types"], hooks[3]["tenants"] = ["sandbox.ended"], ["nobody"]
        api = own_daemon.start(webhooks=hooks, on_shutdown="keep")
        sandbox = api.create()
        until(lambda: receiver.deliveries("/all"), "the first delivery")

        receiver.status = 503
        pause(sandbox)
        resume(sandbox)
        until(
            lambda: api.metric("blastwall_webhook_deliveries_total", outcome="failed") > 1, "tries"
        )
        state = {x["name"]: x for x in api.items("/v1/webhooks")}
        assert "503" in state["all"]["last_error"]
        assert state["silent"]["pending_since"]
        assert not state["endings"]["pending_since"]
        assert {x["type"] for x in receiver.deliveries("/all", 503)} == {"sandbox.paused"}

        logged = api.items("/v1/events", sandbox_id=sandbox.id, type="sandbox")
        assert logged[0]["type"] == "sandbox.resumed"
        own_daemon.kill()
        receiver.status = 200
        own_daemon.start(webhooks=hooks)
        sandbox.destroy()
        until(lambda: len(receiver.deliveries("/all")) > 3, "the backlog")
        logged = api.items("/v1/events", sandbox_id=sandbox.id, type="sandbox", order="oldest")
        assert receiver.deliveries("/all") == logged
        assert until(lambda: receiver.deliveries("/endings"), "the ending") == logged[-1:]
        assert receiver.deliveries("/other") == []


@pytest.mark.heavy
def test_a_request_can_be_found_in_json_logs_and_in_its_clients_trace(own_daemon, receiver):
    offset = own_daemon.log.stat().st_size
    traces = {"endpoint": receiver.url, "headers": {"x-team": "sandboxes"}}
    api = own_daemon.start(log={"format": "json"}, traces=traces)
    sandbox, trace, parent = api.create(), secrets.token_hex(16), secrets.token_hex(8)
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    paused = api.request("POST", f"{sandbox.path}/pause", {}, headers=headers).expect(200)
    unsampled = secrets.token_hex(16)
    api.request("GET", "/healthz", headers={"traceparent": f"00-{unsampled}-{parent}-00"})

    lines = [json.loads(line) for line in own_daemon.log.read_bytes()[offset:].splitlines()]
    (line,) = (x for x in lines if x["message"] == "paused")
    assert (line["level"], line["sandbox"], line["trace_id"]) == ("info", sandbox.id, trace)
    assert line["request_id"] == paused.headers["X-Request-Id"]
    assert "debug" not in {x["level"] for x in lines}

    own_daemon.configure(log={"level": "debug"}, traces=traces)
    api.post("/v1/reload", {}).expect(200)
    request_id = api.get("/healthz").headers["X-Request-Id"]
    assert re.search(rf'DEBUG answered .*request_id="{request_id}"', own_daemon.log.read_text())

    sandbox.destroy()
    assert own_daemon.stop() == 0
    for path, headers, _, _ in receiver.posts:
        assert (path, headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        assert headers["x-team"] == "sandboxes"
    sent = b"".join(body for _, _, body, _ in receiver.posts)
    # A span's trace id is its field 1, and its parent's id its field 4.
    assert b"\x0a\x10" + bytes.fromhex(trace) in sent
    assert b"\x22\x08" + bytes.fromhex(parent) in sent
    assert b"POST /v1/sandboxes/{id}/pause" in sent
    assert b"service.name" in sent
    assert bytes.fromhex(unsampled) not in sent
    assert api.key.encode() not in sent
