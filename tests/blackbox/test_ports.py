"""Reaching a guest's servers: by HTTP, by preview and by tunnel; and the API from a browser."""

import http.client
import json
import random
import uuid
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import tier, websocket
from harness.api import Api
from harness.background import Background
from harness.tier import KIB, MIB
from harness.wait import eventually, threads, until

SERVER = (Path(__file__).parent / "guest/server.py").read_text()
WEB, ECHO, LISTENER, CLOSED = 8000, 8001, 8002, 8003
APP = "https://app.example.com"


@pytest.fixture(scope="module")
def guest(api):
    with api.create(ttl_seconds=None) as sandbox:
        Background(sandbox, ["python3", "-Sc", SERVER]).wait_for(b"listening")
        yield sandbox


@pytest.fixture
def web(guest):
    return f"{guest.path}/ports/{WEB}"


class Preview:
    """Visits as a browser does, which takes every name under `localhost` for loopback."""

    def __init__(self, sandbox, port=WEB, *, headers=None, **fields):
        route, body = f"{sandbox.path}/previews", {"port": port} | fields
        self.created = sandbox.api.request("POST", route, body, headers=headers).json(201)
        self.url = urlsplit(self.created["url"])
        self.host = {"Host": self.url.netloc}
        self.listener = Api(f"http://127.0.0.1:{self.url.port}", None)

    def get(self, path="/", *, query=None, **headers):
        return self.listener.request("GET", path, query=query, headers=self.host | headers)


def tunnel(sandbox, port):
    return websocket.connect(sandbox.api, f"{sandbox.path}/tunnels/{port}")


def new_ticket(api):
    return api.post("/v1/tickets", {}).json(201)["ticket"]


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE", "OPTIONS", "PROPFIND"])
def test_a_request_reaches_the_guest_as_it_was_sent(api, web, method):
    target = "/a%2Fb//c%20%FF/../d?x=1&x=%26+"
    seen = api.request(method, web + target, b"sent", headers={"X-Mine": "1"}).json()
    assert (seen["method"], seen["target"], seen["body"]) == (method, target, "sent")
    assert seen["headers"]["x-mine"] == "1"
    assert seen["headers"]["host"] == f"localhost:{WEB}"
    assert seen["headers"]["x-forwarded-prefix"] == web


def test_the_guests_own_statuses_and_its_root_come_through(api, web):
    assert [api.get(web + end).json()["target"] for end in ("", "/", "?a")] == ["/", "/", "/?a"]
    assert api.get(f"{web}/answer", status=418).json(418)["body"] == ""
    head = api.request("HEAD", web).expect(200)
    assert int(head.headers["Content-Length"]) > len(head.body) == 0


def test_bodies_are_exact_and_answers_are_streamed(api, web):
    data = random.Random(0).randbytes(tier.scaled(4 * MIB, lab=300 * KIB))
    assert api.post(f"{web}/echo", data).body == data
    assert api.post(f"{web}/echo", iter([b"in ", b"chunks"])).body == b"in chunks"
    with api.open("GET", f"{web}/endless") as response:
        assert response.readline() == b"first\n"


def test_requests_side_by_side_each_get_their_own_answer(api, web):
    bodies = [str(index).encode() for index in range(tier.scaled(16, lab=4))]
    with threads(len(bodies)) as pool:
        assert list(pool.map(lambda body: api.post(f"{web}/echo", body).body, bodies)) == bodies


def test_the_guest_sees_no_key_ticket_or_cookie(api, web):
    private = {"Cookie": api.key, "Referer": api.key, "Proxy-Authorization": api.key}
    assert api.key.encode() not in api.request("GET", web, headers=private).expect(200).body
    own = api.request("GET", web, headers={"X-Guest-Authorization": "Basic b3du"}).json()
    assert own["headers"]["authorization"] == "Basic b3du"

    for client in (api.with_key(None), api):
        ticket = new_ticket(api)
        assert (
            client.get(f"{web}/page", a=1, ticket=ticket, b=2).json()["target"] == "/page?a=1&b=2"
        )
        api.with_key(None).get(web, ticket=ticket).problem(401)
    assert api.get(web, ticket="its-own").json()["target"] == "/?ticket=its-own"


