"""The MCP server, on stdio and over HTTP, as the official Python client sees it."""

import json
import re
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import tier
from harness.api import Api, gate
from harness.model import handle, over_http, over_stdio
from harness.policy import API, ELSEWHERE, Approval, approvals, new_key, new_value
from harness.tenants import Tenant
from harness.wait import eventually, until

ACCEPT = {"Accept": "application/json, text/event-stream"}
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
OFFER = "import http.server as h; h.HTTPServer(('', 8000), h.SimpleHTTPRequestHandler)"


@pytest.fixture
def tenant(api):
    with Tenant(api) as tenant:
        yield tenant


@pytest.fixture(scope="module")
def model(api, governed):
    with over_http(api, sandbox=governed.id) as model:
        yield model


def post(api, message, headers=None, **query):
    return api.request("POST", "/mcp", message, query=query, headers=ACCEPT | (headers or {}))


def call(tool, **arguments):
    return LIST | {"method": "tools/call", "params": {"name": tool, "arguments": arguments}}


def running(sandbox):
    return [it for it in sandbox.api.items(f"{sandbox.path}/processes") if not it["exit"]]


@pytest.mark.timeout(4 * tier.PATIENCE)
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_every_tool_works(tenant, scratch, transport):
    api, _ = tenant.key()
    with over_stdio(api, scratch, "mcp") if transport == "stdio" else over_http(api) as model:
        tools = model.tools()
        assert api.ids() == set()

        model("write_file", path="site/a é+.txt", content="one\ntwo\n")
        assert api.ids() == {model.sandbox_id}
        model("edit_file", path="site/a é+.txt", old_text="two", new_text="2")
        assert model("read_file", path="site/a é+.txt") == "1\tone\n2\t2\n"
        assert model("list_files", path="site") == "0644 6 a é+.txt\n"
        assert model.run("cat a* -", cwd="site", stdin="three") == "one\n2\nthree"

        serve = f'exec python3 -c "{OFFER}.serve_forever()"'
        server = handle(model("run", command=serve, cwd="site", wait_seconds=1))
        url = urlsplit(re.search(r"http://\S+", model("expose_port", port=8000))[0])
        browser, host = Api(f"http://127.0.0.1:{url.port}", None), {"Host": url.netloc}

        def visit():
            return browser.request("GET", "/a%20%C3%A9+.txt", headers=host).expect(200).body

        assert eventually(visit) == b"one\n2\n"

        model("checkpoint", name="served")
        last_words = model("wait", handle=server, kill=True, wait_seconds=tier.PATIENCE)
        assert "GET /a" in last_words
        assert last_words.endswith("killed by signal 9")
        model.run("rm -r site")
        model("rollback", name="served")
        assert visit() == b"one\n2\n"
        assert model.called == set(tools)

    left = api.ids(state="running"), len(api.items("/v1/snapshots"))
    assert left == ((set(), 0) if transport == "stdio" else ({model.sandbox_id}, 1))


@pytest.mark.heavy
def test_clients_of_the_handshake_and_of_the_stateless_protocol_are_served(api, governed, scratch):
    for mode, version in [("legacy", "2025-11-25"), ("auto", "2026-07-28")]:
        for connection in [
            over_http(api, mode=mode, sandbox=governed.id),
            over_stdio(api, scratch, "mcp", "--sandbox", governed.id, mode=mode),
        ]:
            with connection as model:
                assert model.version == version
                assert model.tools()["read_file"].annotations.read_only_hint
                assert model("list_files", path="/usr").count(" bin/\n") == 1
    assert (governed.inspect()["state"], governed.inspect()["expires_at"]) == ("running", None)


