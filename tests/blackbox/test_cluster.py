"""Three nodes, any of which takes any request."""

import json
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from harness import runs, tier, websocket
from harness.api import Api, Sandbox, gate
from harness.background import Background
from harness.cli import Cli
from harness.cluster import Cluster
from harness.lifecycle import Witness, delete_snapshot, pause, resume, send, snapshot, state
from harness.model import over_http
from harness.policy import Approval, Secret, new_key
from harness.tenants import Tenant, over_quota
from harness.wait import eventually, threads, until

pytestmark = pytest.mark.timeout(4 * tier.PATIENCE)


@pytest.fixture(scope="module")
def _cluster(workspace, postgres, s3, watch_log):
    # With no cache, whatever is resumed comes from the bucket.
    storage = {"cache_mib": 0, "collect_after_seconds": tier.scaled(20, lab=600)}
    settings = {"storage": storage, "runs": {"concurrency": 1}}
    with Cluster(workspace / "cluster", postgres, s3, watch_log, **settings) as cluster:
        cluster.start()
        yield cluster


def everywhere(cluster, call, times=2):
    """Makes the same call through all nodes at once."""
    with threads(3 * times) as pool:
        return list(pool.map(call, cluster.nodes * times))


def test_nodes_that_start_together_on_an_empty_database_list_one_another(cluster, scratch):
    a, b, _ = cluster.nodes
    cli = Cli(scratch, BLASTWALL_URL=a.api.url, BLASTWALL_API_KEY=a.api.key)
    listed = cli("nodes", "--json").json()
    assert [(it["name"], it["state"]) for it in listed] == [(name, "ready") for name in "abc"]
    assert "b " in cli("nodes").text()
    assert cli("drain", "--json", env={"BLASTWALL_NODE": " B "}).json()["idle"]
    assert [node.api.get("/readyz").status for node in (a, b)] == [200, 503]
    cli("drain", env={"BLASTWALL_NODE": "d"}).refusal("node `d` does not exist")
    reader, _ = new_key(a.api, scopes=["read"])
    reader.get("/v1/nodes").problem(403)
    reader.request("GET", "/v1/sandboxes", headers={"Blastwall-Node": "b"}).problem(403)
    assert "Blastwall-Node" not in reader.get("/v1/sandboxes").expect(200).headers


def test_streams_terminals_files_and_ports_pass_through_other_nodes(cluster):
    a, b, c = cluster.nodes
    made = a.create()
    near, far = b.view(made), c.view(made)
    assert far.api.get(far.path).headers["Blastwall-Node"] == "a"
    with near.stream(f"echo first; {gate('go')}; echo last") as output:
        output.wait_for(b"first\n")
        far.upload("go")
        assert output.finish()["exit_code"] == 0
    assert output.stdout == b"first\nlast\n"

    data = bytes(range(256)) * tier.scaled(16384, lab=1024)
    near.upload("data", data)
    assert far.download("data") == data

    shell = Background(near, ["sh"], pty={"cols": 99, "rows": 31})
    ticket = b.api.post("/v1/tickets", None).json(201)["ticket"]
    path = f"{shell.path}/attach?ticket={ticket}"
    with websocket.connect(c.api.with_key(None), path) as terminal:
        terminal.send(b"stty size\n")
        terminal.wait_for(b"31 99")
    websocket.connect(b.api.with_key(None), path).refusal().problem(401)

    Background(far, "python3 -m http.server 8000")
    assert eventually(lambda: b.api.get(f"{made.path}/ports/8000/data").expect(200)).body == data
    preview = urlsplit(b.api.post(f"{made.path}/previews", {"port": 8000}).json(201)["url"])
    browser = Api(c.api.url.replace(":7420", ":7421"), None)
    assert browser.request("GET", "/data", headers={"Host": preview.netloc}).body == data

    with over_http(b.api, headers={"Blastwall-Node": "b"}, sandbox=made.id) as model:
        assert model.run("ls go") == "go"
        assert "absent" in model.refusal("read_file", path="absent")


def test_the_link_serves_nobody_without_a_nodes_certificate(cluster):
    a = cluster.nodes[0]
    plain = Api("http://{}:{}".format(*a.link), a.api.key)
    plain.get("/v1/sandboxes").problem(400, "tls_required")
    anybody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anybody.check_hostname, anybody.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(a.link, timeout=tier.PATIENCE) as raw,
        anybody.wrap_socket(raw) as secured,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        secured.recv(1)


