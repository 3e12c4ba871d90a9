"""Every route in the daemon's own description, called by those who must not get in.

A new route fails here until `SCOPES_OF` covers it and each of its parameters has a real object.
"""

import json
import re
import secrets

import pytest

from harness.background import Background
from harness.lifecycle import snapshot
from harness.policy import API
from harness.tenants import SCOPES, Tenant
from harness.wait import until

OPEN = {"/healthz", "/readyz", "/openapi.json"}
BOX = r"/v1/sandboxes/\{id\}"
# The first match gives the scopes of which one is needed. With none, the route is the operator's.
SCOPES_OF = [
    (r".* /(metrics|v1/(tenants|drain|reload|nodes|webhooks)).*", ""),
    (r"POST /v1/tickets", None),
    (r".* /v1/keys.*", "keys"),
    (r"GET /v1/secrets.*", "read secrets"),
    (r".* /v1/secrets.*", "secrets"),
    (r"GET /v1/approvals.*", "read approve"),
    (r"POST /v1/approvals.*", "approve"),
    (r"POST /v1/policy-checks", "read"),
    (rf"(PUT|POST|DELETE) (/v1/policies.*|{BOX}/policy)", "policy"),
    (r".* /v1/uploads.*", "templates runs sandboxes"),
    (r"GET /v1/templates/.*", "read templates runs sandboxes"),
    (r"GET /v1/templates", "read templates"),
    (r".* /v1/templates.*", "templates"),
    (r"GET /v1/runs.*", "read runs"),
    (r".* /v1/runs.*", "runs"),
    (r"DELETE /v1/run-cache", "trusted_runs"),
    (rf".* {BOX}/(exec|files|archive|ports|tunnels|previews|proposals).*", "use"),
    (rf"POST {BOX}/processes.*", "use"),
    (r"(POST|PATCH|DELETE) /v1/(sandboxes|snapshots).*", "sandboxes"),
    (r"GET /v1/(sandboxes|snapshots|policies|events|usage|tenant).*", "read"),
]
# What it takes to get past the parsing. `<kind>` stands for an object, real or made up.
BODIES = {
    "POST /v1/sandboxes": {"snapshot_id": "<snapshots>"},
    "POST /v1/sandboxes/{id}/exec": {"command": "touch /tmp/intruded"},
    "POST /v1/sandboxes/{id}/processes": {"command": "touch /tmp/intruded"},
    "POST /v1/sandboxes/{id}/processes/{process}/signal": {"signal": "KILL"},
    "POST /v1/sandboxes/{id}/processes/{process}/resize": {"cols": 80, "rows": 24},
    "POST /v1/sandboxes/{id}/files/mkdir": {"path": "/tmp/intruded"},
    "POST /v1/sandboxes/{id}/files/move": {"from": "/tmp/own", "to": "/tmp/intruded"},
    "POST /v1/sandboxes/{id}/previews": {"port": 8000},
    "POST /v1/sandboxes/{id}/proposals": {"policy": {}},
    "POST /v1/sandboxes/{id}/rollback": {"snapshot_id": "<snapshots>"},
    "POST /v1/policy-checks": {"sandbox_id": "<sandboxes>"},
    "POST /v1/policies": {"name": "new", "policy": {"secrets": {"TOKEN": "<secrets>"}}},
    "PUT /v1/policies/{name}": {"secrets": {"TOKEN": "<secrets>"}},
    "POST /v1/secrets": {"name": "new", "value": "a-long-enough-value", "hosts": [API]},
    "POST /v1/keys": {"sandbox_id": "<sandboxes>"},
    "POST /v1/tenants": {"name": "<tenants>"},
    "POST /v1/templates": {"name": "new", "archive": {"upload_id": "<uploads>"}},
    "POST /v1/runs": {
        "source": {"upload_id": "<uploads>"},
        "description": {"step": [{"run": "true"}]},
    },
}
QUERIES = {
    rf".* {BOX}/(archive|files|files/(list|stat|watch))": "?path=/tmp/own",
    r"DELETE /v1/sandboxes": "?label=owner",
}
# Parameters that name no object.
PLAIN = {"port": "8000", "path": "index.html"}


class Route:
    def __init__(self, method, path):
        self.method, self.name = method, f"{method} {path}"
        scopes = [scopes for form, scopes in SCOPES_OF if re.fullmatch(form, self.name)]
        assert scopes, f"say in SCOPES_OF which scope {self.name} needs"
        self.scopes = None if scopes[0] is None else set(scopes[0].split())
        queries = (query for form, query in QUERIES.items() if re.fullmatch(form, self.name))
        # A parameter names one of what the segment before it lists.
        named = re.sub(r"\{(\w+)\}", lambda match: PLAIN.get(match[1], match[0]), path)
        self.target = re.sub(r"/([\w-]+)/\{\w+\}", r"/\1/<\1>", named) + next(queries, "")
        self.body = json.dumps(BODIES.get(self.name, {}))
        self.names_objects = "<" in self.target + self.body

    def call(self, api, objects):
        """The status and the body, in which the objects that it named are `<kind>` again."""

        def fill(text):
            for kind in re.findall(r"<([\w-]+)>", text):
                assert kind in objects, f"{self.name} needs a real one of `{kind}`"
                text = text.replace(f"<{kind}>", objects[kind])
            return text

        body = None if self.method in ("GET", "DELETE") else json.loads(fill(self.body))
        answer = api.request(self.method, fill(self.target), body)
        text = answer.body.decode()
        for kind in re.findall(r"<([\w-]+)>", self.target + self.body):
            text = text.replace(objects[kind], f"<{kind}>")
        return answer.status, text


