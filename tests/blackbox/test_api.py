"""Keys, errors, the OpenAPI document and metrics."""

import json
import stat
from pathlib import Path

import pytest

from harness.tier import MIB
from harness.wait import eventually

NO_SUCH_ID = "0190a0a0a0a070008000000000000000"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def changes_nothing(api, box):
    before = api.sandboxes()
    yield
    assert api.sandboxes() == before


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/openapi.json"])
def test_health_and_the_api_description_need_no_key(api, path):
    api.with_key(None).get(path).expect(200)


def test_the_published_api_description_is_the_served_one(api):
    published = Path(__file__).parents[2] / "docs/openapi.json"
    served = api.get("/openapi.json").json()
    assert served == json.loads(published.read_text())
    assert {"get", "post"} <= served["paths"]["/v1/sandboxes"].keys()


@pytest.mark.usefixtures("changes_nothing")
def test_a_missing_or_wrong_key_opens_no_route(api, box):
    almost = api.key[:-1] + ("0" if api.key[-1] != "0" else "1")
    for key in (None, "wrong", almost, api.key[:-1], api.key + "0"):
        stranger = api.with_key(key)
        for method, path, body in [
            ("GET", "/metrics", None),
            ("GET", "/v1/sandboxes", None),
            ("POST", "/v1/sandboxes", {}),
            ("GET", box.path, None),
            ("PATCH", box.path, {"ttl_seconds": 1}),
            ("DELETE", box.path, None),
            ("POST", f"{box.path}/exec", {"command": "touch /tmp/intruder"}),
            ("GET", f"{box.path}/files?path=/etc/passwd", None),
            ("PUT", f"{box.path}/files?path=/tmp/intruder", b"x"),
        ]:
            stranger.request(method, path, body).problem(401, "unauthorized")
    box.get("/tmp/intruder").problem(404, "file_not_found")


def test_the_operator_key_is_readable_by_its_owner_only_and_is_never_logged(daemon):
    assert stat.S_IMODE((daemon.state.path / "admin.key").stat().st_mode) == 0o600
    assert daemon.api.key not in daemon.log.read_text(errors="replace")


@pytest.mark.usefixtures("changes_nothing")
@pytest.mark.parametrize("body", [b"{", b'{"vcpus": 1,}', b"\xff\xfe", b"{} trailing"])
def test_malformed_json_is_refused(api, body):
    api.request("POST", "/v1/sandboxes", body, headers=JSON).problem(400, "malformed_json")


@pytest.mark.usefixtures("changes_nothing")
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("memory", 256),
        ("vcpus", 0),
        ("vcpus", -1),
        ("vcpus", 4096),
        ("vcpus", "two"),
        ("memory_mib", 0),
        ("memory_mib", 2**31),
        ("memory_mib", 2**70),
        ("disk_mib", 0),
        ("disk_mib", 255),
        ("disk_mib", 2**32 - 1),
        ("ttl_seconds", 0),
        ("ttl_seconds", 2**64 - 1),
        ("on_expiry", "explode"),
        ("env", {"A=B": "c"}),
        ("env", {"A": "b\0c"}),
        ("labels", {"": "nameless"}),
        ("labels", ["a"]),
    ],
    ids=str,
)
def test_a_bad_create_names_the_field(api, field, value):
    api.post("/v1/sandboxes", {field: value}).problem(422, "invalid_request", naming=field)


@pytest.mark.usefixtures("changes_nothing")
def test_a_missing_template_is_named(api):
    answer = api.post("/v1/sandboxes", {"template": "py312"})
    assert answer.problem(404, "template_not_found", naming="py312")["hint"]


@pytest.mark.usefixtures("changes_nothing")
def test_an_oversized_request_is_refused(api):
    api.post("/v1/sandboxes", {"env": {"A": "a" * 32 * MIB}}).problem(413, "too_large")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"command": None}, "command"),
        ({"argv": ["true"]}, "argv"),
        ({"command": None, "argv": []}, "argv"),
        ({"command": None, "argv": ["echo", "a\0b"]}, "argv"),
        ({"timeout": 1}, "timeout"),
        ({"timeout_seconds": -1}, "timeout_seconds"),
        ({"timeout_seconds": 1e300}, "timeout_seconds"),
        ({"env": {"A=B": "c"}}, "env"),
    ],
    ids=str,
)
def test_a_bad_exec_names_the_field_and_runs_nothing(api, box, fields, named):
    answer = api.post(f"{box.path}/exec", {"command": "touch /tmp/bad-exec"} | fields)
    answer.problem(422, "invalid_request", naming=named)
    box.get("/tmp/bad-exec").problem(404, "file_not_found")


@pytest.mark.usefixtures("changes_nothing")
@pytest.mark.parametrize(("field", "value"), [("ttl_seconds", 0), ("vcpus", 2)])
def test_a_bad_update_applies_none_of_its_fields(api, box, field, value):
    answer = api.request("PATCH", box.path, {"labels": {"half": "done"}, field: value})
    answer.problem(422, "invalid_request", naming=field)


@pytest.mark.parametrize("query", [{"limit": "many"}, {"limit": 0}, {"state": "asleep"}], ids=str)
def test_a_bad_list_query_names_the_parameter(api, query):
    api.get("/v1/sandboxes", **query).problem(422, "invalid_request", naming=next(iter(query)))


@pytest.mark.usefixtures("changes_nothing")
def test_destroying_a_group_needs_a_label(api):
    api.request("DELETE", "/v1/sandboxes").problem(422, "invalid_request", naming="label")


@pytest.mark.parametrize("id", [NO_SUCH_ID, "nonsense", "..%2F..%2Fadmin.key"])
def test_an_unknown_sandbox_is_not_found(api, id):
    path = f"/v1/sandboxes/{id}"
    api.get(path).problem(404, "sandbox_not_found")
    api.post(f"{path}/exec", {"command": "true"}).problem(404, "sandbox_not_found")
    api.request("DELETE", path).problem(404, "sandbox_not_found")


def test_routing_errors_are_problems_too(api):
    api.get("/v1/nowhere").problem(404, "route_not_found")
    api.request("PUT", "/v1/sandboxes", {}).problem(405)


def test_metrics_follow_what_happens(api, box, create):
    series = {
        "blastwall_creates_total": {},
        "blastwall_create_seconds_count": {},
        "blastwall_sandboxes": {"state": "running"},
        "blastwall_http_requests_total": {
            "method": "POST",
            "route": "/v1/sandboxes",
            "status": "201",
        },
    }
    before = {name: api.metric(name, **labels) for name, labels in series.items()}
    sandbox = create()

    def each_rose_by_one():
        for name, labels in series.items():
            assert api.metric(name, **labels) == before[name] + 1, name

    eventually(each_rose_by_one)
    assert api.metric("blastwall_machines") >= 2

    denied = {"protocol": "dns", "reason": "not_allowed"}
    blocked = api.metric("blastwall_egress_blocked_total", **denied)
    sandbox.exec(["getent", "hosts", "counted.example.com"])
    assert api.metric("blastwall_egress_blocked_total", **denied) > blocked

    # Ids, names and paths are the client's to choose, so they must not make series.
    api.get("/v1/chosen-by-the-client")
    text = api.get("/metrics").body.decode()
    for chosen in (sandbox.id, "counted.example.com", "chosen-by-the-client"):
        assert chosen not in text