def test_an_answer_can_neither_run_in_the_apis_origin_nor_set_anything_for_it(api, web):
    removed = [
        "Set-Cookie",
        "Clear-Site-Data",
        "Refresh",
        "Service-Worker-Allowed",
        "Strict-Transport-Security",
        "Access-Control-Allow-Origin",
        "X-Accel-Redirect",
    ]
    asked = dict.fromkeys(removed, "*") | {"Content-Security-Policy": "sandbox allow-scripts"}
    headers = api.get(f"{web}/answer", **asked, ETag="kept").expect(200).headers
    assert [name for name in removed if name in headers] == []
    assert headers.get_all("Content-Security-Policy") == ["sandbox"]
    assert (headers["X-Content-Type-Options"], headers["ETag"]) == ("nosniff", "kept")


def test_a_redirect_stays_inside_the_port(api, web):
    for location, inside in [
        ("/v1/sandboxes", "/v1/sandboxes"),
        ("next?a=1", "/answer/next?a=1"),
        ("../../../%2e%2e/exec", "/exec"),
        (f"http://localhost:{WEB}/own", "/own"),
        (f"{api.url}/v1/sandboxes", None),
        ("//example.com/", None),
    ]:
        headers = api.get(f"{web}/answer/", status=307, Location=location).expect(307).headers
        expected = (web + inside, None) if inside else (None, location)
        assert (headers["Location"], headers["X-Guest-Location"]) == expected


def test_a_websocket_reaches_the_guest_by_key_ticket_or_preview(api, guest, web):
    ticket, preview = new_ticket(api), Preview(guest)
    for connect in [
        lambda: websocket.connect(api, f"{web}/live"),
        lambda: websocket.connect(api.with_key(None), f"{web}/live?ticket={ticket}"),
        lambda: websocket.connect(preview.listener, "/live", **preview.host),
    ]:
        with connect() as socket:
            seen = socket.wait_for_event("request")
            assert seen["target"] == "/live"
            assert api.key not in str(seen)
            socket.send(b"\x00\xff")
            socket.wait_for(b"\x00\xff")


def test_bad_port_requests_name_the_cause(api, guest, web):
    api.get(f"{guest.path}/ports/{CLOSED}/").problem(502, "port_not_open", naming=str(CLOSED))
    tunnel(guest, CLOSED).refusal().problem(502, "port_not_open", naming=str(CLOSED))
    api.get(f"{web}/not-http").problem(502, "port_failed")
    api.get(f"{guest.path}/tunnels/{ECHO}").problem(400, "websocket_required")
    for port in (0, 65536, -1, "http"):
        api.get(f"{guest.path}/ports/{port}/").problem(422, naming="port")
        tunnel(guest, port).refusal().problem(422, naming="port")
        api.post(f"{guest.path}/previews", {"port": port}).problem(422, naming="port")
    for seconds in (0, -1, 2**63):
        body = {"port": WEB, "expires_in_seconds": seconds}
        api.post(f"{guest.path}/previews", body).problem(422, naming="expires_in_seconds")
    api.with_key(None).get(web).problem(401)
    websocket.connect(api.with_key(None), f"{guest.path}/tunnels/{ECHO}").refusal().problem(401)


def test_each_preview_is_an_origin_of_its_own_that_serves_only_its_port(api, guest):
    first, second, closed = Preview(guest), Preview(guest), Preview(guest, CLOSED)
    assert first.url.hostname.endswith(".localhost")
    assert first.url.hostname != second.url.hostname
    assert first.url.port != api.port
    seen = first.get("/v1/sandboxes?a=1", Authorization=f"Bearer {api.key}", Cookie="own=1").json()
    assert seen["target"] == "/v1/sandboxes?a=1"
    assert (seen["headers"]["host"], seen["headers"]["cookie"]) == (first.url.netloc, "own=1")
    assert api.key not in str(seen)
    assert second.get(Authorization="Basic b3du").json()["headers"]["authorization"] == "Basic b3du"
    closed.get().problem(502, "port_not_open")
    for host in ("localhost", "127.0.0.1", f"{'0' * 40}.localhost"):
        first.get("/healthz", Host=host).problem(404, "preview_not_found")
    api.with_key(None).request("GET", "/", headers=first.host).problem(404, "route_not_found")


