"""The routes. The port opens only once the first kernel answers, so it tells of readiness."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Awaitable, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPHeaders, ResponseStartLine
from tornado.iostream import StreamClosedError

from .cell import Cell
from .context import Context
from .kernel import KernelError
from .request import ENV_HEADER, Body, Refusal, sandbox_variables

PORT = 49999
DEFAULT = "default"
# The sandbox's variables come in a header.
HEAD_BYTES = 4 << 20
BODY_BYTES = 32 << 20

# Tornado's HTTPServerRequest.
Request = Any


class Server:
    def __init__(self) -> None:
        self._contexts: dict[str, Context] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, request: Request) -> None:
        self._detach(self._answer(request))

    def context(self, name: str) -> Context:
        if name == DEFAULT and name not in self._contexts:
            self._contexts[name] = Context(name, Path.home())
        if name not in self._contexts:
            raise Refusal(f"the context {name[:100]!r} does not exist", HTTPStatus.NOT_FOUND)
        return self._contexts[name]

    def _detach(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, request: Request) -> None:
        try:
            if (request.method, request.path) == ("POST", "/execute"):
                await self._execute(request)
            else:
                _reply(request, HTTPStatus.OK, await self._manage(request))
        except Refusal as refusal:
            _refuse(request, refusal.status, str(refusal))
        except KernelError as error:
            _refuse(request, HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        except Exception:
            request.connection.close()
            raise

    async def _manage(self, request: Request) -> object:
        match [request.method, *request.path.split("/")[1:]]:
            case ["GET", "health"]:
                pass
            case ["GET", "contexts"]:
                return [context.view() for context in self._contexts.values()]
            case ["POST", "contexts"]:
                return await self._create(Body(request.body))
            case ["POST", "contexts", name, "restart"]:
                await self.context(name).restart()
            case ["DELETE", "contexts", name]:
                await self._contexts.pop(self.context(name).name).remove()
            case ["POST", "reseed"]:
                await asyncio.gather(*(context.reseed() for context in self._contexts.values()))
            case _:
                route = f"{request.method} {request.path[:100]}"
                raise Refusal(f"the interpreter has no route {route}", HTTPStatus.NOT_FOUND)
        return {}

    async def _create(self, body: Body) -> object:
        body.check_language()
        context = Context(str(uuid.uuid4()), body.directory())
        # Listed from now on, so that a fork reseeds it.
        self._contexts[context.name] = context
        try:
            await context.start()
        except KernelError:
            self._contexts.pop(context.name, None)
            raise
        return context.view()

    async def _execute(self, request: Request) -> None:
        body, connection = Body(request.body), request.connection
        body.check_language()
        if (code := body.text("code")) is None:
            raise Refusal("`code` is missing")
        sandbox_env = sandbox_variables(request.headers.get(ENV_HEADER))
        cell = Cell(code, sandbox_env, body.variables("env_vars"))
        context = self.context(body.text("context_id") or DEFAULT)
        connection.set_close_callback(cell.abandon)
        try:
            with contextlib.suppress(StreamClosedError):
                await _begin(request, HTTPStatus.OK, {"Content-Type": "application/x-ndjson"})
                self._detach(context.run(cell))
                async for line in cell.lines():
                    if cell.abandoned.done():
                        break
                    await connection.write(line)
                connection.finish()
        finally:
            cell.abandon()


def _begin(
    request: Request, status: HTTPStatus, headers: dict[str, str], body: bytes = b""
) -> Awaitable[None]:
    first = ResponseStartLine("HTTP/1.1", status.value, status.phrase)
    written: Awaitable[None] = request.connection.write_headers(first, HTTPHeaders(headers), body)
    return written


def _reply(request: Request, status: HTTPStatus, value: object) -> None:
    body = json.dumps(value).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    _begin(request, status, headers, b"" if request.method == "HEAD" else body)
    request.connection.finish()


def _refuse(request: Request, status: HTTPStatus, message: str) -> None:
    _reply(request, status, {"code": status.value, "message": message})


async def serve() -> None:
    server = Server()
    await server.context(DEFAULT).start(preload=True)
    listener = HTTPServer(server.accept, max_header_size=HEAD_BYTES, max_body_size=BODY_BYTES)
    listener.listen(PORT, "127.0.0.1")
    await asyncio.Event().wait()
