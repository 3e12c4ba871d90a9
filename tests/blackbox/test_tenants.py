"""A tenant's life, and the ceilings that hold over its sandboxes."""

import pytest

from harness import runs
from harness.background import Background
from harness.lifecycle import fork, pause, reaches, send, snapshot, state
from harness.outside import BANNER_PORT
from harness.policy import API, ELSEWHERE, Approval, Secret, new_key
from harness.tenants import SCOPES, Tenant, over_quota
from harness.wait import until

THIRD = "third.corp.example.com"
EVERYTHING = {"egress": {"allow": ["*"]}}


def allowing(*hosts, **more):
    return {"egress": {"allow": [f"{host}:{BANNER_PORT}" for host in hosts]}} | more


def reached(sandbox):
    return {host for host in (API, ELSEWHERE, THIRD) if reaches(sandbox, host)}


def test_a_suspension_loses_nothing_and_a_deletion_leaves_nothing(api):
    with Tenant(api) as tenant:
        own = tenant.api
        sandbox = own.create()
        echo = Background(sandbox, "cat", open_stdin=True)
        assert sandbox.id not in api.ids()
        assert tenant.tell("suspend")["state"] == "suspended"
        own.get("/v1/sandboxes").problem(403, "tenant_suspended")
        assert tenant.as_operator("GET", sandbox.path).json()["state"] == "paused"
        tenant.as_operator("POST", f"{sandbox.path}/resume").problem(403, "tenant_suspended")
        tenant.tell("resume")
        snapshot(sandbox, name="kept", protected=True)
        echo.write(b"still here\n").expect(204)
        echo.wait_for(b"still here")

        Secret(own).store()
        own.request("PUT", "/v1/policies/kept", {}).expect(200)
        tenant.delete().problem(409, "tenant_in_use")
        tenant.delete(force="true").expect(204)
        heir = Tenant(api, tenant.name)
        own.get("/v1/sandboxes").problem(401)
        for kind in ("sandboxes", "snapshots", "secrets"):
            assert heir.api.items(f"/v1/{kind}") == []
        heir.api.get("/v1/policies/kept").problem(404)
        assert [key["id"] for key in heir.api.items("/v1/keys")] == [heir.key_id]
        assert set(heir.used().values()) == {0}


def test_the_operators_own_tenant_stays_and_bad_terms_are_named(api):
    api.post("/v1/tenants/default/suspend", None).problem(409, "tenant_built_in")
    api.request("DELETE", "/v1/tenants/default?force").problem(409, "tenant_built_in")
    api.post("/v1/tenants", {"name": "default"}).problem(409, "tenant_exists")
    for fields, naming in [
        ({"name": "Acme"}, "lower case"),
        ({"name": "a@b"}, "`name`"),
        ({"quota": {"sandbox": 1}}, "sandbox"),
        ({"quota": {"requests_per_second": 0}}, "quota.requests_per_second"),
        ({"policy": {"egress": {"allow": ["not a host"]}}}, "egress.allow[0]"),
        ({"policy": {"secrets": {"A": "b"}}}, "attaches no secret"),
        ({"default_policy": {"egress": {"allow": ["not a host"]}}}, "default_policy"),
    ]:
        api.post("/v1/tenants", {"name": "refused"} | fields).problem(422, naming=naming)
    api.post("/v1/keys", {"tenant": "refused"}).problem(404, "tenant_not_found")


def test_nothing_below_a_ceiling_widens_it(api, outside):
    ceiling = allowing(API, ELSEWHERE, commands={"deny": ["shred *"]})
    with Tenant(api, policy=ceiling, default_policy=allowing(API, THIRD)) as tenant:
        free = tenant.api.create()
        assert reached(free) == {API}
        free.set_policy(egress={"mode": "observe"})
        assert reached(free) == {API, ELSEWHERE}
        send(free, "exec", argv=["shred", "x"]).problem(403, "command_denied", naming="tenant's")

        own = allowing(ELSEWHERE, THIRD, filesystem={"writable": ["/tmp"]})
        bound, _ = tenant.key(scopes=sorted(SCOPES), policy=own)
        child, _ = new_key(bound, policy=EVERYTHING)
        sandbox = bound.sandbox(child.create().id)
        sandbox.set_policy(**EVERYTHING)
        assert reached(sandbox) == {ELSEWHERE}
        assert sandbox.exec(["touch", "/home/user/a"])["exit_code"] == 1
        sandbox.put("/home/user/a", b"").problem(403, "permission_denied")
        for method, route, body in [
            ("POST", "/exec", {"command": "true"}),
            ("POST", "/fork", {}),
            ("PUT", "/policy", {}),
            ("GET", "/files?path=/etc/hosts", None),
            ("GET", f"/processes/{free.exec('true')['process_id']}/output", None),
            ("DELETE", "", None),
        ]:
            bound.request(method, free.path + route, body).problem(403, "outside_ceiling")
        bound.post("/v1/keys", {"sandbox_id": free.id}).problem(403, "outside_ceiling")

        tenant.update(policy=allowing(THIRD))
        assert (reached(sandbox), reached(free)) == ({THIRD}, {THIRD})
        tenant.update(policy=None)
        assert reached(sandbox) == {ELSEWHERE, THIRD}