@pytest.mark.heavy
def test_what_a_model_is_shown_is_bounded(model, governed):
    text = model.refusal("run", command="seq 200000; echo oops >&2; exit 3")
    assert re.fullmatch(
        r"<stdout>\n1\n2\n.*\n\[1272511 bytes left out\]\n.*\n200000\n</stdout>\n"
        r"<stderr>\noops\n</stderr>\nexit code 3",
        text,
        re.DOTALL,
    )
    assert len(text) < 17 * tier.KIB
    noise = model("run", command=r"head -c 99999 /dev/zero | tr '\0' '\377' | tee /dev/fd/2")
    assert len(noise.encode()) < 49 * tier.KIB
    assert noise.endswith("exit code 0")

    model.run("seq 20000 >long; truncate -s 5M huge; mkdir many; cd many; seq 1100 | xargs touch")
    page = model("read_file", path="long")
    assert len(page) < 33 * tier.KIB
    last, following = re.search(r"(\d+)\n\[.* 20000 lines.* (\d+)\.\]$", page).groups()
    assert int(following) == int(last) + 1
    page = model("read_file", path="long", first_line=int(following), lines=1)
    assert page.startswith(f"{following}\t{following}\n[")
    assert "larger than 4 MiB" in model.refusal("read_file", path="huge")
    assert "Only the first 1000 entries" in model("list_files", path="many")


@pytest.mark.heavy
def test_a_slow_command_is_followed_and_a_cancelled_one_is_killed(api, model, governed, scratch):
    text = model("run", command=f"echo early; {gate('go')}; echo late", wait_seconds=1)
    governed.api.post(f"{governed.path}/pause", None).expect(200)
    more = model("wait", handle=handle(text), wait_seconds=1)
    assert governed.inspect()["state"] == "running"
    governed.upload("go")
    end = model("wait", handle=handle(more))
    assert re.findall("early|late", text + more + end) == ["early", "late"]
    assert end.endswith("exit code 0")

    with over_stdio(api, scratch, "mcp", "--sandbox", governed.id) as local:
        for client, mark in [(model, "by-http"), (local, "by-stdio")]:
            sleeping = client.begin("run", command=f"touch {mark}; sleep 999", wait_seconds=600)
            governed.wait_for_file(mark)
            sleeping.cancel()
            until(lambda: not running(governed), "the command to be killed")


@pytest.mark.heavy
def test_parallel_edits_of_one_file_are_all_kept(model, governed):
    governed.upload("letters", b"abcdef")
    edits = [
        model.begin("edit_file", path="letters", old_text=letter, new_text=letter.upper())
        for letter in "abcdef"
    ]
    for edit in edits:
        model.finish(edit)
    assert governed.download("letters") == b"ABCDEF"


@pytest.mark.heavy
def test_bad_arguments_are_named_and_make_no_sandbox(tenant):
    with over_http(tenant.api) as model:
        for tool, arguments, words in [
            ("run", {}, "missing field `command`"),
            ("run", {"command": ["ls"]}, "`command`: invalid type"),
            ("run", {"command": "ls", "wait_seconds": 601}, "`wait_seconds`: it must be from 1"),
            ("run", {"command": "ls", "policy": {}}, "unknown field `policy`"),
            ("run", {"command": "ls", "sandbox": "0" * 32}, "unknown field `sandbox`"),
            ("wait", {"handle": "../../../keys-0-0"}, "`handle`"),
            ("read_file", {"path": "a", "first_line": 0}, "`first_line`"),
            ("checkpoint", {"name": "a b"}, "`name`"),
            ("expose_port", {"port": 65536}, "`port`"),
        ]:
            assert words in model.refusal(tool, **arguments)
        with pytest.raises(Exception, match="there is no tool `approve`"):
            model("approve")
    assert tenant.api.ids() == set()