@pytest.fixture(scope="module")
def routes(api):
    paths = api.get("/openapi.json").json()["paths"]
    found = [(method.upper(), path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(found) > 70
    return [Route(*route) for route in sorted(found)]


@pytest.fixture(scope="module")
def victim(api):
    with Tenant(api) as tenant:
        yield tenant


@pytest.fixture(scope="module")
def real(victim):
    """One of each kind of object, by the path segment that lists the kind."""
    api = victim.api

    def made(path, body, status=201):
        return api.post(path, body).json(status)

    sandbox = api.create(ttl_seconds=None, labels={"owner": "victim"})
    sandbox.upload("/tmp/own", b"the victim's")
    upload = made("/v1/uploads", b"not an image")["id"]
    # Its build fails, which costs no boot and still leaves a template to ask about.
    template = made("/v1/templates", {"name": "own", "archive": {"upload_id": upload}}, 202)
    step = {"run": "echo kept > kept", "artifacts": ["kept"]}
    run = made("/v1/runs", {"description": {"step": [step]}})["id"]
    (artifact,) = until(lambda: api.items(f"/v1/runs/{run}/artifacts"), "the run's artifact")
    secret = {"name": "victims-secret", "value": secrets.token_hex(16), "hosts": [API]}
    return {
        "tenants": victim.name,
        "keys": victim.key_id,
        "sandboxes": sandbox.id,
        "snapshots": snapshot(sandbox)["id"],
        "processes": Background(sandbox, "sleep infinity").id,
        "approvals": made(f"{sandbox.path}/proposals", {"policy": {}})["id"],
        "secrets": made("/v1/secrets", secret)["name"],
        "policies": made("/v1/policies", {"name": "victims-policy", "policy": {}})["name"],
        "uploads": upload,
        "templates": template["id"],
        "runs": run,
        "artifacts": artifact["id"],
    }


@pytest.fixture(autouse=True)
def nothing_is_touched(victim, real):
    yield
    api, sandbox = victim.api, victim.api.sandbox(real["sandboxes"])
    assert sandbox.created["state"] == "running"
    assert sandbox.run("cat /tmp/own; ls /tmp | grep -c intruded || true") == "the victim's0\n"
    assert api.get(f"{sandbox.path}/processes/{real['processes']}").json()["exit"] is None
    assert api.get(f"/v1/approvals/{real['approvals']}").json()["state"] == "pending"
    for kind in ("snapshots", "secrets", "policies", "templates", "runs"):
        api.get(f"/v1/{kind}/{real[kind]}").expect(200)


def learns_nothing(route, api, real):
    """The status, which with the whole answer is the same for objects that do not exist."""
    made_up = {
        kind: secrets.token_hex(16) if re.fullmatch("[0-9a-f]{32}", name) else f"absent-{kind}"
        for kind, name in real.items()
    }
    status, text = route.call(api, real)
    assert [kind for kind, name in real.items() if name in text] == [], (route.name, text)
    if route.names_objects:
        assert (status, text) == route.call(api, made_up), route.name
    return status, text


def test_no_route_answers_without_a_valid_key(api, routes, real):
    for key in (None, "bw_" + "0" * 64):
        for route in routes:
            assert learns_nothing(route, api.with_key(key), real)[0] == 401, route.name


def test_no_route_answers_a_key_without_its_scope(victim, routes, real):
    keys = {}
    for route in routes:
        if route.scopes is not None:
            others = tuple(sorted(SCOPES - route.scopes))
            keys[others] = keys.get(others) or victim.key(scopes=others)[0]
            status, text = learns_nothing(route, keys[others], real)
            assert (status, "scope_missing" in text) == (403, True), (route.name, text)


def test_no_route_shows_or_changes_what_another_tenant_has(api, victim, routes, real):
    with Tenant(api) as other:
        # Lists come first, since its audit log rightly shows the ids that it has itself sent.
        for route in sorted(routes, key=lambda route: route.names_objects):
            status, text = learns_nothing(route, other.api, real)
            if route.scopes == set():
                assert status == 403, (route.name, text)
            elif route.names_objects:
                assert status == 404 or "no secret is stored" in text, (route.name, text)
            else:
                assert status in (200, 201, 204), (route.name, text)
        for name in (victim.name, "absent"):
            acting = other.api.request("GET", "/v1/sandboxes", headers={"Blastwall-Tenant": name})
            acting.problem(403, "scope_missing")
            other.api.post("/v1/keys", {"tenant": name}).problem(403, "scope_missing")
            other.api.get("/v1/keys", tenant=name).problem(403, "scope_missing")


def test_no_route_shows_a_one_sandbox_key_anything_else(victim, routes, real):
    with victim.api.create() as own:
        scopes = ["read", "use", "sandboxes", "policy", "approve", "keys"]
        limited, _ = victim.key(sandbox_id=own.id, scopes=scopes)
        # It does know its own tenant's name.
        unknown = real | {"tenants": "absent"}
        for route in routes:
            status, text = learns_nothing(route, limited, unknown)
            assert status in (403, 404) or not route.names_objects, (route.name, text)
        assert limited.ids() == {own.id}
        assert limited.sandbox(own.id).run("echo mine") == "mine\n"
        limited.post("/v1/sandboxes", {}).problem(403, "key_limited")
        limited.post(f"{own.path}/fork", {}).problem(403, "key_limited")
