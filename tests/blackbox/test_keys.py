"""What each key may do."""

import pytest

from harness.policy import API, new_key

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
    assert made["scopes"] == ["read", "use", "sandboxes"]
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
