"""An agent that answers a question by writing Python, which runs in a sandbox.

Usage: agent.py QUESTION
"""

import json
import os
import sys
import urllib.request
from typing import Any

from e2b import TimeoutException

# The package's own `Sandbox` is the same class, but mypy takes it for the one without `run_code`.
from e2b_code_interpreter.code_interpreter_sync import Sandbox

SETTINGS = ("E2B_API_URL", "E2B_SANDBOX_URL", "OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL")
MAX_TURNS = 10
MAX_OUTPUT = 4000
CELL_SECONDS = 60
TOOL = {
    "name": "run_python",
    "description": "Runs a cell in a Jupyter kernel, which keeps its variables. Gives the output.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string"}},
        "required": ["code"],
    },
}

Message = dict[str, Any]


def ask_model(messages: list[Message]) -> Message:
    tools = [{"type": "function", "function": TOOL}]
    body = {"model": os.environ["OPENAI_MODEL"], "messages": messages, "tools": tools}
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
        json.dumps(body).encode(),
        {
            "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}",
            "Content-Type": "application/json",
        },
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        reply: Message = json.load(response)["choices"][0]["message"]
    return reply


def run_python(sandbox: Sandbox, arguments: str) -> str:
    """The model's mistakes go back to it as text, so that it can try again."""
    try:
        code = str(json.loads(arguments)["code"])
    except (ValueError, KeyError, TypeError):
        return "The arguments must be a JSON object with `code`."
    try:
        cell = sandbox.run_code(code, timeout=CELL_SECONDS)
    except TimeoutException:
        return f"Interrupted after {CELL_SECONDS} seconds."
    parts = [*cell.logs.stdout, *cell.logs.stderr, *(f"{each.text}\n" for each in cell.results)]
    if cell.error:
        parts.append(cell.error.traceback)
    return "".join(parts)[-MAX_OUTPUT:]


def answer(question: str) -> str:
    messages: list[Message] = [{"role": "user", "content": question}]
    with Sandbox.create(timeout=900) as sandbox:
        for _ in range(MAX_TURNS):
            reply = ask_model(messages)
            messages.append(reply)
            if not reply.get("tool_calls"):
                return str(reply["content"])
            for call in reply["tool_calls"]:
                output = run_python(sandbox, call["function"]["arguments"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    sys.exit(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    # Without its two URLs, the SDK would send the key to E2B's own service.
    if missing := [name for name in SETTINGS if not os.environ.get(name)]:
        sys.exit(f"set {', '.join(missing)}")
    if len(sys.argv) != 2:
        sys.exit("usage: agent.py QUESTION")
    print(answer(sys.argv[1]))