def test_a_bound_key_neither_reads_nor_ends_a_run_without_its_ceiling(api):
    # With no sandbox to be had, the run ends at once.
    with Tenant(api, quota={"sandboxes": 0}) as tenant:
        bound, _ = tenant.key(policy=EVERYTHING)
        free, own = (runs.start(client, "true").path for client in (tenant.api, bound))
        for method, route in [
            ("GET", "/log"),
            ("GET", f"/artifacts/{'0' * 32}"),
            ("POST", "/cancel"),
            ("DELETE", ""),
        ]:
            bound.request(method, free + route).problem(403, "outside_ceiling")
        bound.get(free).expect(200)
        for client in (bound, tenant.api):
            client.post(f"{own}/cancel", None).expect(200)


def test_a_templates_commands_are_under_its_builders_ceilings(api):
    with Tenant(api, policy={"commands": {"deny": ["shred *"]}}) as tenant:
        asking, _ = tenant.key(scopes=["templates"], policy={"commands": {"ask": ["date *"]}})
        confined, _ = tenant.key(scopes=["templates"], policy={"filesystem": {"writable": []}})
        for client, commands, naming in [
            (tenant.api, {"start": "true; shred x"}, "`start`"),
            (asking, {"after_clone": ["shred", "x"]}, "`after_clone`"),
            (asking, {"start": "true", "ready": {"command": "date -u"}}, "`ready.command`"),
            (confined, {"start": "true"}, "filesystem rules"),
        ]:
            refused = client.post("/v1/templates", {"template": "base"} | commands)
            refused.problem(403, "outside_ceiling", naming=naming)
        # What is allowed gets as far as the search for its parent.
        allowed = tenant.api.post("/v1/templates", {"template": "absent", "start": "date -u"})
        allowed.problem(404, "template_not_found")


@pytest.mark.heavy
def test_a_ceilings_question_is_answered_only_from_above_it(api, meanwhile, outside):
    ceiling = {"egress": {"ask": [API]}, "commands": {"ask": ["date *"]}}
    with Tenant(api, policy=ceiling) as tenant:
        own = EVERYTHING | {"commands": {"ask": ["uname *"]}}
        bound, _ = tenant.key(scopes=sorted(SCOPES), policy=own)
        sandbox = bound.create(policy=EVERYTHING | {"commands": {"ask": ["id *"]}})
        approvers = [
            lambda path: bound.post(path, {}),
            lambda path: tenant.api.post(path, {}),
            lambda path: tenant.as_operator("POST", path, {}),
        ]
        for least, program in enumerate(["id", "uname", "date"]):
            held = meanwhile(sandbox.run, [program, "--version"])
            path = f"{Approval(sandbox).path}/approve"
            for approve in approvers[:least]:
                approve(path).problem(403, "outside_ceiling")
            approvers[least](path).expect(200)
            assert program in held.result()

        plain = tenant.api.create(policy=EVERYTHING)
        held = meanwhile(plain.exec, ["curl", "-s", f"http://{API}/"])
        path = f"{Approval(plain).path}/approve"
        tenant.api.post(path, {}).problem(403, "outside_ceiling")
        outside.assert_untouched()
        tenant.as_operator("POST", path, {}).expect(200)
        assert held.result()["exit_code"] == 0


