"""One ipykernel process, spoken to in Jupyter's messaging protocol.

Its sockets are in a directory that only the user can enter, so messages are not signed. The
directory goes once they are connected, so that a Dockerfile's build does not keep it.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

import zmq
import zmq.asyncio

from .cell import Cell

PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
DELIMITER = b"<IDS|MSG>"
START_SECONDS = 540
# An interrupt is lost if it comes before the code has begun, or if the code catches it.
INTERRUPT_AGAIN_SECONDS = 5
RESEED_SECONDS = 10


class KernelError(Exception):
    pass


class Kernel:
    def __init__(
        self, process: asyncio.subprocess.Process, home: Path, link: socket.socket
    ) -> None:
        self._process, self._home, self._link = process, home, link
        self._shell = self._connect(zmq.DEALER, "shell_port")
        self._iopub = self._connect(zmq.SUB, "iopub_port")
        self._iopub.subscribe(b"")
        self._heard: asyncio.Future[None] = asyncio.Future()
        self._running: dict[str, tuple[Cell, asyncio.Future[None]]] = {}
        self._reseeding = asyncio.Lock()
        self._ending: str | None = None
        # Gives how it ended.
        self.ended = asyncio.create_task(self._attend())

    @classmethod
    async def spawn(cls, cwd: Path, *, preload: bool) -> "Kernel":
        try:
            home = Path(tempfile.mkdtemp(prefix="kernel-"))
            connection = {"transport": "ipc", "ip": str(home / "socket"), "key": "", **PORTS}
            (home / "connection.json").write_text(json.dumps(connection))
            ours, theirs = socket.socketpair()
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", f"{__package__}.inside"),
                    *(home / "connection.json", str(theirs.fileno()), str(int(preload))),
                    cwd=cwd,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise KernelError(f"cannot start a kernel: {error}") from None
        ours.setblocking(False)
        return cls(process, home, ours)

    async def wait_until_ready(self) -> None:
        """Asks until an answer is published, since all before the subscription arrives is lost."""
        for _ in range(START_SECONDS):
            if self._heard.done():
                shutil.rmtree(self._home, ignore_errors=True)
                return
            if self.ended.done():
                raise KernelError(f"the kernel {self.ended.result()} before it was ready")
            await self._send("kernel_info_request", uuid.uuid4().hex, {}, {})
            await _first(self._heard, self.ended, seconds=1)
        await self.stop(f"had not answered after {START_SECONDS} s, and was stopped")
        raise KernelError(f"the kernel {self.ended.result()}")

    async def run(self, cell: Cell) -> None:
        """Returns once the kernel is idle again, also if the cell is abandoned."""
        request, idle = uuid.uuid4().hex, asyncio.Future[None]()
        self._running[request] = cell, idle
        content = {"code": cell.code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        try:
            await self._send("execute_request", request, cell.metadata, content)
            await _first(idle, self.ended, cell.abandoned)
            while not (idle.done() or self.ended.done()):
                self._signal(signal.SIGINT)
                await _first(idle, self.ended, seconds=INTERRUPT_AGAIN_SECONDS)
        finally:
            del self._running[request]
        if not idle.done():
            raise KernelError(f"the kernel {self.ended.result()}, and its variables are lost")

    async def reseed(self) -> None:
        """A kernel that is deep in compiled code does so when it next runs Python."""
        loop, token = asyncio.get_running_loop(), os.urandom(8)
        with contextlib.suppress(OSError):
            async with self._reseeding, asyncio.timeout(RESEED_SECONDS):
                await loop.sock_sendall(self._link, token)
                while await loop.sock_recv(self._link, len(token)) not in (token, b""):
                    pass

    async def stop(self, how: str) -> None:
        self._ending = how
        self._signal(signal.SIGKILL)
        await _first(self.ended)

    def _signal(self, number: int) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _connect(self, kind: int, port: str) -> "zmq.asyncio.Socket":
        channel = zmq.asyncio.Context.instance().socket(kind)
        # A full queue would drop messages, and among them the one that ends a cell.
        channel.setsockopt(zmq.RCVHWM, 0)
        channel.connect(f"ipc://{self._home}/socket-{PORTS[port]}")
        return channel

    async def _send(
        self, kind: str, request: str, metadata: Mapping[str, object], content: Mapping[str, object]
    ) -> None:
        if self.ended.done():
            return
        header = {"msg_id": request, "msg_type": kind, "session": "blastwall", "version": "5.3"}
        parts = (json.dumps(part).encode() for part in (header, {}, metadata, content))
        await self._shell.send_multipart([DELIMITER, b"", *parts])

    async def _attend(self) -> str:
        readers = [asyncio.create_task(self._read_output()), asyncio.create_task(self._drain())]
        code = await self._process.wait()
        self._signal(signal.SIGKILL)
        for reader in readers:
            reader.cancel()
        self._shell.close(linger=0)
        self._iopub.close(linger=0)
        shutil.rmtree(self._home, ignore_errors=True)
        if code == -signal.SIGKILL:
            return self._ending or "was killed, perhaps for lack of memory"
        return f"was ended by signal {-code}" if code < 0 else f"exited with {code}"

    async def _read_output(self) -> None:
        while True:
            frames = await self._iopub.recv_multipart()
            if not self._heard.done():
                self._heard.set_result(None)
            # A cell can publish anything.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                self._deliver(frames[frames.index(DELIMITER) + 2 :][:4])
            # Under a flood, receiving never waits, and nothing else would get a turn.
            await asyncio.sleep(0)

    def _deliver(self, parts: list[bytes]) -> None:
        header, parent, _, content = (json.loads(part.decode(errors="replace")) for part in parts)
        if running := self._running.get(parent.get("msg_id")):
            cell, idle = running
            cell.take(header["msg_type"], content)
            if content.get("execution_state") == "idle" and not idle.done():
                idle.set_result(None)

    async def _drain(self) -> None:
        """Replies say nothing that was not also published."""
        while True:
            await self._shell.recv_multipart()


async def _first(
    *events: asyncio.Future[None] | asyncio.Future[str], seconds: float | None = None
) -> None:
    await asyncio.wait(events, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