def test_a_previews_page_runs_and_keeps_its_cookies_to_itself(guest):
    asked = {"Set-Cookie": ["own=1; Path=/", "shared=1; DOMAIN=localhost"], "X-Accel-Redirect": "/"}
    headers = Preview(guest).get("/answer", query=asked).expect(200).headers
    assert headers.get_all("Set-Cookie") == ["own=1; Path=/"]
    assert headers["Referrer-Policy"] == "same-origin"
    assert (headers["Content-Security-Policy"], headers["X-Accel-Redirect"]) == (None, None)


def test_an_expiring_preview_cuts_what_is_open_and_then_is_gone(guest):
    # The lifetime doubles until a request gets in before the end.
    for seconds in (2**power for power in range(1, 8)):
        preview = Preview(guest, expires_in_seconds=seconds)
        with preview.listener.open("GET", "/endless", headers=preview.host) as response:
            if response.status == 200:
                with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                    response.read()
                break
    assert response.status == 200
    assert datetime.now(UTC) >= datetime.fromisoformat(preview.created["expires_at"])
    preview.get().problem(404, "preview_not_found")


def test_a_repeated_preview_request_gets_the_same_url(api, guest):
    key = {"Idempotency-Key": uuid.uuid4().hex}
    first, second = Preview(guest, headers=key), Preview(guest, headers=key)
    assert first.created == second.created
    second.get().expect(200)
    other = api.request("POST", f"{guest.path}/previews", {"port": ECHO}, headers=key)
    other.problem(422, "idempotency_key_reused")


def test_a_tunnel_carries_exact_bytes_and_the_answer_after_the_clients_end(guest):
    data = random.Random(1).randbytes(tier.scaled(MIB, lab=100 * KIB))
    with tunnel(guest, ECHO) as socket, threads(1) as pool:
        socket.wait_for(b"<")
        sent = pool.submit(lambda: [socket.send(message) for message in (data, {"type": "eof"})])
        assert socket.finish() == websocket.NORMAL
        sent.result()
    assert socket.data == b"<" + data + b">"
    assert socket.events == [{"type": "eof"}]


def test_a_tunnel_still_takes_bytes_after_the_guests_end(guest):
    def was_heard():
        assert guest.download("/tmp/heard") == b"the last word"

    with tunnel(guest, LISTENER) as socket:
        socket.wait_for_event("eof")
        assert socket.data == b"over to you"
        socket.send(b"the last word")
        socket.send({"type": "eof"})
        assert socket.finish() == websocket.NORMAL
    eventually(was_heard)


def test_a_tunnel_refuses_text(guest):
    with tunnel(guest, ECHO) as socket:
        socket.send("hello")
        assert socket.finish() == websocket.ERROR
        assert "eof" in socket.close_reason