@pytest.mark.heavy
def test_what_the_sandbox_cannot_do_is_explained(model, governed):
    governed.upload("twice", b"a a")
    governed.upload("latin", b"\xe9\0")
    for tool, arguments, words in [
        ("read_file", {"path": "missing"}, "file_not_found"),
        ("read_file", {"path": "/usr"}, "is_a_directory"),
        ("read_file", {"path": "latin"}, "binary"),
        ("write_file", {"path": "/etc/new", "content": ""}, "permission_denied"),
        ("write_file", {"path": "/etc/new&user=root", "content": ""}, "permission_denied"),
        ("edit_file", {"path": "twice", "old_text": "a", "new_text": "b"}, "more than one place"),
        ("edit_file", {"path": "latin", "old_text": "a", "new_text": "b"}, "not UTF-8"),
        ("run", {"command": "true", "cwd": "missing"}, "could not start"),
        ("wait", {"handle": f"{'0' * 32}-0-0"}, "process_not_found"),
        ("rollback", {}, "no checkpoints"),
    ]:
        assert words in model.refusal(tool, **arguments)
    assert governed.download("twice") == b"a a"


@pytest.mark.heavy
def test_only_the_last_checkpoints_are_kept_and_no_other_snapshot_is_touched(api, model, governed):
    # A paused sandbox's snapshots take no time.
    api.post(f"{governed.path}/pause", None).expect(200)
    users = api.post(f"{governed.path}/snapshots", {"name": "not-the-models"}).json(201)
    for name in "0123456783":
        text = model("checkpoint", name=name)
    assert text.endswith("3, 8, 7, 6, 5, 4, 2, 1")
    for name in ("0", users["name"], users["id"]):
        assert "these are: 3, 8" in model.refusal("rollback", name=name)
    kept = [snapshot["id"] for snapshot in api.items("/v1/snapshots", sandbox_id=governed.id)]
    assert (len(kept), kept[-1]) == (9, users["id"])
    for snapshot in kept:
        api.request("DELETE", f"/v1/snapshots/{snapshot}").expect(204)


@pytest.mark.heavy
def test_the_users_flags_decide_and_a_denial_says_what_was_blocked(tenant, scratch, outside):
    (scratch / "policy.toml").write_text('[commands]\ndeny = ["shred *"]')
    flags, value = ["--policy", "policy.toml", "--secret", f"TOKEN@{API}"], new_value()
    with over_stdio(tenant.api, scratch, "mcp", *flags, "-e", "A=b", TOKEN=value) as model:
        text = model.refusal("run", command=f"getent hosts {ELSEWHERE}")
        assert f"blocked: lookup of {ELSEWHERE}: no rule allows it" in text
        outside.assert_untouched()
        text = model.refusal("run", command="shred x")
        assert "shred *" in text
        assert "command_denied" in text
        fetch = f'curl -fsSo /dev/null -H "Authorization: Bearer $TOKEN" https://{API}/'
        assert value not in model.run(f"{fetch}; echo $TOKEN")
        assert outside.header("Authorization") == [f"Bearer {value}"]
        assert model.run("echo $A") == "b"
    assert tenant.api.items("/v1/secrets") == []


@pytest.mark.heavy
def test_what_is_held_waits_for_the_user(model, governed, outside):
    governed.set_policy(egress={"ask": [API]}, commands={"ask": ["touch *"]})
    text = model.refusal("run", command="touch held", wait_seconds=1)
    assert "not run: it needs the user's approval (the rule `touch *`)" in text
    until(lambda: approvals(governed, state="withdrawn"), "the question to be withdrawn")
    governed.get("held").problem(404)

    text = model("run", command=f"curl -fsSo /dev/null http://{API}/", wait_seconds=1)
    approval = Approval(governed)
    text = model("wait", handle=handle(text), wait_seconds=1)
    assert f"held: connection to {API}:80 (approval {approval.record['id']})" in text
    assert outside.requests == []
    approval.approve()
    assert model("wait", handle=handle(text)) == "exit code 0"
    governed.set_policy()