def test_a_sandbox_paused_on_one_node_resumes_on_another_with_its_processes(cluster, s3):
    a, b, c = cluster.nodes
    witness = Witness(b.view(a.create(labels={"kept": "yes"})))
    sandbox = witness.sandbox
    pause(sandbox)
    a.request("POST", "/v1/drain", {}).expect(200)
    until(lambda: a.request("GET", "/v1/drain").json()["idle"], "the drain")
    assert (cluster.owner(sandbox) in (b, c), state(sandbox)) == (True, "paused")
    assert a.stop() == 0

    assert resume(sandbox)["started_from"] == "restore"
    witness.assert_whole()
    assert c.api.ids(label="kept=yes", state="running") == {sandbox.id}
    kinds = [event["type"] for event in sandbox.events("created", "paused", "resumed")]
    assert kinds == ["created", "paused", "resumed"]
    disks = [size for path, size in s3.objects(cluster.database).items() if "/disk-" in path]
    assert max(disks) < sandbox.created["disk_mib"] * tier.MIB / 100


def test_a_drain_moves_a_running_sandbox_under_a_client_that_follows_its_output(cluster, scratch):
    a, b, _ = cluster.nodes
    witness = Witness(b.view(a.create()))
    sandbox = witness.sandbox
    process = Background(sandbox, f"echo before; {gate('go')}; echo after")
    cli = Cli(scratch, BLASTWALL_URL=b.api.url, BLASTWALL_API_KEY=b.api.key)
    with cli.spawn("logs", "--follow", sandbox.id, process.id) as follower:
        assert follower.stdout.readline() == b"before\n"
        assert cli("drain", "--json", env={"BLASTWALL_NODE": "a"}).json()["paused_sandboxes"] == 0
        assert (cluster.owner(sandbox) is a, a.state.vmms()) == (False, {})
        until(lambda: state(sandbox) == "running", "the sandbox to run again")
        sandbox.upload("go")
        assert follower.communicate(timeout=tier.PATIENCE)[0] == b"after\n"
    witness.assert_whole()
    assert cluster.owner(a.api.create()) is not a


def test_a_snapshot_serves_every_node_and_its_objects_go_with_it(cluster, s3):
    a, b, _ = cluster.nodes
    witness = Witness(a.create())
    taken = snapshot(witness.sandbox)
    ((disk,),) = cluster.sql(
        f"SELECT record::json#>>'{{manifest,disk,id}}' FROM snapshots WHERE id = '{taken['id']}'"
    )
    witness.sandbox.destroy()
    until(lambda: not (a.state.path / "data/blobs" / disk).exists(), "the cache to drop it")

    (path,) = [path for path in s3.objects(cluster.database) if disk in path]
    whole = s3.read(path)
    s3.write(path, whole[:-40] + bytes([whole[-40] ^ 1]) + whole[-39:])
    refused = b.request("POST", "/v1/sandboxes", {"snapshot_id": taken["id"]})
    refused.problem(409, "snapshot_damaged", naming=disk)
    s3.write(path, whole)
    with b.create(snapshot_id=taken["id"]) as clone:
        assert clone.created["started_from"] == "restore"
        witness.inherited_by(clone).assert_whole()

    delete_snapshot(b.api, taken["id"]).expect(204)
    if not tier.LAB:
        until(lambda: path not in s3.objects(cluster.database), "the object to be collected")


def test_a_paused_sandbox_whose_output_is_damaged_still_resumes(cluster, s3):
    a, b, _ = cluster.nodes
    sandbox = a.create()
    sandbox.run("echo output; echo kept >/dev/shm/file")
    pause(sandbox)
    a.stop()
    for path in s3.objects(cluster.database):
        if f"sandboxes/{sandbox.id}" in path:
            s3.write(path, b"something else")
    until(lambda: cluster.owner(sandbox) is not a, "another node to be given it")
    assert eventually(lambda: b.view(sandbox).download("/dev/shm/file")) == b"kept\n"


