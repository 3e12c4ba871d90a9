"""The web console, in Chromium. Each test also fails on a page error, a violation of the content
security policy, a request to another origin, or a key in a URL.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

from harness import runs
from harness.api import gate
from harness.background import Background
from harness.browser import Console, chromium
from harness.policy import API, ELSEWHERE, URL, Approval, curl, holds, new_key
from harness.probe import probe
from harness.tenants import Tenant
from harness.wait import until

pytestmark = pytest.mark.vmm("qemu")

SOURCES = Path(__file__).parents[2] / "console"
MARKUP = "<img id=planted src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser(workspace):
    home = workspace / "browser"
    home.mkdir()
    with chromium(home) as browser:
        yield browser


@pytest.fixture
def console(browser, api):
    console = Console(browser, api)
    yield console
    planted = console.page.locator("#planted").count()
    console.context.close()
    assert (console.faults, planted) == ([], 0)


def test_the_binary_serves_every_file_of_the_console_without_a_key(api):
    anyone = api.with_key(None)
    types = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css"}
    files = [path for path in SOURCES.rglob("*") if path.suffix in types]
    assert files
    for path in files:
        answer = anyone.get(f"/console/{path.relative_to(SOURCES)}").expect(200)
        assert answer.body == path.read_bytes(), path
        assert answer.headers.get_content_type() == types[path.suffix]
    page = anyone.get("/console/").expect(200)
    cached = {"If-None-Match": page.headers["ETag"]}
    anyone.request("GET", "/console", headers=cached).expect(304)
    anyone.request("GET", "/console/main.js", headers=cached).expect(200)
    anyone.get("/console/tsconfig.json").problem(404, "route_not_found")


def test_the_consoles_policy_allows_nothing_inline_foreign_or_framed(api, console):
    policy = api.get("/console").headers["Content-Security-Policy"]
    rules = dict(rule.split(maxsplit=1) for rule in policy.split(";"))
    assert set(rules.values()) == {"'none'", "'self'", "'script'"}
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"

    # The browser enforces it, and the other tests would notice.
    console.go()
    console.page.evaluate("text => { try { document.body.innerHTML = text } catch {} }", MARKUP)
    console.page.evaluate("document.body.setAttribute('style', 'color: red')")
    until(lambda: console.page.title() and len(console.faults) == 2, "two violations")
    assert console.faults == ["CSP: require-trusted-types-for", "CSP: style-src-attr"]
    console.faults.clear()


def test_the_console_keeps_a_key_in_its_tab_until_sign_out_or_revocation(api, console):
    def stored(where):
        return console.page.evaluate(f"Object.values({where})")

    holder, key_id = new_key(api)
    console.go("runs")
    console.offer("not-a-key")
    console.sees("[role=alert]", "That key is not valid")
    assert stored("sessionStorage") == []

    console.offer(holder.key)
    console.sees("h1", "Runs")
    console.page.reload()
    console.sees("h1", "Runs")
    assert (stored("sessionStorage"), stored("localStorage")) == ([holder.key], [])
    assert console.context.cookies() == []
    console.button("Sign out").click()
    assert stored("sessionStorage") == []

    console.offer(holder.key)
    console.sees("h1", "Runs")
    api.request("DELETE", f"/v1/keys/{key_id}").expect(204)
    console.sees("[role=alert]", "revoked")
    assert stored("sessionStorage") == []


def test_a_terminal_takes_typing_follows_the_window_and_outlives_the_page(governed, console):
    page, rows = console.page, ".xterm-rows > div"
    governed.set_policy()
    console.sign_in(f"sandboxes/{governed.id}/terminal")
    console.button("Open a terminal").click()
    console.sees("[role=status]", "connected")
    console.sees(rows, "$")
    console.type(f"kept=$((6 * 7)); echo is $kept '{MARKUP}'")
    console.sees(rows, f"is 42 {MARKUP}")
    # Neither of xterm.js's two ways to style text is stopped by the policy.
    console.type(r"printf '\e[38;2;250;200;0mhue\e[0m\n'")
    coloured = console.sees(f"{rows} span", re.compile("^hue$"))
    style = "it => [getComputedStyle(it).color, getComputedStyle(it).display]"
    assert coloured.evaluate(style) == ["rgb(250, 200, 0)", "inline-block"]

    before = page.locator(rows).count()
    page.set_viewport_size({"width": 1100, "height": 640})
    until(lambda: page.locator(rows).count() < before, "the terminal to shrink")
    console.type("echo rows $(stty size)")
    console.sees(rows, f"rows {page.locator(rows).count()} ")
    page.keyboard.press("Control+]")
    console.sees("button:focus", "Detach")

    page.reload()
    console.button("Attach").click()
    console.sees(rows, "is 42")
    console.type("exit $kept")
    console.sees("[role=status]", "exit 42")


def test_a_blocked_host_shows_and_a_held_request_is_approved_or_denied(
    governed, console, outside, meanwhile
):
    governed.set_policy(egress={"allow": [API], "ask": [{"host": API, "methods": ["DELETE"]}]})
    console.sign_in(f"sandboxes/{governed.id}/network")
    console.sees(".tabs")
    assert curl(governed, f"{URL}/open", f"https://{ELSEWHERE}").statuses() == [200, 0]
    console.sees("tr", "allowed", f"GET {API}:443/open")
    console.sees("tr", "blocked", ELSEWHERE, "No rule allows it")
    console.sees("tr:has(.lane .bad)", ELSEWHERE, "blocked")
    console.follow("Blocked")
    console.sees("[aria-current]", "Blocked")
    assert "/open" not in console.sees("section", "Timeline", ELSEWHERE).inner_text()

    replies = meanwhile(curl, governed, f"-X DELETE {URL}/one", f"-X DELETE {URL}/two")
    console.sees(".notice", "1 approval pending", "/one").get_by_role("link").click()
    first = console.sees(".question", f"DELETE {API}:443/one")
    assert console.page.title().startswith("(1) Approvals")
    assert outside.calls() == ["GET /open"]
    place = first.bounding_box()
    first.get_by_role("button", name="Approve").click()

    second = console.sees(".question", f"DELETE {API}:443/two")
    # The next question has not taken the place of the button that was just pressed.
    assert console.sees(".question", "/one", "approved").bounding_box() == place
    second.get_by_label("Comment").fill("Not that one")
    second.get_by_role("button", name="Deny").click()
    approved, denied = replies.result()
    assert (approved.status, denied.status) == (200, 403)
    assert "Not that one" in denied.body
    assert outside.calls() == ["GET /open", "DELETE /one"]


def test_a_held_command_shows_all_that_bears_on_it_and_a_reader_cannot_answer(
    api, governed, console, meanwhile
):
    governed.set_policy(commands={"ask": ["echo *"]})
    fields = {"env": {"NOTE": MARKUP}, "stdin": "fed \u202eright to left", "cwd": "/tmp"}
    result = meanwhile(governed.exec, ["echo", MARKUP], **fields)
    held = Approval(governed)
    console.sign_in("approvals", new_key(api, scopes=["read"])[0].key)
    console.sees(".question", f"echo '{MARKUP}'", f"NOTE='{MARKUP}'", "fed \\u{202e}right", "/tmp")
    console.button("Approve").click()
    console.sees(".toast", "approve", "scope")
    assert held.state() == "pending"

    console.button("Sign out").click()
    console.offer(api.key)
    console.page.get_by_label("How long").select_option("For 10 minutes")
    console.button("Approve").click()
    assert result.result()["stdout"] == f"{MARKUP}\n"
    assert holds(api.get(held.path).json()["answer"], lasts="period")


def test_markup_in_labels_files_output_and_hosts_stays_text(governed, console):
    governed.set_policy()
    governed.update(labels={"<b>name": MARKUP})
    governed.upload(f"/tmp/markup/{MARKUP}", MARKUP.encode())
    # The C library would not send such a name.
    probe(governed, lookup=f"dns('{MARKUP}.example.com')")
    governed.run(f"printf '%s\\n\\033[2J\\033[1A\\033[8m\\033[31mred' {shlex.quote(MARKUP)}")

    console.sign_in()
    console.sees("tr", f"<b>name={MARKUP}").get_by_role("link").click()
    console.sees(".heading", MARKUP)
    console.follow("Output")
    console.sees(".log", f"{MARKUP} red", "exit 0")
    assert console.sees(".log .ansi-1").inner_text() == "red"
    console.follow("Receipt")
    console.sees("tr", "printf", MARKUP)
    console.go(f"sandboxes/{governed.id}/files?path=/tmp/markup")
    console.follow(MARKUP)
    console.sees("pre.file", MARKUP)

    # The daemon escapes such a name itself, so the page is also given one that it has not.
    def unescape(route):
        text = route.fetch().text()
        route.fulfill(body=text.replace(json.dumps(escaped), json.dumps(MARKUP)))

    (escaped, *_) = (it["host"] for it in governed.events("lookup") if "planted" in it["host"])
    console.follow("Network")
    console.sees("tr", "blocked", escaped)
    console.page.route(re.compile("/v1/.*/(events|receipt)"), unescape)
    console.page.reload()
    console.sees("tr:has(.lane)", MARKUP)
    console.sees("tr", "DNS", MARKUP)


def test_output_arrives_as_it_is_written_and_a_flood_keeps_its_end(governed, console):
    governed.set_policy()
    console.sign_in(f"sandboxes/{governed.id}/output")
    line = console.page.get_by_label("Command", exact=True)
    steps = [r"printf 'first \303'", gate("/tmp/go"), r"printf '\251\n'", gate("/tmp/on")]
    line.fill("; ".join([*steps, "seq 300000", "exit 3"]))
    line.press("Enter")
    assert "exit" not in console.sees(".log", "first").inner_text()
    governed.upload("/tmp/go")
    console.sees(".log", "first é")
    governed.upload("/tmp/on")
    text = console.sees(".log.cut", "exit 3").text_content()
    assert "299999\n300000\n" in text
    assert len(text) <= 512 * 1024

    waiting = Background(governed, "sleep 1000")
    console.sees(".picker button", "sleep 1000").click()
    console.button("Kill").click()
    console.sees(".log", "signal 9")
    assert waiting.inspect()["exit"]["signal"] == 9


def test_files_are_uploaded_downloaded_and_deleted_under_any_name(governed, console):
    governed.set_policy()
    governed.run("mkdir -p ~/stuff && printf odd > ~/stuff/$(printf 'a&b\\377')")
    console.sign_in(f"sandboxes/{governed.id}/files")
    console.follow("stuff")
    assert console.download("Download a&b\ufffd") == b"odd"

    name, data = "50% #1+.bin", bytes(range(256))
    upload = {"name": name, "mimeType": "text/html", "buffer": data}
    console.page.locator("input[type=file]").set_input_files(upload)
    console.follow(name)
    console.sees(".empty", "not text")
    assert governed.download(f"stuff/{name}") == console.download("Download") == data

    console.follow("stuff")
    console.button(f"Delete {name}").click()
    console.confirm("Delete")
    governed.get(f"stuff/{name}").problem(404)
    console.go(f"sandboxes/{governed.id}/files?path=/root")
    console.sees("[role=alert]", "denied")


def test_the_suggested_policy_is_applied_and_the_receipt_is_saved(governed, console):
    governed.set_policy(egress={"mode": "observe"})
    assert curl(governed, "https://learnt.corp.example.com").statuses() == [200]
    suggested = governed.api.get(f"{governed.path}/suggested-policy").json()
    console.sign_in(f"sandboxes/{governed.id}/policy")
    console.sees("li", "Allows", "learnt.corp.example.com")
    console.button("Apply…").click()
    console.confirm("Apply")
    assert governed.inspect()["policy"] == suggested
    console.sees("h2", "Nothing to suggest")

    console.follow("Receipt")
    console.sees("tr", "learnt.corp.example.com:443", "observed")
    assert json.loads(console.download("Download"))["commands"] == governed.receipt()["commands"]


def test_a_tenant_makes_pauses_and_destroys_a_sandbox_and_an_operator_sees_it(api, console):
    with Tenant(api, quota={"sandboxes": 3}) as tenant:
        console.sign_in(key=tenant.api.key)
        console.sees(".empty", "No sandbox is live")
        console.button("New sandbox").click()
        console.page.get_by_label("Network").select_option("deny")
        console.page.get_by_label("Labels").fill("made=here")
        console.page.get_by_label("Allowed hosts").fill("no..host")
        console.button("Create").click()
        console.sees("dialog [role=alert]", "empty part")
        console.page.get_by_label("Allowed hosts").fill(API)
        console.confirm("Create")
        (made,) = tenant.api.sandboxes(label="made=here")
        assert made["policy"]["egress"]["allow"] == [API]
        console.sees(".tile", "Memory", "MiB of")

        console.page.keyboard.type("gm")
        console.sees(".empty", "Charts are for operators")
        console.sees(".tile", "Running sandboxes", "1 of 3")
        console.page.go_back()
        console.button("Pause").click()
        console.button("Resume").wait_for()
        console.follow("Files")
        console.sees(".empty", "This sandbox is paused")
        assert tenant.api.sandbox(made["id"]).created["state"] == "paused"

        console.button("Sign out").click()
        console.offer(api.key)
        console.sees("[role=alert]", "Not found")
        assert "made=here" not in console.page.inner_text("body")
        console.page.get_by_label("Tenant").select_option(tenant.name)
        console.sees("tr", "made=here", "paused").get_by_role("link").click()
        console.button("Destroy").click()
        console.confirm("Destroy")
        assert tenant.api.sandbox(made["id"]).created["state"] == "ended"
        console.button("Sign out").click()


def test_a_runs_log_is_followed_and_its_artifact_is_saved(api, console, outside):
    build = {"name": "build", "run": f"echo '{MARKUP}' | tee made.txt", "artifacts": ["made.txt"]}
    run = runs.start(api, build, runs.GATED, "exit 7", labels={"seen": "console"})
    console.sign_in("runs?label=seen=console")
    console.follow(run.id[-8:])
    console.sees(".log", MARKUP, "build passed")
    console.sees("h1", "running")
    runs.open_gate(outside)
    console.sees("tr", "step-3", "failed", "exit 7")
    console.sees(".log", "step-3 failed")
    console.follow("Artifacts")
    assert console.download("Download made.txt") == f"{MARKUP}\n".encode()
    console.follow("Receipt")
    console.sees("tr", API, "allowed")


def test_the_charts_show_the_daemons_metrics(api, governed, console):
    until(lambda: api.metric("blastwall_pool_idle") == 1, "the pool to fill")
    creates = api.metric("blastwall_operation_seconds_count", operation="create_sandbox")
    console.sign_in("metrics")
    console.sees("section", "Warm machines").locator(".key", has_text="base1").wait_for()
    bars = console.sees("section", "Create latency", "p95").locator(".bar span").all_inner_texts()
    assert sum(map(int, bars)) == creates > 0


def test_the_keyboard_moves_about_and_the_theme_is_kept(governed, console):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page = console.page
    governed.update(labels={"reached": "by-keys"})
    console.sign_in("approvals")
    page.keyboard.type("gs")
    console.sees("h1", "Sandboxes")
    page.keyboard.press("/")
    console.type("reached=nowhere")
    console.sees(".empty", "Nothing matches")
    page.get_by_label("Filter by label").fill("reached=by-keys")
    page.keyboard.press("Enter")
    console.sees("tr", "by-keys")
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("j\n")
    console.sees(".facts", governed.id)
    page.keyboard.press("]")
    console.sees(".tabs [aria-current]", "Output")
    page.keyboard.press("?")
    console.sees("dialog", "Keyboard shortcuts")
    console.confirm("Close")

    light = background()
    page.emulate_media(color_scheme="dark")
    dark = background()
    page.emulate_media(color_scheme="light")
    page.keyboard.press("t")
    page.reload()
    console.sees("h1")
    assert background() == dark != light


def test_a_page_says_when_the_daemon_is_unreachable_and_recovers(governed, console):
    console.sign_in(f"sandboxes/{governed.id}")
    console.sees(".facts", governed.id)
    console.context.set_offline(True)
    warning = console.sees(".banner .notice", "does not answer")
    governed.update(labels={"changed": "meanwhile"})
    console.context.set_offline(False)
    console.sees(".heading", "changed=meanwhile")
    warning.wait_for(state="detached")

    console.go("sandboxes/..%2Fkeys")
    console.sees(".empty", "no such page")