@pytest.mark.heavy
def test_a_keys_sandbox_is_made_once_paused_when_left_and_found_again(tenant):
    api, _ = tenant.key()
    with over_http(api) as model:
        writes = [model.begin("write_file", path=name, content=name) for name in "abc"]
        for write in writes:
            model.finish(write)
    assert api.ids() == {model.sandbox_id}
    sandbox = api.sandbox(model.sandbox_id)
    sandbox.update(ttl_seconds=1)
    until(lambda: sandbox.inspect()["state"] == "paused", "the deadline to pause it")

    with over_http(api) as model:
        assert (model("read_file", path="b"), model.news) == ("1\tb\n", None)
    deadline = datetime.fromisoformat(sandbox.inspect()["expires_at"])
    assert deadline > datetime.now(UTC) + timedelta(minutes=10)

    # Each of these would need a sandbox of its own.
    tenant.update(quota={"sandboxes": 1})
    tenant.api.post("/v1/policies", {"name": "other", "policy": {}}).expect(201)
    for key, query in [(tenant.api, {}), (api, {"workspace": "b"}), (api, {"policy": "other"})]:
        with over_http(key, **query) as model:
            assert "quota_exceeded" in model.refusal("read_file", path="b")
    with over_http(api, template="missing") as model:
        assert "template_not_found" in model.refusal("list_files")


@pytest.mark.heavy
def test_a_model_cannot_leave_a_policy_or_a_violation_behind(tenant):
    wide = {"name": "wide", "policy": {"egress": {"allow": [API]}}}
    tenant.api.post("/v1/policies", wide).expect(201)
    burst = "getent hosts $(seq -f 'name%g.example.com' 25)"
    with over_http(tenant.api, policy="wide") as model:
        model("write_file", path="work", content="saved")
        first = tenant.api.sandbox(model.sandbox_id)
        assert first.created["policy"]["egress"]["allow"] == [API]
        model("checkpoint", name="good")
        first.set_policy(violations={"denied_burst": "pause"})
        model.refusal("run", command="echo b | sudo tee /proc/sysrq-trigger; sleep 999")
        assert first.wait_for_end()[1] == "workload"

        assert model("read_file", path="work") == "1\tsaved\n"
        assert "starts from the checkpoint `good`" in model.news
        second = tenant.api.sandbox(model.sandbox_id)
        assert second.created["policy"] == first.inspect()["policy"]
        assert tenant.api.items("/v1/snapshots") == []

        model("checkpoint", name="before")
        tenant.api.post(f"{second.path}/processes", {"command": burst}).expect(201)
        until(lambda: second.inspect()["state"] == "paused", "the violation to pause it")
        assert "paused for a violation" in model.refusal("rollback")

        second.set_policy(violations={"denied_burst": "end"})
        tenant.api.post(f"{second.path}/resume", None).expect(200)
        tenant.api.post(f"{second.path}/processes", {"command": burst})
        assert second.wait_for_end()[0] == "policy_violation"
        assert "destroyed for a violation" in model.refusal("list_files")
    assert tenant.api.ids() == {first.id, second.id}


@pytest.mark.heavy
def test_tenants_scopes_and_keys_for_one_sandbox_hold(api, tenant, governed, scratch):
    reader, _ = new_key(api, scopes=["read"])
    for key, words in [(tenant.api, "sandbox_not_found"), (reader, "scope_missing")]:
        for connection in [
            over_http(key, sandbox=governed.id),
            over_stdio(key, scratch, "mcp", "--sandbox", governed.id),
        ]:
            with connection as model:
                assert words in model.refusal("run", command="touch trespass")
    governed.get("trespass").problem(404)
    with over_http(api, sandbox=governed.id, headers={"Blastwall-Tenant": tenant.name}) as model:
        assert "sandbox_not_found" in model.refusal("list_files")

    limited, _ = new_key(api, sandbox_id=governed.id)
    with over_http(limited) as model:
        model("write_file", path="own", content="x")
        assert "scope_missing" in model.refusal("checkpoint", name="a")
    assert governed.download("own") == b"x"
    post(limited, LIST, policy="any").problem(422, naming="`policy` is for a new sandbox")