@pytest.mark.heavy
def test_ceilings_quotas_and_suspensions_outlast_a_killed_daemon(own_daemon, outside):
    api = own_daemon.start()
    terms = {"quota": {"sandboxes": 2}, "policy": allowing(API, ELSEWHERE)}
    with Tenant(api, **terms) as tenant, Tenant(api) as suspended:
        own = allowing(ELSEWHERE, THIRD, filesystem={"hidden": ["/srv"]})
        bound, _ = tenant.key(policy=own)
        maker, maker_id = tenant.key(scopes=["keys", "read"])
        orphan, _ = new_key(maker, scopes=["read"])
        free = tenant.api.create()
        Background(free, "cat", open_stdin=True)
        pause(free)
        foreign = snapshot(free)["id"]
        bound.post("/v1/sandboxes", {"snapshot_id": foreign}).problem(403, "outside_ceiling")
        bound.request("DELETE", f"/v1/snapshots/{foreign}").problem(403, "outside_ceiling")
        sandbox = bound.create(policy=EVERYTHING)
        send(sandbox, "rollback", snapshot_id=foreign).problem(403, "outside_ceiling")
        (child,) = fork(tenant.api.sandbox(sandbox.id))
        suspended.tell("suspend")
        until(lambda: tenant.used()["open_requests"] == 0, "its requests to be over")
        before = tenant.used()

        own_daemon.kill()
        own_daemon.start()
        for client in (tenant.api, suspended.api, bound, orphan):
            client.connect(api.url, client.key)
        assert tenant.used() == before
        over_quota(send(free, "resume"), "sandboxes")
        assert (reached(sandbox), reached(child)) == ({ELSEWHERE}, {ELSEWHERE})
        assert state(free) == "paused"
        suspended.api.get("/v1/tenant").problem(403, "tenant_suspended")
        orphan.get("/v1/tenant").expect(200)
        api.request("DELETE", f"/v1/keys/{maker_id}").expect(204)
        orphan.get("/v1/tenant").problem(401)


@pytest.mark.heavy
def test_a_runs_sandbox_and_its_cache_are_its_own(api):
    # Under this default, the run could not make its directory.
    with Tenant(api, default_policy={"filesystem": {"writable": []}}) as tenant:
        own, cached = tenant.api, {"run": "true", "cache": {"inputs": []}}
        description = {"step": [cached, {"run": "sleep infinity"}]}
        run = own.post("/v1/runs", {"description": description, "trusted": True}).json(201)

        def last_step_runs():
            for found in own.sandboxes(label=f"blastwall.run={run['id']}", state="running"):
                if "sleep infinity" in str(own.items(f"/v1/sandboxes/{found['id']}/processes")):
                    return own.sandbox(found["id"])
            return None

        sandbox = until(last_step_runs, "the run's last step")
        for method, route, body in [
            ("POST", "/exec", {"command": "true"}),
            ("GET", "/files?path=/etc/hosts", None),
            ("GET", "/ports/80/", None),
            ("POST", "/previews", {"port": 80}),
            ("POST", "/proposals", {"policy": {}}),
            ("PUT", "/policy", {}),
            ("PATCH", "", {"labels": {}}),
            *(("POST", f"/{verb}", {}) for verb in ("pause", "fork", "snapshots")),
        ]:
            own.request(method, sandbox.path + route, body).problem(409, "sandbox_owned")
        assert own.items("/v1/snapshots") == []
        assert tenant.used()["storage_mib"] > 1
        sandbox.destroy()


def test_the_command_line_manages_a_tenant_and_its_keys(cli, scratch):
    (scratch / "ceiling.toml").write_text('\ufeff[egress]\r\nallow = ["example.com"]\r\n')
    (scratch / "wrong.toml").write_text('[egress]\nallow = ["not a host"]\n')
    cli("tenant", "create", "cli", "--policy", "wrong.toml").refusal("wrong.toml", "line 2")
    terms = ["--sandboxes", "3", "--memory", "2G", "--lifetime", "1h", "--policy", "ceiling.toml"]
    assert cli("tenant", "create", "cli", *terms).text() == "cli\n"
    changed = cli("tenant", "update", "cli", "--sandboxes", "none", "--vcpus", "4", "--json").json()
    limits = {name: most for name, most in changed["quota"].items() if most}
    assert limits == {"vcpus": 4, "memory_mib": 2048, "lifetime_seconds": 3600}
    assert changed["policy"]["egress"]["allow"] == ["example.com"]

    options = ["--tenant", "cli", "--policy", "ceiling.toml", "--expires", "1h", "--json"]
    key = cli("key", "create", *options).json()
    assert (key["tenant"], len(key["ceilings"]), bool(key["expires_at"])) == ("cli", 1, True)
    theirs = {"BLASTWALL_API_KEY": key["key"]}
    assert "0/2048" in cli("tenant", "inspect", env=theirs).text()
    cli("tenant", "ls", env=theirs).refusal("operator")
    cli("tenant", "suspend", "cli").expect(0)
    assert "suspended" in cli("tenant", "ls").text()
    cli("ls", env=theirs).refusal("suspended")
    cli("tenant", "resume", "cli").expect(0)
    cli("key", "rm", key["id"]).expect(0)
    cli("tenant", "rm", "cli").expect(0)
    cli("tenant", "inspect", "cli").refusal("does not exist")
