"""Templates from images, against a real registry.

A boot is costly, and templates with the same contents share a snapshot. So most tests use `APP`.
"""

import base64
import json
import os
import random
import tarfile
from pathlib import Path
from urllib.parse import quote

import pytest

from harness import company_proxy, lifecycle, storage, tier
from harness import registry as images
from harness.outside import OTHER, PROXY_PORT, UNLISTED
from harness.registry import (
    PASSWORD,
    USER,
    Registry,
    build,
    entry,
    layer,
    log,
    ready,
    symlink,
)
from harness.wait import threads, until

pytestmark = pytest.mark.timeout(6 * tier.PATIENCE)

LOWER = layer(
    {
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:2345:2346::/home/app:/bin/sh\n",
        "opt/bin/greet": entry(b'#!/bin/sh\necho "$GREETING" "$@"\n', mode=0o755),
        "opt/owned": entry(b"owned", uid=2345, gid=2346, mode=0o640),
        "opt/setuid": entry(b"setuid", mode=0o4755),
        "opt/linked": entry(type=tarfile.LNKTYPE, linkname="opt/setuid", mode=0o4755),
        "opt/deleted": b"deleted",
        "opt/opaque/old": b"old",
    }
)
UPPER = layer(
    {"opt/.wh.deleted": b"", "opt/opaque/.wh..wh..opq": b"", "opt/opaque/new": b""}, "zstd"
)
CONFIG = {
    "Env": ["PATH=/opt/bin:/bin", "GREETING=image", "KEPT=image", "CREATED=image"],
    "User": "app",
    "WorkingDir": "/srv/absent",
    "Entrypoint": ["greet", "entry"],
    "Cmd": ["default"],
}
APP = [images.busybox(), LOWER, UPPER]

# Once told to, it prints more than any buffer holds.
SERVER = (
    "head -c 16 /dev/urandom | sha1sum >/tmp/token; echo starting; httpd -p 8000 -h /tmp; "
    "until [ -e /tmp/go ]; do sleep 0.2; done; "
    "head -c 3000000 /dev/zero; touch /tmp/spoke; sleep 1d"
)
RENEW = "test ! -e /tmp/refuse && head -c 16 /dev/urandom | sha1sum >>/tmp/clones"


@pytest.fixture(scope="module")
def _registry(workspace, _outside):
    with Registry(workspace, _outside) as registry:
        registry.push("team/app", APP, CONFIG, foreign=[layer({"wrong-platform": b""})])
        yield registry


@pytest.fixture
def registry(_registry, outside):
    _registry.reset()
    yield _registry
    _registry.flowing.set()


@pytest.fixture
def image(registry):
    return f"{registry.host}/team/app"


def failure(api, **fields):
    template = build(api, **fields)
    assert template["state"] == "failed", template
    return template["failure"]


def kind(failure):
    return failure["reason"], failure["cause"]


def delete(api, template):
    return api.request("DELETE", f"/v1/templates/{template}")


def unique(seed):
    """A layer that no cache has."""
    return layer({"data": random.Random(seed).randbytes(256 * tier.KIB)})


