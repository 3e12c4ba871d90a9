"""A context runs one cell at a time, on one kernel after another."""

import asyncio
from pathlib import Path

from .cell import Cell
from .kernel import Kernel, KernelError


class Context:
    def __init__(self, name: str, cwd: Path) -> None:
        self.name = name
        self._cwd = cwd
        self._kernel: Kernel | None = None
        self._removed = False
        self._starting = asyncio.Lock()
        self._turn = asyncio.Lock()

    def view(self) -> dict[str, str]:
        return {"id": self.name, "language": "python", "cwd": str(self._cwd)}

    async def start(self, *, preload: bool = False) -> Kernel:
        """Its kernel, or a new one if that has ended."""
        async with self._starting:
            if not self._removed and (self._kernel is None or self._kernel.ended.done()):
                self._kernel = await Kernel.spawn(self._cwd, preload=preload)
            if self._removed or self._kernel is None:
                await self.remove()
                raise KernelError("the context was removed")
            await self._kernel.wait_until_ready()
            return self._kernel

    async def run(self, cell: Cell) -> None:
        try:
            async with self._turn:
                kernel = await self.start()
                if not cell.abandoned.done():
                    await kernel.run(cell)
        except KernelError as error:
            cell.fail("KernelError", str(error))
        finally:
            cell.finish()

    async def restart(self) -> None:
        if self._kernel:
            await self._kernel.stop("was restarted")
        await self.start()

    async def remove(self) -> None:
        self._removed = True
        if self._kernel:
            await self._kernel.stop("was removed with its context")

    async def reseed(self) -> None:
        if self._kernel:
            await self._kernel.reseed()