def test_an_upload_a_tunnel_and_a_watch_carry_on_across_a_snapshot(api, guest):
    data = random.Random(2).randbytes(tier.scaled(2 * MIB, lab=256 * KIB))
    api.post(f"{guest.path}/files/mkdir", {"path": "watched"}).expect(200)
    with (
        tunnel(guest, ECHO) as socket,
        api.open("GET", f"{guest.path}/files/watch?path=watched") as watch,
        api.begin("PUT", f"{guest.path}/files?path=watched/file", len(data)) as upload,
    ):
        upload.sendall(data[: len(data) // 2])
        until(lambda: guest.run("find watched -type f -size +0"), "the upload to be under way")
        socket.send(b"before ")
        socket.wait_for(b"before ")
        snapshot = api.post(f"{guest.path}/snapshots", {}).json(201)
        api.request("DELETE", f"/v1/snapshots/{snapshot['id']}").expect(204)

        upload.sendall(data[len(data) // 2 :])
        assert upload.recv(4096).startswith(b"HTTP/1.1 204")
        assert {"type": "created", "path": "file"} in map(json.loads, watch)
        socket.send(b"after")
        socket.wait_for(b"<before after")
    assert guest.download("watched/file") == data


def test_the_end_of_a_sandbox_cuts_its_tunnels_and_ends_its_previews(api, create):
    sandbox = create()
    program = "import socket as s; l = s.create_server(('', 80)); print('listening'); input()"
    Background(sandbox, ["python3", "-Suc", program], open_stdin=True).wait_for(b"listening")
    preview = Preview(sandbox, 80)
    with tunnel(sandbox, 80) as socket:
        sandbox.destroy()
        assert (socket.finish(), socket.events) == (websocket.ERROR, [])
    preview.get().problem(404, "preview_not_found")
    api.get(f"{sandbox.path}/ports/80/").problem(409, "sandbox_ended")
    api.post(f"{sandbox.path}/previews", {"port": 80}).problem(409, "sandbox_ended")


def test_a_client_that_leaves_frees_its_connection_although_the_server_never_closes(guest):
    program = "import socket as s; l = s.create_server(('', 8004)); print('listening'); input()"
    server = Background(guest, ["python3", "-Suc", program], open_stdin=True)
    server.wait_for(b"listening")

    def held_by_the_agent():
        return "pid=1," in guest.run("sudo ss -Htnp state all dport = :8004")

    with tunnel(guest, 8004):
        assert held_by_the_agent()
    until(lambda: not held_by_the_agent(), "the agent to close its socket")
    server.write(b"\n")


def test_a_ticket_stands_in_for_the_key_on_one_get(api, guest):
    browser, ticket = api.with_key(None), new_ticket(api)
    browser.request("DELETE", guest.path, query={"ticket": ticket}).problem(401, naming="GET")
    browser.get(f"{guest.path}/files", path="/etc/hostname", ticket=ticket).expect(200)
    for refused in (ticket, "", api.key):
        browser.get(guest.path, ticket=refused).problem(401, "unauthorized")
    api.with_key(new_ticket(api)).get(guest.path).problem(401)
    browser.post("/v1/tickets", {}).problem(401)
    with websocket.connect(
        browser, f"{guest.path}/tunnels/{ECHO}?ticket={new_ticket(api)}"
    ) as socket:
        socket.wait_for(b"<")


def test_no_page_may_use_the_api_by_default(api):
    answer = api.request("GET", "/v1/sandboxes", headers={"Origin": APP}).expect(200)
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_the_operator_names_the_pages_that_may_use_the_api_and_where_previews_are(own_daemon):
    api = own_daemon.start(
        cors_origins=["HTTPS://App.example.com/"],
        preview_listen="127.0.0.1:7431",
        preview_url="https://*.preview.example.com",
    )
    browser = api.with_key(None)

    def preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "DELETE",
            "Access-Control-Request-Headers": "authorization",
        }
        return browser.request("OPTIONS", "/v1/sandboxes", headers=headers)

    allowed = preflight(APP).expect(204).headers
    names = [f"Access-Control-Allow-{name}" for name in ("Origin", "Methods", "Headers")]
    assert [allowed[name] for name in names] == [APP, "DELETE", "authorization"]
    for client, status in [(api, 200), (browser, 401)]:
        answer = client.request("GET", "/v1/sandboxes", headers={"Origin": APP}).expect(status)
        assert (answer.headers[names[0]], answer.headers["Vary"]) == (APP, "origin")
    for origin in ("http://app.example.com", f"{APP}.example.org", "null"):
        assert names[0] not in preflight(origin).headers

    url = api.post(f"{api.create().path}/previews", {"port": CLOSED}).json(201)["url"]
    host = urlsplit(url).netloc
    assert url == f"https://{host.partition('.')[0]}.preview.example.com/"
    answer = Api("http://127.0.0.1:7431", None).request("GET", "/", headers={"Host": host})
    answer.problem(502, "port_not_open")
