"""Tenants that last for a test, and their keys."""

import secrets

from .policy import new_key

SCOPES = {
    "read",
    "use",
    "sandboxes",
    "policy",
    "secrets",
    "templates",
    "runs",
    "trusted_runs",
    "approve",
    "keys",
}


class Tenant:
    """`api` holds a key with every scope that a tenant can have."""

    def __init__(self, operator, name=None, **fields):
        self.operator = operator
        self.name = name or f"tenant-{secrets.token_hex(4)}"
        self.path = f"/v1/tenants/{self.name}"
        operator.post("/v1/tenants", {"name": self.name} | fields).json(201)
        self.api, self.key_id = self.key(scopes=sorted(SCOPES))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert self.delete(force="true").status in (204, 404)

    def key(self, **fields):
        return new_key(self.operator, tenant=self.name, **fields)

    def used(self):
        return self.operator.get(self.path).json()["used"]

    def update(self, **fields):
        return self.operator.request("PATCH", self.path, fields).json()

    def tell(self, verb):
        return self.operator.post(f"{self.path}/{verb}", None).json()

    def delete(self, **query):
        return self.operator.request("DELETE", self.path, query=query)

    def as_operator(self, method, path, body=None):
        return self.operator.request(method, path, body, headers={"Blastwall-Tenant": self.name})


def over_quota(answer, quota):
    answer.problem(429, "quota_exceeded", naming=f"`{quota}`")
    assert int(answer.headers["Retry-After"]) > 0
