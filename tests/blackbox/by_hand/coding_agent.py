"""A real coding agent, OpenAI's Codex CLI, fixes a repository in a sandbox and never holds its key.

The suite does not collect this file, since the agent is not ours to install. docs/working-tree.md
says how to run it. The model is a stand-in that speaks the Responses API and follows a script.
"""

import http.server
import json
import os
import ssl
import threading
import time
from pathlib import Path

import pytest

from harness import tier
from harness.policy import new_value
from test_working_tree import sh

MODEL, MODEL_ADDRESS = "model.corp.example.com", "127.0.0.4"
# With all that would call another host turned off.
SETTINGS = f"""
model = "stand-in"
model_provider = "stand-in"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
web_search = "disabled"

[features]
apps = false
daemon_auto_start = false
daemon_updates = false
plugins = false
remote_plugin = false
shell_snapshot = false
tool_suggest = false
workspace_dependencies = false

[model_providers.stand-in]
name = "Stand-in"
base_url = "https://{MODEL}/v1"
env_key = "MODEL_KEY"
"""
FIX = """*** Begin Patch
*** Update File: calc.py
@@
-    return a - b
+    return a + b
*** Add File: CHANGES
+Fixed add.
*** End Patch"""
TEST = "python3 -B -c 'import calc; print(\"2 + 3 is\", calc.add(2, 3))'"
SCRIPT = [
    f"git log --format=%s; {TEST}; tr '\\0' '\\n' < /proc/$PPID/environ | grep MODEL_KEY",
    f"apply_patch <<'END'\n{FIX}\nEND",
    f"{TEST}; git commit -qam 'Fix add'",
]


class Model(http.server.BaseHTTPRequestHandler):
    """Asks for each command of the script in turn, and keeps what the agent says came of them."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.append(self.headers["Authorization"])
        results = [x for x in request["input"] if x.get("type") == "function_call_output"]
        self.server.results = [str(result["output"]) for result in results]
        turn = len(results)
        if turn < len(SCRIPT):
            arguments = json.dumps({"cmd": SCRIPT[turn], "login": False, "yield_time_ms": 30000})
            item = {"type": "function_call", "name": "exec_command", "arguments": arguments}
            item["call_id"] = f"call-{turn}"
        else:
            text = {"type": "output_text", "text": "add() now adds."}
            item = {"type": "message", "role": "assistant", "content": [text]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in (
            {"type": "response.created", "response": {"id": f"turn-{turn}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"turn-{turn}"}},
        ):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())


@pytest.fixture
def model(outside):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(outside.company.certificate, outside.company.key)
    with http.server.ThreadingHTTPServer((MODEL_ADDRESS, 443), Model) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.keys, server.results = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outside.resolver.records[MODEL] = MODEL_ADDRESS
        yield server
        server.shutdown()


@pytest.fixture
def with_the_agent(create, cli):
    """The name of a snapshot that has the agent installed."""
    installed = Path(os.environ.get("BLASTWALL_TEST_AGENT", "/nonexistent"))
    programs = list(installed.glob("**/vendor/*/bin/codex"))
    assert programs, "set BLASTWALL_TEST_AGENT to where npm has installed @openai/codex"
    sandbox = create(memory_mib=1024)
    cli("cp", programs[0], f"{sandbox.id}:.local/bin/codex").expect(0)
    sandbox.upload(".codex/config.toml", SETTINGS.encode())
    print(sandbox.run(".local/bin/codex --version"))
    cli("snapshot", sandbox.id, "--name", "codex").expect(0)
    sandbox.destroy()
    return "codex"


@pytest.mark.timeout(8 * tier.PATIENCE)
def test_codex_fixes_a_repository_without_holding_its_key(with_the_agent, model, cli, scratch):
    (scratch / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    repo, key = scratch / "repo", new_value()
    repo.mkdir()
    (repo / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    sh(repo, "git init -q; git add .; git commit -qm 'Start a calculator'")

    flags = ["--snapshot", with_the_agent, "--secret", f"MODEL_KEY@{MODEL}", "--dir", repo]
    flags += ["--diff", "work.patch", "--apply", "--receipt", "receipt.json"]
    agent = ["/home/user/.local/bin/codex", "exec", "--sandbox", "danger-full-access", "Fix add()"]
    began = time.monotonic()
    result = cli("run", *flags, "--", *agent, env={"MODEL_KEY": key})
    print(result.stderr, f"`blastwall run` took {time.monotonic() - began:.1f} s", sep="\n")

    assert result.text() == "add() now adds.\n"
    assert model.keys == [f"Bearer {key}"] * (len(SCRIPT) + 1)
    before, _, after = model.results
    assert all(words in before for words in ("Start a calculator", "2 + 3 is -1", "MODEL_KEY="))
    assert "2 + 3 is 5" in after
    assert key not in result.stderr + "".join(model.results)
    assert (repo / "calc.py").read_text() == "def add(a, b):\n    return a + b\n"
    assert sh(repo, "git status --porcelain") == " M calc.py\n?? CHANGES\n"
    assert "+    return a + b" in (scratch / "work.patch").read_text()
    receipt = json.loads((scratch / "receipt.json").read_text())
    assert {host["host"] for host in receipt["hosts"]} == {MODEL}
