"""Builds the code to which a patched function jumps, or finds it from earlier; and writes that jump."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from memscope_mcp.address import hex_address, rounded_up
from memscope_mcp.arch.assembler import assemble
from memscope_mcp.arch.relocate import JUMP_SIZE
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.hook_marks import HEADER_SIZE, Trampoline, trampolines_in
from memscope_mcp.program.pages import region_at
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.target.control import StoppedThread
from memscope_mcp.target.memory import MemoryType, read_prefix
from memscope_mcp.tracing import arena
from memscope_mcp.tracing.arena import Arenas, write_exactly
from memscope_mcp.tracing.runtime import Moved, Runtime
from memscope_mcp.tracing.site import Site

_MOVED_SIZE = 128  # the most that the moved instructions can grow to, with their unwind data


class Built(NamedTuple):
    """A trampoline, with what only its builder knows."""

    trampoline: Trampoline
    code: bytes
    new_addresses: dict[int, int]  # of the moved instructions, by their old ones


def move_in(threads: Sequence[StoppedThread], trampolines: Iterable[Built]) -> None:
    """Have the threads that are inside the bytes to be replaced go on in the moved instructions.

    This comes before the patch: the moved instructions serve them whether the patch follows or the server dies.
    """
    inside: dict[int, int] = {}
    for built in trampolines:
        inside |= {old: new for old, new in built.new_addresses.items() if old > built.trampoline.function}
    for thread in threads:
        thread.move(inside)


class Trampolines:
    """The trampolines in one attachment's target, whoever made them."""

    def __init__(self, attachment: Attachment) -> None:
        self.blocks: list[int] | None = None  # that may hold our code, as of the last survey
        self._attachment = attachment
        self._target = attachment.target
        self._arenas = Arenas(attachment)
        self._found: dict[bytes, list[Trampoline]] = {}  # by digest
        self._built: dict[bytes, Built] = {}
        self._old_addresses: dict[int, int] = {}

    def survey(self) -> list[Trampoline]:
        """Find what earlier attachments and other servers have left, and return those that a function jumps to."""
        self.blocks = arena.possible_blocks(self._target)
        found = [trampoline for block in self.blocks for trampoline in trampolines_in(self._target, block)]
        self._found = {}
        for trampoline in found:
            self._found.setdefault(trampoline.digest, []).append(trampoline)
        return [trampoline for trampoline in found if self.is_in_place(trampoline)]

    def build(self, runtime: Runtime, source: str, site: Site, mark: bytes = b"") -> Built:
        """Return a trampoline that runs `source` and then the site's instructions. Its digest begins with `mark`.

        An earlier one serves again if it is intact: a tool that follows jumps may have put its own patch there.
        Call `runtime.announce` before anything leads to it.
        """
        digest = (mark + hashlib.sha256(f"{site.address} {site.code.hex()} {site.pad} {source}".encode()).digest())[:16]
        if (built := self._built.get(digest)) and self._is_intact(built):
            return built
        for trampoline in self._found.get(digest, ()):
            built, _ = self._assemble(runtime, source, site, trampoline)
            if self._is_intact(built):
                break
        else:
            size = HEADER_SIZE + rounded_up(len(assemble(source, 0, {"state": 0}).code), 64) + _MOVED_SIZE
            start, state = self._arenas.place_for(size, site.address)
            trampoline = Trampoline(start, size, state, site.address, site.code[:JUMP_SIZE], digest, site.pad)
            built, moved = self._assemble(runtime, source, site, trampoline)
            write_exactly(self._attachment, start, trampoline.header() + built.code)
            self._arenas.take(trampoline)
            if moved.table:
                runtime.unannounced.append(moved.table)
        self._built[digest] = built
        return built

    def original_address(self, address: int) -> int:
        """Return where an instruction was before it was moved."""
        return self._old_addresses.get(address, address)

    def is_in_place(self, trampoline: Trampoline) -> bool:
        """Return whether its function jumps to it.

        A library that was loaded there since cannot, as the code is ours.
        """
        return all(read_prefix(self._target, at, len(new)) == new for at, _, new in trampoline.patches())

    def connect(self, trampoline: Trampoline) -> None:
        """Have its function jump to a trampoline. Call it with the threads stopped, and after `move_in`."""
        for patch in trampoline.patches():
            self.write_entry(patch.address, patch.new)

    def disconnect(self, trampoline: Trampoline, threads: Sequence[StoppedThread]) -> None:
        """Give a function its own bytes back, if it still jumps to this trampoline."""
        if self.is_in_place(trampoline):
            for thread in threads if trampoline.pad else ():
                thread.move({patch.address: trampoline.function for patch in trampoline.patches()})
            for patch in reversed(trampoline.patches()):
                self.write_entry(patch.address, patch.old)

    def write_entry(self, address: int, new: bytes) -> None:
        """Replace a function's first bytes, all of them or none. Call it with the threads stopped."""
        old = read_prefix(self._target, address, len(new))
        if self._attachment.control.write(address, new) < len(new):
            self._attachment.control.write(address, old)
            region = region_at(self._target, address)
            is_view = region and region.type is MemoryType.MAPPED
            cause = ": it is a view of shared memory, as the code of .NET 7 and later is" if is_view else ""
            raise MemscopeError(Code.WRITE_ERROR, f"The system refused the write at {hex_address(address)}{cause}.")

    def _assemble(self, runtime: Runtime, source: str, site: Site, trampoline: Trampoline) -> tuple[Built, Moved]:
        code, labels = assemble(source, trampoline.entry, {"state": trampoline.state})
        moved = runtime.move(site.moved, labels["original"])
        self._old_addresses |= {new: old for old, new in (moved.new_addresses | moved.run_at).items()}
        assert len(moved.code) <= _MOVED_SIZE
        return Built(trampoline, code + moved.code, moved.new_addresses), moved

    def _is_intact(self, built: Built) -> bool:
        return read_prefix(self._target, built.trampoline.entry, len(built.code)) == built.code
