"""What each key may do."""

import contextlib
import http.client
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import websocket
from harness.api import Api
from harness.background import Background
from harness.policy import API, Approval, new_key
from harness.tenants import Tenant
from harness.wait import until

SERVER = (Path(__file__).parent / "guest/server.py").read_text()
ABSENT = "0" * 32
SANDBOX = f"/v1/sandboxes/{ABSENT}"
# None of these requests changes anything, even with the scope.
NEEDS = {
    "read": [("GET", "/v1/sandboxes", None), ("GET", f"{SANDBOX}/receipt", None)],
    "use": [
        ("POST", f"{SANDBOX}/exec", {"command": "true"}),
        ("GET", f"{SANDBOX}/files?path=a", None),
        ("GET", f"{SANDBOX}/ports/80/", None),
        ("POST", f"{SANDBOX}/proposals", {"policy": {}}),
    ],
    "sandboxes": [
        ("POST", "/v1/sandboxes", {"template": "absent"}),
        ("POST", f"{SANDBOX}/fork", {"count": 1}),
        ("DELETE", SANDBOX, None),
    ],
    "policy": [("PUT", f"{SANDBOX}/policy", {}), ("DELETE", "/v1/policies/absent", None)],
    "secrets": [("PATCH", "/v1/secrets/absent", {}), ("DELETE", "/v1/secrets/absent", None)],
    "approve": [("POST", f"/v1/approvals/{ABSENT}/{verb}", {}) for verb in ("approve", "deny")],
    "keys": [("DELETE", f"/v1/keys/{ABSENT}", None)],
}


@pytest.mark.parametrize("scope", NEEDS)
def test_a_route_needs_its_scope_and_no_other(api, scope):
    only, _ = new_key(api, scopes=[scope])
    all_but, _ = new_key(api, scopes=sorted(NEEDS.keys() - {scope}))
    for request in NEEDS[scope]:
        assert only.request(*request).status in (200, 404), request
        all_but.request(*request).problem(403, "scope_missing", naming=scope)
    all_but.get("/metrics").problem(403, "scope_missing")


def test_a_key_is_shown_once_and_stops_working_when_it_is_revoked(api):
    once = {"Idempotency-Key": "a key"}
    made, replayed = (api.request("POST", "/v1/keys", {}, headers=once).json(201) for _ in range(2))
    assert made["scopes"] == ["read", "use", "sandboxes", "runs"]
    assert replayed == {name: value for name, value in made.items() if name != "key"}
    assert replayed in api.items("/v1/keys")
    client = api.with_key(made["key"])
    client.get("/v1/sandboxes").expect(200)
    api.request("DELETE", f"/v1/keys/{made['id']}").expect(204)
    client.get("/v1/sandboxes").problem(401)


def test_a_key_makes_and_revokes_no_key_wider_than_itself(api):
    client, _ = new_key(api, scopes=["read", "keys"], secrets=["granted"])
    new_key(client, scopes=["read"], secrets=["granted"])
    for wider in ({"scopes": ["approve"]}, {"scopes": ["operator"]}, {"secrets": ["other"]}):
        client.post("/v1/keys", {"scopes": ["read"]} | wider).problem(403)
    wide, wide_id = new_key(api, scopes=["read", "approve"])
    assert client.request("DELETE", f"/v1/keys/{wide_id}").status in (403, 404)
    wide.get("/v1/sandboxes").expect(200)


def test_a_key_attaches_only_the_secrets_that_it_was_granted(api, governed, secret):
    policy = {"egress": {"allow": [API]}, "secrets": {"TOKEN": secret.store().name}}
    scopes = ["read", "use", "sandboxes", "policy"]
    plain, _ = new_key(api, scopes=scopes)
    granted, _ = new_key(api, scopes=scopes, secrets=[secret.name])
    stored = "/v1/policies/with-a-secret"
    api.request("PUT", stored, policy).expect(200)
    before = api.ids()
    for body in ({"policy": policy}, {"policy_name": "with-a-secret"}):
        plain.post("/v1/sandboxes", body).problem(403, naming="TOKEN")
    plain.request("PUT", f"{governed.path}/policy", policy).problem(403, naming="TOKEN")
    assert api.ids() == before
    api.request("DELETE", stored).expect(204)

    granted.request("PUT", f"{governed.path}/policy", policy).expect(200)
    assert governed.run("echo $TOKEN").startswith("bwsecret_")
    plain.post(f"{governed.path}/fork", {"count": 1}).problem(403, naming="TOKEN")