def test_an_image_behaves_as_under_docker_and_is_built_once(api, create, cli, registry, image):
    narrow = api.with_key(api.post("/v1/keys", {"scopes": ["sandboxes"]}).json(201)["key"])
    registry.flowing.clear()
    with threads(4) as pool:
        asked = list(pool.map(lambda _: narrow.post("/v1/templates", {"image": image}), range(4)))
    (id,) = {answer.json(202)["id"] for answer in asked}
    registry.flowing.set()
    events = log(narrow, id)
    template = events[-1]["template"]
    assert template["state"] == "ready", template
    assert [registry.downloads(each) for each in APP] == [1, 1, 1]
    assert log(api, template["name"], skip=2) == events[2:]
    assert (template["config"]["entrypoint"], template["config"]["cmd"]) == (
        CONFIG["Entrypoint"],
        CONFIG["Cmd"],
    )
    narrow.post("/v1/templates", {"image": image, "name": "mine"}).problem(403, naming="templates")
    delete(narrow, id).problem(403)

    box = create(template=template["name"], env={"CREATED": "create", "GREETING": "create"})
    line = "echo $KEPT $CREATED $GREETING $PATH $(id -u):$(id -g) $HOME $(pwd)"
    assert box.run(line, env={"GREETING": "exec"}).split() == (
        ["image", "create", "exec", "/opt/bin:/bin", "2345:2346", "/home/app", "/srv/absent"]
    )
    assert box.run(["greet"]) == "create\n"
    assert box.run("id -u; pwd", user="root", cwd="/tmp") == "0\n/tmp\n"
    assert box.run("ls -A /opt /opt/opaque; ls /wrong-platform 2>/dev/null; true").split() == (
        ["/opt:", "bin", "linked", "opaque", "owned", "setuid", "/opt/opaque:", "new"]
    )
    stats = box.run("cd /opt; stat -c '%u:%g %a %h %i' owned setuid linked").splitlines()
    assert stats[0].startswith("2345:2346 640 1 ")
    assert stats[1].startswith("0:0 4755 2 ")
    assert stats[1] == stats[2]

    registry.reset()
    assert api.post("/v1/templates", {"image": f"{image}:latest"}).json(200)["id"] == id
    assert cli("run", "--image", image).text() == "image entry default\n"
    assert cli("run", "--image", image, "--", "given").text() == "image entry given\n"
    assert cli("run", "--image", image, "--entrypoint", "greet").text() == "image\n"
    assert registry.requests == []

    boots = api.metric("blastwall_snapshot_builds_total")
    pulled = cli("run", "--image", image, "--pull", "-c", "echo $KEPT")
    assert pulled.text() == "image\n"
    assert "cached" in pulled.stderr
    assert any("/manifests/" in path for path in registry.requests)
    assert [registry.downloads(each) for each in APP] == [0, 0, 0]
    assert api.metric("blastwall_snapshot_builds_total") == boots
    assert api.get(f"/v1/templates/{id}").json()["state"] == "replaced"
    assert box.run("cat /opt/owned") == "owned"


@pytest.mark.heavy
def test_logins_are_needed_and_never_kept(api, daemon, cli, registry):
    basic, tokens = registry.with_basic_login(), registry.with_tokens()
    for host in (basic, tokens):
        image = f"{host}/team/app"
        for logins in ([], [{"username": USER, "password": "mistaken password"}]):
            assert kind(failure(api, image=image, credentials=logins)) == ("unauthorized", "user")
        cli("create", "--image", image).refusal("--registry-user")
    assert "/token" in registry.requests

    (cli.home / ".docker").mkdir()
    auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    saved = json.dumps({"auths": {f"https://{basic}/v1/": {"auth": auth}}}, indent=1)
    (cli.home / ".docker/config.json").write_text("\ufeff" + saved, newline="\r\n")
    assert cli("run", "--image", f"{basic}/team/app").text() == "image entry default\n"
    flags = ["--image", f"{tokens}/team/app", "--registry-user", USER, "--json"]
    built = cli("template", "build", "private", *flags, stdin=f"{PASSWORD}\r\n".encode()).json()
    assert built["state"] == "ready"

    data = daemon.state.path / "data"
    for file in [daemon.log, *data.glob("db/*"), *data.glob("builds/*.log")]:
        for secret in (PASSWORD, auth, "mistaken password"):
            assert secret.encode() not in file.read_bytes(), file