def test_a_create_goes_to_a_warm_machine_unless_its_node_has_just_died(cluster):
    a, _, c = cluster.nodes
    c.stop()
    c.start(pool={"base": {"min": 1, "max": 1}})
    until(lambda: a.api.items("/v1/nodes")[2]["pool_idle"] == {"base": 1}, "a warm machine")
    sandbox = a.api.create()
    assert (cluster.owner(sandbox), sandbox.created["started_from"]) == (c, "pool")
    sandbox.destroy()
    until(lambda: a.api.items("/v1/nodes")[2]["pool_idle"] == {"base": 1}, "another")
    c.kill()
    assert cluster.owner(a.api.create()) is not c


def test_a_quota_and_an_idempotency_key_hold_across_nodes(cluster):
    a, b, _ = cluster.nodes
    with Tenant(a.api, quota={"sandboxes": 2}) as tenant:

        def create(node, **headers):
            headers |= {"Blastwall-Tenant": tenant.name, "Blastwall-Node": node.name}
            return node.api.request("POST", "/v1/sandboxes", {}, headers=headers)

        repeats = everywhere(cluster, lambda node: create(node, **{"Idempotency-Key": "once"}))
        assert len({answer.json(201)["id"] for answer in repeats}) == 1
        made, *refused = sorted(everywhere(cluster, create), key=lambda answer: answer.status)
        for answer in refused:
            over_quota(answer, "sandboxes")
        assert len(tenant.api.ids()) == tenant.used()["sandboxes"] == 2

        sandbox = b.view(Sandbox(tenant.api, made.json(201)))
        pause(sandbox)
        third = Sandbox(tenant.api, create(b).json(201))
        over_quota(send(sandbox, "resume"), "sandboxes")
        stored = tenant.used()["storage_mib"]
        tenant.update(quota={"storage_mib": stored})
        over_quota(send(third, "snapshots"), "storage_mib")
        third.destroy()
        resume(sandbox)
        assert (stored > 0, tenant.used()["storage_mib"]) == (True, 0)
        tenant.delete().problem(409, "tenant_in_use")
    until(lambda: not any(node.state.vmms() for node in cluster.nodes), "its guests to go")
    assert cluster.sql(f"SELECT 1 FROM shares WHERE tenant = '{tenant.name}'") == []


def test_keys_secrets_approvals_and_suspensions_reach_every_node_before_the_answer(cluster):
    a, b, c = cluster.nodes
    with Tenant(a.api) as tenant:
        secret = Secret(b.api.with_key(tenant.api.key)).store()
        policy = {"secrets": {"TOKEN": secret.name}, "commands": {"ask": ["touch *"]}}
        headers = {"Blastwall-Tenant": tenant.name, "Blastwall-Node": "c"}
        made = c.api.request("POST", "/v1/sandboxes", {"policy": policy}, headers=headers)
        sandbox = Sandbox(tenant.api, made.json(201))
        asked = {"sandbox_id": sandbox.id, "command": "touch it"}
        assert tenant.api.post("/v1/policy-checks", asked).json()["decision"]["action"] == "ask"
        with threads(1) as pool:
            held = pool.submit(sandbox.run, "touch approved && echo $TOKEN")
            Approval(b.view(sandbox)).approve()
            assert secret.value not in held.result()
        assert secret.update(value="rotated-value-0123456789").json()["revision"] == 2
        assert c.api.with_key(tenant.api.key).get(secret.path).json()["revision"] == 2

        maker, maker_id = new_key(b.api.with_key(tenant.api.key), scopes=["keys", "read", "use"])
        child, _ = new_key(maker, sandbox_id=sandbox.id)
        assert c.api.with_key(child.key).get(sandbox.path).status == 200
        tenant.api.request("DELETE", f"/v1/keys/{maker_id}").expect(204)
        for node in cluster.nodes:
            node.api.with_key(child.key).get(sandbox.path).problem(401)

        tenant.tell("suspend")
        assert tenant.as_operator("GET", sandbox.path).json()["state"] == "paused"
        b.api.with_key(tenant.api.key).get("/v1/sandboxes").problem(403, "tenant_suspended")
        tenant.tell("resume")
        assert b.view(sandbox).get("approved").status == 200

        def is_logged():
            entries = tenant.api.items("/v1/events", order="oldest")
            kinds = [entry["type"] for entry in entries]
            assert kinds[0] == "tenant.created"
            assert {"sandbox.created", "sandbox.paused", "sandbox.resumed"} <= set(kinds)
            assert [entry["sequence"] for entry in entries] == list(range(1, len(entries) + 1))

        eventually(is_logged)
        for node in cluster.nodes:
            assert node.api.with_key(tenant.api.key).get("/v1/events/verify").json()["intact"]


