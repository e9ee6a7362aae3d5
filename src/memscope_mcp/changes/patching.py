"""Changes code while every thread of the target is stopped."""

import time
from itertools import count

from memscope_mcp.address import hex_address
from memscope_mcp.arch import flow
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.changes.boundaries import check_whole_instructions
from memscope_mcp.changes.change import Change, Kind
from memscope_mcp.changes.origin import check_still, checked_occupant
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target.control import StoppedThread
from memscope_mcp.target.memory import read_prefix

# A busy thread can be inside the bytes at 19 stops of 20, and a loaded machine makes few stops in a second.
_LEAST_TRIES, _LEAST_SECONDS, _MOST_SECONDS = 400, 2.0, 20.0
_PAUSE_STEP = 0.00005  # the pauses grow, since a thread that gets no processor between two stops is where it was
_STACK_SEARCHED = 256 << 10
_CODE_SEARCHED = 4096


def patch(
    writer: Writer,
    address: int,
    data: bytes,
    kind: Kind | None = Kind.PATCH,
    *,
    allows_partial: bool = False,
    expected: bytes | None = None,
) -> None:
    """Write at a moment when no thread is inside the bytes, or is to return into the middle of a new instruction.

    With `kind` None it undoes the newest change that replaced `data`. Raises `UNSAFE_PATCH` if no such moment comes,
    or if other bytes than the `expected` ones are there at that moment.
    """
    writer.check_writable(address, len(data), forced=True)
    undone = None if kind else _change_that_replaced(writer, address, data)
    if undone and undone.kind is Kind.PATCH:
        expected = undone.new
    occupant = checked_occupant(writer.program, address)
    if kind and not allows_partial:
        check_whole_instructions(writer.program, address, data)
    arch = writer.program.arch_at(address)
    started = time.monotonic()
    for tries in count(1):
        with writer.stop_threads() as threads:
            check_still(writer.program, address, occupant)
            old = read_prefix(writer.program.memory, address, len(data))
            if expected is not None and old != expected:
                raise MemscopeError(Code.UNSAFE_PATCH, "The target has rewritten it.")
            inside = range(address + 1, address + _changed_size(old, data))
            returns = [arch.pointer.pack(place) for place in _broken_returns(old, data, address, arch)]
            if not any(thread.goes_on_within(inside) or _holds(writer, thread, returns) for thread in threads):
                writer.write(address, data, forced=True, kind=kind)
                return
        if time.monotonic() - started > (_MOST_SECONDS if tries < _LEAST_TRIES else _LEAST_SECONDS):
            detail = f"A thread stays inside the code at {hex_address(address)}. Nothing was written."
            raise MemscopeError(Code.UNSAFE_PATCH, detail)
        time.sleep(tries * _PAUSE_STEP)


def _change_that_replaced(writer: Writer, address: int, old: bytes) -> Change | None:
    newest_first = reversed(writer.journal.changes())
    return next((change for change in newest_first if (change.address, change.old) == (address, old)), None)


def _changed_size(old: bytes, new: bytes) -> int:
    """Return the number of bytes up to and with the last that differs."""
    for index in reversed(range(len(old))):
        if old[index] != new[index]:
            return index + 1
    return 0


def _broken_returns(old: bytes, new: bytes, address: int, arch: Architecture) -> set[int]:
    """Return the places that the old code's calls return to, and at which no instruction of the new code starts."""
    returns = set()
    for instruction in flow.decoder(old[:_CODE_SEARCHED], address, arch):
        if instruction.is_invalid:
            break
        is_call = instruction.is_call_near or instruction.is_call_near_indirect
        if is_call and instruction.next_ip < address + len(new):
            returns.add(instruction.next_ip)
    for instruction in flow.decoder(new[:_CODE_SEARCHED], address, arch):
        returns.discard(instruction.ip)
        if instruction.is_invalid:
            break
    return returns


def _holds(writer: Writer, thread: StoppedThread, words: list[bytes]) -> bool:
    """Return whether the top of a thread's stack has one of the words."""
    stack = read_prefix(writer.program.memory, thread.stack_pointer, _STACK_SEARCHED) if words else b""
    return any(word in stack for word in words)