@pytest.mark.heavy
def test_a_bad_image_fails_with_its_cause_and_leaves_the_old_template(
    api, daemon, create, registry, outside, image, scratch
):
    kept = ready(api, name="kept", image=image)

    def refused(reference):
        return failure(api, name="kept", image=reference)

    assert kind(refused(f"{image}:absent")) == ("image_not_found", "user")
    damaged = registry.push("damaged", [unique(1)])
    registry.corrupt(unique(1))
    assert kind(refused(damaged)) == ("digest_mismatch", "user")

    registry.cuts[images.digest(unique(2))] = 1000
    assert kind(refused(registry.push("cut", [unique(2)]))) == ("registry_unavailable", "platform")
    flaky = registry.push("flaky", APP, CONFIG)
    registry.cuts[images.digest(APP[0])] = 1
    assert ready(api, image=flaky)["digest"] == kept["digest"]
    assert registry.downloads(APP[0]) == 2

    target = scratch / "escaped"
    assert kind(refused(registry.push("climbs", [layer({f"{'../' * 20}{target}": b"x"})]))) == (
        "invalid_image",
        "user",
    )
    through = layer({"link": symlink(str(scratch)), "link/escaped": b"x"})
    unusable = refused(registry.push("links", [through], {"User": "absent"}))
    assert (unusable["reason"], "`absent`" in unusable["detail"]) == ("start_failed", True)
    assert not target.exists()

    registry.reset()
    outside.resolver.records["unlisted.corp.example.com"] = UNLISTED
    for host in ("unlisted.corp.example.com", UNLISTED, "banned.corp.example.com"):
        assert kind(refused(f"{host}/team/app")) == ("address_refused", "user")
    assert outside.connections == []
    assert kind(refused(f"{registry.plain_host}/team/app"))[0] == "registry_unavailable"

    registry.flowing.clear()
    pending = api.post("/v1/templates", {"name": "kept", "image": image}).json(202)
    until(lambda: any("/blobs/" in path for path in registry.requests), "the pull to start")
    cancelled = api.post("/v1/templates/kept/cancel", {}).json()
    assert (cancelled["id"], kind(cancelled["failure"])) == (pending["id"], ("cancelled", "user"))

    assert api.get("/v1/templates/kept").json() == kept
    assert create(template="kept").run(["greet"]) == "image\n"
    listed = [item["id"] for item in api.items("/v1/templates", limit=1)]
    assert {kept["id"], "base", "node"} <= set(listed)
    assert pending["id"] not in listed
    assert pending["id"] in [item["id"] for item in api.items("/v1/templates", all="true")]
    assert [path for path in (daemon.state.path / "data/builds").iterdir() if path.is_dir()] == []


@pytest.mark.heavy
def test_a_local_image_with_musl_and_no_shell_runs(api, cli, scratch):
    loader = Path("/lib/ld-musl-x86_64.so.1")
    members = {str(loader)[1:]: entry(loader.read_bytes(), mode=0o755)}
    images.write_layout(scratch / "layout", [layer(members)], {"Entrypoint": [str(loader)]})
    first = cli("run", "--image", "oci:layout:latest")
    assert "musl libc" in first.expect(1).stderr
    assert "Uploading" in first.stderr
    again = cli("run", "--image", "oci:layout:latest", "--", "--list", loader)
    assert str(loader) in again.text()
    assert again.stderr == ""
    cli("run", "--image", "oci:layout:latest", "-c", "true").expect(127)
    cli("run", "--image", "oci:absent").refusal("absent")

    images.skopeo("copy", f"oci:{scratch}/layout:latest", f"docker-archive:{scratch}/saved.tar:m:1")
    assert (
        cli("template", "build", "saved", "--image", "docker-archive:saved.tar").text() == "saved\n"
    )
    assert "musl libc" in cli("run", "--template", "saved").expect(1).stderr
    with api.create(template="saved") as box:
        box.upload("relative", b"x")
        assert box.api.get(f"{box.path}/files/stat", path="/relative").json()["owner"] == "root"
    assert str(loader) in cli("template", "inspect", "saved").text()
    assert "Reading the archive" in cli("template", "logs", "saved").text()
    assert "saved" in cli("template", "ls", "-q").text().split()
    assert cli("template", "rm", "saved").text() == "saved\n"
    cli("template", "inspect", "saved").refusal("does not exist")

    (scratch / "text.tar").write_text("not an archive")
    cli("create", "--image", "docker-archive:text.tar").refusal("cannot build the template")