def test_a_template_built_on_one_node_serves_the_others_without_a_boot(cluster):
    a, b, c = cluster.nodes
    template = {"name": "shared", "template": "base", "after_clone": "echo hook > /tmp/hook"}
    a.request("POST", "/v1/templates", template).expect(202)
    assert b"Booting" in b.api.get("/v1/templates/shared/logs").expect(200).body
    assert b"Booting" in c.api.get("/v1/templates/shared/logs").expect(200).body
    cluster.wait_for_uploads()
    boots = c.api.metric("blastwall_snapshot_builds_total")
    assert c.create(template="shared").run("cat /tmp/hook") == "hook\n"
    assert c.api.metric("blastwall_snapshot_builds_total") == boots
    b.api.request("DELETE", "/v1/templates/shared").expect(204)
    c.request("POST", "/v1/sandboxes", {"template": "shared"}).problem(404, "template_not_found")


def test_queued_runs_go_to_free_nodes_and_a_group_holds_across_them(cluster):
    a, b, c = cluster.nodes

    def start(node, script, **fields):
        step = {"run": script, "artifacts": ["out"]}
        body = {"description": {"step": [step]}, "source": source} | fields
        return runs.Run(c.api, node.request("POST", "/v1/runs", body).json(201))

    source = runs.upload(b.api, {"in": "source"})
    endless = start(a, "echo begun; sleep 9999", concurrency_group="branch").wait_for(b"begun")
    queued = start(a, "tee out <in").passes()
    assert (cluster.owner(endless), cluster.owner(queued) is a) == (a, False)
    newer = start(b, "touch out", concurrency_group="branch")
    endless.ends("cancelled", "superseded")
    newer.passes()

    owner = cluster.owner(queued)
    owner.stop()
    queued.api = a.api
    assert (queued.output(), queued.artifacts()["out"].body) == (b"source", b"source")
    assert len(queued.receipt()["sandboxes"]) == 1


def test_a_label_destroys_on_all_nodes_and_output_outlasts_the_node(cluster):
    a, b, c = cluster.nodes
    sandboxes = [node.create(labels={"group": "one"}) for node in (a, b)]
    process = sandboxes[0].exec("echo kept")["process_id"]
    c.api.request("DELETE", "/v1/sandboxes", query={"label": "group=one"}).expect(204)
    assert [state(sandbox) for sandbox in sandboxes] == ["ended", "ended"]
    a.stop()
    events = c.api.get(f"{sandboxes[0].path}/processes/{process}/output").expect(200).body
    assert json.loads(events.splitlines()[1])["data"] == "a2VwdAo="


def test_a_node_that_does_not_belong_says_why_and_changes_nothing(cluster, postgres):
    c = cluster.nodes[2]
    c.stop()

    def refusal(**settings):
        c.configure(**settings)
        options = {"env": tier.environment(c.home), "capture_output": True, "text": True}
        result = c.host.call(subprocess.run, [tier.BIN, "serve", "--config", c.config], **options)
        assert result.returncode == 1, result.stderr
        assert urlsplit(cluster.database_url).password not in result.stderr
        return result.stderr

    other = cluster.database_url.replace(cluster.database, postgres.new_database())
    assert "another database" in refusal(database_url=other)
    assert "add [cluster]" in refusal(cluster=None, storage=None)
    assert "go together" in refusal(storage=None)
    assert "set `database_url`" in refusal(cluster=None, storage=None, database_url=None)
    assert "does not hold this cluster's" in refusal(storage={"url": "s3://sandboxes/other"})
    layout = c.state.layout()
    twin = layout | {"node": cluster.nodes[0].state.layout()["id"]}
    (c.state.path / "layout.json").write_text(json.dumps(twin))
    assert "node a runs on a copy" in refusal()
    (c.state.path / "layout.json").write_text(json.dumps(layout))
    master = c.state.path / "master.key"
    master.write_text("0" * 64)
    assert "master.key is not the key" in refusal()
    master.write_text(cluster.keys["master.key"])
