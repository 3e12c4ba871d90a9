"""TLS, reloading the configuration, and draining."""

import http.client
import os
import shutil
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import urlsplit

import pytest

from harness import tier
from harness.api import Api, gate
from harness.background import Background
from harness.cli import Cli, line
from harness.content import Authority
from harness.lifecycle import Witness, send, state
from harness.policy import new_key
from harness.runs import start as start_run
from harness.wait import until

API_PORT, PREVIEW_PORT = 7620, 7621
APP = "https://app.example.com"
SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("up", flush=True)
while True:
    with server.accept()[0] as peer, peer.makefile("rb") as received:
        list(iter(received.readline, b"\\r\\n"))
        peer.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nhello")
"""


def connect(port, name, authority):
    """An HTTP connection to loopback, on which the certificate is checked against `name`."""
    context = ssl.create_default_context(cafile=authority.ca)
    plain = socket.create_connection(("127.0.0.1", port), tier.PATIENCE)
    connection = http.client.HTTPConnection(name, port)
    connection.sock = context.wrap_socket(plain, server_hostname=name)
    return connection


def fetch(connection, path):
    connection.request("GET", path)
    return connection.getresponse().read()


def client_of(api, scratch):
    return Cli(scratch, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key)


def test_tls_carries_the_api_websockets_and_previews_and_is_renewed(own_daemon, scratch):
    first, second = (Authority(scratch / name, name, "localhost") for name in ("first", "second"))
    previews = Authority(scratch / "previews", "previews", "*.preview.example.com")
    private = scratch / "private"
    private.mkdir(0o700)
    certificate, key = (shutil.copy(file, private) for file in (first.certificate, first.key))
    local = own_daemon.start(
        listen=f"127.0.0.1:{API_PORT}",
        preview_url=f"https://*.preview.example.com:{PREVIEW_PORT}",
        tls={
            "certificate_file": certificate,
            "key_file": key,
            "preview_certificate_file": str(previews.certificate),
            "preview_key_file": str(previews.key),
        },
    )
    assert local.port == API_PORT - 1
    silent = socket.create_connection(("127.0.0.1", API_PORT), tier.PATIENCE)
    Api(f"http://127.0.0.1:{API_PORT}", local.key).get("/healthz").problem(400, "tls_required")

    variables = {"BLASTWALL_URL": f"https://localhost:{API_PORT}", "BLASTWALL_API_KEY": local.key}
    Cli(scratch, **variables)("ls").refusal("certificate", "BLASTWALL_CA_FILE")
    cli = Cli(scratch, BLASTWALL_CA_FILE=first.ca, **variables)
    sandbox = local.sandbox(line(cli("create")))
    Background(sandbox, ["python3", "-Sc", SERVER]).wait_for(b"up")
    with cli.spawn("forward", sandbox.id, "0:8000") as forward:
        tunnel = Api(f"http://{forward.stdout.readline().decode().strip()}", None)
        assert tunnel.get("/").body == b"hello"
    preview = urlsplit(line(cli("preview", sandbox.id, 8000)))
    assert fetch(connect(preview.port, preview.hostname, previews), "/") == b"hello"

    # A renewal that has written only one of the files yet changes nothing.
    older = connect(API_PORT, "localhost", first)
    shutil.copy(second.certificate, certificate)
    cli("reload").refusal(key, "is not the key of")
    shutil.copy(second.key, key)
    assert cli("reload", "--json").json()["certificates"]
    assert fetch(connect(API_PORT, "localhost", second), "/healthz") == b"ok\n"
    assert fetch(older, "/healthz") == b"ok\n"
    with silent:
        assert silent.recv(1) == b"", "a handshake that never begins is given up"


def test_a_reload_takes_up_all_that_it_can_or_nothing(own_daemon, scratch):
    api = own_daemon.start()
    own_daemon.config.chmod(0o600)
    cli = client_of(api, scratch)

    def allows_the_app():
        answer = api.request("GET", "/healthz", headers={"Origin": APP})
        return answer.headers["Access-Control-Allow-Origin"] == APP

    try:
        for mistake, named in [
            ({"lisen": "127.0.0.1:1"}, "lisen"),
            ({"capacity": {"sandboxes": 0}}, "capacity.sandboxes"),
            ({"egress": {"deny": ["@no-such-set"]}}, "no-such-set"),
            ({"tls": {"certificate_file": "/no/file", "key_file": "/no/key"}}, "/no/file"),
        ]:
            own_daemon.configure(cors_origins=[APP], **mistake)
            api.post("/v1/reload", None).problem(409, "invalid_configuration", naming=named)
            assert not allows_the_app()

        own_daemon.configure(cors_origins=[APP], defaults={"ttl_seconds": 777}, spare_slots=0)
        new_key(api)[0].post("/v1/reload", None).problem(403)
        result = cli("reload", "--json")
        assert result.json()["applied"] == ["cors_origins", "defaults.ttl_seconds"]
        assert result.json()["needs_restart"] == ["spare_slots"]
        assert "need a restart: spare_slots" in result.stderr
        assert allows_the_app()
        created = api.create().created
        start, end = (datetime.fromisoformat(created[x]) for x in ("created_at", "expires_at"))
        assert 777 <= (end - start).total_seconds() + 1 < 900

        # Sent to every process of the daemon, it still only reloads.
        own_daemon.configure()
        for process in [*own_daemon.process.children(), own_daemon.process]:
            os.kill(process.pid, signal.SIGHUP)
        until(lambda: not allows_the_app(), "the reload")
        assert cli("reload", "--json").json()["needs_restart"] == []
    finally:
        own_daemon.config.chmod(0o644)


@pytest.mark.heavy
def test_a_drain_refuses_new_work_waits_pauses_and_is_undone(own_daemon, scratch):
    api = own_daemon.start(capacity={"sandboxes": 2})
    cli = client_of(api, scratch)
    leaving, staying = api.create(), api.create()
    witness, job = Witness(staying), Background(leaving, gate("/tmp/go"))
    new_key(api)[0].post("/v1/drain", {}).problem(403)
    meanwhile = ThreadPoolExecutor(1)
    queued = meanwhile.submit(api.post, "/v1/sandboxes", {"wait_seconds": tier.PATIENCE})
    meanwhile.shutdown(wait=False)
    until(lambda: api.metric("blastwall_queued") == 1, "the create to queue")

    late = cli("drain", "--timeout", "1s", "--json").json(code=124)
    assert (late["draining"], late["idle"]) == (True, False)
    assert late["running_sandboxes"] == {"default": 2}
    api.get("/readyz").problem(503, "draining")
    api.post("/v1/sandboxes", {}).problem(503, "draining")
    send(staying, "fork").problem(503, "draining")
    leaving.upload("/tmp/go")
    assert job.wait()["exit_code"] == 0

    with cli.spawn("drain") as waiting:
        assert b"sandboxes of default (2)" in waiting.stderr.readline()
        leaving.destroy()
        queued.result().problem(503, "draining")
        assert b"sandboxes of default (1)" in waiting.stderr.readline()
        done = cli("drain", "--pause", "--json").json()
        assert (done["idle"], done["paused_sandboxes"], state(staying)) == (True, 1, "paused")
        assert waiting.wait(tier.PATIENCE) == 0
    api.post(f"{staying.path}/exec", {"command": "true"}).problem(503, "draining")

    assert not cli("drain", "--undo", "--json").json()["draining"]
    api.get("/readyz").expect(200)
    witness.assert_whole()


@pytest.mark.heavy
def test_a_drain_lets_a_run_finish_holds_a_queued_one_and_refuses_runs_and_builds(own_daemon):
    api = own_daemon.start(capacity={"sandboxes": 1}, runs={"concurrency": 1})
    # It keeps the first run from getting a sandbox before the drain has begun.
    api.create()
    first = start_run(api, "true")
    until(lambda: first.inspect()["state"] == "running", "the run to start")
    second = start_run(api, "true")

    assert api.post("/v1/drain", {}).json()["runs_busy"]
    api.post("/v1/runs", {"description": {"step": [{"run": "true"}]}}).problem(503, "draining")
    api.post("/v1/templates", {"name": "late", "template": "base"}).problem(503, "draining")
    assert api.post("/v1/drain", {"pause": True}).json()["not_paused"] == {}
    first.passes()
    until(lambda: api.get("/v1/drain").json()["idle"], "the drain to finish")
    assert second.inspect()["state"] == "queued"

    api.request("DELETE", "/v1/drain").expect(200)
    second.passes()
    for run in (first, second):
        api.request("DELETE", run.path).expect(204)