def served(box, name):
    return box.api.get(f"{box.path}/ports/8000/{name}").expect(200).body.splitlines()


@pytest.fixture(scope="module")
def server(api, _registry):
    commands = {"start": SERVER, "ready": {"port": 8000}, "after_clone": RENEW}
    return ready(api, name="server", image=f"{_registry.host}/team/app", **commands)


@pytest.mark.heavy
def test_a_started_server_is_in_every_clone_and_outlives_its_template(api, create, server, image):
    assert "starting\n" in [event.get("text") for event in log(api, server["id"])]
    ready(api, name="web", template="server")
    live, paused = create(template="web"), create(template="web")
    token = served(live, "token")
    assert served(paused, "token") == token
    assert len(served(live, "clones") + served(paused, "clones")) == 2
    assert served(live, "clones") != served(paused, "clones")
    live.upload("/tmp/go")
    live.wait_for_file("/tmp/spoke")

    (child,) = lifecycle.fork(live)
    with child:
        assert served(child, "clones")[:-1] == served(live, "clones")
    saved = lifecycle.snapshot(live)
    lifecycle.pause(paused)

    ready(api, name="web", image=image)
    create(template="web").get("/tmp/token").problem(404)
    delete(api, "web").expect(204)
    api.post("/v1/sandboxes", {"template": "web"}).problem(404, "template_not_found")
    lifecycle.resume(paused)
    restored = create(snapshot_id=saved["id"])
    for box, clones in ((live, 1), (paused, 1), (restored, 2)):
        assert (served(box, "token"), len(served(box, "clones"))) == (token, clones)
    lifecycle.delete_snapshot(api, saved["id"]).expect(204)

    live.upload("/tmp/refuse")
    (item,) = lifecycle.send(live, "fork").json(201)["items"]
    assert item["error"]["code"] == "template_failed"


@pytest.mark.heavy
def test_start_runs_again_after_a_boot_and_its_failure_is_shown(api, create, cli, server):
    box = create(template="server")
    token = served(box, "token")
    lifecycle.pause(box)
    lifecycle.resume(box, boot=True)
    assert served(box, "token") != token

    start = r"printf 'no \033[2Jdatabase\n'; sleep 1d"
    flags = ["--start", start, "--ready", "false", "--ready-timeout", "5", "--json"]
    result = cli("template", "build", "server", "--from", "server", *flags)
    problem = result.json(1)["failure"]
    assert kind(problem) == ("start_failed", "workload")
    assert "not ready within 5 s" in problem["detail"]
    assert "database" in problem["detail"]
    assert "no database" in result.stderr
    assert "\x1b" not in result.stderr
    assert api.get("/v1/templates/server").json() == server


@pytest.mark.heavy
def test_node_is_built_in(api, create):
    box = create(template="node")
    assert box.run("node -p '6 * 7'; command -v npm git; whoami").split() == (
        ["42", "/usr/bin/npm", "/usr/bin/git", "user"]
    )
    assert api.get("/v1/templates/node").json()["size_bytes"] > 0
    delete(api, "node").problem(422, naming="built in")


