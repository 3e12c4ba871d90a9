"""One execution: its code, and its Jupyter messages turned into the lines that the SDKs read."""

import ast
import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from .request import Variables

KEEP_ALIVE_SECONDS = 15
# A kernel cannot be made to wait for a slow client.
BACKLOG_BYTES = 32 << 20
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.blastwall.columns+json": "data",
}
BASE64_FORMATS = ("png", "jpeg", "pdf")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Cell:
    def __init__(self, code: str, sandbox_env: Variables | None, call_env: Variables) -> None:
        self.code = code
        self.metadata = {"sandbox_env": sandbox_env, "call_env": call_env}
        self.abandoned: asyncio.Future[None] = asyncio.Future()
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog = 0
        self._dropped = 0

    def abandon(self) -> None:
        if not self.abandoned.done():
            self.abandoned.set_result(None)

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """One message that the kernel has published."""
        if kind == "execute_input":
            self._emit(type="number_of_executions", execution_count=content["execution_count"])
        elif kind == "error":
            traceback = COLOUR.sub("", "\n".join(content["traceback"]))
            self.fail(content["ename"], content["evalue"], traceback)
        elif kind not in ("stream", "execute_result", "display_data", "update_display_data"):
            return
        elif self._backlog > BACKLOG_BYTES:
            self._dropped += 1
        elif kind == "stream":
            self._emit(type=content["name"], text=content["text"], timestamp=time.time_ns())
        else:
            main = kind == "execute_result"
            self._emit(type="result", is_main_result=main, **_formats(content["data"]))

    def fail(self, name: str, value: str, traceback: str = "") -> None:
        self._emit(type="error", name=name, value=value, traceback=traceback or f"{name}: {value}")

    def finish(self) -> None:
        if self._dropped:
            text = f"\n[{self._dropped} pieces of output were dropped: the client fell behind]\n"
            self._emit(type="stderr", text=text, timestamp=time.time_ns())
        self._emit(type="end_of_execution")
        self._lines.put_nowait(b"")

    async def lines(self) -> AsyncIterator[bytes]:
        while True:
            try:
                line = await asyncio.wait_for(self._lines.get(), KEEP_ALIVE_SECONDS)
            except TimeoutError:
                self._emit(type="keepalive")
                continue
            if not line:
                return
            self._backlog -= len(line)
            yield line

    def _emit(self, **event: object) -> None:
        if self.abandoned.done():
            return
        # In ASCII, since the Python SDK also ends a line at U+2028 and its like.
        line = json.dumps(event).encode() + b"\n"
        self._backlog += len(line)
        self._lines.put_nowait(line)


def _formats(bundle: dict[str, Any]) -> dict[str, Any]:
    formats = {FORMATS[mime]: value for mime, value in bundle.items() if mime in FORMATS}
    if extra := {mime: value for mime, value in bundle.items() if mime not in FORMATS}:
        formats["extra"] = extra
    for name in BASE64_FORMATS:
        if isinstance(formats.get(name), str):
            formats[name] = "".join(formats[name].split())
    if isinstance(formats.get("text"), str):
        formats["text"] = _unquoted(formats["text"])
    return formats


def _unquoted(text: str) -> str:
    """Programs written for E2B expect a string's own text, and not its repr."""
    if text[:1] in ("'", '"') and text[-1] == text[0]:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
            if isinstance(value := ast.literal_eval(text), str):
                return value
    return text
