"""Tenants, keys, policy and the audit log hold for E2B's API as for our own."""

import json
from pathlib import Path

import pytest

from harness import search
from harness.api import Api
from harness.e2b import point_at
from harness.policy import API, ELSEWHERE
from harness.tenants import Tenant
from harness.wait import eventually

pytestmark = pytest.mark.heavy
SERVER = (Path(__file__).parent / "guest/server.py").read_text()
EVERYWHERE = "0.0.0.0/0"


@pytest.fixture
def sdk():
    import e2b

    return e2b


@pytest.fixture
def tenant(api, monkeypatch):
    with Tenant(api) as tenant:
        point_at(tenant.api, monkeypatch)
        yield tenant


def control(api, method, path, body=None):
    return api.with_key(None).request(method, path, body, headers={"X-API-KEY": api.key})


def reached(sandbox):
    line = "".join(
        f"curl -sfo /dev/null https://{host} && echo {host};" for host in (API, ELSEWHERE)
    )
    return sandbox.commands.run(line + "true").stdout.split()


def test_the_network_is_the_operators_default_and_changes_only_within_the_ceiling(
    sdk, tenant, monkeypatch, outside
):
    sandbox = sdk.Sandbox.create(allow_internet_access=True)
    assert reached(sandbox) == []
    outside.assert_untouched()
    tenant.update(default_policy={"egress": {"allow": [API]}})
    sandbox.update_network({})
    assert reached(sandbox) == [API]
    sandbox.update_network({"allow_out": [ELSEWHERE], "deny_out": [EVERYWHERE]})
    assert reached(sandbox) == [ELSEWHERE]

    bound, _ = tenant.key(policy={"egress": {"allow": [ELSEWHERE]}})
    point_at(bound, monkeypatch)
    assert reached(sdk.Sandbox.create(network={"allow_out": [API]})) == [ELSEWHERE]


def test_a_header_is_added_outside_the_guest_and_only_over_tls(sdk, tenant, daemon, outside):
    value = "tok-7f3a9c1e5b2d"
    rule = {"transform": {"headers": {"Authorization": f"Bearer {value}", "X-Kind": "you sent"}}}
    sandbox = sdk.Sandbox.create(network={"allow_out": [API, ELSEWHERE], "rules": {API: [rule]}})
    urls = f"https://{API}/echo http://{API}/ https://{ELSEWHERE}/"
    said = sandbox.commands.run(f"curl -s -H 'X-Kind: own' {urls}").stdout
    assert outside.header("Authorization") == [f"Bearer {value}", None, None]
    assert outside.header("X-Kind") == ["you sent", "own", "own"]
    assert said.startswith("you sent Bearer ")
    assert value not in said + repr(sandbox.get_info())
    assert search.files_holding(daemon.state.path / "data/db", [value]) == {value: set()}


def test_a_token_is_for_one_sandbox_and_ends_with_its_key(sdk, api, tenant, monkeypatch):
    own, key_id = tenant.key()
    first, second = (control(own, "POST", "/v2/sandboxes", {}).json(201) for _ in "12")
    id, token = first["sandboxID"], first["envdAccessToken"]

    def health(id, token):
        headers = {"E2b-Sandbox-Id": id, "X-Access-Token": token}
        return api.with_key(None).request("GET", "/health", headers=headers).status

    assert health(id, token) == 204
    forged = token.replace(key_id, f"admin@{tenant.name}")
    for wrong in ["", own.key, second["envdAccessToken"], first["trafficAccessToken"], forged]:
        assert health(id, wrong) == 401
    with Tenant(api) as stranger:
        for method, route in [("GET", ""), ("DELETE", ""), ("POST", "/connect"), ("POST", "/fork")]:
            assert control(stranger.api, method, f"/sandboxes/{id}{route}").json(404)["code"] == 404
        assert control(stranger.api, "GET", "/v2/sandboxes").json() == []
    reader, _ = tenant.key(scopes=["read"])
    assert "Token" not in json.dumps(control(reader, "GET", f"/sandboxes/{id}").json())
    control(reader, "POST", f"/sandboxes/{id}/connect").expect(403)

    point_at(own, monkeypatch)
    sandbox = sdk.Sandbox.connect(id)
    sandbox.files.write("a", "b")
    signed = sandbox.download_url("a").removeprefix(api.url)
    api.with_key(None).request("GET", signed).expect(200)
    tenant.api.request("DELETE", f"/v1/keys/{key_id}").expect(204)
    assert health(id, token) == 401
    api.with_key(None).request("GET", signed).expect(401)