@pytest.mark.heavy
def test_an_operators_templates_are_pooled_and_survive_a_crash(own_daemon, registry, outside):
    settings = {
        "pool": {"app": {"min": 1, "max": 1}},
        "spare_slots": 0,
        "templates": {
            "default_registry": f"{registry.plain_host}/team",
            "plain_http_registries": [registry.plain_host],
            "max_image_mib": 16,
        },
    }
    api = own_daemon.start(**settings)

    def pooled():
        until(lambda: api.metric("blastwall_pool_idle", template="app") == 1, "the pool to fill")

    registry.push("team/library/app", APP, CONFIG)
    first = ready(api, name="app", image="app", after_clone=RENEW)
    state = own_daemon.state
    root = storage.blob(state, storage.record(state, "templates", first["id"])["root"])
    pooled()
    paused = api.create(template="app")
    assert paused.created["started_from"] == "pool"
    assert len(paused.download("/tmp/clones").splitlines()) == 1
    lifecycle.pause(paused)

    pooled()
    api.post("/v1/tenants", {"name": "other"}).expect(201)
    scopes = ["sandboxes", "read", "templates"]
    key = api.post("/v1/keys", {"tenant": "other", "scopes": scopes}).json(201)
    other = api.with_key(key["key"])
    for reference in ("app", first["id"]):
        other.post("/v1/sandboxes", {"template": reference}).problem(404)
        other.get(f"/v1/templates/{reference}/logs").problem(404)

    def set_quota(mib):
        api.request("PATCH", "/v1/tenants/other", {"quota": {"storage_mib": mib}}).expect(200)

    set_quota(1)
    assert kind(failure(other, name="app", image="app")) == ("too_large", "user")
    set_quota(None)
    ready(other, name="app", image="app")
    with other.create(template="app") as box:
        assert box.created["started_from"] == "restore"
    set_quota(16)
    assert "quota" in failure(other, name="second", image="app")["detail"]
    api.request("DELETE", "/v1/tenants/other").expect(204)

    bomb = registry.push("bomb", [layer({"zeros": bytes(64 * tier.MIB)})])
    assert kind(failure(api, image=bomb)) == ("too_large", "user")

    registry.reset()
    registry.flowing.clear()
    cut = api.post("/v1/templates", {"name": "app", "image": f"{registry.host}/team/app"}).json(202)
    until(lambda: any("/blobs/" in path for path in registry.requests), "the pull to start")
    own_daemon.kill()
    registry.flowing.set()
    proxy = f"{company_proxy.USER}:{quote(company_proxy.PASSWORD)}@{OTHER}:{PROXY_PORT}"
    own_daemon.start(**settings, egress={"proxy": proxy, "no_proxy": [images.NAME]})
    assert kind(log(api, cut["id"])[-1]["template"]["failure"]) == ("interrupted", "platform")
    assert api.get("/v1/templates/app").json() == first

    pooled()
    ready(api, name="app", image=f"{registry.host}/team/app")
    assert outside.proxied == []
    failure(api, image="far.corp.example.com/app")
    assert "CONNECT far.corp.example.com:443" in outside.proxied
    assert "/v2/app/manifests/latest" in outside.paths()

    def replaced():
        with api.create(template="app") as box:
            box.get("/tmp/clones").problem(404)
            return box.created["started_from"] == "pool"

    until(replaced, "the pool to hold the new template")
    for template in api.items("/v1/templates", all="true"):
        # A built-in template's id is its name.
        if template["id"] != template["name"]:
            delete(api, template["id"]).expect(204)
    storage.assert_nothing_leaked(own_daemon)
    lifecycle.resume(paused)
    assert paused.run("cat /opt/owned") == "owned"

    paused.destroy()
    until(lambda: not root.exists(), "the root to be collected")
    assert os.listdir(state.path / "data/builds") == []

    own_daemon.stop()
    own_daemon.start(templates={"build_timeout_seconds": 1})
    registry.flowing.clear()
    assert kind(failure(api, image=f"{registry.host}/team/app")) == ("timeout", "workload")

    own_daemon.stop()
    own_daemon.start(capacity={"disk_reserve_mib": 2**32 - 1})
    full = failure(api, image="scratch")
    assert (full["cause"], "disk_reserve_mib" in full["detail"]) == ("platform", True)


@pytest.mark.heavy
def test_a_private_daemon_builds_and_keeps_templates(own_daemon, unconfigured_cli, registry, image):
    def private(*arguments):
        env = {"BLASTWALL_VMM": tier.VMM, "BLASTWALL_STATE_DIR": own_daemon.state.path}
        return unconfigured_cli(*arguments, env=env | {"BLASTWALL_CONFIG": own_daemon.config})

    built = private("template", "build", "local", "--image", image)
    assert built.text() == "local\n"
    assert private("run", "--template", "local").text() == "image entry default\n"
    assert private("template", "rm", "local").text() == "local\n"
