"""What a tenant may use, and that its excess is no other tenant's problem."""

import contextlib
import http.client
import threading
from datetime import datetime

import pytest

from harness.background import Background
from harness.lifecycle import delete_snapshot, pause, resume, send, snapshot, state, wait_for_pause
from harness.registry import build
from harness.tenants import Tenant, over_quota
from harness.wait import threads, until

IDLE = {"sandboxes": 0, "vcpus": 0, "memory_mib": 0, "storage_mib": 0}


def in_use(tenant):
    return {name: used for name, used in tenant.used().items() if name in IDLE}


def test_fifty_creates_at_once_against_a_quota_of_five_make_exactly_five(api):
    with Tenant(api, quota={"sandboxes": 5}) as tenant, threads(50) as pool:
        answers = list(pool.map(lambda _: tenant.api.post("/v1/sandboxes", {}), range(50)))
        made = [answer.json(201)["id"] for answer in answers if answer.status == 201]
        assert len(made) == 5
        for refused in (answer for answer in answers if answer.status != 201):
            over_quota(refused, "sandboxes")
        assert tenant.api.ids() == set(made)
        assert in_use(tenant) == IDLE | {"sandboxes": 5, "vcpus": 5, "memory_mib": 1280}

        queued = pool.submit(tenant.api.post, "/v1/sandboxes", {"wait_seconds": 600})
        over_quota(tenant.api.post("/v1/sandboxes", {"wait_seconds": 1}), "sandboxes")
        assert not queued.done()
        tenant.api.sandbox(made[0]).destroy()
        queued.result().expect(201)


@pytest.mark.heavy
def test_every_way_to_a_running_sandbox_counts(api):
    with Tenant(api, quota={"memory_mib": 256}) as tenant, threads(4) as pool:
        over_quota(tenant.api.post("/v1/sandboxes", {"memory_mib": 512}), "memory_mib")
        first = tenant.api.create()
        (child,) = send(first, "fork").json(201)["items"]
        assert child["error"]["code"] == "quota_exceeded"
        pause(first)
        saved = snapshot(first)["id"]
        with tenant.api.create():
            over_quota(send(first, "resume"), "memory_mib")
            over_quota(send(first, "exec", command="true"), "memory_mib")
            over_quota(send(first, "rollback", snapshot_id=saved), "memory_mib")
            over_quota(tenant.api.post("/v1/sandboxes", {"snapshot_id": saved}), "memory_mib")
            assert state(first) == "paused"
        assert list(pool.map(lambda _: first.run("echo woken"), range(4))) == ["woken\n"] * 4
        tenant.update(quota={"memory_mib": None, "vcpus": 1})
        over_quota(tenant.api.post("/v1/sandboxes", {}), "vcpus")
        first.destroy()
        delete_snapshot(tenant.api, saved).expect(204)
        assert in_use(tenant) == IDLE


def test_a_builds_boot_needs_quota_as_a_sandbox_does(api):
    with Tenant(api, quota={"sandboxes": 0}) as tenant:
        failure = build(tenant.api, name="own", template="base")["failure"]
        assert (failure["reason"], failure["cause"]) == ("refused", "user")
        assert "`sandboxes`" in failure["detail"]


@pytest.mark.heavy
def test_storage_refuses_what_is_asked_for_and_loses_nothing_to_a_deadline(api):
    with Tenant(api, quota={"storage_mib": 1, "lifetime_seconds": 3600}) as tenant:
        for ttl in (None, 3601):
            over_quota(tenant.api.post("/v1/sandboxes", {"ttl_seconds": ttl}), "lifetime_seconds")
        sandbox = tenant.api.create(on_expiry="pause")
        longer = tenant.api.request("PATCH", sandbox.path, {"ttl_seconds": 3601})
        over_quota(longer, "lifetime_seconds")
        sandbox.upload("/tmp/work", b"kept")
        over_quota(send(sandbox, "snapshots"), "storage_mib")
        over_quota(send(sandbox, "pause"), "storage_mib")
        assert (state(sandbox), tenant.used()["storage_mib"]) == ("running", 0)

        tenant.update(quota={"lifetime_seconds": 1})
        wait_for_pause(sandbox)
        assert tenant.used()["storage_mib"] > 1
        over_quota(tenant.api.post("/v1/sandboxes", {}), "storage_mib")
        tenant.update(quota={"lifetime_seconds": 600})
        resumed = resume(sandbox)
        ends, began = (datetime.fromisoformat(resumed[at]) for at in ("expires_at", "created_at"))
        assert (ends - began).total_seconds() < 900
        assert (sandbox.download("/tmp/work"), tenant.used()["storage_mib"]) == (b"kept", 0)


def test_requests_are_limited_in_rate_and_in_number(api):
    with Tenant(api, quota={"requests_per_second": 1}) as tenant:
        answers = (tenant.api.get("/v1/tenant") for _ in range(1000))
        refused = next(answer for answer in answers if answer.status != 200)
        refused.problem(429, "rate_limited", naming="requests_per_second")
        assert int(refused.headers["Retry-After"]) > 0
        tenant.as_operator("GET", "/v1/sandboxes").expect(200)

        tenant.update(quota={"requests_per_second": None, "open_requests": 1})
        with tenant.api.begin("POST", "/v1/sandboxes", 100):
            until(lambda: tenant.used()["open_requests"] == 1, "the request to be counted")
            over_quota(tenant.api.get("/v1/tenant"), "open_requests")
        until(lambda: tenant.api.get("/v1/tenant").status == 200, "its place to be free")


@pytest.mark.heavy
def test_one_tenants_flood_fails_no_request_of_another(api):
    quota = {"sandboxes": 2, "open_requests": 40}
    with contextlib.ExitStack() as stack:
        noisy, quiet = (stack.enter_context(Tenant(api, quota=quota)) for _ in range(2))
        pool, done, seen = stack.enter_context(threads(12)), threading.Event(), set()
        stack.callback(done.set)
        loud = noisy.api.create()
        Background(loud, "yes | head -c 200M")
        Background(loud, "for n in $(seq 5000); do getent hosts flood-$n.example.com; done")

        def flood(*request):
            for _ in range(5000):
                with contextlib.suppress(OSError, http.client.HTTPException):
                    seen.add(noisy.api.request(*request).status)
                if done.wait(0.02):
                    return

        requests = [("POST", "/v1/sandboxes", {"wait_seconds": 1}), ("GET", "/v1/sandboxes")]
        floods = [pool.submit(flood, *request) for request in requests * 6]
        until(lambda: {200, 201, 429} <= seen, "the flood to reach its quota")
        for _ in range(200):
            stack.enter_context(noisy.api.begin("POST", "/v1/sandboxes", 100))
        until(lambda: noisy.used()["open_requests"] == 40, "slow requests to fill its quota")

        for number in range(3):
            with quiet.api.create() as sandbox:
                sandbox.upload("/tmp/number", b"%d" % number)
                assert sandbox.run("cat /tmp/number") == str(number)
                assert quiet.api.ids(state="running") == {sandbox.id}
        done.set()
        assert [each.result() for each in floods] == [None] * 12
        assert (seen, noisy.used()["sandboxes"]) == ({200, 201, 429}, 2)