@pytest.mark.heavy
def test_calls_are_audited_and_end_with_their_key(api, governed, meanwhile):
    key, key_id = new_key(api, sandbox_id=governed.id)
    post(key, call("write_file", path="audited", content="x")).expect(200)
    waiting = meanwhile(post, key, call("run", command=f"touch began; {gate('end')}"))
    governed.wait_for_file("began")
    api.request("DELETE", f"/v1/keys/{key_id}").expect(204)
    waiting.result().problem(401, "unauthorized")
    post(key, LIST).problem(401, "unauthorized")
    governed.upload("end")

    def check():
        entries = {it["type"]: it for it in api.items("/v1/events", key_id=key_id)}
        assert {"request.mcp", "request.upload_file", "request.exec", "refused.mcp"} <= set(entries)
        upload = entries["request.upload_file"]
        assert (upload["sandbox_id"], upload["detail"]["path"]) == (governed.id, "audited")
        assert upload["client"] == "127.0.0.1"

    eventually(check)


@pytest.mark.heavy
def test_a_low_request_rate_slows_a_tool_and_does_not_fail_it(tenant):
    tenant.update(quota={"requests_per_second": 1})
    result = post(tenant.api, call("list_files"), sandbox="0" * 32).json()["result"]
    assert "sandbox_not_found" in result["content"][0]["text"]


@pytest.mark.heavy
def test_the_endpoint_takes_any_host_and_refuses_pages_and_bad_requests(api):
    answer = post(api, LIST, {"Host": "sandboxes.example.com"})
    assert answer.json()["result"]["tools"]
    assert answer.headers["Mcp-Session-Id"] is None
    post(api.with_key(None), LIST).problem(401, "unauthorized")
    rebound = {"Host": "page.example.com", "Origin": "http://page.example.com"}
    post(api, LIST, rebound).problem(403, "origin_not_allowed")
    api.request("GET", "/mcp", headers=ACCEPT).problem(405)
    post(api, b"{").problem(400, "malformed_json")
    post(api, call("write_file", path="a", content="x" * 4 * tier.MIB)).problem(413, "too_large")
    post(api, LIST, allow="*").problem(422, naming="`allow`")
    post(api, LIST, sandbox="../keys").problem(422, naming="`sandbox`")
    post(api, LIST, workspace="").problem(422, naming="`workspace`")


@pytest.mark.heavy
def test_a_signal_destroys_the_sandbox_of_a_server_on_stdio(api, cli):
    about = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about}
    with cli.spawn("mcp", "--label", "case=mcp-signal") as server:
        for message in [
            LIST | {"method": "initialize", "params": hello, "id": 0},
            {"jsonrpc": "2.0", "method": "notifications/initialized"},
            call("run", command="sleep 999", wait_seconds=600),
        ]:
            server.stdin.write(json.dumps(message).encode() + b"\n")
        server.stdin.flush()
        (made,) = until(lambda: api.sandboxes(label="case=mcp-signal"), "the sandbox")
        # What becomes of it if the server is killed outright.
        assert (made["on_expiry"], bool(made["expires_at"])) == ("pause", True)
        server.send_signal(signal.SIGTERM)
        assert server.wait(tier.PATIENCE) == 128 + signal.SIGTERM
    assert api.sandbox(made["id"]).created["state"] == "ended"

    assert cli("mcp").text() == ""
    cli("mcp", "--sandbox", made["id"], "--allow", API).refusal("cannot be used with")


@pytest.mark.heavy
def test_run_wraps_someone_elses_server(tenant, scratch):
    source = (Path(__file__).parent / "guest/mcp_server.py").read_text()
    command = ["run", "-i", "--allow", API, "--", "python3", "-c", source]
    with over_stdio(tenant.api, scratch, *command) as model:
        assert list(model.tools()) == ["look_up"]
        (sandbox,) = map(tenant.api.sandbox, tenant.api.ids())
        guest = sandbox.run("hostname").strip()
        assert model("look_up", name=API) == f"{guest} finds {API}"
        assert model("look_up", name=ELSEWHERE) == f"{guest} cannot find {ELSEWHERE}"
    assert sandbox.wait_for_end() == ("destroyed", "user")
