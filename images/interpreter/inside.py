"""The kernel's process: ipykernel, with variables for each cell, reseeding and two more formats.

Usage: inside.py CONNECTION_FILE LINK_DESCRIPTOR PRELOAD
"""

import contextlib
import datetime
import importlib
import io
import json
import math
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

JSON_BYTES = 1 << 20
TABLE_CELLS = 100_000
# They serve only a notebook's debugger and completion, and take long to import.
UNWANTED = ("debugpy", "jedi")
OPTIONS = ["--HistoryManager.enabled=False", "--InteractiveShell.colors=NoColor"]


class Environment:
    """Wraps the kernel's handler of cells. A cell's own changes to `os.environ` last."""

    def __init__(self, handlers: dict[str, Any]) -> None:
        self._execute, handlers["execute_request"] = handlers["execute_request"], self
        self._original = dict(os.environ)
        self._sandbox: dict[str, str] = {}

    async def __call__(self, stream: object, sender: object, request: dict[str, Any]) -> None:
        sandbox, call = request["metadata"].get("sandbox_env"), request["metadata"].get("call_env")
        if sandbox is not None:
            for name in self._sandbox.keys() | sandbox.keys():
                if self._sandbox.get(name) != sandbox.get(name):
                    assign({name: sandbox.get(name, self._original.get(name))})
            self._sandbox = sandbox
        before = {name: os.environ.get(name) for name in call or {}}
        try:
            assign(call or {})
            await self._execute(stream, sender, request)
        finally:
            assign(before)


def assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()


def obey(link: int) -> None:
    """Reseeds when the server asks, even during a cell, and ends the kernel with the server."""
    with contextlib.suppress(OSError):
        while token := os.read(link, 8):
            random.seed()
            if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
                seed()
            os.write(link, token)
    os.killpg(0, signal.SIGKILL)


def as_json(value: object) -> object:
    """None, which leaves the format out, for what is not JSON or is too large."""
    text = io.StringIO()
    try:
        for piece in json.JSONEncoder(allow_nan=False).iterencode(value):
            text.write(piece)
            if text.tell() > JSON_BYTES:
                return None
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads(text.getvalue())


def as_columns(table: Any) -> dict[str, object] | None:  # noqa: ANN401
    if table.size > TABLE_CELLS:
        return None
    columns = {
        str(name): list(map(_plain, column.tolist(), column.isna().tolist()))
        for name, column in table.items()
    }
    return {"application/vnd.blastwall.columns+json": columns}


def _plain(value: object, missing: bool) -> object:
    if missing or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bool | int | float | str):
        return value
    return plain if (plain := as_json(value)) is not None else str(value)


def preload() -> None:
    """Pays for the imports of a first table and a first plot, once for all clones."""
    importlib.import_module("numpy.random")
    importlib.import_module("pandas").DataFrame({"a": [1]}).to_html()
    importlib.import_module("matplotlib.pyplot")
    figure = importlib.import_module("matplotlib.figure").Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.BytesIO(), format="png")


def main(connection_file: str, link: str, wants_preload: str) -> None:
    os.set_inheritable(int(link), False)
    threading.Thread(target=obey, args=[int(link)], name="reseed", daemon=True).start()
    # A module that is None cannot be imported.
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(UNWANTED))
    app = importlib.import_module("ipykernel.kernelapp").IPKernelApp.instance()
    app.initialize(["-f", connection_file, *OPTIONS])
    for name in UNWANTED:
        del modules[name]

    Environment(app.kernel.shell_handlers)
    # IPython's own would let the cell go on, and then end the kernel under the next one.
    app.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    formatter = app.shell.display_formatter
    for kind in (dict, list):
        formatter.formatters["application/json"].for_type(kind, as_json)
    for module in ("pandas", "pandas.core.frame"):
        formatter.mimebundle_formatter.for_type_by_name(module, "DataFrame", as_columns)
    if wants_preload == "1":
        # The sandbox's code may have broken a library since, and needs a kernel to mend it.
        with contextlib.suppress(Exception):
            preload()
    del sys.argv[1:]
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])
