"""Takes the standard streams for the protocol, for good, so that nothing else can reach them."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TextIO


def claim_stdout() -> TextIO:
    """The real stdout. Afterwards descriptor 1 leads to stderr, for C code and children too."""
    output = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace", newline="\n", closefd=False)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return output


class Wire:
    """Afterwards descriptor 0 reads nothing."""

    def __init__(self) -> None:
        self.output = claim_stdout()
        self._input = os.dup(0)
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()

    async def lines(self) -> AsyncIterator[str]:
        # A daemon thread, because a read that waits for the client cannot be interrupted at shutdown.
        threading.Thread(target=self._pump, args=[asyncio.get_running_loop()], name="stdin", daemon=True).start()
        while line := await self._lines.get():
            if line.strip():
                yield line.decode("utf-8-sig", errors="replace")

    def hang_up(self) -> None:
        """Act as if the client had closed its end. Call it on the event loop."""
        self._lines.put_nowait(b"")

    def _pump(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError):
                for line in os.fdopen(self._input, "rb", closefd=False):
                    loop.call_soon_threadsafe(self._lines.put_nowait, line)
            loop.call_soon_threadsafe(self.hang_up)
