"""Saves each page of the console, in both themes, to target/screenshots. See docs/console.md."""

from pathlib import Path

import pytest

from harness import runs
from harness.browser import Console, chromium
from harness.policy import API, URL, Approval, curl

OUT = Path(__file__).parents[3] / "target" / "screenshots"
PACKAGES = "packages.corp.example.com"
EGRESS = {
    "allow": [API, PACKAGES],
    "ask": [{"host": API, "methods": ["DELETE"]}],
    "deny": ["telemetry.example.com"],
}


@pytest.mark.timeout(600)
def test_each_page_is_saved(api, create, scratch, meanwhile):
    def save(name, *awaited):
        console.sees(*awaited)
        for theme in ("dark", "light"):
            console.page.emulate_media(color_scheme=theme)
            console.page.screenshot(path=OUT / f"{name}-{theme}.png")

    def visit(place, name, *awaited):
        console.go(place)
        save(name, *awaited)

    with chromium(scratch) as browser:
        console = Console(browser, api, viewport={"width": 1280, "height": 860})
        visit("", "sign-in", "form")
        console.offer(api.key)
        save("empty", ".empty")
        console.button("New sandbox").click()
        save("create", "dialog")
        console.confirm("Cancel")

        box = create(labels={"agent": "triage", "task": "fix-login"}, policy={"egress": EGRESS})
        here = f"sandboxes/{box.id}"
        curl(box, f"https://{PACKAGES}/simple/")
        curl(box, "https://telemetry.example.com")
        curl(box, f"{URL}/v1/issues/412", f"-d fixed {URL}/v1/issues/412/comments")
        box.exec("ls --color=always -l / && curl -sS https://paste.example.org")
        meanwhile(curl, box, f"-X DELETE {URL}/v1/branches/release")
        held = Approval(box)
        visit(f"{here}/network", "network", "main", "pending", "paste.example.org")
        visit("approvals", "approvals", ".question")
        held.deny(comment="Keep that branch")

        visit(here, "overview", ".tile", "%")
        console.follow("Output")
        console.sees(".picker button", "ls --color").click()
        save("output", ".log", "paste.example.org")
        visit(f"{here}/files?path=/etc", "files", "table")
        visit(f"{here}/receipt", "receipt", "table")
        console.follow("Terminal")
        console.button("Open a terminal").click()
        console.sees(".xterm-rows", "$")
        console.type("ls --color -l /")
        save("terminal", ".xterm-rows", "var")
        box.set_policy(egress={"mode": "observe"})
        visit(f"{here}/policy", "policy", ".changes")

        steps = [{"name": "build", "run": "uname -a"}, {"name": "test", "run": "ls /missing"}]
        run = runs.start(api, *steps, labels={"branch": "main"}).ends("failed", "step_failed")
        visit(f"runs/{run.id}", "run", ".log", "test failed")
        visit("runs", "runs", "table")
        visit("sandboxes?show=all", "sandboxes", "table")
        visit("metrics", "metrics", ".histogram")
        visit(f"sandboxes/{'0' * 32}", "missing", "[role=alert]")
        console.page.set_viewport_size({"width": 420, "height": 860})
        visit(f"{here}/network", "narrow", "table")
    assert console.faults == []
