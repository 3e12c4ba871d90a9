"""The programs in `examples/`, as a user would run them."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from harness import clients, e2b, interpreter, node, tier

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"
# The arguments of the model's calls, turn by turn. It then repeats the last output as its answer.
SCRIPT = [
    ['{"code": "numbers = range(101); print(\'stored\')"}', '{"code": '],
    ['{"code": "sum(nubmers)"}'],
    ['{"code": "sum(numbers)"}'],
]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = len(self.server.requests)
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        message = {"role": "assistant", "content": None}
        if turn < len(SCRIPT):
            message["tool_calls"] = [
                {
                    "id": f"call-{turn}-{index}",
                    "type": "function",
                    "function": {"name": "run_python", "arguments": arguments},
                }
                for index, arguments in enumerate(SCRIPT[turn])
            ]
        else:
            message["content"] = f"It is {body['messages'][-1]['content'].strip()}."
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


@pytest.fixture
def model():
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def python(scratch, name, *arguments, **variables):
    return subprocess.run(
        [sys.executable, "-B", EXAMPLES / name, *arguments],
        env=tier.environment(scratch, PYTHONPATH=clients.PATH, **variables),
        capture_output=True,
        text=True,
        timeout=tier.PATIENCE,
    )


def typescript(scratch, name, *arguments, **variables):
    node.project(scratch, *(EXAMPLES / file for file in (name, "package.json", "tsconfig.json")))
    compiled = node.run(scratch, node.MODULES / ".bin/tsc")
    assert compiled.returncode == 0, compiled.stdout + compiled.stderr
    return node.run(scratch, Path(name).with_suffix(".js"), *arguments, **variables)


@pytest.mark.parametrize(("run", "name"), [(python, "agent.py"), (typescript, "agent.ts")])
def test_an_agent_learns_of_its_mistakes_and_answers(api, scratch, model, run, name):
    interpreter.prepare(api)
    before = api.ids(state="running")
    settings = e2b.environment(api) | {
        "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1",
        "OPENAI_API_KEY": "model-key",
        "OPENAI_MODEL": "scripted",
    }
    result = run(scratch, name, "Add 1 to 100", **settings)
    assert (result.returncode, result.stdout) == (0, "It is 5050.\n"), result.stderr

    path, authorization, body = model.requests[-1]
    assert (path, authorization) == ("/v1/chat/completions", "Bearer model-key")
    assert (body["model"], body["tools"][0]["function"]["name"]) == ("scripted", "run_python")
    assert body["messages"][0] == {"role": "user", "content": "Add 1 to 100"}
    outputs = {each.get("tool_call_id"): each["content"] for each in body["messages"]}
    assert outputs["call-0-0"] == "stored\n"
    assert "must be a JSON object" in outputs["call-0-1"]
    assert "NameError: name 'nubmers' is not defined" in outputs["call-1-0"]
    assert api.ids(state="running") <= before


def test_the_fan_out_prints_what_its_page_says(api, scratch):
    before = api.ids(state="running")
    result = python(scratch, "fan_out.py", **e2b.environment(api))
    assert result.returncode == 0, result.stderr
    assert f"```text\n{result.stdout}```" in (EXAMPLES / "README.md").read_text()
    assert api.ids(state="running") <= before