def test_a_key_passes_its_limits_on_and_takes_its_keys_with_it(api, box, governed):
    scopes = ["read", "use", "keys"]
    maker, maker_id = new_key(api, scopes=scopes, sandbox_id=box.id, expires_in_seconds=3600)
    (made,) = maker.items("/v1/keys")
    child = maker.post("/v1/keys", {}).json(201)
    assert (child["scopes"], child["sandbox_id"]) == (["read", "use"], box.id)
    assert (child["expires_at"], child["made_by"]) == (made["expires_at"], maker_id)
    maker.post("/v1/keys", {"expires_in_seconds": 3601}).problem(403, "key_too_wide")
    maker.post("/v1/keys", {"sandbox_id": governed.id}).problem(404, "sandbox_not_found")
    for limit in ({"sandbox_id": box.id}, {"policy": {}}):
        api.post("/v1/keys", {"scopes": ["operator"]} | limit).problem(422, naming="operator")

    middle, middle_id = new_key(maker, scopes=scopes)
    spared, _ = new_key(middle)
    rotation = f"/v1/keys/{middle_id}?keep_children"
    middle.request("DELETE", rotation).problem(403, "key_too_wide")
    maker.request("DELETE", rotation).expect(204)
    assert spared.ids() == {box.id}
    maker.request("DELETE", f"/v1/keys/{maker_id}").expect(204)
    for client in (maker, middle, spared, api.with_key(child["key"])):
        client.get(box.path).problem(401)


def test_an_expiring_key_takes_its_stream_with_it(api, box):
    # The lifetime doubles until a request gets in before the end.
    for seconds in (2**power for power in range(8)):
        client, _ = new_key(api, expires_in_seconds=seconds)
        with client.open("GET", f"{box.path}/files/watch?path=/tmp") as response:
            if response.status == 200:
                assert_cut(response)
                break
    assert response.status == 200
    client.get(box.path).problem(401)


def assert_cut(response):
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()


@pytest.mark.parametrize("how", ["revoked", pytest.param("suspended", marks=pytest.mark.heavy)])
def test_every_kind_of_stream_ends_with_its_key(api, meanwhile, how):
    with Tenant(api) as tenant, contextlib.ExitStack() as stack:
        owned = tenant.api.create(policy={"commands": {"ask": ["uname *"]}})
        owned.upload("/tmp/server.py", SERVER.encode())
        server = Background(owned, ["python3", "-S", "/tmp/server.py"])
        server.wait_for(b"listening")
        owned.run(["truncate", "-s", "4G", "/tmp/large"])
        client, key_id = tenant.key()
        sandbox = client.sandbox(owned.id)

        url = urlsplit(client.post(f"{sandbox.path}/previews", {"port": 8000}).json(201)["url"])
        browser, host = Api(f"http://127.0.0.1:{url.port}", None), {"Host": url.netloc}
        used, unused = (client.post("/v1/tickets", {}).json(201)["ticket"] for _ in range(2))
        keyless = api.with_key(None)
        streams = [
            client.open("GET", f"{server.path}/output"),
            client.open("GET", f"{sandbox.path}/files?path=/tmp/large"),
            client.open("GET", f"{sandbox.path}/ports/8000/endless"),
            keyless.open("GET", f"{sandbox.path}/files/watch?path=/srv&ticket={used}"),
            browser.open("GET", "/endless", headers=host),
        ]
        streams = [stack.enter_context(stream) for stream in streams]
        assert [stream.status for stream in streams] == [200] * 5
        attached, tunnel, *relayed = (
            stack.enter_context(socket)
            for socket in [
                websocket.connect(client, f"{server.path}/attach"),
                websocket.connect(client, f"{sandbox.path}/tunnels/8001"),
                websocket.connect(client, f"{sandbox.path}/ports/8000/live"),
                websocket.connect(browser, "/live", **host),
            ]
        )
        upload = stack.enter_context(client.begin("PUT", f"{sandbox.path}/files?path=half", 100))
        upload.sendall(b"half")
        waiting = meanwhile(client.post, f"{sandbox.path}/exec", {"argv": ["sleep", "infinity"]})
        until(lambda: len(client.items(f"{sandbox.path}/processes")) == 3, "the command to start")
        held = meanwhile(client.post, f"{sandbox.path}/exec", {"argv": ["uname", "-a"]})
        approval = Approval(owned)

        if how == "revoked":
            api.request("DELETE", f"/v1/keys/{key_id}").expect(204)
        else:
            tenant.tell("suspend")
        status = 401 if how == "revoked" else 403
        for stream in streams:
            assert_cut(stream)
        for socket in (attached, tunnel):
            assert (socket.finish(), how in socket.close_reason) == (websocket.ERROR, True)
        for socket in relayed:
            with pytest.raises(
                (AssertionError, ConnectionResetError), match=r"without a close|reset"
            ):
                socket.finish()
        assert upload.recv(12) == b"HTTP/1.1 %d" % status
        for request in (waiting, held):
            request.result().problem(status, naming=how)
        keyless.get(sandbox.path, ticket=unused).problem(status)
        browser.request("GET", "/", headers=host).problem(404, "preview_not_found")

        tenant.tell("resume")
        until(lambda: approval.state() == "withdrawn", "the question to be withdrawn")
        owned.get("half").problem(404)
        assert server.inspect()["exit"] is None
