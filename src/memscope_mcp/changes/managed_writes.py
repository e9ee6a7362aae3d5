"""Keeps writes from damaging a heap whose collector a plugin knows."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from memscope_mcp.address import hex_address, in_pointer_range, rounded_up
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.collectors import (
    StopThreads,
    can_move,
    is_reserved,
    left_behind,
    resident_at,
    steadily,
    while_stopped,
)
from memscope_mcp.program.instance_source import Resident
from memscope_mcp.program.program import Program
from memscope_mcp.program.trail import places_on_way
from memscope_mcp.program.types.addresses import field_type
from memscope_mcp.values.model import Pointer, underlying
from memscope_mcp.values.pieces import reference_refused

_Result = TypeVar("_Result")


def write_beside_collectors(
    program: Program, stop_threads: StopThreads, expression: str | int, write: Callable[[], _Result]
) -> _Result:
    """Run `write`, which resolves the expression itself. The threads stand still if a collector could intervene."""

    def is_at_risk() -> bool:
        refuse_reference(program, expression)
        *pointers, address = places_on_way(program, expression)
        if any(can_move(program, place) for place in (*pointers, address)):
            return True
        return bool(pointers and resident_at(program, address))  # the path may move on, and the object be freed

    try:
        needs_stop = bool(program.instance_sources) and steadily(program, is_at_risk)
    except MemscopeError as error:
        if error.error in (Code.TARGET_CHANGED, Code.WRITE_ERROR):
            raise
        needs_stop = not isinstance(expression, int) and _is_mended(program, expression)
    return while_stopped(program, stop_threads, write) if needs_stop else write()


def refuse_reference(program: Program, expression: str | int) -> None:
    """Raise for an expression that names a reference, whatever type is to be written there."""
    found = field_type(program, expression)
    if found and isinstance(plain := underlying(found), Pointer) and plain.is_managed:
        raise reference_refused()


def refuse_reserved(program: Program, address: int, size: int, resident: Resident | None) -> None:
    if size and is_reserved(program, address, size, resident):
        detail = (
            "This would change a reference to a managed object, or an object's class, lock or length. The garbage "
            "collector must see each such write, or it may damage the heap. Nothing was written."
        )
        raise MemscopeError(Code.WRITE_ERROR, detail, hint="dissect shows which bytes are numbers.")


def _is_mended(program: Program, expression: str) -> bool:
    """Return whether a path that was broken leads somewhere by now. If not, the write says why in its own words."""
    with suppress(MemscopeError):
        return bool(places_on_way(program, expression))
    return False


def check_managed_write(program: Program, address: int, data: bytes, resident: Resident | None) -> None:
    """Refuse a write to where an object no longer is, past an object's end, or over a reference or a header."""
    if not resident:
        if can_move(program, address):
            raise left_behind(address)
        refuse_reserved(program, address, len(data), None)
        return
    if address + len(data) > resident.start + resident.size:
        detail = f"The write would run past the end of the managed object at {hex_address(resident.start)}."
        raise MemscopeError(Code.WRITE_ERROR, f"{detail} Nothing was written.")
    refuse_reserved(program, address, len(data), resident)
    pointer = program.arch.pointer
    first = address - address % pointer.size
    old = program.read(first, rounded_up(address + len(data), pointer.size) - first)
    new = old[: address - first] + data + old[address - first + len(data) :]
    for (word,) in {*pointer.iter_unpack(old), *pointer.iter_unpack(new)}:
        if in_pointer_range(word) and program.types.catalog.type_of_object(word):
            raise reference_refused()