def test_quotas_rules_and_the_audit_log_hold(sdk, tenant):
    ceiling = {"commands": {"deny": ["rm *"]}, "filesystem": {"hidden": ["/etc/passwd-"]}}
    tenant.update(quota={"sandboxes": 1}, policy=ceiling)
    sandbox = sdk.Sandbox.create()
    assert "`sandboxes`" in control(tenant.api, "POST", "/v2/sandboxes", {}).json(429)["message"]
    with pytest.raises(sdk.SandboxException, match="policy denies"):
        sandbox.commands.run("rm -r /tmp")
    with pytest.raises(sdk.SandboxException, match="hid"):
        sandbox.files.read("/etc/passwd-")
    sandbox.files.write("noted", "x")

    def check():
        entries = tenant.api.items("/v1/events")
        seen = {(entry["type"], entry["sandbox_id"]) for entry in entries}
        for kind in ["request.create_sandbox", "refused.start_process", "request.upload_file"]:
            assert (kind, sandbox.sandbox_id) in seen

    eventually(check)


def test_ports_are_public_unless_asked_and_no_guest_sees_a_token(sdk, tenant):
    def visit(sandbox, port=8000, **headers):
        host = sandbox.get_host(port)
        listener = Api(f"http://127.0.0.1:{host.rpartition(':')[2]}", None)
        return listener.request("GET", "/", headers={"Host": host} | headers)

    public = sdk.Sandbox.create()
    assert "port is not open" in visit(public).json(502)["message"]
    visit(public, 49999).expect(403)

    network = {"allow_public_traffic": False, "mask_request_host": "app:${PORT}"}
    private = sdk.Sandbox.create(network=network)
    private.files.write("server.py", SERVER)
    next(iter(private.commands.run("python3 -S server.py", background=True, timeout=0)))
    visit(private).expect(403)
    visit(private, **{"E2B-Traffic-Access-Token": public.traffic_access_token}).expect(403)
    sent = {"E2B-Traffic-Access-Token": private.traffic_access_token, "X-API-KEY": tenant.api.key}
    seen = visit(private, **sent).json()["headers"]
    assert seen["host"] == "app:8000"
    assert not set(sent.values()) & set(seen.values())


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v2/sandboxes", {"volumeMounts": [{"name": "a"}]}, 501, "`volumeMounts`"),
        ("POST", "/v2/sandboxes", {"iam": {"tokens": {"a": {"audience": "b"}}}}, 501, "`iam`"),
        ("POST", "/v2/sandboxes", {"network": {"httpsPorts": [1]}}, 501, "`httpsPorts`"),
        ("POST", "/v2/sandboxes", {"templateID": "base:v2"}, 501, "tags"),
        ("POST", "/v2/sandboxes", {"templateID": "absent"}, 404, "`absent`"),
        ("POST", "/v2/sandboxes", {"timeout": -1}, 400, "`timeout`"),
        ("POST", "/v2/sandboxes", b"{", 400, "not JSON"),
        ("GET", "/v2/sandboxes?state=odd", None, 400, "`state`"),
        ("POST", "/volumes", {}, 501, "volumes"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(api, method, path, body, status, words):
    answer = control(api, method, path, body).json(status)
    assert answer["code"] == status
    assert words in answer["message"]


def test_a_handle_outlives_a_restart_of_the_daemon(sdk, own_daemon, monkeypatch):
    api = own_daemon.start(on_shutdown="keep")
    point_at(api, monkeypatch)
    sandbox = sdk.Sandbox.create()
    sandbox.files.write("kept", "text")
    signed = sandbox.download_url("kept").removeprefix(api.url)
    own_daemon.kill()
    own_daemon.start(listen=f"127.0.0.1:{api.port}")
    assert sandbox.commands.run("cat kept").stdout == "text"
    assert api.with_key(None).request("GET", signed).body == b"text"
