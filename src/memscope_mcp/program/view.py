"""The read-only view of one target that a plugin's sources keep."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from memscope_mcp.cancel import CURRENT, Stop
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import Region, read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import USER_SPACE_END, Span


class TargetView:
    """Reads one target, running or in a dump. It takes no lease, so any thread may use it at any time.

    Once the target has gone or is detached, reading raises `TARGET_EXITED`.
    """

    def __init__(self, program: Program) -> None:
        self.arch = program.arch  # for `layout_of`
        self.pointer_size = program.arch.pointer_size
        self.platform = program.platform  # "linux" or "windows", which is what the program was built for
        self.is_dump = program.dump is not None
        self._program = program
        self._memory = program.memory

    def read(self, address: int, size: int) -> bytes:
        """Read exactly `size` bytes, or raise `READ_ERROR` with the first address that failed."""
        if not 0 <= address < USER_SPACE_END:
            raise MemscopeError(Code.READ_ERROR, f"Cannot read {address:#x}: no program has memory there.")
        return self._program.read(address, size)

    def read_some(self, address: int, size: int) -> bytes:
        """Return as many of the bytes as are readable, which may be none."""
        self._program.max_read.check(size, "A read")
        return read_prefix(self._memory, address, size) if 0 <= address < USER_SPACE_END and size > 0 else b""

    def read_each(self, addresses: Iterable[int], size: int) -> list[bytes]:
        """Return what `read_some` does for each address, in a fraction of the time."""
        self._program.max_read.check(size, "A read")
        if size <= 0:
            return [b"" for _ in addresses]
        peek = self._memory.peeker(struct.Struct(f"{size}s"))
        return [(peek(at) if 0 <= at < USER_SPACE_END else None) or self.read_some(at, size) for at in addresses]

    def pointer(self, address: int) -> int:
        return self.number(address, self.pointer_size)

    def number(self, address: int, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)

    def text(self, address: int, limit: int = 1024) -> str:
        """Return the UTF-8 text before a NUL, or raise `READ_ERROR` if there is none within `limit` bytes."""
        text, terminator, _ = self.read_some(address, limit).partition(b"\0")
        if not terminator:
            raise MemscopeError(Code.READ_ERROR, f"No text of fewer than {limit} bytes is at {address:#x}.")
        return text.decode(errors="replace")

    def regions(self, start: int = 0, end: int = USER_SPACE_END) -> Iterator[Region]:
        """Yield the regions by rising address, clipped to the range."""
        return self._memory.regions([Span(start, end)])

    def modules(self) -> tuple[Module, ...]:
        """Return the modules that are loaded now, in load order. It is the same tuple until they change."""
        return self._program.modules.in_load_order

    def module_at(self, address: int) -> Module | None:
        return self._program.modules.find_by_address(address)

    def export(self, module: Module, name: str) -> int | None:
        """Return the address of the code or the variable that a module exports, or None."""
        symbols = self._program.symbols
        with suppress(MemscopeError):
            if symbols.images.export_named(module, name):
                return symbols.find(module, name)
        return None

    def read_code(self, address: int, size: int) -> bytes:
        """Like `read_some`, with the code as it is without the server's hooks."""
        return self._program.symbols.read_code(address, size)

    def function_end(self, start: int) -> int:
        """Return where the function that starts at an address in a module ends, by unwind data or else by decoding."""
        return self._program.symbols.end_of_function(start)

    def check(self) -> None:
        """Raise once the request that this thread works for is cancelled or out of time. Call it in long loops."""
        check_request()


def check_request() -> None:
    token = CURRENT.get()
    if token and (reason := token.stop_reason()):
        if reason is Stop.TIMEOUT:
            raise MemscopeError(Code.TIMEOUT, "The request ran out of time.")
        raise MemscopeError(Code.CANCELLED, "The request was cancelled.")
